"""The routes that run a model skip FastAPI's middleware and router.

Those would take a third of the time of a request for one short text.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from ...engine_builder.errors import SerrateError
from ..core.metadata import MODEL_VERSION
from .statuses import error_reply

Endpoint = Callable[[Request], Awaitable[Response]]


class DirectRoutes:
    """Calls the endpoints that it was given by their exact paths, and `app` for all the rest."""

    def __init__(self, app: FastAPI, models: Iterable[str]) -> None:
        self.app, self._models = app, list(models)
        self._by_path: dict[str, tuple[Endpoint, dict[str, str]]] = {}

    def post(self, path: str, endpoint: Endpoint, **documented: Any) -> None:
        """`path` may hold `{name}` and `{version}`. `/docs` lists it if there are options for it.

        `app` gets the route too, to answer a wrong method, model or version.
        """
        self.app.add_api_route(
            path, endpoint, methods=["POST"], include_in_schema=bool(documented), **documented
        )
        for name in self._models:
            known = {"name": name, "version": MODEL_VERSION}
            parameters = {key: value for key, value in known.items() if f"{{{key}}}" in path}
            self._by_path[path.format(**parameters)] = endpoint, parameters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not (found := self._by_path.get(scope["path"])):
            await self.app(scope, receive, send)
            return
        endpoint, scope["path_params"] = found
        request = Request(scope, receive)
        try:
            reply = await endpoint(request)
        except Exception as error:
            reply = await error_reply(request, error)
            await reply(scope, receive, send)
            if not isinstance(error, SerrateError):
                raise
            return
        await reply(scope, receive, send)
