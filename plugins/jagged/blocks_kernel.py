"""Loads and stores blocks of one sequence's rows, for matmuls.

A tensor is seen as `[groups, rows, width]`. Whatever lies past the sequence or the width reads as
zero and is never written, so that a neighbour's NaN cannot enter a matmul. Hopper's copy engine
(TMA) clips in hardware; other GPUs, fp32 and unaligned tensors use masked pointers.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportGeneralTypeIssues=false, reportAttributeAccessIssue=false, reportReturnType=false

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from ..compat import triton_architecture, triton_interprets

INTERPRETED = tl.constexpr(triton_interprets())


@triton.jit
def _pointers(
    view, group, start, length, first, column, M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr
):
    base_ptr, group_stride, row_stride = view
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    base_ptr += tl.cast(group, tl.int64) * group_stride + column
    base_ptr += tl.cast(start + first, tl.int64) * row_stride
    inside = rows < length - first
    if WIDTH % N != 0:
        inside &= column + columns < WIDTH
    return base_ptr + (rows * row_stride + columns), inside


@triton.jit
def load_block(
    view,
    group,
    start,
    length,
    first,
    column,
    M: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
):
    """`[M, N]` from row `first` of the `length` rows at `start`, which are `WIDTH` wide."""
    if TMA:
        a, b, row = to_ragged_indices(start, length, first)
        return view.load([a, b, group, row, column]).reshape(M, N)
    else:
        pointers, inside = _pointers(view, group, start, length, first, column, M, N, WIDTH)
        return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_block(
    view,
    group,
    start,
    length,
    first,
    column,
    block,
    M: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
):
    if TMA:
        a, b, row = to_ragged_indices(start, length, first)
        block = block.to(view.dtype).reshape(1, 1, 1, M, N)
        view.store([a, b, group, row, column], block)
    else:
        pointers, inside = _pointers(view, group, start, length, first, column, M, N, WIDTH)
        tl.store(pointers, block.to(pointers.dtype.element_ty), mask=inside)


@cache
def architecture(device: torch.device) -> int:
    """The compute capability of `device`, the current one. The interpreter counts as Hopper."""
    return triton_architecture()


def block_size(size: int, most: int) -> int:
    """The power of two that covers `size`, between `tl.dot`'s least and `most`."""
    return min(most, max(16, 1 << (size - 1).bit_length()))


def with_dense_rows(tensor: torch.Tensor, row_axis: int) -> torch.Tensor:
    """`tensor` with adjacent columns, and with rows near enough for 32-bit offsets in a block."""
    near = tensor.stride(-1) == 1 and tensor.stride(row_axis) < 2**23
    return tensor if near else tensor.contiguous()


def one_group(tensor: torch.Tensor) -> torch.Tensor:
    """`[rows, width]` as `[1, rows, width]`."""
    tensor = with_dense_rows(tensor, 0)
    # The usual group stride follows the row count, and would compile a kernel for a new length.
    return tensor.as_strided((1, *tensor.shape), (16, tensor.stride(0), 1))


def can_use_tma(*tensors: torch.Tensor) -> bool:
    return architecture(tensors[0].device) == 90 and all(
        tensor.itemsize == 2
        and tensor.numel() > 0
        and tensor.data_ptr() % 16 == 0
        and tensor.shape[2] % 8 == 0
        and all(stride > 0 and stride % 8 == 0 for stride in tensor.stride()[:2])
        for tensor in tensors
    )


def block_view(tensor: torch.Tensor, rows: int, columns: int, tma: bool) -> Any:
    """The kernel argument that `load_block` and `store_block` take."""
    if tma:
        return create_ragged_descriptor(tensor, [1, rows, columns], ragged_dim=1)
    return (tensor, *tensor.stride()[:2])
