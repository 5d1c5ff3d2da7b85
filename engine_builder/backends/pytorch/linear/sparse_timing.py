"""Times a 2:4 layer's sparse products against its dense one, for each span of row counts.

A sparse product counts only if it gives the dense one's answer and wins at both ends of the span.
"""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .....plugins.compat import gpu_sleep
from ..fusion.nodes import Linear
from .method import Matmul
from .sparse_matmuls import ROW_MULTIPLE, Algorithm, SparseWeight, kernel_product, library_product

KERNEL_ROWS = (16, 64)
LIBRARY_ROWS = (256, 512, 1024, 2048, 4096, 8192, 16384)
# A search runs every algorithm several times. Past this, the best stays the best.
MOST_ROWS_SEARCHED = 4096
_MOST_ELEMENTS = 2**29
# The lead that sparse needs, for noise and for the sizes that were not timed.
_MARGIN, _MARGIN_US = 1.05, 2.0
_RUNS = 5
# About 1.5 ms, in which the host gets ahead of the GPU.
_DELAY_CYCLES = 3_000_000
_CACHE_BYTES = 2**27

logger = logging.getLogger("serrate")


class Cost(NamedTuple):
    gpu_us: float
    host_us: float

    def us(self, captured: bool) -> float:
        """A CUDA graph spares the host's time, which for cuSPARSELt is hundreds of microseconds."""
        return self.gpu_us if captured else max(self)


@dataclass(frozen=True)
class Span:
    first: int
    last: int
    # None for the kernel that takes few rows.
    algorithm: Algorithm | None
    # The (captured, aligned) cases in which sparse won, and its speed over dense on the GPU.
    wins: frozenset[tuple[bool, bool]]
    speed: float

    @property
    def uses_library(self) -> bool:
        return self.algorithm is not None


def product_of(
    plan: Linear, weight: SparseWeight, last: int, algorithm: Algorithm | None
) -> Matmul:
    if algorithm is None:
        return kernel_product(weight, last)
    return library_product(plan, weight, algorithm)


def cost_of(product: Matmul, operands: Sequence[torch.Tensor]) -> Cost:
    cache, runs = operands[0].new_empty(_CACHE_BYTES, dtype=torch.int8), []
    for _ in range(_RUNS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        gpu_sleep(_DELAY_CYCLES)
        # In a model, the other layers have pushed this one's weight out of the cache.
        cache.zero_()
        start.record()
        began = time.perf_counter()
        product(*operands)
        host = time.perf_counter() - began
        end.record()
        end.synchronize()
        runs.append((1e3 * start.elapsed_time(end), 1e6 * host))
    return Cost(*map(statistics.median, zip(*runs, strict=True)))


def _agree(sparse: Matmul, dense: Matmul, operands: Sequence[torch.Tensor]) -> bool:
    """Row by row, to a few roundings. Either may overwrite its residual."""
    found, wanted = (f(operands[0], *map(torch.clone, operands[1:])) for f in (sparse, dense))
    error, size = (x.norm(dim=1, dtype=torch.float32) for x in (found - wanted, wanted))
    return bool((error <= 2 * torch.finfo(wanted.dtype).eps * size).all())


def timed_span(
    plan: Linear,
    weight: SparseWeight,
    dense: Matmul,
    rows: tuple[int, int],
    algorithm: Algorithm | None,
    operands: Sequence[torch.Tensor],
) -> Span:
    (first, last), sparse, costs = rows, product_of(plan, weight, rows[1], algorithm), []
    # The third needs padding for cuSPARSELt.
    for count in (first, last) if algorithm is None else (first - 1 + ROW_MULTIPLE, last, last - 1):
        given = [operand[:count] for operand in operands]
        if not _agree(sparse, dense, given):
            logger.warning("a sparse product of %d rows is wrong, so the dense one is used", count)
            return Span(first, last, algorithm, frozenset(), 0.0)
        costs.append((cost_of(dense, given), cost_of(sparse, given)))
    wins = frozenset(
        (captured, aligned)
        for captured in (False, True)
        for aligned in (False, True)
        if all(
            ours.us(captured) * _MARGIN + _MARGIN_US <= theirs.us(captured)
            for theirs, ours in (costs[:2] if aligned else costs)
        )
    )
    return Span(first, last, algorithm, wins, costs[1][0].gpu_us / costs[1][1].gpu_us)


def timed_spans(plan: Linear, weight: SparseWeight, dense: Matmul) -> Iterator[Span]:
    """In order of rows. It ends early if cuSPARSELt is missing or memory runs out."""
    (width, depth), like = weight.dense.shape, weight.dense
    generator, algorithm = torch.Generator(like.device).manual_seed(0), None
    ends = [*KERNEL_ROWS, *(n for n in LIBRARY_ROWS if n * (width + depth) <= _MOST_ELEMENTS)]
    for before, last in zip((0, *ends), ends, strict=False):
        try:
            shapes = [(last, depth), *[(last, width)] * bool(plan.combine)]
            operands = [like.new_empty(shape).normal_(generator=generator) for shape in shapes]
            if KERNEL_ROWS[-1] < last <= MOST_ROWS_SEARCHED:
                algorithm = weight.searched(operands[0])
            yield timed_span(plan, weight, dense, (before + 1, last), algorithm, operands)
        except (RuntimeError, AttributeError) as error:
            reason = str(error).partition("\n")[0]
            logger.warning("2:4 layers stay dense past %d rows: %s", before, reason)
            return
