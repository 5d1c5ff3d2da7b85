"""Notices a slow spell of the GPU, by timing a matmul before and after each run."""

import math
import multiprocessing
import time
from collections.abc import Callable
from functools import cache

import torch

from .job import Row

# In a spell the matrix rate falls to a half or less.
_SLOW = 1.3
_SPARE_RUNS = 4
_SIDE, _MATMULS = 4096, 8
# The power limit lowers the clock too, and more after long work. Unlike a spell, it ends in a rest.
_REST_SECONDS = (0.02, 0.3, 1)
# The quickest probe so far, which the forked jobs share.
_quickest = multiprocessing.RawValue("d", math.inf)


class SlowSpellError(Exception):
    pass


@cache
def _matrices() -> torch.Tensor:
    return torch.randn(3, _SIDE, _SIDE, dtype=torch.bfloat16, device="cuda")


def _matmul_milliseconds(rest: float) -> float:
    left, right, result = _matrices()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    time.sleep(rest)
    for count in range(_MATMULS + 1):
        torch.mm(left, right.T, out=result)
        if not count:
            start.record()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def probe() -> float:
    """The milliseconds of a few matmuls, after the first rest that leaves them quick."""
    taken = math.inf
    for rest in _REST_SECONDS:
        taken = _matmul_milliseconds(rest)
        _quickest.value = min(_quickest.value, taken)
        if taken <= _SLOW * _quickest.value:
            break
    return taken


def calibrate() -> None:
    """Probes before any job starts, in a child, as the runner must not use CUDA."""
    child = multiprocessing.get_context("fork").Process(target=lambda: [probe() for _ in range(9)])
    child.start()
    child.join()


def median_valid_run(take: Callable[[], Row], runs: int) -> Row:
    """A run is valid if neither probe beside it is slow. Another replaces one that is not."""
    valid, before = [], probe()
    for attempt in range(runs + _SPARE_RUNS):
        row, after = take(), probe()
        slowdown, before = max(before, after) / _quickest.value, after
        valid += [row | {"probe": round(slowdown, 2)}] * (slowdown <= _SLOW)
        if len(valid) == runs:
            median = sorted(valid, key=lambda row: row["median_us"])[runs // 2]
            return median | {"slow_runs": attempt + 1 - runs}
    raise SlowSpellError(
        f"the GPU was slow in {runs + _SPARE_RUNS - len(valid)} of {runs + _SPARE_RUNS} runs; "
        "run this part again"
    )
