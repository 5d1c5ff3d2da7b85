"""The life of the server's own process: listen, load, serve, and stop on a signal."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from .core.engines import Engines
from .core.errors import ServeError
from .core.settings import Settings
from .core.sockets import Address, address_text
from .transports import Transports, new_loop
from .workers.pool import Pool


def serve(
    folders: Mapping[str, Path],
    settings: Settings,
    listeners: Sequence[socket.socket],
    grpc: Address | None,
    builds: Iterable[Callable[[], None]],
) -> None:
    """Return after SIGINT or SIGTERM, once the accepted requests are answered.

    Raises `ServeError` if the GPU fails, so that a supervisor starts a new process. With several
    listeners each gets a front end, and with one this process takes the requests itself.

    The event loop has a thread of its own, so that health answers during loading, while this
    thread stays free to be interrupted in a long load.
    """
    loop, listening, stopped = new_loop(), threading.Event(), threading.Event()
    if len(listeners) == 1:
        engines = Engines(folders, settings)
        serving = Transports(engines, listeners[0], grpc, listening.set)
    else:
        serving = Pool(folders, settings, listeners, grpc, loop)
        engines = serving.engines
        listening.set()

    def run_loop() -> None:
        try:
            loop.run_until_complete(serving.run())
        except ServeError as error:
            engines.fail(str(error))
        finally:
            listening.set()
            stopped.set()
            engines.fail("the server stopped unexpectedly")

    def share() -> None:
        if engines.share is not None:
            asyncio.run_coroutine_threadsafe(engines.share(), loop).result()

    url = f"http://{address_text(*listeners[0].getsockname()[:2])}"
    # A script's background job starts with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=run_loop, name="serrate-http", daemon=True).start()
    try:
        print(f"Listening on {url}", flush=True)
        if grpc is not None:
            listening.wait()
            share()
            print(f"Listening for gRPC on {address_text(*grpc)}", flush=True)
        for build in builds:
            build()
        engines.load_all(share)
        if not engines.ended.is_set():
            _print_routes(engines, url)
        engines.ended.wait()
        raise ServeError(engines.failure)
    except KeyboardInterrupt:
        pass
    finally:
        # A second signal ends the process at once.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        serving.stop()
        stopped.wait()
        engines.close()


def _print_routes(engines: Engines, url: str) -> None:
    for name, service in dict(engines.loaded).items():
        more = f" or {service.config.text.route}" if service.config.text else ""
        routes = f"{url}/v2/models/{quote(name)}/infer{more}"
        print(f"Ready: POST {routes} on {service.device_name}", flush=True)
