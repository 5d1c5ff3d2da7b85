"""A generated matrix product for so few rows that latency, not arithmetic, takes the time.

Its tiles are narrow enough to give most multiprocessors one, and it starts while the kernel before
it still runs.
"""

from typing import Any

import torch

from ....plugins.launcher import cdiv
from ...graph.dtypes import TORCH_FROM_NUMPY
from .epilogue_product import epilogue_lines
from .fused_nodes import Linear, Product
from .generated import can_overlap, kernel_from_lines, on_device, processors

_BLOCK_M = 64
_MOST_ROWS = 128
# A larger matrix is bound by memory, which cuBLAS reads as fast as anything.
_MOST_WEIGHTS = 2**22
_SHARED_BYTES = 200 * 1024


def _kernel(plan: Linear, weight: torch.Tensor, has_bias: bool, block_n: int, block_k: int) -> Any:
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
    sizes = {"N": columns, "K": depth, "BLOCK_M": _BLOCK_M, "BLOCK_N": block_n}
    return kernel_from_lines("small_product_kernel", parameters, sizes, body)


def with_small_product(
    plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None, otherwise: Product
) -> Product:
    """A product that leaves to `otherwise` all but short, dense, aligned 16-bit inputs."""
    (columns, depth), device, formula = weight.shape, weight.device, plan.epilogue
    per_row = processors(device) // (_MOST_ROWS // _BLOCK_M)
    block_n = next((size for size in (16, 32, 64) if columns <= size * per_row), None)
    if block_n is None or weight.element_size() != 2 or weight.numel() > _MOST_WEIGHTS or depth % 8:
        return otherwise
    block_k = 64 if depth <= 64 else 128
    stages = min(_SHARED_BYTES // (2 * block_k * (_BLOCK_M + block_n)), cdiv(depth, block_k))
    kernel, overlap = _kernel(plan, weight, bias is not None, block_n, block_k), can_overlap()
    width, scalars = (formula.width, formula.scalars) if formula else (columns, [])
    dtype = TORCH_FROM_NUMPY[formula.results[0][1].dtype] if formula else weight.dtype
    in_place = plan.in_place

    def product(*operands: torch.Tensor) -> torch.Tensor:
        rows = operands[0].shape[0]
        if not 0 < rows <= _MOST_ROWS or not all(map(_is_dense, operands)):
            return otherwise(*operands)
        x, residual = (*operands, None)[:2]
        out = operands[1] if in_place else torch.empty((rows, width), dtype=dtype, device=device)
        with on_device(device):
            kernel[cdiv(columns, block_n), cdiv(rows, _BLOCK_M)](
                x,
                weight,
                bias,
                residual,
                out,
                *scalars,
                rows,
                num_stages=stages,
                launch_pdl=overlap,
            )
        return out

    # Compiled now, so that the first short input does not wait.
    product(weight.new_zeros(1, depth), *[weight.new_zeros(1, columns)] * bool(plan.combine))
    return product


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
