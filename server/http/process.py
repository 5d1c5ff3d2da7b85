"""The life of a serving process: listen, load, serve, and stop on a signal."""

import asyncio
import math
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from urllib.parse import quote

import uvicorn
from starlette.types import ASGIApp

from ..core.errors import ServeError
from ..core.repository import Repository
from ..core.sockets import address_text
from .connection import Connection

# Common load balancers close an idle connection after 60 s, and they should close it first.
_KEEP_ALIVE_SECONDS = 75


def serve(
    app: ASGIApp,
    repository: Repository,
    listener: socket.socket,
    grpc_port: socket.socket | None = None,
    builds: Sequence[Callable[[], None]] = (),
) -> None:
    """Return after SIGINT or SIGTERM, once the accepted requests are answered.

    Raises `ServeError` if the GPU fails, so that a supervisor starts a new process.

    HTTP has a thread of its own, so that health answers during loading, while this thread stays
    free to be interrupted in a long load.
    """
    timeout = repository.settings.timeout
    connection: Any = partial(Connection, timeout=timeout)
    config = uvicorn.Config(
        app,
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
    server, stopped = uvicorn.Server(config), threading.Event()

    listening = threading.Event()

    async def serve_ports() -> None:
        async with AsyncExitStack() as stack:
            if grpc_port is not None:
                from ..grpc.server import serving_grpc

                address = grpc_port.getsockname()[:2]
                await stack.enter_async_context(serving_grpc(repository, *address))
            listening.set()
            await server.serve([listener])

    def run_http() -> None:
        try:
            with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
                runner.run(serve_ports())
        finally:
            listening.set()
            stopped.set()
            repository.ended.set()

    url = f"http://{address_text(*listener.getsockname()[:2])}"
    # A script's background job starts with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=run_http, name="serrate-http", daemon=True).start()
    try:
        listening.wait()
        print(f"Listening on {url}", flush=True)
        if grpc_port is not None:
            print(f"Listening for gRPC on {address_text(*grpc_port.getsockname()[:2])}", flush=True)
        for build in builds:
            build()
        repository.load_all()
        for name in repository.folders:
            service = repository.loaded[name]
            more = f" or {service.config.text.route}" if service.config.text else ""
            routes = f"{url}/v2/models/{quote(name)}/infer{more}"
            print(f"Ready: POST {routes} on {service.device_name}", flush=True)
        repository.ended.wait()
        if repository.device_fault is not None:
            raise ServeError(f"the GPU has failed ({repository.device_fault}); start again")
        raise ServeError("the HTTP server stopped unexpectedly")
    except KeyboardInterrupt:
        pass
    finally:
        # A second signal ends the process at once.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        server.should_exit = True
        stopped.wait()
        repository.close()
