"""The matmuls for an FP8 layer on a GPU. Each takes its input as codes and [rows, 1] scales.

They differ only in the order of their sums, so a layer may take any of them at any size.
"""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from .....plugins.compat import FP_FUSION, fp8_matmul
from .....plugins.launcher import cdiv
from ....errors import first_line
from ....graph.conversions import TORCH_FROM_NUMPY
from ....graph.quantized_weights import FP8, fp8_rows
from ..fusion.codegen import kernel_from_lines, on_device, processors
from ..fusion.nodes import INTERLEAVE, Linear, Target, target_of
from ..fusion.row_kernels import rows_run
from ..weights import Weights
from .fp8_kernel import BLOCK_ROWS, unify_scales_kernel
from .hopper import epilogue_lines
from .timing import cost_of

# It gives the result, or with a cast in its epilogue the result's codes and scales.
Fp8Matmul = Callable[[torch.Tensor, torch.Tensor], Any]
LIBRARY, WIDENED = "PyTorch's scaled matmul", "a slow matmul in fp32"

_BLOCK_M, _BLOCK_K, _STAGES = 128, 128, 3
# So many tiles of rows go through the weight together, as a large one does not fit in the cache.
_GROUP = 16
_MOST_TIMED_ELEMENTS = 2**29

logger = logging.getLogger("serrate")


class Tiling(NamedTuple):
    block_n: int
    warps: int
    # Programs on a multiprocessor. With two, one's epilogue overlaps the other's matmuls.
    resident: int


_TILINGS = (Tiling(256, 8, 1), Tiling(128, 4, 2))


class Fp8Weight:
    """[outputs, inputs] codes, with [outputs, 1] scales. `dtype` is that of the results."""

    def __init__(
        self, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, dtype: Any
    ) -> None:
        self.codes, self.scales, self.bias, self.dtype = codes, scales, bias, dtype

    @cached_property
    def parted(self) -> "Fp8Weight":
        """With the two interleaved matrices of a gate one after the other."""

        def apart(rows: torch.Tensor) -> torch.Tensor:
            return rows.unflatten(0, (-1, 2, INTERLEAVE)).transpose(0, 1).flatten(0, 2).contiguous()

        codes = apart(self.codes.view(torch.uint8)).view(FP8)
        bias = None if self.bias is None else apart(self.bias)
        return Fp8Weight(codes, apart(self.scales), bias, self.dtype)


def _library(weight: Fp8Weight, x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    both = (scales, weight.scales.view(1, -1))
    return fp8_matmul(x.view(FP8), weight.codes.T, both, weight.bias, weight.dtype)


def _widened(weight: Fp8Weight, x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    total = (x.view(FP8).float() * scales) @ (weight.codes.float() * weight.scales).T
    return (total if weight.bias is None else total + weight.bias).to(weight.dtype)


def _then_epilogue(matmul: Callable[..., Any], plan: Linear, weight: Fp8Weight) -> Fp8Matmul:
    """`matmul`, and any epilogue as a row kernel."""
    if plan.epilogue is None:
        return partial(matmul, weight)
    parts, formula = len(plan.epilogue.operands), plan.cast.formula if plan.cast else plan.epilogue
    weight = weight.parted if parts == 2 else weight
    run = rows_run(formula, Weights(weight.codes.device), False)

    def both(x: torch.Tensor, scales: torch.Tensor) -> Any:
        results = run(*matmul(weight, x, scales).chunk(parts, 1))
        return results if plan.cast else results[0]

    return both


def _tiled_kernel(plan: Linear, weight: Fp8Weight, block_n: int) -> Any:
    (columns, depth), formula = weight.codes.shape, plan.epilogue
    parts, has_bias = len(formula.operands) if formula else 1, weight.bias is not None
    loop = [
        f"first = tile // ({_GROUP} * across) * {_GROUP}",
        f"group, place = tl.minimum(down - first, {_GROUP}), tile % ({_GROUP} * across)",
        "m, n = (first + place % group) * BLOCK_M, place // group * BLOCK_N",
        "total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)",
        f"for k in range(0, {depth}, {_BLOCK_K}):",
        "    total = tl.dot(x.load([m, k]), weight.load([n, k]).T, total)",
        "row, column = m + tl.arange(0, BLOCK_M)[:, None], n + tl.arange(0, BLOCK_N)[None, :]",
        # Loaded before `total` is read, so that the last dot hides the wait.
        "by_column = tl.load(weight_scales + column, column < N, 0.0)",
        *["shift = tl.load(bias + column, column < N, 0.0).to(tl.float32)"] * has_bias,
        "by_row = tl.load(x_scales + row, row < rows, 0.0)",
        "total = total * by_row * by_column" + " + shift" * has_bias,
        *epilogue_lines(formula, False),
        *_cast_lines(plan, parts, columns % block_n > 0),
        f"out.store([m, n // {parts}], result.to(out.dtype))",
    ]
    body = [
        "down, across = tl.cdiv(rows, BLOCK_M), tl.cdiv(N, BLOCK_N)",
        "for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):",
        *(f"    {line}" for line in loop),
    ]
    parameters = ["x", "x_scales", "weight", "weight_scales", "bias", "out", "out_scales", "fixed"]
    parameters += [*(formula.scalar_names if formula else ()), "rows"]
    sizes = {"N": columns, "BLOCK_M": _BLOCK_M, "BLOCK_N": block_n}
    return kernel_from_lines("fp8_matmul_kernel", parameters, sizes, body)


def _cast_lines(plan: Linear, parts: int, ragged: bool) -> list[str]:
    """A tile sees only a part of each row, so it takes a scale for that part.

    Those come in coarse steps, which FP8's range allows. Most rows then have one scale already,
    and `unify_scales_kernel` mends the others.
    """
    if plan.cast is None:
        return []
    if plan.cast.scale is not None:
        lines = ["scales = tl.zeros((BLOCK_M, 1), tl.float32) + fixed"]
        lines.append("tl.store(out_scales + row, scales, (row < rows) & (n == 0))")
    else:
        inside = f"n + tl.arange(0, BLOCK_N // {parts})[None, :] * {parts} < N"
        lines = [f"result = tl.where({inside}, result, 0.0)"] * ragged
        lines.append(f"scales = coarse_scales(fp8_scales(result, BLOCK_N // {parts}))")
        lines.append("tl.store(out_scales + n // BLOCK_N * rows + row, scales, row < rows)")
    return [*lines, "result = fp8_codes(result, scales)"]


def _tiled(tiling: Tiling, plan: Linear, weight: Fp8Weight) -> Fp8Matmul:
    """For Hopper. It applies the epilogue and the cast before it stores."""
    columns, device, formula, cast = (
        len(weight.codes),
        weight.codes.device,
        plan.epilogue,
        plan.cast,
    )
    width, scalars = (formula.width, formula.scalars) if formula else (columns, [])
    dtype = TORCH_FROM_NUMPY[formula.results[0][1].dtype] if formula else weight.dtype
    kernel, across = _tiled_kernel(plan, weight, tiling.block_n), cdiv(columns, tiling.block_n)
    described = TensorDescriptor.from_tensor(weight.codes, [tiling.block_n, _BLOCK_K])
    tile, programs = tiling.block_n * width // columns, tiling.resident * processors(device)
    by_tile, fixed = cast is not None and cast.scale is None, (cast and cast.scale) or 1.0

    def matmul(x: torch.Tensor, scales: torch.Tensor) -> Any:
        rows = len(x)
        out = torch.empty((rows, width), dtype=FP8 if cast else dtype, device=device)
        out_scales = scales.new_empty(rows, 1) if cast else None
        tile_scales = scales.new_empty(across, rows) if by_tile else out_scales
        with on_device(device):
            kernel[(min(programs, cdiv(rows, _BLOCK_M) * across),)](
                TensorDescriptor.from_tensor(x.view(FP8), [_BLOCK_M, _BLOCK_K]),
                scales,
                described,
                weight.scales,
                weight.bias,
                TensorDescriptor.from_tensor(out, [_BLOCK_M, tile]),
                tile_scales,
                fixed,
                *scalars,
                rows,
                num_warps=tiling.warps,
                num_stages=_STAGES,
                **FP_FUSION,
            )
            if by_tile:
                sizes: Any = (width, tile, 1 << (across - 1).bit_length())
                grid = (cdiv(rows, BLOCK_ROWS.value),)
                unify_scales_kernel[grid](out, out_scales, tile_scales, rows, *sizes, **FP_FUSION)
        return (out.view(torch.uint8), out_scales) if cast else out

    return matmul


def matmul_makers(target: Target | None) -> dict[str, Callable[[Linear, Fp8Weight], Fp8Matmul]]:
    """By their names in the report. The last needs nothing of the GPU."""
    tilings = _TILINGS if target == "hopper" else ()
    tiled = {f"tiles of {_BLOCK_M} x {t.block_n}": partial(_tiled, t) for t in tilings}
    library, widened = partial(_then_epilogue, _library), partial(_then_epilogue, _widened)
    return tiled | {LIBRARY: library, WIDENED: widened}


def drawn_rows(rows: int, depth: int, device: torch.device) -> torch.Tensor:
    return torch.randn(rows, depth, generator=torch.Generator(device).manual_seed(0), device=device)


def most_timed_rows(rows: int, depth: int, width: int) -> int:
    return min(rows, 1 << (_MOST_TIMED_ELEMENTS // (depth + width)).bit_length() - 1)


def speed_over_dense(
    rows: int, depth: int, width: int, casts_alone: bool, dtype: torch.dtype, device: torch.device
) -> float:
    """Of the fastest FP8 matmul over cuBLAS in `dtype`. With `casts_alone`, the cast counts too."""
    rows, plan, times = most_timed_rows(rows, depth, width), Linear([]), []
    x, matrix = (drawn_rows(count, depth, device).to(dtype) for count in (rows, width))
    operands, weight = fp8_rows(x), Fp8Weight(*fp8_rows(matrix), None, dtype)
    with on_device(device):
        for name, make in list(matmul_makers(target_of(device)).items())[:-1]:
            try:
                times.append(warm_us(make(plan, weight), *operands))
            # Triton's errors share no class.
            except Exception as error:
                logger.debug("FP8 by %s fails: %s", name, first_line(error))
        cast = warm_us(lambda x: x.to(FP8), x) if casts_alone else 0
        return warm_us(lambda x: x @ matrix.T, x) / (min(times, default=float("inf")) + cast)


def warm_us(function: Callable[..., Any], *operands: torch.Tensor) -> float:
    function(*operands)
    return cost_of(function, operands).gpu_us
