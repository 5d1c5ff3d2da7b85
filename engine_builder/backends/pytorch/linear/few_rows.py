"""Generated matmuls for Hopper, for so few rows that latency takes the time.

Their tiles are narrow enough to give most multiprocessors one, and they fetch their weights while
the kernel before them still runs. They take only dense, aligned 16-bit inputs.
"""

from typing import Any, NamedTuple

import torch

from .....plugins.compat import FP_FUSION
from .....plugins.launcher import cdiv
from ....graph.conversions import TORCH_FROM_NUMPY
from ..fusion.codegen import can_overlap, kernel_from_lines, on_device, processors
from ..fusion.nodes import INTERLEAVE, Linear
from .hopper import epilogue_lines
from .method import Candidate

# A larger matrix is bound by memory, which cuBLAS reads as fast as anything.
_MOST_WEIGHTS = 2**23
_TILE_ROWS, _MOST_ROWS = 64, 128
# Every tile reads all of its rows, so cuBLAS is quicker on deeper ones.
_DEEPEST_TILE = 1024
_SHARED_BYTES = 200 * 1024
# A row alone takes an H200 a third to a half of a tile's time. Four such rows take longer than it.
_MOST_VECTORS = 2
# A row's weights stay in registers, and are read so many columns at a time.
_DEEPEST_VECTOR, _VECTOR_STEP = 4096, 256


class _Tiling(NamedTuple):
    most_rows: int
    block_m: int
    block_n: int
    # What may run before the last kernel has ended, and what then makes the tile `total`.
    early: list[str]
    late: list[str]
    options: dict[str, int]


def _vectors(plan: Linear, depth: int) -> _Tiling:
    """One row a program, without tensor cores."""
    block_n = 2 * INTERLEAVE if plan.epilogue else 8
    early = [
        f"steps = tl.arange(0, {_VECTOR_STEP})[None, :]",
        # Spread like the weights, the row needs no change of layout.
        "x_tile = x + row * K + steps + 0 * weight_rows",
    ]
    late = [f"products = tl.zeros((BLOCK_N, {_VECTOR_STEP}), tl.float32)"]
    for k in range(0, depth, _VECTOR_STEP):
        within = f", steps < {depth - k}, 0.0" if k + _VECTOR_STEP > depth else ""
        early.append(f"w{k} = tl.load(weight + weight_rows * K + steps + {k}{within})")
        late.append(f"products += w{k}.to(tl.float32) * tl.load(x_tile + {k}{within})")
    late.append("total = tl.sum(products, 1)[None, :]")
    warps = 8 if block_n * depth > 2**14 else 4
    return _Tiling(_MOST_VECTORS, 1, block_n, early, late, {"num_warps": warps})


def _tiles(plan: Linear, columns: int, depth: int, room: int) -> _Tiling | None:
    """`room` is the number of multiprocessors."""
    fitting = [size for size in (16, 32, 64) if columns * (_MOST_ROWS // _TILE_ROWS) <= size * room]
    # With more programs than that, it beats only the large kernel with an epilogue.
    if not fitting and not (plan.epilogue and columns <= 64 * room):
        return None
    block_n, block_k = min(fitting, default=64), 64 if depth <= 64 else 128
    early = [f"steps = tl.arange(0, {block_k})[None, :]"]
    if can_overlap():
        count = 1 << (cdiv(block_n * depth, 64) - 1).bit_length()
        early.append(f"prefetch(weight, n * K, tl.minimum(n + BLOCK_N, N) * K, {count})")
    within = "k + steps < K" if depth % block_k else "steps >= 0"
    late = [
        "total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)",
        f"for k in range(0, K, {block_k}):",
        # Rows past the end are masked, as many loads of the last one would wait for each other.
        f"    left = tl.load(x + row * K + steps + k, (row < rows) & ({within}), 0.0)",
        f"    right = tl.load(weight + weight_rows * K + steps + k, {within}, 0.0)",
        "    total = tl.dot(left, right.T, total)",
    ]
    stages = min(_SHARED_BYTES // (2 * block_k * (_TILE_ROWS + block_n)), cdiv(depth, block_k))
    return _Tiling(_MOST_ROWS, _TILE_ROWS, block_n, early, late, {"num_stages": stages})


def _kernel(plan: Linear, weight: torch.Tensor, has_bias: bool, tiling: _Tiling) -> Any:
    (columns, depth), formula, overlap = weight.shape, plan.epilogue, can_overlap()
    parts = len(plan.parts) if formula else 1
    body = [
        *["gdc_launch_dependents()"] * overlap,
        "n = tl.program_id(0) * BLOCK_N",
        "row = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]",
        "weight_rows = tl.minimum(n + tl.arange(0, BLOCK_N)[:, None], N - 1)",
        f"column = n // {parts} + tl.arange(0, BLOCK_N // {parts})[None, :]",
        f"place, inside = row * (N // {parts}) + column, (row < rows) & (column < N // {parts})",
        *tiling.early,
        *["gdc_wait()"] * overlap,
        *["addend = tl.load(residual + place, inside, 0.0)"] * bool(plan.combine),
        *tiling.late,
        *epilogue_lines(formula, has_bias),
        f"tl.store(out + place, result{' + addend' if plan.combine else ''}, inside)",
    ]
    scalars = formula.scalar_names if formula else []
    parameters = ["x", "weight", "bias", "residual", "out", *scalars, "rows"]
    sizes = {"N": columns, "K": depth, "BLOCK_M": tiling.block_m, "BLOCK_N": tiling.block_n}
    return kernel_from_lines("small_matmul_kernel", parameters, sizes, body)


def small_matmuls(plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> list[Candidate]:
    """For the fewest rows first. There are none if the weight is too large."""
    columns, depth = weight.shape
    if weight.element_size() != 2 or weight.numel() > _MOST_WEIGHTS or depth % 8:
        return []
    tilings = [
        _vectors(plan, depth) if depth <= _DEEPEST_VECTOR else None,
        _tiles(plan, columns, depth, processors(weight.device)) if depth <= _DEEPEST_TILE else None,
    ]
    return [_small_matmul(plan, weight, bias, tiling) for tiling in tilings if tiling]


def _small_matmul(
    plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None, tiling: _Tiling
) -> Candidate:
    (columns, depth), device, formula = weight.shape, weight.device, plan.epilogue
    kernel = _kernel(plan, weight, bias is not None, tiling)
    width, scalars = (formula.width, formula.scalars) if formula else (columns, [])
    dtype = TORCH_FROM_NUMPY[formula.results[0][1].dtype] if formula else weight.dtype
    in_place, options = plan.in_place, {"launch_pdl": can_overlap(), **tiling.options, **FP_FUSION}

    def matmul(*operands: torch.Tensor) -> torch.Tensor | None:
        rows = operands[0].shape[0]
        if not 0 < rows <= tiling.most_rows or not all(map(_is_dense, operands)):
            return None
        x, residual = (*operands, None)[:2]
        out = operands[1] if in_place else torch.empty((rows, width), dtype=dtype, device=device)
        grid = cdiv(columns, tiling.block_n), cdiv(rows, tiling.block_m)
        with on_device(device):
            kernel[grid](x, weight, bias, residual, out, *scalars, rows, **options)
        return out

    # Compiled now, so that the first short input does not wait.
    matmul(weight.new_zeros(1, depth), *[weight.new_zeros(1, columns)] * bool(plan.combine))
    return matmul


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
