"""All that a transport sees of a model. It is the same in whichever process the engine runs."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from ...engine_builder.batching.plan import Arrays, Piece, Planner
from ...engine_builder.batching.tokenizer import TextTokenizer
from ...engine_builder.format.config import EngineConfig
from . import tracing
from .executor import Result
from .gauges import Gauges
from .memory import Reservation
from .metadata import signature_from_config
from .offload import offload_if_slow
from .output_sizes import OutputSizer, OutputSizes
from .settings import Settings
from .statistics import Recorder

# In no encoding are outputs of this size past the limit on a reply.
_SMALL_OUTPUT_BYTES = 2**20


class Description(NamedTuple):
    """An engine as it was loaded. Its folder may hold another by now."""

    config: EngineConfig
    device_name: str
    tokenizer: bytes | None


class Host(Protocol):
    """Where an engine runs: in this process, or in the one that started it."""

    description: Description

    async def run(self, piece: Piece, priority: int, is_admitted: bool) -> Result:
        """A full queue refuses the piece, unless its request `is_admitted` already."""
        ...

    async def close(self) -> None: ...


AnyHost = TypeVar("AnyHost", bound=Host, covariant=True)


class ModelService(Generic[AnyHost]):
    """A request gets it from `Admission.acquire`. A reload replaces it with a new one."""

    def __init__(
        self,
        name: str,
        folder: Path,
        host: AnyHost,
        settings: Settings,
        gauges: Gauges,
        recorder: Recorder,
    ) -> None:
        self.config, self.device_name, saved = host.description
        self.tokenizer = None if saved is None else TextTokenizer(folder, self.config, saved)
        self.signature = signature_from_config(name, self.config)
        if settings.no_merging:
            self.signature = replace(self.signature, merges_requests=False)
        self._planner = Planner(self.config, merge=not settings.no_merging)
        self._sizer = OutputSizer(self.config)
        self.host, self.require_room, self._recorder = host, gauges.require_room, recorder
        self._run_tokens = lambda: gauges.run_tokens
        # This counts the requests, or the front ends, that have acquired this service.
        self.in_flight = 0

    async def infer(
        self,
        inputs: Arrays,
        memory: Reservation,
        wanted: Mapping[str, bool] | None = None,
        priority: int = 0,
        is_admitted: bool = False,
    ) -> Result:
        """`inputs` has the model's names and types, and any number of sequences.

        `wanted` has the outputs that the reply will hold, each with whether it goes as binary.
        The inputs and all the outputs are added to `memory`. A lower priority goes first.
        A request that calls again `is_admitted`, so that a full queue cannot waste its work.
        """
        size = sum([array.nbytes for array in inputs.values()])
        memory.resize(held := memory.size + size)
        plan = await offload_if_slow(size, self._planner.plan, inputs)
        short = self._planner.in_short_runs(plan, self._run_tokens)
        # The outputs of a request that is cut exist twice while they are joined.
        if plan.reply_bytes or short is plan or memory.has_room(held + 2 * short.reply_bytes):
            plan = short
        _reserve(memory, held + plan.reply_bytes, self._sizer.expected(inputs), wanted)
        results: list[Result] = []
        # One piece is queued at a time, so that a large request takes turns with the others.
        for piece in plan.pieces:
            queued = time.time_ns()
            results.append(result := await self.host.run(piece, priority, is_admitted))
            tracing.record_run(queued, result.waited, result.computed)
            is_admitted = True
        result = results[0]
        if len(results) > 1:
            result = await offload_if_slow(plan.reply_bytes, self._join, results)
        if plan.reply_bytes or not self._sizer.is_exact:
            found = {name: (array.size, array.dtype) for name, array in result.outputs.items()}
            _reserve(memory, held, OutputSizes.of(found), wanted)
        if result.non_finite:
            self._recorder.record_non_finite(result.non_finite)
        return result

    def _join(self, results: Sequence[Result]) -> Result:
        outputs = self._planner.merger.join([result.outputs for result in results])
        return Result(outputs, dict(sum((Counter(r.non_finite) for r in results), Counter())))

    async def retire(self) -> None:
        """Close, once the requests in flight are answered."""
        while self.in_flight:
            await asyncio.sleep(0.01)
        await self.host.close()


def _reserve(
    memory: Reservation, held: int, outputs: OutputSizes, wanted: Mapping[str, bool] | None
) -> None:
    if wanted and outputs.total_bytes > _SMALL_OUTPUT_BYTES:
        memory.check_reply(outputs.least_reply(wanted))
    memory.resize(held + outputs.total_bytes)
