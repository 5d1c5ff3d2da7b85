"""Puts the routes together as one ASGI application, behind the API key if there is one."""

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ...engine_builder.errors import SerrateError
from ..core.access import has_key
from ..core.metadata import MODEL_VERSION, server_metadata
from ..core.repository import Repository
from . import openapi
from .access import AccessLog, EchoRequestId
from .completion_routes import add_completion_routes
from .direct import DirectRoutes
from .oip_routes import InferRoute, add_management_routes
from .statuses import error_reply
from .tei_routes import add_tei_routes
from .text_routes import add_text_routes


def create_app(repository: Repository, echo_request_id: bool = True) -> ASGIApp:
    app = FastAPI(
        title="Serrate",
        summary="The Open Inference Protocol, with binary tensors.",
        version=server_metadata()["version"],
        responses=openapi.ERROR_RESPONSES,
        redoc_url=None,
        redirect_slashes=False,
    )
    for kind in (SerrateError, HTTPException, Exception):
        app.add_exception_handler(kind, error_reply)
    routes, key = DirectRoutes(app, repository.folders), repository.settings.api_key
    add_management_routes(app, repository)
    InferRoute(routes, repository)
    add_text_routes(routes, repository)
    add_tei_routes(routes, repository)
    add_completion_routes(routes, repository)
    app.openapi = lambda: openapi.schema(app, repository)
    served: ASGIApp = routes if key is None else _RequireKey(routes, key)
    if repository.settings.access_log:
        words = [part for route in app.routes for part in getattr(route, "path", "").split("/")]
        served = AccessLog(served, [*words, *repository.folders, MODEL_VERSION])
    return EchoRequestId(served) if echo_request_id else served


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in openapi.KEYLESS_PATHS
        if is_open or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
        refusal = JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})
        await refusal(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        return has_key(dict(scope["headers"]).get(b"authorization", b""), self._key)
