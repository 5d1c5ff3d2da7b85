"""Elementwise operators, reductions and normalisations."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .....plugins.lanes.scans import CUMSUM
from ....graph.conversions import TORCH_FROM_NUMPY, numpy_from_onnx
from .table import operator

# A smaller scan is not worth a kernel that must be compiled.
_WORTH_A_LANE_SCAN = 2**22
_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log
    Log1p Neg Reciprocal Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh"""
_BINARY = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
}

for _name in _UNARY.split():
    operator(_name)(partial(lambda function, x: function(x), getattr(torch, _name.lower())))
for _name, _function in _BINARY.items():
    operator(_name)(partial(lambda function, a, b: function(a, b), _function))

operator("Not")(lambda x: ~x)
operator("BitwiseNot")(lambda x: ~x)
operator("Sign")(lambda x: torch.where(x.isnan(), x, x.sign()))
operator("Where")(lambda condition, a, b: torch.where(condition, a, b))
operator("Max")(lambda *xs: reduce(torch.maximum, xs))
operator("Min")(lambda *xs: reduce(torch.minimum, xs))
operator("Sum")(lambda *xs: reduce(torch.add, xs))
operator("Mean")(lambda *xs: reduce(torch.add, xs) / len(xs))
operator("Mod")(lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b))
operator("Elu")(lambda x, alpha=1.0: functional.elu(x, alpha))
operator("Celu")(lambda x, alpha=1.0: functional.celu(x, alpha))
operator("Selu")(lambda x, alpha=1.67326319, gamma=1.05070102: gamma * functional.elu(x, alpha))
operator("Gelu")(lambda x, approximate="none": functional.gelu(x, approximate=approximate))
operator("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1))
operator("HardSwish")(lambda x: functional.hardswish(x))
operator("LeakyRelu")(lambda x, alpha=0.01: functional.leaky_relu(x, alpha))
operator("PRelu")(lambda x, slope: torch.where(x < 0, x * slope, x))
operator("Mish")(lambda x: functional.mish(x))
operator("Softplus")(lambda x: functional.softplus(x))
operator("Softsign")(lambda x: functional.softsign(x))
operator("Swish")(lambda x, alpha=1.0: x * torch.sigmoid(alpha * x))
# `saturate` and `round_mode` concern 8-bit floats, which never reach the table.
operator("CastLike")(lambda x, like, saturate=1, round_mode="up": x.to(like.dtype))


@operator("Cast")
def _cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(TORCH_FROM_NUMPY[numpy_from_onnx(to)])


@operator("Div")
def _div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cpu and a.dtype in (torch.int32, torch.int64) and (b == -1).any():
        # A CPU traps on the lowest integer divided by -1, which ends the process.
        sign = torch.ones_like(b).masked_fill_(b == -1, -1)
        return torch.div(a, b * sign, rounding_mode="trunc") * sign
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@operator("Pow")
def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.is_floating_point() and not base.is_floating_point():
        return torch.pow(base.double(), exponent.double()).to(base.dtype)
    return torch.pow(base, exponent).to(base.dtype)


@operator("Clip")
def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else torch.clamp(x, low, high)


@operator("IsInf")
def _is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def _extreme(largest: bool, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, keep) if largest else x.amin(axes, keep)
    # PyTorch refuses an empty set, for which ONNX gives the identity.
    if x.is_floating_point():
        low, high = -math.inf, math.inf
    elif x.dtype == torch.bool:
        low, high = False, True
    else:
        low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return x.new_full(x.sum(axes, keep).shape, low if largest else high)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return reduce(lambda y, axis: y.prod(axis, keep), sorted(axes, reverse=True), x)


def _real(x: Tensor) -> Tensor:
    return (
        x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x.double()
    )


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "Sum": lambda x, *how: x.sum(*how),
    "Mean": lambda x, *how: _real(x).mean(*how),
    "Max": partial(_extreme, True),
    "Min": partial(_extreme, False),
    "Prod": _product,
    "L1": lambda x, *how: x.abs().sum(*how),
    "L2": lambda x, *how: torch.linalg.vector_norm(_real(x), 2, *how),
    "SumSquare": lambda x, *how: x.square().sum(*how),
    "LogSum": lambda x, *how: _real(x).sum(*how).log(),
    "LogSumExp": lambda x, *how: _real(x).logsumexp(*how),
}


def _reduce(
    function: Callable[[Tensor, list[int], bool], Tensor],
    x: Tensor,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if not x.dim() or (noop_with_empty_axes and not axes):
        # No axis is reduced, but the elementwise part, such as a square, still applies.
        return function(x[None], [0], False).to(x.dtype)
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    return function(x, axes, bool(keepdims)).to(x.dtype)


for _name, _function in _REDUCTIONS.items():
    operator(f"Reduce{_name}", numbers=[1])(partial(_reduce, _function))


def _position(
    function: Any, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
    return function(x, axis, bool(keepdims))


operator("ArgMax")(partial(_position, torch.argmax))
operator("ArgMin")(partial(_position, torch.argmin))


@operator("CumSum", numbers=[1])
def _cumsum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    terms = x.flip(axis) if reverse else x
    # PyTorch is quick on a lone row, but on rows of 64 it takes twenty times as long.
    if x.is_cuda and x.numel() >= _WORTH_A_LANE_SCAN and 0 < axis % x.dim() == x.dim() - 1:
        (sums,) = CUMSUM.run([terms, None])
    else:
        sums = terms.cumsum(axis, dtype=x.dtype)
    if exclusive and x.numel():
        sums = sums.roll(1, axis)
        sums.select(axis, 0).zero_()
    return sums.flip(axis) if reverse else sums


@operator("TopK", numbers=[1], several_outputs=True)
def _top_k(
    x: Tensor, k: Sequence[int], axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    # ONNX gives a tie to the lower index, which `torch.topk` does not promise.
    ordered = x.sort(dim=axis, descending=bool(largest), stable=True)
    return [part.narrow(axis, 0, k[0]) for part in ordered]


def _softmax(function: Any, x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
    # PyTorch's narrow CPU kernels round their sums.
    wide = _real(x) if x.is_cpu else x
    if opset >= 13:
        return function(wide, -1 if axis is None else axis).to(x.dtype)
    return function(wide.flatten(1 if axis is None else axis), -1).reshape(x.shape).to(x.dtype)


operator("Softmax")(partial(_softmax, torch.softmax))
operator("LogSoftmax")(partial(_softmax, torch.log_softmax))


@operator("LayerNormalization", choices={"stash_type": [1]}, several_outputs=True)
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    *,
    outputs: int,
) -> list[Tensor]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        result = functional.layer_norm(x, shape, scale, bias, epsilon)
    else:
        result = functional.layer_norm(x, shape, eps=epsilon) * scale
        result = result if bias is None else result + bias
    if outputs == 1:
        return [result]
    axes = [*range(axis % x.dim(), x.dim())]
    variance, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
    return [result, mean, (variance + epsilon).rsqrt()]


@operator("RMSNormalization", choices={"stash_type": [1]})
def _rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale


@operator("BatchNormalization", choices={"training_mode": [0]})
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    statistics = (tensor.to(x.dtype) for tensor in (mean, variance, scale, bias))
    return functional.batch_norm(x, *statistics, eps=epsilon)  # pyright: ignore


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("LpNormalization", choices={"p": [1, 2]})
def _lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, True)
    return torch.where(norm == 0, 0, x / norm)
