"""What one matmul costs the GPU and the host, as it would inside a model."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .....plugins.compat import gpu_sleep
from .method import Matmul

_RUNS = 5
# About 1.5 ms, in which the host gets ahead of the GPU.
_DELAY_CYCLES = 3_000_000
_CACHE_BYTES = 2**27


class Cost(NamedTuple):
    gpu_us: float
    host_us: float

    def us(self, captured: bool) -> float:
        """A CUDA graph spares the host's time, which for cuSPARSELt is hundreds of microseconds."""
        return self.gpu_us if captured else max(self)


def cost_of(matmul: Matmul, operands: Sequence[torch.Tensor]) -> Cost:
    cache, runs = operands[0].new_empty(_CACHE_BYTES, dtype=torch.int8), []
    for _ in range(_RUNS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        gpu_sleep(_DELAY_CYCLES)
        # In a model, the other layers have pushed this one's weight out of the cache.
        cache.zero_()
        start.record()
        began = time.perf_counter()
        matmul(*operands)
        host = time.perf_counter() - began
        end.record()
        end.synchronize()
        runs.append((1e3 * start.elapsed_time(end), 1e6 * host))
    return Cost(*map(statistics.median, zip(*runs, strict=True)))
