"""A loaded engine behind its batcher. This is all that a transport sees of a model."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ...engine_builder.batching.plan import Arrays, Planner
from ...engine_builder.batching.tokenizer import TextTokenizer
from ...engine_builder.errors import EngineError, InputError, SerrateError, first_line
from ...engine_builder.load import load_engine
from ...engine_builder.runtime.assemble import device_name
from ...engine_builder.runtime.engine import Engine
from .batcher import Batcher, BatchExecutor, Result
from .errors import DeviceLostError
from .memory import Reservation
from .metadata import signature_from_config
from .offload import offload_if_slow
from .output_sizes import OutputSizer, OutputSizes
from .settings import Settings
from .statistics import Statistics

_LOAD_ATTEMPTS = 3
# In no encoding are outputs of this size past the limit on a reply.
_SMALL_OUTPUT_BYTES = 2**20


class ModelService:
    """A request gets it from `Admission.acquire`. A reload replaces it with a new one."""

    def __init__(
        self,
        name: str,
        folder: Path,
        settings: Settings,
        statistics: Statistics,
        on_device_lost: Callable[[str], None],
    ) -> None:
        self._engine, self.tokenizer = _load_consistently(folder, settings.device)
        self.config, self.device_name = self._engine.config, device_name(self._engine.device)
        self.signature = signature_from_config(name, self.config)
        if settings.no_merging:
            self.signature = replace(self.signature, merges_requests=False)
        self._planner = Planner(self.config, merge=not settings.no_merging)
        self._sizer = OutputSizer(self.config)
        on_gpu = self._engine.device.type == "cuda"
        # On a GPU, `run` lets the next caller in while it waits for its own results.
        executor = BatchExecutor(self._run, self._planner, 2 if on_gpu else 1)
        launched = threading.Event() if on_gpu else None
        self._on_launch = launched.set if launched else None
        self._batcher = Batcher(
            executor, self._planner.together, settings.max_queue_size, statistics, launched
        )
        self.require_room = self._batcher.require_room
        self._statistics, self._on_device_lost = statistics, on_device_lost
        # Admission counts here the requests that have acquired this service.
        self.in_flight = 0

    async def infer(
        self, inputs: Arrays, memory: Reservation, wanted: Mapping[str, bool] | None = None
    ) -> Result:
        """`inputs` has the model's names and types, and any number of sequences.

        `wanted` has the outputs that the reply will hold, each with whether it goes as binary.
        The inputs and all the outputs are added to `memory`.
        """
        size = sum([array.nbytes for array in inputs.values()])
        memory.resize(held := memory.size + size)
        plan = await offload_if_slow(size, self._planner.plan, inputs)
        # The outputs of a request that is cut exist twice while they are joined.
        _reserve(memory, held + plan.reply_bytes, self._sizer.expected(inputs), wanted)
        result, *more = results = await self._batcher.submit(plan.pieces)
        if more:
            result = await offload_if_slow(plan.reply_bytes, self._join, results)
        if plan.reply_bytes or not self._sizer.is_exact:
            found = {name: (array.size, array.dtype) for name, array in result.outputs.items()}
            _reserve(memory, held, OutputSizes.of(found), wanted)
        if result.non_finite:
            self._statistics.record_non_finite(result.non_finite)
        return result

    def _join(self, results: Sequence[Result]) -> Result:
        outputs = self._planner.merger.join([result.outputs for result in results])
        return Result(outputs, dict(sum((Counter(r.non_finite) for r in results), Counter())))

    async def retire(self) -> None:
        """Close, once the requests in flight are answered."""
        while self.in_flight:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        self._batcher.close()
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


def _reserve(
    memory: Reservation, held: int, outputs: OutputSizes, wanted: Mapping[str, bool] | None
) -> None:
    if wanted and outputs.total_bytes > _SMALL_OUTPUT_BYTES:
        memory.check_reply(outputs.least_reply(wanted))
    memory.resize(held + outputs.total_bytes)


def sticky_cuda_error(device: torch.device) -> str | None:
    """After an illegal access, unlike after running out of memory, every CUDA call fails."""
    try:
        if device.type == "cuda":
            # Waiting for the whole device would break another engine's graph capture.
            torch.cuda.current_stream(device).synchronize()
    except RuntimeError as error:
        return first_line(error)
    return None


def _load_consistently(folder: Path, device: str | None) -> tuple[Engine, TextTokenizer | None]:
    """A build swaps the folder, so a load that it overlaps may have read parts of two engines."""
    for _ in range(_LOAD_ATTEMPTS):
        before = _identity(folder)
        try:
            engine = load_engine(folder, device)
            tokenizer = TextTokenizer(folder, engine.config) if engine.config.text else None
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
