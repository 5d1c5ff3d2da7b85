"""Runs a Linear node: with cuBLAS or a generated product on a GPU, with oneDNN on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from ...program import Run
from ..fusion.nodes import INTERLEAVE, Linear, Product, Projection, Target
from ..weights import view_of
from .sparse import SparseLinears

# The rows that oneDNN lays a weight out for. Its default suits one row, and made 2048 rows 1.7
# times slower on a Zen 5.
_TYPICAL_ROWS = 1024

_onednn: Any = torch.ops.mkldnn


class LinearSteps:
    """Lays out each set of weights once, however many layers share it."""

    def __init__(self, device: torch.device, target: Target | None) -> None:
        self._device, self._target = device, target
        self._stacked: dict[Any, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._sparse = SparseLinears()

    def run(self, plan: Linear) -> Run:
        product, depth = self._product(plan), plan.parts[0].depth
        widths = [plan.epilogue.width] if plan.epilogue else [part.width for part in plan.parts]
        sizes = (depth, sum(widths))

        def run(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
            lead = operands[0].shape[:-1]
            shapes = [(math.prod(lead), size) for size in sizes]
            # A wrong size raises here, and never reaches a kernel.
            pairs = zip(operands, shapes, strict=False)
            result = product(*(x if x.shape == shape else x.reshape(shape) for x, shape in pairs))
            result = result if len(lead) == 1 else result.view(*lead, sizes[1])
            return result.split_with_sizes(widths, -1) if len(widths) > 1 else [result]

        return run

    def _product(self, plan: Linear) -> Product:
        weight, bias = self._weights(plan.parts, INTERLEAVE if plan.epilogue else None)
        return self._sparse.product(plan, weight, bias, self._dense_product(plan, weight, bias))

    def _dense_product(
        self, plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Product:
        if self._target != "hopper":
            return (_cpu_product if self._target == "cpu" else _cublas_product)(plan, weight, bias)
        # Triton is needed on a GPU only.
        from .hopper import epilogue_product, with_small_product

        if plan.epilogue:
            large = epilogue_product(plan.epilogue, weight, bias)
        else:
            large = _cublas_product(plan, weight, bias)
        return with_small_product(plan, weight, bias, large)

    def _weights(
        self, parts: Sequence[Projection], group: int | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """[outputs, inputs] and [outputs]. With `group`, the parts take turns in so many rows."""
        key = (group, *((p.weight.name, p.transposed, p.bias and p.bias.name) for p in parts))
        if key not in self._stacked:
            matrices, biases = [], []
            for part in parts:
                matrix = view_of(part.weight.values).to(self._device)
                matrices.append(matrix if part.transposed else matrix.T)
                bias = view_of(part.bias.values) if part.bias else matrix.new_zeros(part.width)
                biases.append(bias.to(self._device).reshape(-1))
            weight = _stack(matrices, group)
            bias = _stack(biases, group) if any(p.bias is not None for p in parts) else None
            if self._target == "cpu" and _can_pack(weight.dtype):
                weight = _onednn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            self._stacked[key] = weight, bias
        return self._stacked[key]


def _stack(tensors: Sequence[torch.Tensor], group: int | None) -> torch.Tensor:
    if len(tensors) == 1:
        return tensors[0].contiguous()
    if group is None:
        return torch.cat(list(tensors)).contiguous()
    return torch.stack([t.unflatten(0, (-1, group)) for t in tensors], 1).flatten(0, 2).contiguous()


def _cublas_product(plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
    matrix = weight.T
    if plan.in_place:
        return lambda x, residual: residual.addmm_(x, matrix)
    if plan.combine:
        return lambda x, residual: torch.addmm(residual, x, matrix)
    return lambda x: torch.mm(x, matrix) if bias is None else torch.addmm(bias, x, matrix)


def _can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and _onednn._is_mkldnn_bf16_supported()
    )


def _cpu_product(plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
    (function, variant), combine = plan.activation or ("none", ""), plan.combine
    columns = weight.shape[0]

    def packed(x: torch.Tensor, *other: torch.Tensor) -> torch.Tensor:
        if not x.shape[0]:
            return x.new_empty((0, columns))
        if combine:
            return _onednn._linear_pointwise.binary(x, *other, weight, bias, combine)
        if function == "relu":
            # oneDNN's own would turn a NaN into 0.
            return _onednn._linear_pointwise(x, weight, bias, "none", [], "").relu_()
        return _onednn._linear_pointwise(x, weight, bias, function, [], variant)

    def widened(x: torch.Tensor, *other: torch.Tensor) -> torch.Tensor:
        result = functional.linear(
            x.float(), weight.float(), None if bias is None else bias.float()
        )
        if combine:
            result = result.add_(*other) if combine == "add" else result.mul_(*other)
        elif function != "none":
            result = functional.gelu(result, approximate=variant) if variant else result.relu_()
        return result.to(x.dtype)

    return packed if weight.is_mkldnn else widened
