"""A loaded engine with its batcher: arrays in, arrays out."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from ..engine_builder.batching.plan import Arrays, Planner
from ..engine_builder.batching.tokenizer import TextTokenizer
from ..engine_builder.errors import EngineError, InputError, SerrateError, first_line
from ..engine_builder.load import load_engine
from ..engine_builder.runtime.engine import Engine
from .batcher import Batcher
from .budget import Claim
from .errors import DeviceLostError
from .head_start import HeadStart
from .layouts import Layouts
from .metadata import signature_from_config
from .offload import by_size
from .runner import Runner
from .settings import Settings
from .statistics import Statistics
from .work import Answer

_LOAD_ATTEMPTS = 3


class Model:
    """A request holds it with `with`, which keeps a reload from closing it."""

    def __init__(
        self,
        name: str,
        folder: Path,
        settings: Settings,
        statistics: Statistics,
        on_device_lost: Callable[[str], None],
    ) -> None:
        self.engine, self.tokenizer = _load_whole(folder, settings.device)
        self.signature = signature_from_config(name, self.engine.config)
        self.layouts = Layouts(self.signature)
        self._planner = Planner(self.engine.config)
        # On a GPU, `run` lets the next caller in while it waits for its own results.
        on_gpu = self.engine.device.type == "cuda"
        runner = Runner(self._run, self._planner.merger, 2 if on_gpu else 1)
        head_start = HeadStart() if on_gpu else None
        self._launched = head_start.launched if head_start else None
        self.batcher = Batcher(
            runner, self._planner.together, settings.max_queue_size, statistics, head_start
        )
        self._statistics, self._on_device_lost = statistics, on_device_lost
        self._holders = 0

    def __enter__(self) -> None:
        self._holders += 1

    def __exit__(self, *exception: object) -> None:
        self._holders -= 1

    async def infer(self, inputs: Arrays, claim: Claim) -> Answer:
        """`inputs` has the model's names and types, and any number of sequences."""
        size = sum(array.nbytes for array in inputs.values())
        claim.grow_to(size)
        plan = await by_size(size, self._planner.plan, inputs)
        claim.add_reply(plan.reply_bytes)
        answer, *more = answers = await self.batcher.submit(plan.pieces)
        if more:
            answer = await by_size(plan.reply_bytes, _joined, answers)
        if answer.non_finite:
            self._statistics.gave_non_finite(answer.non_finite)
        return answer

    async def retire(self) -> None:
        """Close, once the requests that hold this model are answered."""
        while self._holders:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        self.batcher.close()
        self.engine.close()

    def _run(self, inputs: Arrays) -> Arrays:
        try:
            return self.engine.run(inputs, launched=self._launched)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if fault := lasting_fault(self.engine.device):
                self._on_device_lost(fault)
                raise DeviceLostError(f"the GPU has failed ({fault}); try another server") from None
            if isinstance(error, RuntimeError):
                raise EngineError(f"the run failed: {first_line(error)}") from None
            raise


def lasting_fault(device: torch.device) -> str | None:
    """After an illegal access or the like, every CUDA call fails. Lack of memory leaves no mark."""
    try:
        if device.type == "cuda":
            # Waiting for the whole device would spoil another engine's graph capture.
            torch.cuda.current_stream(device).synchronize()
    except RuntimeError as error:
        return first_line(error)
    return None


def _load_whole(folder: Path, device: str | None) -> tuple[Engine, TextTokenizer | None]:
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


def _joined(answers: Sequence[Answer]) -> Answer:
    outputs = {n: np.concatenate([a.outputs[n] for a in answers]) for n in answers[0].outputs}
    return Answer(outputs, dict(sum((Counter(a.non_finite) for a in answers), Counter())))
