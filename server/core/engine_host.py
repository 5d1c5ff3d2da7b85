"""A loaded engine behind its batcher. Of the server, only this imports PyTorch."""

import asyncio
import os
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from ...engine_builder.batching.plan import Arrays, Piece, Planner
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
        self._engine, tokenizer = _load_consistently(folder, settings.device)
        config, device = self._engine.config, self._engine.device
        self.description = Description(config, device_name(device), tokenizer)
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

    async def close(self) -> None:
        await asyncio.to_thread(self.close_now)

    def close_now(self) -> None:
        self.batcher.close()
        self._engine.close()

    def _run(self, inputs: Arrays) -> Arrays:
        try:
            return self._engine.run(inputs, launched=self._on_launch)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if fault := sticky_cuda_error(self._engine.device):
                self._on_device_lost(fault)
                raise DeviceLostError(f"the GPU has failed ({fault}); try another server") from None
            if isinstance(error, RuntimeError):
                raise EngineError(f"the run failed: {first_line(error)}") from None
            raise


def sticky_cuda_error(device: torch.device) -> str | None:
    """After an illegal access, unlike after running out of memory, every CUDA call fails."""
    try:
        if device.type == "cuda":
            # Waiting for the whole device would break another engine's graph capture.
            torch.cuda.current_stream(device).synchronize()
    except RuntimeError as error:
        return first_line(error)
    return None


def _load_consistently(folder: Path, device: str | None) -> tuple[Engine, bytes | None]:
    """A build swaps the folder, so a load that it overlaps may have read parts of two engines."""
    for _ in range(_LOAD_ATTEMPTS):
        before = _identity(folder)
        try:
            engine = load_engine(folder, device)
            tokenizer = (folder / TOKENIZER).read_bytes() if engine.config.text else None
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
