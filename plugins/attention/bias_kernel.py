"""Writes a relative position bias: stored whole, or as the band that attention reads.

A row is one value left of the diagonal, a short varying stretch, and one value to the right. The
constant parts go out as aligned 16-byte stores, whatever the row length; only the stretch and the
row's ragged ends look buckets up.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportAssignmentType=false, reportGeneralTypeIssues=false, reportInvalidTypeForm=false

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from .t5_buckets import bucket_starts


@triton.jit
def _look_up(
    table_ptr,
    table_stride,
    relative,
    STARTS: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    MIRRORED: tl.constexpr,
):
    PER_SIDE: tl.constexpr = len(STARTS)
    distance = tl.abs(relative) if BIDIRECTIONAL or MIRRORED else tl.maximum(-relative, 0)
    distance = tl.minimum(distance, STARTS[PER_SIDE - 1]).to(tl.int32)
    bucket = tl.minimum(distance, PER_SIDE // 2)
    for index in tl.static_range(PER_SIDE // 2 + 1, PER_SIDE):
        bucket += (distance >= STARTS[index]).to(tl.int32)
    if BIDIRECTIONAL:
        bucket += tl.where(relative > 0, PER_SIDE, 0)
    return tl.load(table_ptr + bucket.to(tl.int64) * table_stride)


@triton.jit(do_not_specialize=["query_len", "key_len", "query_offset"])
def bias_kernel(
    out_ptr,
    table_ptr,
    table_head_stride,
    table_stride,
    query_len,
    key_len,
    query_offset: tl.int64,
    STARTS: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    MIRRORED: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    REACH: tl.constexpr = STARTS[len(STARTS) - 1]
    query, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    table_ptr += head * table_head_stride
    position = query + query_offset
    row_start = (head * query_len + query) * key_len

    # Columns [lead, lead + groups * GROUP) are whole aligned groups.
    lead = tl.minimum((GROUP - row_start % GROUP) % GROUP, key_len).to(tl.int32)
    groups = (key_len - lead) // GROUP
    body_ptr = out_ptr + (row_start + GROUP - 1) // GROUP * GROUP
    diagonal = position - lead
    near_first = tl.minimum(tl.maximum(diagonal - REACH + 1, 0) // GROUP, groups).to(tl.int32)
    near_end = tl.minimum(tl.cdiv(tl.maximum(diagonal + REACH, 0), GROUP), groups).to(tl.int32)

    far = tl.full((), REACH, tl.int64)
    left = _look_up(table_ptr, table_stride, -far, STARTS, BIDIRECTIONAL, MIRRORED)
    right = _look_up(table_ptr, table_stride, far, STARTS, BIDIRECTIONAL, MIRRORED)
    for first in range(0, groups, BLOCK // GROUP):
        group = first + tl.arange(0, BLOCK // GROUP)[:, None]
        tl.store(
            body_ptr + group * GROUP + tl.arange(0, GROUP)[None, :],
            tl.where(group < near_first, left, right),
            mask=(group < near_first) | ((group >= near_end) & (group < groups)),
        )

    # The other columns form one list: the lead, the varying stretch and the tail.
    near = (near_end - near_first) * GROUP
    rest = key_len - groups * GROUP + near
    for first in range(0, rest, 256):
        index = first + tl.arange(0, 256)
        skipped = tl.where(index < lead + near, near_first * GROUP, key_len - rest)
        column = index + tl.where(index < lead, 0, skipped)
        value = _look_up(
            table_ptr, table_stride, column - position, STARTS, BIDIRECTIONAL, MIRRORED
        )
        tl.store(out_ptr + row_start + column, value, mask=index < rest)


def launch_bias(
    out: torch.Tensor,
    table: torch.Tensor,
    is_bidirectional: bool,
    max_distance: int,
    query_offset: int = 0,
    mirrored: bool = False,
) -> None:
    """Fill the contiguous `out [heads, query_len, key_len]`."""
    heads, query_len, key_len = out.shape
    if out.numel() == 0:
        return
    starts = bucket_starts(table.shape[1], is_bidirectional, max_distance)
    launch_kernel(
        bias_kernel,
        (query_len, heads, 1),
        (out, table),
        (*table.stride(), query_len, key_len, query_offset),
        # On an H200, 12 x 4096 x 4096 in bf16 takes 92 us. At 4097 it takes 100, and a fill 122.
        (starts, is_bidirectional, mirrored, 16 // out.element_size(), 4096),
        num_warps=4,
    )


@triton.jit
def band_kernel(
    out_ptr,
    table_ptr,
    table_head_stride,
    table_stride,
    WIDTH: tl.constexpr,
    STARTS: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    table_ptr += head * table_head_stride
    value = _look_up(table_ptr, table_stride, column - WIDTH // 2, STARTS, BIDIRECTIONAL, False)
    tl.store(out_ptr + head * WIDTH + column, value.to(tl.float32), mask=column < WIDTH)


def launch_band(
    out: torch.Tensor, table: torch.Tensor, is_bidirectional: bool, max_distance: int
) -> None:
    """Fill the contiguous fp32 `out [heads, width]`, with distance 0 in the middle column."""
    heads, width = out.shape
    starts = bucket_starts(table.shape[1], is_bidirectional, max_distance)
    grid, constants = (heads, cdiv(width, 1024), 1), (width, starts, is_bidirectional)
    launch_kernel(band_kernel, grid, (out, table), table.stride(), constants, num_warps=16)
