"""Pools the bags of every feature in one launch, in fp32, with no atomics.

A program takes a tile of bags of one feature, and the narrower the table the more bags. Each row of
the tile walks one short bag. All rows share a long bag. The order of a bag's additions thus depends
on its own length alone.

The tables' addresses reach the device as arguments of a small first kernel. A copy from the host
could not be captured in a CUDA graph.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportGeneralTypeIssues=false, reportInvalidTypeForm=false
# pyright: reportAttributeAccessIssue=false, reportAssignmentType=false

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..launcher import FP_FUSION, cdiv, launch_kernel
from .move_kernel import alignment, byte_stride, with_whole_rows
from .offsets_kernel import find_sequence, launch_starts, wait_for_table
from .quantized_rows import BYTES

# A tile has 8 values for each thread, which is one 16-byte load of fp16.
# A tile takes as long as its longest bag, so one warp was 6 to 13% quicker than four on an H200.
_WARPS = 1
_TILE = tl.constexpr(256)
_NARROWEST, _WIDEST = 16, 256
# A thread has this many rows in flight, of a short bag and of a long one.
_UNROLL, _LONG_UNROLL = tl.constexpr(4), tl.constexpr(6)
# A bag of more rows than this is long.
_LONG = tl.constexpr(64)
# One launch describes this many features, which keeps its arguments under CUDA's 4 KiB.
_FEATURES = 32
# Triton compiles anew for each pattern of values in a tuple. As value * 16 + _MARK, all look alike.
_MARK = tl.constexpr(2**62)
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit(do_not_specialize=["first", "features"])
def describe_kernel(fields_ptr, first, features, words, FIELDS: tl.constexpr):
    for i in tl.static_range(len(words)):
        word_ptr = fields_ptr + i % FIELDS * features + first + i // FIELDS
        tl.store(word_ptr, (words[i] - _MARK) >> 4)


@triton.jit
def _floats_at(byte_ptr, known, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    """A scale or a bias of each row, at an address that ALIGNED divides."""
    SIZE: tl.constexpr = TYPE.primitive_bitwidth // 8
    if ALIGNED >= SIZE:
        return tl.load(byte_ptr.to(tl.pointer_type(TYPE)), mask=known, other=0)
    else:
        word = tl.zeros(known.shape, tl.uint32)
        for i in tl.static_range(SIZE):
            word |= tl.load(byte_ptr + i, mask=known, other=0).to(tl.uint32) << (8 * i)
        return word.to(tl.uint32 if SIZE == 4 else tl.uint16).to(TYPE, bitcast=True)


@triton.jit
def _read(
    table,
    index,
    known,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    FLOAT: tl.constexpr,
):
    """Starts the loads of one row for each index. `_values` is the first to wait for them."""
    address, _, stride, width, strip = table
    TYPE: tl.constexpr = FLOAT if BITS > 8 else tl.uint8
    SIZE: tl.constexpr = TYPE.primitive_bitwidth // 8
    PACKED: tl.constexpr = 2 if BITS == 4 else 1
    GROUP: tl.constexpr = ALIGNED // SIZE
    # Rounding changes nothing, but shows the compiler that it may vectorise.
    elements = width // (PACKED * GROUP) * GROUP
    column = strip * (COLUMNS // PACKED) + tl.arange(0, COLUMNS // PACKED)[None, :]
    row_ptr = (address + index * stride).to(tl.pointer_type(TYPE))
    value_ptr = tl.multiple_of(row_ptr[:, None] + column, [SIZE, ALIGNED])
    stored = tl.load(value_ptr, mask=known[:, None] & (column < elements), other=0)
    if BITS == 8 and ALIGNED == 8:
        pair = tl.load((row_ptr + elements).to(tl.pointer_type(tl.int64)), mask=known, other=0)
        scale, bias = pair.to(tl.int32), (pair >> 32).to(tl.int32)
        return stored, scale.to(tl.float32, bitcast=True), bias.to(tl.float32, bitcast=True)
    elif SIZE == 1:
        SCALE: tl.constexpr = tl.float16 if BITS == 4 else tl.float32
        scale = _floats_at(row_ptr + elements, known, SCALE, ALIGNED)
        return stored, scale, _floats_at(row_ptr + elements + 4 // PACKED, known, SCALE, ALIGNED)
    else:
        return (stored,)


@triton.jit
def _values(row, BITS: tl.constexpr):
    if len(row) == 1:
        return row[0].to(tl.float32)
    else:
        codes = row[0].to(tl.uint32)
        if BITS == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        # A code in the mantissa of 2^23 is converted by one addition, not by the slow I2F unit.
        codes = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        return codes * row[1].to(tl.float32)[:, None] + row[2].to(tl.float32)[:, None]


@triton.jit
def _add_up(
    table,
    indices_ptr,
    weights_ptr,
    first,
    count,
    most,
    STEP: tl.constexpr,
    UNROLL: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    FLOAT: tl.constexpr,
):
    """Row r of the tile sums every STEP-th of the `count[r]` ids from `first[r]` on."""
    sums = tl.zeros((_TILE // COLUMNS, COLUMNS), tl.float32)
    for done in range(0, most, UNROLL * STEP):
        at, left = first + done, count - done
        ids, rows, weights = (), (), ()
        for i in tl.static_range(UNROLL):
            ids += (tl.load(indices_ptr + at + i * STEP, mask=i * STEP < left, other=-1),)
        for i in tl.static_range(UNROLL):
            index = ids[i].to(tl.int64)
            known = index.to(tl.uint64) < table[1].to(tl.uint64)
            rows += (_read(table, index, known, BITS, COLUMNS, ALIGNED, FLOAT),)
            if weights_ptr is not None:
                weights += (tl.load(weights_ptr + at + i * STEP, mask=known, other=0),)
        for i in tl.static_range(UNROLL):
            if weights_ptr is None:
                sums += _values(rows[i], BITS)
            else:
                sums += _values(rows[i], BITS) * weights[i].to(tl.float32)[:, None]
    return sums


@triton.jit
def _pool(
    target,
    feature,
    bags,
    indices_ptr,
    weights_ptr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    FLOAT: tl.constexpr,
    OUT_GROUP: tl.constexpr,
):
    BAGS: tl.constexpr = _TILE // COLUMNS
    out_ptr, out_stride = target
    tile, address, entries, stride, width, is_mean = feature
    starts_ptr, batch, valid = bags
    strips = tl.cdiv(width, COLUMNS)
    first_bag, strip = (tile // strips).to(tl.int64) * BAGS, tile % strips
    table = address, entries, stride, width, strip
    column = strip * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width // OUT_GROUP * OUT_GROUP

    lane = tl.arange(0, BAGS)
    bag = first_bag + lane
    start = tl.load(starts_ptr + bag, mask=valid & (bag < batch), other=0)
    length = tl.load(starts_ptr + bag + 1, mask=valid & (bag < batch), other=0) - start
    # A long bag counts as one row too many, so one reduction answers both questions.
    capped = tl.minimum(length, _LONG + 1).to(tl.int32)
    short, most = capped <= _LONG, tl.max(capped)
    count = tl.where(short, capped, 0)
    steps = most
    if most > _LONG:
        steps = tl.max(count)
    sums = _add_up(
        table,
        indices_ptr,
        weights_ptr,
        start,
        count,
        steps,
        1,
        _UNROLL,
        BITS,
        COLUMNS,
        ALIGNED,
        FLOAT,
    )
    if is_mean:
        sums = tl.div_rn(sums, tl.maximum(count, 1).to(tl.float32)[:, None])
    mask = (short & (bag < batch))[:, None] & inside[None, :]
    tl.store(out_ptr + (bag * out_stride)[:, None] + column[None, :], sums, mask=mask)

    if most > _LONG:
        for one in range(first_bag, tl.minimum(first_bag + BAGS, batch)):
            begin = tl.load(starts_ptr + one)
            size = tl.load(starts_ptr + one + 1) - begin
            if size > _LONG:
                firsts, counts = begin + lane, size - lane
                parts = _add_up(
                    table,
                    indices_ptr,
                    weights_ptr,
                    firsts,
                    counts,
                    size,
                    BAGS,
                    _LONG_UNROLL,
                    BITS,
                    COLUMNS,
                    ALIGNED,
                    FLOAT,
                )
                total = tl.div_rn(tl.sum(parts, 0), tl.where(is_mean, size, 1).to(tl.float32))
                tl.store(out_ptr + one * out_stride + column, total, mask=inside)


@triton.jit(
    do_not_specialize=["features", "batch", "out_groups"],
    do_not_specialize_on_alignment=["starts_ptr", "fields_ptr", "indices_ptr", "weights_ptr"],
)
def table_batched_kernel(
    out_ptr,
    starts_ptr,
    fields_ptr,
    indices_ptr,
    weights_ptr,
    features: tl.int32,
    batch: tl.int64,
    out_groups: tl.int64,
    KINDS: tl.constexpr,
    FLOAT: tl.constexpr,
    OUT_GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    valid, starts_ptr = wait_for_table(starts_ptr, OVERLAP)
    program = tl.program_id(0)
    found = find_sequence(fields_ptr, features - 1, program)
    fields_ptr += found
    tile = program - tl.load(fields_ptr).to(tl.int32)
    address = tl.load(fields_ptr + features)
    entries = tl.load(fields_ptr + 2 * features)
    stride = tl.load(fields_ptr + 3 * features)
    width = tl.load(fields_ptr + 4 * features).to(tl.int32)
    is_mean = tl.load(fields_ptr + 5 * features) != 0
    first_column = tl.load(fields_ptr + 6 * features) // OUT_GROUP * OUT_GROUP
    kind = tl.load(fields_ptr + 7 * features)
    target = out_ptr + first_column, out_groups * OUT_GROUP
    feature = tile, address, entries, stride, width, is_mean
    bags = starts_ptr + found * batch, batch, valid
    for i in tl.static_range(len(KINDS)):
        if kind == i:
            _pool(
                target,
                feature,
                bags,
                indices_ptr,
                weights_ptr,
                KINDS[i][0],
                KINDS[i][1],
                KINDS[i][2],
                FLOAT,
                OUT_GROUP,
            )


def _kind(table: torch.Tensor, width: int, bits: int) -> tuple[int, int, int]:
    """What the kernel has a branch for: a value's bits, a tile's columns, a load's bytes."""
    columns = min(max(1 << (width - 1).bit_length(), _NARROWEST), _WIDEST)
    value_bits = bits if table.dtype in BYTES else 8 * table.itemsize
    # A thread's 8 values take `value_bits` bytes, so no load is wider.
    sizes = value_bits, width * value_bits // 8, byte_stride(table)
    return value_bits, columns, alignment([table], *sizes)


def _registers(kinds: Sequence[tuple[int, int, int]], weighted: bool) -> int | None:
    """Left to itself, ptxas saves registers by waiting for some rows before it asks for the rest.

    With these, sm_90 spills 8 bytes at most. Narrow loads need many more.
    """
    if any(aligned < min(bits, 16) for bits, _, aligned in kinds):
        return None
    return 64 + 16 * any(bits == 32 for bits, *_ in kinds) + 8 * weighted


def launch_table_batched(
    out: torch.Tensor,
    starts: torch.Tensor,
    fields: torch.Tensor,
    features: Sequence[tuple[torch.Tensor, int, str]],
    indices: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    bits: int,
) -> None:
    """A feature is its table, its width and its mode."""
    batch, count = out.shape[0], len(features)
    features = [(with_whole_rows(table), width, mode) for table, width, mode in features]
    kinds = [_kind(table, width, bits) for table, width, _ in features]
    branches, words, programs, column = tuple(sorted(set(kinds))), [], 0, 0
    for (table, width, mode), kind in zip(features, kinds, strict=True):
        words += [programs, table.data_ptr(), table.shape[0], byte_stride(table), width]
        words += [mode == "mean", column, branches.index(kind)]
        programs += cdiv(batch, _TILE.value // kind[1]) * cdiv(width, kind[1])
        column += width
    words, each = [word * 16 + _MARK.value for word in words], len(fields)
    for first in range(0, count, _FEATURES):
        some = tuple(words[first * each : (first + _FEATURES) * each])
        describe_kernel[(1,)](fields, first, count, some, each, num_warps=1, **FP_FUSION)
    overlap = launch_starts(starts, count * batch, [(offsets, None, indices.shape[0])], wide=True)
    group = math.gcd(8, *(width for _, width, _ in features))
    floats = next((table.dtype for table, *_ in features if table.dtype in _TYPES), torch.float32)
    weights = None if weights is None else weights.contiguous()
    launch_kernel(
        table_batched_kernel,
        (programs, 1, 1),
        (out, starts, fields, indices.contiguous(), weights),
        (count, batch, column // group),
        (branches, _TYPES[floats], group, overlap),
        num_warps=_WARPS,
        launch_pdl=overlap,
        maxnreg=_registers(branches, weights is not None),
    )
