"""A loaded engine behind its batcher. Of the server, only this imports PyTorch."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ...engine_builder.batching.plan import Arrays, Piece, Planner
from ...engine_builder.batching.prompts import CheckedRequest
from ...engine_builder.errors import EngineError, InputError, SerrateError, first_line
from ...engine_builder.format.folder import TOKENIZER
from ...engine_builder.load import load_engine
from ...engine_builder.runtime.assemble import device_name
from ...engine_builder.runtime.engine import Engine
from .batcher import Batcher
from .errors import DeviceLostError
from .executor import BatchExecutor, Result
from .gauges import Gauges
from .service import Description
from .settings import Settings
from .statistics import Statistics
from .streams import Close, Listener, Streams

_LOAD_ATTEMPTS = 3


class EngineHost:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        gauges: Gauges,
        statistics: Statistics,
        on_device_lost: Callable[[str], None],
    ) -> None:
        self._engine, tokenizer = _load_consistently(folder, settings)
        config, device = self._engine.config, self._engine.device
        self._streams = decoding = None
        if config.generation is not None:
            generator, failed = self._engine.generator, self._device_error
            self._streams = Streams(generator, gauges, statistics.generation, failed)
            decoding = generator.limits
        self.description = Description(config, device_name(device), tokenizer, decoding)
        planner, on_gpu = Planner(config, merge=not settings.no_merging), device.type == "cuda"
        # On a GPU, `run` lets the next caller in while it waits for its own results.
        executor = BatchExecutor(self._run, planner, 2 if on_gpu else 1)
        launched = threading.Event() if on_gpu else None
        self._on_launch = launched.set if launched else None
        self.batcher = Batcher(executor, planner.together, gauges, statistics, launched)
        self._on_device_lost = on_device_lost

    async def run(self, piece: Piece, priority: int, is_admitted: bool) -> Result:
        job = self.batcher.enqueue(piece, priority, is_admitted)
        try:
            return await job.future
        finally:
            self.batcher.withdraw(job)
            # This breaks a cycle: the future holds the error, whose traceback holds this frame.
            del job

    def stream(self, requests: Sequence[CheckedRequest], listener: Listener) -> Close:
        assert self._streams is not None
        return self._streams.start(requests, listener)

    async def close(self) -> None:
        await asyncio.to_thread(self.close_now)

    def close_now(self) -> None:
        self.batcher.close()
        self._engine.close()
        if self._streams is not None:
            self._streams.close()

    def _run(self, inputs: Arrays) -> Arrays:
        try:
            return self._engine.run(inputs, launched=self._on_launch)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if lost := self._device_error():
                raise lost from None
            if isinstance(error, RuntimeError):
                raise EngineError(f"the run failed: {first_line(error)}") from None
            raise

    def _device_error(self) -> DeviceLostError | None:
        """After a failure: if the GPU is lost, this also ends the server."""
        if not (fault := sticky_cuda_error(self._engine.device)):
            return None
        self._on_device_lost(fault)
        return DeviceLostError(f"the GPU has failed ({fault}); try another server")


def sticky_cuda_error(device: torch.device) -> str | None:
    """After an illegal access, unlike after running out of memory, every CUDA call fails."""
    try:
        if device.type == "cuda":
            # Waiting for the whole device would break another engine's graph capture.
            torch.cuda.current_stream(device).synchronize()
    except RuntimeError as error:
        return first_line(error)
    return None


def _load_consistently(folder: Path, settings: Settings) -> tuple[Engine, bytes | None]:
    """A build swaps the folder, so a load that it overlaps may have read parts of two engines."""
    for _ in range(_LOAD_ATTEMPTS):
        before = _identity(folder)
        try:
            engine = load_engine(folder, settings.device, kv_cache_size=settings.kv_cache_size)
            text, generation = engine.config.text, engine.config.generation
            has_tokenizer = text or (generation and generation.has_tokenizer)
            tokenizer = (folder / TOKENIZER).read_bytes() if has_tokenizer else None
        except Exception:
            if _identity(folder) == before:
                raise
            continue
        if _identity(folder) == before:
            return engine, tokenizer
        engine.close()
    raise SerrateError(f"{str(folder)!r} keeps changing as it loads; wait for its build to end")


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        found = os.stat(folder / "config.json")
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
