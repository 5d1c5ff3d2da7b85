"""Dense matmuls: cuBLAS or a generated kernel on a GPU, oneDNN on the CPU."""

import torch
from torch.nn import functional

from .....plugins.compat import onednn_has_bf16, onednn_linear, onednn_linear_binary, onednn_pack
from ..fusion.nodes import Linear, Target
from .method import Candidate, LinearMethod, Matmul

# The rows that oneDNN lays a weight out for. Its default suits one row, and made 2048 rows 1.7
# times slower on a Zen 5.
_TYPICAL_ROWS = 1024

DenseWeight = tuple[torch.Tensor, torch.Tensor | None]


class DenseMethod(LinearMethod[DenseWeight]):
    """Its last candidate takes any operands."""

    def __init__(self, target: Target | None) -> None:
        self._target = target

    def pack(self, plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> DenseWeight:
        packs = self._target == "cpu" and _can_pack(weight.dtype)
        return onednn_pack(weight, _TYPICAL_ROWS) if packs else weight, bias

    def candidates(self, plan: Linear, packed: DenseWeight, rival: Matmul) -> list[Candidate]:
        if self._target != "hopper":
            return [(_cpu_matmul if self._target == "cpu" else _cublas_matmul)(plan, *packed)]
        # Triton is needed on a GPU only.
        from .few_rows import small_matmuls
        from .hopper import epilogue_matmul

        formula = plan.epilogue
        large = epilogue_matmul(formula, *packed) if formula else _cublas_matmul(plan, *packed)
        return [*small_matmuls(plan, *packed), large]


def _cublas_matmul(plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> Matmul:
    matrix = weight.T
    if plan.in_place:
        return lambda x, residual: residual.addmm_(x, matrix)
    if plan.combine:
        return lambda x, residual: torch.addmm(residual, x, matrix)
    return lambda x: torch.mm(x, matrix) if bias is None else torch.addmm(bias, x, matrix)


def _can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_has_bf16())


def _cpu_matmul(plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> Matmul:
    (function, variant), combine = plan.activation or ("none", ""), plan.combine
    columns = weight.shape[0]

    def packed(x: torch.Tensor, *other: torch.Tensor) -> torch.Tensor:
        if not x.shape[0]:
            return x.new_empty((0, columns))
        if combine:
            return onednn_linear_binary(x, other[0], weight, bias, combine)
        if function == "relu":
            # oneDNN's own would turn a NaN into 0.
            return onednn_linear(x, weight, bias, "none", "").relu_()
        return onednn_linear(x, weight, bias, function, variant)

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
