"""The two matmuls for a Linear whose weight is 2:4, on a GPU."""

from functools import cached_property

import torch
from torch.nn import functional

from .....plugins.broadcast.broadcast_kernel import launch_broadcast
from .....plugins.compat import cusparselt_compress, cusparselt_matmul, cusparselt_search
from .....plugins.sparse.linear import MOST_SPLITS
from .....plugins.sparse.linear_kernel import launch_matmul
from .....plugins.sparse.portable_kernel import launch_prune
from ..fusion.codegen import on_device
from ..fusion.nodes import Linear
from .method import Matmul

# cuSPARSELt takes rows in multiples of 8, and Triton vectorises strides that are multiples of 16.
ROW_MULTIPLE = 16
# The number of one of cuSPARSELt's kernels.
Algorithm = int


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
