"""Starts the front ends, gives them each engine that loads, and replaces one that ends."""

import asyncio
import json
import logging
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from ..core.engines import Engines
from ..core.errors import ServeError
from ..core.gauges import Board
from ..core.settings import Settings
from ..core.sockets import Address
from .link import Start, Stop
from .peer import Peer

logger = logging.getLogger("serrate")

_FRONT_END = f"{__package__}.front_end"
_POLL_SECONDS = 0.01
# A front end that keeps ending is started no more often than this.
_RESTART_SECONDS = 1


class Pool:
    """It runs in the engines' process. Only `stop` is for other threads."""

    def __init__(
        self,
        folders: Mapping[str, Path],
        settings: Settings,
        listeners: Sequence[socket.socket],
        grpc: Address | None,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """Each listener gets a front end. Its connections wait there while that is replaced."""
        self._listeners, self._grpc, self._loop = listeners, grpc, loop
        # The file has no name, so no other process can open it and nothing is left behind.
        self._board_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.engines = Engines(folders, settings, Board(folders, len(listeners), self._zeros))
        self.engines.share = self._share
        self._peers: dict[int, Peer] = {}
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep_running, range(len(self._listeners))))

    def stop(self) -> None:
        """The front ends answer the requests that they have accepted, and then `run` returns."""
        self._loop.call_soon_threadsafe(self._stop)

    def _zeros(self, size: int) -> mmap.mmap:
        self._board_file.truncate(size)
        return mmap.mmap(self._board_file.fileno(), size)

    async def _share(self) -> None:
        for peer in self._peers.values():
            peer.offer_loaded()
        while any(peer.is_behind for peer in self._peers.values()):
            await asyncio.sleep(_POLL_SECONDS)

    def _stop(self) -> None:
        self._stopped.set()
        for listener in self._listeners:
            listener.close()
        for peer in self._peers.values():
            peer.link.send(Stop(self.engines.device_fault))

    async def _keep_running(self, index: int) -> None:
        while not self._stopped.is_set():
            began = self._loop.time()
            try:
                how = await self._run_front_end(index)
            except (OSError, ServeError) as error:
                self.engines.fail(f"front end {index} cannot start ({error}); try fewer --workers")
                await self._stopped.wait()
                return
            if not self._stopped.is_set():
                logger.warning("front end %d ended %s, and is being replaced", index, how)
                await asyncio.sleep(began + _RESTART_SECONDS - self._loop.time())

    async def _run_front_end(self, index: int) -> str:
        """Says how it ended."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = self._spawn(index, theirs)
        peer = self._peers[index] = Peer(self.engines)
        peer.offer_loaded()
        peer.link.send(Start())
        await peer.link.open(ours)
        await peer.link.closed
        code = await asyncio.to_thread(process.wait)
        self._peers.pop(index).release_all()
        self.engines.board.held_bytes[index] = 0
        if code > 0 and not peer.is_listening:
            # Unlike a signal, an error as it starts would come again.
            raise ServeError(f"it ended with status {code}, for the reason above")
        return f"on signal {-code}" if code < 0 else f"with status {code}"

    def _spawn(self, index: int, link: socket.socket) -> subprocess.Popen[bytes]:
        inherited = [each.fileno() for each in (link, self._listeners[index], self._board_file)]
        setup = {
            "folders": {name: str(folder) for name, folder in self.engines.folders.items()},
            "settings": asdict(self.engines.settings),
            "descriptors": inherited,
            "index": index,
            "count": len(self._listeners),
            "grpc": self._grpc,
        }
        # The front ends fill the cores between them, so threads of their own would only compete.
        environment = {"TOKENIZERS_PARALLELISM": "false", **os.environ, "OPENBLAS_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        # It inherits this thread's mask. Ctrl-C reaches every process, and is for this one.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        # The settings hold the API key, which the command line would show to other users.
        with tempfile.TemporaryFile("w+") as file:
            json.dump(setup, file)
            file.seek(0)
            command = [sys.executable, "-P", "-m", _FRONT_END]
            return subprocess.Popen(command, stdin=file, env=environment, pass_fds=inherited)
