"""Matmuls, convolutions and pooling."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....exact_arithmetic import exact_arithmetic
from ....graph.ir import Node
from .table import operator


def _in_fp32(function: Callable[..., Tensor], *operands: Any, **options: Any) -> Tensor:
    """Most CPUs have no narrow matmuls, and PyTorch's stand-ins are far slower than widening."""
    first = operands[0]
    if not first.is_cpu or first.element_size() > 2:
        return function(*operands, **options)
    wide = [item.float() if isinstance(item, Tensor) else item for item in operands]
    return function(*wide, **options).to(first.dtype)


operator("MatMul", floats_only=True)(lambda a, b: _in_fp32(torch.matmul, a, b))


@operator("Gemm", floats_only=True)
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.dim() > 1 else a, b.T if transB else b
    if a.dim() != 2:
        matmul = alpha * _in_fp32(torch.matmul, a, b)
        return matmul if c is None or not beta else matmul + beta * c
    if c is None:
        c, beta = a.new_empty(()), 0
    return _in_fp32(torch.addmm, c, a, b, alpha=alpha, beta=beta)


@operator("Einsum", floats_only=True)
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return _in_fp32(partial(torch.einsum, equation), *operands)


def _is_spatial(node: Node) -> bool:
    return len(node.inputs[0].shape or ()) in (3, 4, 5)


def _padding(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[list[int], list[int]]:
    """What goes before and after each spatial axis."""
    rank = len(kernel)
    if not auto_pad.startswith("SAME"):
        pads = pads or [0] * 2 * rank
        return list(pads[:rank]), list(pads[rank:])
    totals = [
        max((math.ceil(size / stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(
            x.shape[2:], kernel, strides, dilations, strict=True
        )
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return functional.pad(x, sides, value=value) if any(sides) else x


def _convolve(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    with exact_arithmetic(torch.backends.cudnn.conv):  # pyright: ignore
        return _in_fp32(function, *arguments)


@operator("Conv", floats_only=True, accepts=_is_spatial)
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = x.dim() - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = _padding(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if before != after:
        x, before = _padded(x, before, after), [0] * rank
    convolve = getattr(functional, f"conv{rank}d")
    return _convolve(convolve, x, weight, bias, strides, before, dilations, group)


@operator("ConvTranspose", floats_only=True, accepts=_is_spatial, choices={"auto_pad": ["NOTSET"]})
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = x.dim() - 2
    convolve, pads = getattr(functional, f"conv_transpose{rank}d"), pads or [0] * 2 * rank
    options = (strides or 1, 0, output_padding or 0, group, dilations or 1)
    whole = _convolve(convolve, x, weight, bias, *options)
    return _padded(whole, [-side for side in pads[:rank]], [-side for side in pads[rank:]])


def _pools_alike(node: Node) -> bool:
    """With `ceil_mode`, padding by hand would add a window that starts in the padding."""
    padded = any(node.attrs.get("pads", ())) or node.attrs.get("auto_pad", "NOTSET") != "NOTSET"
    return _is_spatial(node) and not (node.attrs.get("ceil_mode") and padded)


@operator("MaxPool", floats_only=True, accepts=_pools_alike)
def _max_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    # PyTorch pads without a copy, but only both sides alike, and by up to half the kernel.
    if before != after or 2 * max(before) > min(kernel_shape):
        x, before = _padded(x, before, after, -math.inf), [0] * rank
    pool = getattr(functional, f"max_pool{rank}d")
    return pool(x, kernel_shape, strides, before, dilations, bool(ceil_mode))


def _is_dilated(dilations: Sequence[int] | None) -> bool:
    return max(dilations or [1]) > 1


def _averages(node: Node) -> bool:
    return _pools_alike(node) or (_is_spatial(node) and _is_dilated(node.attrs.get("dilations")))


def _window_sums(
    x: Tensor,
    before: Sequence[int],
    sizes: Sequence[int],
    window: tuple[Sequence[int], Sequence[int], Sequence[int]],
    ceil_mode: int,
) -> Tensor:
    """`x` is padded, from `sizes`. PyTorch's pools have no dilation, so this is a convolution."""
    kernel, strides, dilations = window
    extra = []
    for axis, (width, stride, dilation) in enumerate(zip(*window, strict=True)):
        room = x.shape[2 + axis] - (width - 1) * dilation - 1
        last = math.ceil(room / stride) * stride
        # A window may hang over the end, but not start in the padding there.
        extra.append(last - room if ceil_mode and last < before[axis] + sizes[axis] else 0)
    convolve, ones = getattr(functional, f"conv{len(kernel)}d"), x.new_ones(x.shape[1], 1, *kernel)
    x = _padded(x, [0] * len(kernel), extra)
    return _convolve(convolve, x, ones, None, strides, 0, dilations, x.shape[1])


@operator("AveragePool", floats_only=True, accepts=_averages)
def _average_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    strides = strides or [1] * rank
    before, after = _padding(x, kernel_shape, strides, dilations or [1] * rank, pads, auto_pad)
    if dilations and _is_dilated(dilations):
        how = (before, x.shape[2:], (kernel_shape, strides, dilations), ceil_mode)
        sums = _window_sums(_padded(x, before, after), *how)
        if count_include_pad:
            return sums / math.prod(kernel_shape)
        return sums / _window_sums(_padded(torch.ones_like(x[:1, :1]), before, after), *how)

    def average(values: Tensor) -> Tensor:
        pool = getattr(functional, f"avg_pool{rank}d")
        padded = _padded(values, before, after)
        return _in_fp32(pool, padded, kernel_shape, strides, 0, bool(ceil_mode))

    if count_include_pad or not any(before + after):
        return average(x)
    return average(x) / average(torch.ones_like(x[:1, :1]))


operator("GlobalAveragePool")(lambda x: x.mean([*range(2, x.dim())], keepdim=True))
operator("GlobalMaxPool")(lambda x: x.amax([*range(2, x.dim())], keepdim=True))
