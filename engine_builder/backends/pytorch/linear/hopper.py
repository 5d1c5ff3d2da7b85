"""Generated matmuls for Hopper: one with an epilogue, and one for few rows."""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from .....plugins.compat import FP_FUSION
from .....plugins.launcher import cdiv
from ....graph.conversions import TORCH_FROM_NUMPY
from ..fusion.codegen import can_overlap, kernel_from_lines, on_device, processors
from ..fusion.formulas import Formula
from ..fusion.nodes import INTERLEAVE, Linear
from .method import Candidate, Matmul

# Two programs fit on a multiprocessor, so one's epilogue overlaps the other's matmuls. On an H200
# a 16384 x 4096 x 768 gate takes 145 us, against 194 for cuBLAS and a row kernel.
_BLOCK_M, _BLOCK_N, _BLOCK_K, _WARPS, _STAGES, _RESIDENT = 128, 128, 64, 4, 3, 2
# A result passes through shared memory so many columns at a time, or two programs would not fit.
_STRIP = 64
# For few rows.
_SMALL_BLOCK_M = 64
_MOST_ROWS = 128
# A larger matrix is bound by memory, which cuBLAS reads as fast as anything.
_MOST_WEIGHTS = 2**22
_SHARED_BYTES = 200 * 1024


def epilogue_lines(formula: Formula | None, has_bias: bool) -> list[str]:
    """From the fp32 tile `total`, which starts at column `n` of `N`, to the tile `result`."""
    lines = []
    if has_bias:
        lines.append("columns = n + tl.arange(0, BLOCK_N)[None, :]")
        lines.append("total += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)")
    if formula is None:
        return [*lines, "result = total"]
    if len(formula.operands) == 1:
        lines.append("x0 = total")
    else:
        lines += [
            f"groups = total.reshape(BLOCK_M, BLOCK_N // {2 * INTERLEAVE}, 2, {INTERLEAVE})",
            "first, second = groups.permute(0, 1, 3, 2).split()",
            "x0, x1 = first.reshape(BLOCK_M, BLOCK_N // 2), second.reshape(BLOCK_M, BLOCK_N // 2)",
        ]
    return [*lines, *formula.lines, f"result = {formula.results[0][0]}"]


def _epilogue_kernel(formula: Formula, depth: int, has_bias: bool) -> Any:
    parts = len(formula.operands)
    loop = [
        "m = tile // tl.cdiv(N, BLOCK_N) * BLOCK_M",
        "n = tile % tl.cdiv(N, BLOCK_N) * BLOCK_N",
        "total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)",
        f"for k in range(0, {depth}, {_BLOCK_K}):",
        "    total = tl.dot(x.load([m, k]), weight.load([n, k]).T, total)",
        *epilogue_lines(formula, has_bias),
        f"store_in_strips(out, m, n // {parts}, result.to(out.dtype))",
    ]
    body = [
        "tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(N, BLOCK_N)",
        "for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):",
        *(f"    {line}" for line in loop),
    ]
    parameters = ["x", "weight", "bias", "out", *formula.scalar_names, "rows"]
    sizes = {"N": formula.width * parts, "BLOCK_M": _BLOCK_M, "BLOCK_N": _BLOCK_N}
    return kernel_from_lines("epilogue_matmul_kernel", parameters, sizes, body)


def epilogue_matmul(formula: Formula, weight: torch.Tensor, bias: torch.Tensor | None) -> Matmul:
    """Applies a formula, such as a GELU gate, before it stores. The weight's parts interleave."""
    (columns, depth), width, scalars = weight.shape, formula.width, formula.scalars
    kernel = _epilogue_kernel(formula, depth, bias is not None)
    dtype, device = TORCH_FROM_NUMPY[formula.results[0][1].dtype], weight.device
    described = TensorDescriptor.from_tensor(weight, [_BLOCK_N, _BLOCK_K])
    programs = _RESIDENT * processors(device)

    def matmul(x: torch.Tensor) -> torch.Tensor:
        rows = x.shape[0]
        out = torch.empty((rows, width), dtype=dtype, device=device)
        if not rows:
            return out
        # The copy engine takes only addresses and strides that are multiples of 16 bytes.
        if x.data_ptr() % 16 or x.stride(0) % 8 or x.stride(0) < depth or x.stride(1) != 1:
            x = torch.empty((rows, depth), dtype=x.dtype, device=device).copy_(x)
        with on_device(device):
            kernel[(min(programs, cdiv(rows, _BLOCK_M) * cdiv(columns, _BLOCK_N)),)](
                TensorDescriptor.from_tensor(x, [_BLOCK_M, _BLOCK_K]),
                described,
                bias,
                TensorDescriptor.from_tensor(out, [_BLOCK_M, _STRIP]),
                *scalars,
                rows,
                num_warps=_WARPS,
                num_stages=_STAGES,
                **FP_FUSION,
            )
        return out

    # Compiled now, so that the first long input does not wait.
    matmul(weight.new_zeros(1, depth))
    return matmul


def _small_kernel(
    plan: Linear, weight: torch.Tensor, has_bias: bool, block_n: int, block_k: int
) -> Any:
    (columns, depth), formula = weight.shape, plan.epilogue
    parts = len(plan.parts) if formula else 1
    within = ", k + steps < K, 0.0" if depth % block_k else ""
    body = [
        "n = tl.program_id(0) * BLOCK_N",
        "row = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]",
        f"steps = tl.arange(0, {block_k})[None, :]",
        "x_tile = x + tl.minimum(row, rows - 1) * K + steps",
        "weight_tile = weight + tl.minimum(n + tl.arange(0, BLOCK_N)[:, None], N - 1) * K + steps",
        f"column = n // {parts} + tl.arange(0, BLOCK_N // {parts})[None, :]",
        f"place, inside = row * (N // {parts}) + column, (row < rows) & (column < N // {parts})",
        "total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)",
    ]
    if can_overlap():
        count = 1 << (cdiv(block_n * depth, 64) - 1).bit_length()
        prefetch = f"prefetch(weight, n * K, tl.minimum(n + BLOCK_N, N) * K, {count})"
        body += ["gdc_launch_dependents()", prefetch, "gdc_wait()"]
    if plan.combine:
        body.append("addend = tl.load(residual + place, inside, 0.0)")
    body += [
        f"for k in range(0, K, {block_k}):",
        f"    left, right = tl.load(x_tile + k{within}), tl.load(weight_tile + k{within})",
        "    total = tl.dot(left, right.T, total)",
        *epilogue_lines(formula, has_bias),
        f"tl.store(out + place, result{' + addend' if plan.combine else ''}, inside)",
    ]
    scalars = formula.scalar_names if formula else []
    parameters = ["x", "weight", "bias", "residual", "out", *scalars, "rows"]
    sizes = {"N": columns, "K": depth, "BLOCK_M": _SMALL_BLOCK_M, "BLOCK_N": block_n}
    return kernel_from_lines("small_matmul_kernel", parameters, sizes, body)


def small_matmul(plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> Candidate | None:
    """For so few rows that latency takes the time. None if the weight is too large.

    Its tiles are narrow enough to give most multiprocessors one, and it starts while the kernel
    before it still runs. It takes only dense, aligned 16-bit inputs.
    """
    (columns, depth), device, formula = weight.shape, weight.device, plan.epilogue
    per_row = processors(device) // (_MOST_ROWS // _SMALL_BLOCK_M)
    block_n = next((size for size in (16, 32, 64) if columns <= size * per_row), None)
    if block_n is None or weight.element_size() != 2 or weight.numel() > _MOST_WEIGHTS or depth % 8:
        return None
    block_k = 64 if depth <= 64 else 128
    stages = min(_SHARED_BYTES // (2 * block_k * (_SMALL_BLOCK_M + block_n)), cdiv(depth, block_k))
    kernel, overlap = _small_kernel(plan, weight, bias is not None, block_n, block_k), can_overlap()
    width, scalars = (formula.width, formula.scalars) if formula else (columns, [])
    dtype = TORCH_FROM_NUMPY[formula.results[0][1].dtype] if formula else weight.dtype
    in_place = plan.in_place

    def matmul(*operands: torch.Tensor) -> torch.Tensor | None:
        rows = operands[0].shape[0]
        if not 0 < rows <= _MOST_ROWS or not all(map(_is_dense, operands)):
            return None
        x, residual = (*operands, None)[:2]
        out = operands[1] if in_place else torch.empty((rows, width), dtype=dtype, device=device)
        with on_device(device):
            kernel[cdiv(columns, block_n), cdiv(rows, _SMALL_BLOCK_M)](
                x,
                weight,
                bias,
                residual,
                out,
                *scalars,
                rows,
                num_stages=stages,
                launch_pdl=overlap,
                **FP_FUSION,
            )
        return out

    # Compiled now, so that the first short input does not wait.
    matmul(weight.new_zeros(1, depth), *[weight.new_zeros(1, columns)] * bool(plan.combine))
    return matmul


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
