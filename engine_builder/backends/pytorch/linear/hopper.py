"""A generated matmul for Hopper, which applies a formula before it stores."""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from .....plugins.compat import FP_FUSION
from .....plugins.launcher import cdiv
from ....graph.conversions import TORCH_FROM_NUMPY
from ..fusion.codegen import kernel_from_lines, on_device, processors
from ..fusion.formulas import Formula
from ..fusion.nodes import INTERLEAVE
from .method import Matmul

# Two programs fit on a multiprocessor, so one's epilogue overlaps the other's matmuls. On an H200
# a 16384 x 4096 x 768 gate takes 145 us, against 194 for cuBLAS and a row kernel.
_BLOCK_M, _BLOCK_N, _BLOCK_K, _WARPS, _STAGES, _RESIDENT = 128, 128, 64, 4, 3, 2
# A result passes through shared memory so many columns at a time, or two programs would not fit.
_STRIP = 64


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
