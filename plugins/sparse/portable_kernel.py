"""Prunes, packs and unpacks along rows. A group of four 16-bit values is held in one uint64."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportInvalidTypeForm=false
# pyright: reportIndexIssue=false, reportGeneralTypeIssues=false, reportOperatorIssue=false

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from .groups import SLOTS, bits_of

# For each set of kept cells, two bits name the column in the first slot, or in the second.
_FIRSTS, _SECONDS = (
    tl.constexpr(sum(pair[slot] << 2 * kept for kept, pair in enumerate(SLOTS))) for slot in (0, 1)
)
# One program takes this many stretches of 32 columns.
_BLOCK = 64


@triton.jit
def zeroed(group, kept):
    """`kept` has a bit for each cell."""
    low, high = (kept & 3) * 0x8001 & 0x10001, (kept >> 2) * 0x8001 & 0x10001
    return group & ((high * 0xFFFF).to(tl.uint64) << 32 | (low * 0xFFFF).to(tl.uint64))


@triton.jit
def packed(group, kept):
    """The two values of a zeroed group as a uint32, and its nibble."""
    first = tl.full((), _FIRSTS, tl.uint32) >> 2 * kept & 3
    second = tl.full((), _SECONDS, tl.uint32) >> 2 * kept & 3
    low, high = (group >> 16 * first).to(tl.uint32), (group >> 16 * second).to(tl.uint32)
    return low & 0xFFFF | high << 16, first + 4 * second


@triton.jit
def expanded(pairs, words):
    """The groups [..., 8] of these uint32 pairs [..., 8] and words of nibbles [...]."""
    nibbles = tl.expand_dims(words, -1).to(tl.uint32) >> 4 * tl.arange(0, 8).to(tl.uint32)
    pairs = pairs.to(tl.uint32)
    first, second = (pairs & 0xFFFF).to(tl.uint64), (pairs >> 16).to(tl.uint64)
    return first << (nibbles << 4 & 48) | second << (nibbles << 2 & 48)


def aligned(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor's bytes as a flat one of `dtype`, copied only if not contiguous and aligned."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=dtype)
    if not tensor.is_contiguous() or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(-1).view(dtype)


@triton.jit(do_not_specialize=["count", "per_row", "columns", "row_stride", "column_stride"])
def prune_kernel(
    out_ptr, meta_ptr, weight_ptr, count: tl.int64, per_row: tl.int64, columns: tl.int64,
    row_stride: tl.int64, column_stride: tl.int64, MAGNITUDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With `meta_ptr`, the result is packed."""
    stretch = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists, groups = stretch < count, tl.arange(0, 8)[None, :]
    row, column = (stretch // per_row)[:, None], (stretch % per_row)[:, None] * 32 + 4 * groups
    cells = ()
    for i in tl.static_range(4):
        source = weight_ptr + row * row_stride + (column + i) * column_stride
        cells += (tl.load(source, exists[:, None] & (column + i < columns), 0),)
    group, kept = tl.zeros(column.shape, tl.uint64), tl.zeros(column.shape, tl.uint32)
    for i in tl.static_range(4):
        size, beaten = cells[i] & MAGNITUDE, tl.zeros(column.shape, tl.int32)
        for j in tl.static_range(4):
            beaten += cells[j] & MAGNITUDE >= size if j < i else cells[j] & MAGNITUDE > size
        if meta_ptr is None:
            inside = exists[:, None] & (column + i < columns)
            tl.store(
                out_ptr + row * columns + column + i, tl.where(beaten < 2, cells[i], 0), inside
            )
        else:
            group |= cells[i].to(tl.uint16).to(tl.uint64) << 16 * i
            kept |= ((beaten < 2) & (size != 0)).to(tl.uint32) << i
    if meta_ptr is not None:
        pairs, nibbles = packed(zeroed(group, kept), kept)
        tl.store(out_ptr + 8 * stretch[:, None] + groups, pairs, exists[:, None])
        tl.store(meta_ptr + stretch, tl.sum(nibbles << 4 * groups.to(tl.uint32), 1), exists)


@triton.jit(do_not_specialize=["count"])
def unpack_kernel(out_ptr, values_ptr, meta_ptr, count: tl.int64, BLOCK: tl.constexpr):
    stretch = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists, groups = stretch < count, 8 * stretch[:, None] + tl.arange(0, 8)[None, :]
    pairs, words = (
        tl.load(values_ptr + groups, exists[:, None]),
        tl.load(meta_ptr + stretch, exists),
    )
    tl.store(out_ptr + groups, expanded(pairs, words), exists[:, None])


def launch_prune(out: torch.Tensor, meta: torch.Tensor | None, weight: torch.Tensor) -> None:
    if not weight.numel():
        return
    bits, per_row = bits_of(weight), cdiv(weight.shape[1], 32)
    count = len(weight) * per_row
    launch_kernel(
        prune_kernel,
        (cdiv(count, _BLOCK), 1, 1),
        (out.view(bits.dtype if meta is None else torch.int32), meta, bits),
        (count, per_row, weight.shape[1], *weight.stride()),
        (torch.iinfo(bits.dtype).max, _BLOCK),
    )


def launch_unpack(out: torch.Tensor, values: torch.Tensor, meta: torch.Tensor) -> None:
    """With empty tensors it only compiles."""
    words = out.view(torch.int64) if out.numel() else out.new_empty(0, dtype=torch.int64)
    launch_kernel(
        unpack_kernel,
        (cdiv(meta.numel(), _BLOCK), 1, 1),
        (words, aligned(values, torch.int32), aligned(meta, torch.int32)),
        (meta.numel(),),
        (_BLOCK,),
    )
