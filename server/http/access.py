"""What follows a request from outside: its `x-request-id`, and its line in the access log."""

import time
from collections.abc import Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.access import REQUEST_ID, log_access
from ..core.statuses import CLIENT_LEFT

_REQUEST_ID = REQUEST_ID.encode()
# No route has more parts.
_MAX_PATH_PARTS = 8


class EchoRequestId:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (given := _request_id(scope)) is None:
            await self._app(scope, receive, send)
            return

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message.get("headers", ()), (_REQUEST_ID, given)]
                message = {**message, "headers": headers}
            await send(message)

        await self._app(scope, receive, send_with_id)


class AccessLog:
    """Logs a line of JSON for each request. Of a path it keeps only the parts in `words`."""

    def __init__(self, app: ASGIApp, words: Iterable[str]) -> None:
        self._app, self._words = app, frozenset(words)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status, size = time.perf_counter(), CLIENT_LEFT, 0

        async def counting_send(message: Message) -> None:
            nonlocal status, size
            status, size = message.get("status", status), size + len(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receive, counting_send)
        finally:
            parts, given = scope["path"].split("/", _MAX_PATH_PARTS), _request_id(scope)
            path = "/".join(part if part in self._words else "*" for part in parts)
            client = (scope.get("client") or [None])[0]
            request_id = None if given is None else given.decode("latin-1")
            log_access(client, scope["method"], path, status, size, started, request_id)


def _request_id(scope: Scope) -> bytes | None:
    for name, value in scope.get("headers", ()):
        if name == _REQUEST_ID:
            # The parser leaves white space at the end, which is no part of the value.
            return value.strip()
    return None
