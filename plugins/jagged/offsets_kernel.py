"""Computes offsets from lengths, checks them on the device, and searches them.

`starts_kernel` copies offsets of any type and stride into one int64 table for later kernels. Its
first word is 0 only if the offsets are valid, and the B + 1 starts follow. With two sides it holds
the left side's starts, the right side's, and their sums.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportInvalidTypeForm=false

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..launcher import launch_kernel

# Each program owns one byte of the first word, so nothing needs clearing and a reader loads once.
_PROGRAMS = tl.constexpr(8)
_BLOCK = 1024
_WARPS = 8
# The block and the warps for offsets that have an entry for every feature of every sample.
_WIDE = (8192, 32)


@triton.jit
def _side(offsets_ptr, stride, length, rows, index, sequences):
    """One side's starts at `index`, and which of them break a rule."""
    if offsets_ptr is None:
        here = index * length
        bad = index < 0
    else:
        here_ptr = offsets_ptr + index * stride
        here = tl.load(here_ptr, mask=index <= sequences, other=0).to(tl.int64)
        following = tl.load(here_ptr + stride, mask=index < sequences, other=0).to(tl.int64)
        following = tl.where(index < sequences, following, rows)
        bad = (index <= sequences) & ((here > following) | ((index == 0) & (here != 0)))
    return here, bad


@triton.jit(
    do_not_specialize=[
        *("sequences", "left_stride", "left_length", "left_rows"),
        *("right_stride", "right_length", "right_rows"),
    ],
    do_not_specialize_on_alignment=["table_ptr", "left_ptr", "right_ptr"],
)
def starts_kernel(
    table_ptr,
    left_ptr,
    right_ptr,
    sequences: tl.int64,
    left_stride: tl.int64,
    left_length: tl.int64,
    left_rows: tl.int64,
    right_stride: tl.int64,
    right_length: tl.int64,
    right_rows: tl.int64,
    SIDES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if OVERLAP:
        gdc_launch_dependents()
    program, entries = tl.program_id(0), sequences + 1
    faults = tl.zeros((BLOCK,), tl.int32)
    for first in range(program * BLOCK, entries, _PROGRAMS * BLOCK):
        index = first + tl.arange(0, BLOCK).to(tl.int64)
        left, bad = _side(left_ptr, left_stride, left_length, left_rows, index, sequences)
        starts_ptr = table_ptr + 1 + index
        if SIDES == 2:
            right, also = _side(right_ptr, right_stride, right_length, right_rows, index, sequences)
            tl.store(starts_ptr + entries, right, mask=index < entries)
            tl.store(starts_ptr + 2 * entries, left + right, mask=index < entries)
            bad |= also
        tl.store(starts_ptr, left, mask=index < entries)
        faults |= bad.to(tl.int32)
    tl.store(table_ptr.to(tl.pointer_type(tl.int8)) + program, tl.max(faults).to(tl.int8))


@cache
def _can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch_starts(
    table: torch.Tensor,
    sequences: int,
    sides: Sequence[tuple[torch.Tensor | None, int | None, int]],
    wide: bool = False,
) -> bool:
    """Fill `table`. A side is its offsets or None, its length if it has none, and its rows.

    Returns whether the next kernel may start early. It must begin with `wait_for_table`.
    """
    tensors: list[torch.Tensor | None] = [table]
    numbers = [sequences]
    for offsets, length, rows in (*sides, (None, 0, 0))[:2]:
        tensors.append(offsets)
        numbers += [0 if offsets is None else offsets.stride(0), length or 0, rows]
    overlap, grid = _can_overlap(table.device), (_PROGRAMS.value, 1, 1)
    block, warps = _WIDE if wide else (_BLOCK, _WARPS)
    constants = (len(sides), block, overlap)
    launch_kernel(starts_kernel, grid, tensors, numbers, constants, num_warps=warps)
    return overlap


@triton.jit
def wait_for_table(table_ptr, OVERLAP: tl.constexpr):
    """Whether the offsets are valid, and the first side's starts."""
    if OVERLAP:
        gdc_wait()
    return tl.load(table_ptr) == 0, table_ptr + 1


@triton.jit
def find_sequence(starts_ptr, sequences, row):
    """The last b in [0, sequences] with starts[b] <= row. Any starts keep it within that range."""
    found = tl.zeros(row.shape, tl.int32)
    span = (sequences + 1).to(tl.int32)
    while span > 1:
        half = span // 2
        found = tl.where(tl.load(starts_ptr + found + half) <= row, found + half, found)
        span -= half
    return found


# One kernel does both passes, so that the first large batch waits for no compile.
@triton.jit(
    do_not_specialize=["count", "stride", "totals_only"],
    do_not_specialize_on_alignment=["out_ptr", "lengths_ptr", "totals_ptr"],
)
def prefix_sum_kernel(
    out_ptr,
    lengths_ptr,
    totals_ptr,
    count: tl.int64,
    stride: tl.int64,
    totals_only,
    BLOCK: tl.constexpr,
):
    block, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    index = block.to(tl.int64) * BLOCK + lanes
    lengths = tl.load(lengths_ptr + index * stride, mask=index < count, other=0)
    if totals_only != 0:
        tl.store(totals_ptr + block, tl.sum(lengths))
    else:
        earlier = tl.zeros_like(lengths)
        for first in range(0, block, BLOCK):
            earlier += tl.load(totals_ptr + first + lanes, mask=first + lanes < block, other=0)
        offsets = tl.sum(earlier) + tl.cumsum(lengths, 0) - lengths
        tl.store(out_ptr + index, offsets, mask=index <= count)


def launch_prefix_sum(
    out: torch.Tensor, lengths: torch.Tensor, totals: torch.Tensor, block: int
) -> None:
    """`totals` has an entry for each block of `out`."""
    blocks = totals.shape[0]
    for totals_only in (1, 0) if blocks > 1 else (0,):
        tensors, numbers = (out, lengths, totals), (len(lengths), lengths.stride(0), totals_only)
        launch_kernel(prefix_sum_kernel, (blocks, 1, 1), tensors, numbers, (block,), num_warps=8)
