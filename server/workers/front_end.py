"""A front end's process: it takes requests and encodes replies, and imports no PyTorch."""

import gc
import json
import mmap
import os
import signal
import socket
import sys
from functools import partial
from pathlib import Path
from typing import Any


def main() -> None:
    # A supervisor may signal every process, and until it serves this one has nothing to stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from ..transports import new_loop

    new_loop().run_until_complete(_serve(json.load(sys.stdin)))


async def _serve(setup: dict[str, Any]) -> None:
    from ..core.gauges import Board
    from ..core.process_setup import set_up_logging
    from ..core.settings import Settings
    from ..transports import Transports
    from .link import Listening
    from .remote import RemoteEngines

    settings = Settings(**setup["settings"])
    set_up_logging(settings)
    folders = {name: Path(folder) for name, folder in setup["folders"].items()}
    link, listener, board_file = setup["descriptors"]
    board = Board(folders, setup["count"], partial(mmap.mmap, board_file))
    engines = RemoteEngines(folders, settings, board, setup["index"])
    listening = partial(engines.link.send, Listening())
    transports = Transports(engines, socket.socket(fileno=listener), setup["grpc"], listening)
    engines.on_stop = transports.stop
    # With no engines, a request could only wait for its time limit.
    engines.link.closed.add_done_callback(lambda _: os._exit(1))
    await engines.link.open(socket.socket(fileno=link))
    await engines.started.wait()
    # A full collection would otherwise walk the libraries' objects, and stall every request.
    gc.freeze()
    await transports.run()


if __name__ == "__main__":
    main()
