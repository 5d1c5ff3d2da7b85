"""HSTU's relative bias for one tile of scores, computed in the layout that the scores have.

A first kernel lays out everything in fp32 so that the attention's loop needs no clamp and no 64-bit
arithmetic. One buffer holds the time table and the position table with its ends repeated, both
halved as the silu wants them. The other holds each key's timestamp as the sum of two floats, which
keeps 48 bits.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false, reportGeneralTypeIssues=false
# pyright: reportInvalidTypeForm=false

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ..jagged.blocks_kernel import INTERPRETED
from ..launcher import cdiv, launch_kernel
from .hstu_bias import BUCKET_WIDTH, MARGIN, TIME_ENTRIES, RelativeBias

_TIME_ENTRIES, _MARGIN = tl.constexpr(TIME_ENTRIES), tl.constexpr(MARGIN)
_BUCKET_WIDTH = tl.constexpr(BUCKET_WIDTH)
_BUCKETS_PER_OCTAVE = tl.constexpr(math.log(2) / BUCKET_WIDTH)
_BLOCK = 1024
# Adding 2^23 and rounding down leaves the bucket in the low bits, with no slow conversion.
_TWO_TO_THE_23 = tl.constexpr(0x4B000000)
_LOOK_UP_BUCKET = tl.constexpr("""{
    .reg .f32 x; .reg .b32 bits; .reg .b64 address;
    lg2.approx.ftz.f32 x, $1;
    fma.rm.f32 x, x, $2, 0f4B000000;
    mov.b32 bits, x;
    mad.wide.u32 address, bits, 4, $3;
    ld.global.nc.f32 $0, [address];
}""")


@triton.jit
def _two_floats(times):
    high = times.to(tl.float32)
    return high, (times.to(tl.int64) - high.to(tl.int64)).to(tl.float32)


@triton.jit(
    do_not_specialize=["positions", "buckets", "rows"],
    do_not_specialize_on_alignment=["position_ptr", "time_ptr", "timestamps_ptr"],
)
def lay_out_kernel(
    out_ptr,
    pairs_ptr,
    position_ptr,
    time_ptr,
    timestamps_ptr,
    positions: tl.int64,
    buckets: tl.int64,
    rows: tl.int64,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    padded = positions + 2 * _MARGIN
    if position_ptr is not None:
        entry = tl.minimum(tl.maximum(index - _MARGIN, 0), positions - 1)
        values = tl.load(position_ptr + entry).to(tl.float32) * 0.5
        tl.store(out_ptr + _TIME_ENTRIES + index, values, mask=index < padded)
    if time_ptr is not None:
        weights = tl.load(time_ptr + tl.minimum(index, buckets - 1)).to(tl.float32) * 0.5
        tl.store(out_ptr + index, weights, mask=index < _TIME_ENTRIES)
        high, low = _two_floats(tl.load(timestamps_ptr + index, mask=index < rows, other=0))
        tl.store(pairs_ptr + 2 * index, high, mask=index < rows + _MARGIN)
        tl.store(pairs_ptr + 2 * index + 1, low, mask=index < rows + _MARGIN)


@triton.jit
def query_times(times_ptr, start, length, m0, M: tl.constexpr):
    row = m0 + tl.arange(0, M)
    return _two_floats(tl.load(times_ptr + start + row, mask=row < length, other=0))


@triton.jit
def position_bias(buffer_ptr, positions, m0, n0, M: tl.constexpr, N: tl.constexpr):
    tl.static_assert(2 * M <= _MARGIN and 2 * N <= _MARGIN)
    corner = n0 - m0 + positions // 2
    # A tile further out than this reads only the repeated end.
    corner = tl.minimum(tl.maximum(corner, -_MARGIN // 2), positions + _MARGIN // 2)
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    # In a tensor core's layout the second term is a constant, and equal ones share a load.
    entry_ptr = buffer_ptr + (_TIME_ENTRIES + _MARGIN + corner + (columns & 6) - (rows & ~8))
    entry_ptr += (columns & ~6) - (rows & 8)
    if INTERPRETED:
        return tl.load(entry_ptr)
    else:
        # `tl.load` would choose a layout of its own, and convert through shared memory.
        address = entry_ptr.to(tl.int64)
        return tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [address], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def time_bias(buffer_ptr, pairs_ptr, times, first_row, N: tl.constexpr, EXACT: tl.constexpr):
    # A mask would cost a tenth of the loop. Keys past the sequence are hidden later.
    pairs = tl.load(pairs_ptr.to(tl.pointer_type(tl.int64)) + first_row + tl.arange(0, N))
    high = pairs.to(tl.int32).to(tl.float32, bitcast=True)[None, :]
    low = (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True)[None, :]
    # This is still bucket 0, and no approximate logarithm of it is negative.
    gap = tl.maximum(tl.abs((times[0][:, None] - high) + (times[1][:, None] - low)), 1.125)
    if EXACT or INTERPRETED:
        return tl.load(buffer_ptr + tl.div_rn(tl.log(gap), _BUCKET_WIDTH).to(tl.int32))
    else:
        address = buffer_ptr.to(tl.int64) - 4 * _TWO_TO_THE_23
        operands = [gap, tl.full((), _BUCKETS_PER_OCTAVE, tl.float32), address]
        return tl.inline_asm_elementwise(
            _LOOK_UP_BUCKET, "=f,f,f,l", operands, tl.float32, is_pure=True, pack=1
        )


def lay_out_bias(
    buffer: torch.Tensor, pairs: torch.Tensor, bias: RelativeBias, rows: int
) -> list[Any]:
    """Fill both buffers, and return the attention kernel's arguments."""
    position, time, timestamps, queries = (None if x is None else x.contiguous() for x in bias)
    positions, buckets = (0 if table is None else len(table) for table in (position, time))
    entries = max(TIME_ENTRIES, positions + 2 * MARGIN, 0 if time is None else rows + MARGIN)
    tensors, numbers = (buffer, pairs, position, time, timestamps), (positions, buckets, rows)
    launch_kernel(lay_out_kernel, (cdiv(entries, _BLOCK), 1, 1), tensors, numbers, (_BLOCK,))
    return [buffer, pairs, timestamps if queries is None else queries, positions]
