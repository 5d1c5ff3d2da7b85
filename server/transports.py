"""Serves a repository over HTTP, and over gRPC if that has a port, on one event loop."""

import asyncio
import math
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import uvicorn

from .core import tracing
from .core.repository import Repository
from .core.sockets import Address
from .http.app import create_app
from .http.connection import Connection

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

# Common load balancers close an idle connection after 60 s, and they should close it first.
_KEEP_ALIVE_SECONDS = 75
# uvicorn too looks at `should_exit` this often.
_TICK_SECONDS = 0.1


def new_loop() -> asyncio.AbstractEventLoop:
    return new_event_loop()


class Transports:
    def __init__(
        self,
        repository: Repository,
        listener: socket.socket,
        grpc: Address | None,
        listening: Callable[[], None],
    ) -> None:
        """`listening` is called when gRPC's port takes calls too."""
        self._listening = listening
        self._repository, self._listener, self._grpc = repository, listener, grpc
        timeout = repository.settings.timeout
        connection: Any = partial(Connection, timeout=timeout)
        config = uvicorn.Config(
            create_app(repository),
            http=connection,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            # This covers the time limit of the last request, and then that of reading its reply.
            timeout_graceful_shutdown=math.ceil(2 * timeout) + 2,
        )
        self._http = uvicorn.Server(config)

    async def run(self) -> None:
        """Returns after `stop`, once the accepted requests are answered."""
        with tracing.exporting(self._repository.settings.otlp_endpoint):
            async with AsyncExitStack() as stack:
                if self._grpc is not None:
                    from .grpc.server import serving_grpc

                    await stack.enter_async_context(serving_grpc(self._repository, *self._grpc))
                self._listening()
                http = asyncio.create_task(self._http.serve([self._listener]))
                while not (self._http.should_exit or http.done()):
                    await asyncio.sleep(_TICK_SECONDS)
            await http

    def stop(self) -> None:
        """Any thread may call it."""
        self._http.should_exit = True
