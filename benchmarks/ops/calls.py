"""What the benchmarks of the ops share."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch

from ..harness.job import Bench, Row
from ..harness.measure import timed

Call = Callable[[], torch.Tensor]
Contender = tuple[Row, Call, Call]


def plugin_ops() -> Any:
    import_module("serrate.plugins")
    return torch.ops.tensorrt_llm


def copy_call(moved_bytes: int, device: str) -> Call:
    source, target = (
        torch.randn(moved_bytes // 4, dtype=torch.bfloat16, device=device) for _ in range(2)
    )
    return lambda: target.copy_(source)


def time_call_and_replay(bench: Bench, contenders: Sequence[Contender]) -> None:
    with bench.alone():
        for row, call, replay in contenders:
            called = timed(call, bench.device, runs=1)["median_us"]
            bench.record(**row, **timed(replay, bench.device), called_us=called)
