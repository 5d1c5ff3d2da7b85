"""Takes gRPC calls: the API key, statuses, request ids and the access log."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from grpc import StatusCode
from grpc.aio import ServicerContext

from ...engine_builder.errors import SerrateError
from ..core.access import REQUEST_ID, has_key, log_access
from ..core.errors import ServeError, internal_message
from ..core.repository import Repository
from ..core.settings import Settings
from ..core.sockets import address_text
from ..core.statuses import CLIENT_LEFT, SUCCESS, status_of
from .methods import KEYLESS_METHODS, METHODS
from .protocol import MAX_MESSAGE_BYTES
from .schema import SERVICE

logger = logging.getLogger("serrate")

# The core gives every error an HTTP status, which the metrics and the access log keep.
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# A message travels in a header, escaped to three times its size, and clients take 8 KiB of those.
_MAX_ERROR_BYTES = 2048
_MAX_PENDING_CALLS = 2**16


@asynccontextmanager
async def serving_grpc(repository: Repository, host: str, port: int) -> AsyncIterator[None]:
    """Serves on the running loop, beside any other process that serves the reserved port.

    On exit it takes no more calls, and waits for those that it has accepted.
    """
    settings = repository.settings
    server = grpc.aio.server(handlers=[_Calls(repository)], options=_options(settings))
    try:
        server.add_insecure_port(address_text(host, port))
    except RuntimeError:
        raise ServeError(
            f"gRPC cannot listen on {host!r}, port {port}; choose another --grpc-port"
        ) from None
    await server.start()
    try:
        yield
    finally:
        # This covers the time limit of the last call, and then that of reading its reply.
        await server.stop(grace=2 * settings.timeout + 2)


def _options(settings: Settings) -> list[tuple[str, int]]:
    milliseconds = int(1000 * (settings.timeout + 1))
    return [
        ("grpc.so_reuseport", 1),
        ("grpc.max_receive_message_length", min(settings.max_body_size, MAX_MESSAGE_BYTES)),
        # Pings find a client that has stalled, whose unread replies would hold memory for ever.
        ("grpc.keepalive_time_ms", milliseconds),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),
        # gRPC would cancel calls in a burst of over 1,000, where the queue's limit should decide.
        ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    ]


class _Calls(grpc.GenericRpcHandler):
    def __init__(self, repository: Repository) -> None:
        self._repository, self._settings = repository, repository.settings

    def service(self, handler_call_details: Any) -> grpc.RpcMethodHandler:
        name = handler_call_details.method.removeprefix(f"/{SERVICE}/")
        # The wire is the same for a stream of one. It lets the key be checked before the message
        # is read, and the time limit cover its upload.
        return grpc.stream_unary_rpc_method_handler(partial(self._call, name))

    async def _call(self, name: str, _: object, context: ServicerContext) -> bytes:
        headers: dict[str, Any] = dict(context.invocation_metadata() or ())
        started, status, reply = time.perf_counter(), CLIENT_LEFT, b""
        request_id = headers.get(REQUEST_ID)
        # The peer, as in "ipv6:%5B::1%5D:50000", is unknown once it has left.
        peer = context.peer() if self._settings.access_log else ""
        try:
            if request_id is not None and request_id.isascii() and request_id.isprintable():
                await context.send_initial_metadata([(REQUEST_ID, request_id)])
            status, reply = await self._answer(name, headers.get("authorization", ""), context)
        finally:
            if self._settings.access_log:
                client = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
                path = f"/{SERVICE}/{name}" if name in METHODS else "*"
                size = len(reply) if status == SUCCESS else 0
                log_access(client, "gRPC", path, status, size, started, request_id)
        if status != SUCCESS:
            message = reply[:_MAX_ERROR_BYTES].decode(errors="ignore")
            await context.abort(_CODES.get(status, StatusCode.INTERNAL), message)
        return reply

    async def _answer(
        self, name: str, authorization: str, context: ServicerContext
    ) -> tuple[int, bytes]:
        """The HTTP status, with the reply or the error's message."""
        key = self._settings.api_key
        if not (key is None or name in KEYLESS_METHODS or has_key(authorization.encode(), key)):
            return 401, b"the API key is missing or wrong; send 'authorization: Bearer KEY'"
        if name not in METHODS:
            return 501, f"there is no such method; {SERVICE} has {', '.join(METHODS)}".encode()
        try:
            return SUCCESS, await METHODS[name](self._repository, context)
        except SerrateError as error:
            if (status := status_of(error)) == 500:
                logger.error("%s failed: %r", name, str(error))
            return status, str(error).encode(errors="replace")
        except Exception as error:
            logger.exception("%s failed", name)
            return 500, internal_message(error).encode()
