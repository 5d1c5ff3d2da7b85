"""The two matmuls for a 2:4 weight on a GPU, timed against the dense one for each span of rows.

A sparse matmul counts only if it gives the dense one's answer and wins at both ends of the span.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import functional

from .....plugins.broadcast.broadcast_kernel import launch_broadcast
from .....plugins.compat import (
    cusparselt_compress,
    cusparselt_matmul,
    cusparselt_search,
    out_of_resources,
)
from .....plugins.sparse.linear import MOST_SPLITS
from .....plugins.sparse.linear_kernel import launch_matmul
from .....plugins.sparse.portable_kernel import launch_prune
from ..fusion.codegen import on_device
from ..fusion.nodes import Linear
from .method import Matmul
from .timing import cost_of

KERNEL_ROWS = (16, 64)
LIBRARY_ROWS = (256, 512, 1024, 2048, 4096, 8192, 16384)
# A search runs every algorithm several times. Past this, the best stays the best.
MOST_ROWS_SEARCHED = 4096
_MOST_ELEMENTS = 2**29
# The lead that sparse needs, for noise and for the sizes that were not timed.
_MARGIN, _MARGIN_US = 1.05, 2.0
# cuSPARSELt takes rows in multiples of 8, and Triton vectorises strides that are multiples of 16.
ROW_MULTIPLE = 16
# The number of one of cuSPARSELt's kernels.
Algorithm = int

logger = logging.getLogger("serrate")


class SparseWeight:
    """An [outputs, inputs] weight in the forms that are asked for. Each is 9/16 of its size."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.dense, self.bias = weight, bias

    @cached_property
    def packed(self) -> tuple[torch.Tensor, torch.Tensor]:
        (width, depth), weight = self.dense.shape, self.dense
        values, meta = (
            weight.new_empty(width, depth // 2),
            weight.new_empty(width, depth // 32, dtype=torch.int32),
        )
        with on_device(weight.device):
            launch_prune(values, meta, weight)
        return values, meta

    @cached_property
    def compressed(self) -> torch.Tensor:
        return cusparselt_compress(self.dense)

    def searched(self, x: torch.Tensor) -> Algorithm:
        """The search also proposes a split of K, which cuSPARSELt may then refuse to run."""
        # On a copy, so that what is checked afterwards is the form that every layer gets.
        return cusparselt_search(cusparselt_compress(self.dense), x.T, self.bias)


def kernel_matmul(weight: SparseWeight, most_rows: int) -> Matmul:
    """For few rows, where reading the weight takes the time."""
    (values, meta), bias = weight.packed, weight.bias

    def matmul(x: torch.Tensor, *residual: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), len(values))
        partials = x.new_empty(MOST_SPLITS, *out.shape, dtype=torch.float32)
        with on_device(x.device):
            launch_matmul(out, x, values, meta, bias, partials, most_rows)
        return out.add_(*residual) if residual else out

    return matmul


def library_matmul(plan: Linear, weight: SparseWeight, algorithm: Algorithm) -> Matmul:
    """cuSPARSELt, which is fast only with a column-major result."""
    compressed, bias, in_place = weight.compressed, weight.bias, plan.in_place
    column_major = plan.column_major

    def matmul(x: torch.Tensor, *residual: torch.Tensor) -> torch.Tensor:
        rows, spare = len(x), -len(x) % ROW_MULTIPLE
        x = (functional.pad(x, (0, 0, 0, spare)) if spare else x).contiguous()
        x = x.clone() if x.data_ptr() % 16 else x
        with on_device(x.device):
            result = cusparselt_matmul(compressed, x.T, bias, algorithm)
            return (
                result.T[:rows] if column_major else _turned(result.T[:rows], in_place, *residual)
            )

    return matmul


def _turned(result: torch.Tensor, in_place: bool, *residual: torch.Tensor) -> torch.Tensor:
    """The row-major result, plus any residual, in one pass."""
    reuses = in_place and residual[0].is_contiguous()
    out = residual[0] if reuses else result.new_empty(result.shape)
    launch_broadcast("add" if residual else "first", out, result, (*residual, result)[0])
    return out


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


def sparse_matmul(
    plan: Linear, weight: SparseWeight, last: int, algorithm: Algorithm | None
) -> Matmul:
    if algorithm is None:
        return kernel_matmul(weight, last)
    return library_matmul(plan, weight, algorithm)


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
    (first, last), sparse, costs = rows, sparse_matmul(plan, weight, rows[1], algorithm), []
    # The third needs padding for cuSPARSELt.
    for count in (first, last) if algorithm is None else (first - 1 + ROW_MULTIPLE, last, last - 1):
        given = [operand[:count] for operand in operands]
        if not _agree(sparse, dense, given):
            logger.warning("a sparse matmul of %d rows is wrong, so the dense one is used", count)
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
        except (RuntimeError, AttributeError, out_of_resources()) as error:
            reason = str(error).partition("\n")[0]
            logger.warning("2:4 layers stay dense past %d rows: %s", before, reason)
            return
