"""Pools rows of a table by bag, in fp32, with no atomics.

A first pass pools each whole chunk of CHUNK rows, counted from its bag's start, so that a long bag
spreads over the GPU. Such a chunk holds exactly one row number that CHUNK divides, which names its
program and its slot. A second pass pools a bag's chunks and its other rows. The order of a bag's
additions thus depends on its length alone.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportGeneralTypeIssues=false, reportInvalidTypeForm=false

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from .move_kernel import alignment, byte_stride, with_whole_rows
from .offsets_kernel import find_sequence, launch_starts, wait_for_table

# A program makes `_COLUMNS` accesses across a row, and `_STEP` in one step. A step of 256 needs
# twice the registers: on an H200, 100,000 bags of up to 4 rows of 64 then take 111 us, not 80.
_COLUMNS = 32
_STEP = 128
_WARPS = 1

_jit = triton.jit(
    do_not_specialize=["sequences", "entries", "width", "stride", "index_stride", "weight_stride"],
    do_not_specialize_on_alignment=["starts_ptr", "indices_ptr", "weights_ptr"],
)


@triton.jit
def _columns(width, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    """This program's bag or chunk, and its columns."""
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    first = (tl.program_id(0) % across).to(tl.int64) * (COLUMNS * GROUP)
    return (tl.program_id(0) // across).to(tl.int64), first + tl.arange(0, COLUMNS * GROUP)


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _nothing(ROWS: tl.constexpr, COLUMNS: tl.constexpr, MODE: tl.constexpr):
    return tl.full((ROWS, COLUMNS), -float("inf") if MODE == "max" else 0.0, tl.float32)


@triton.jit
def _join(pooled, rows, present, MODE: tl.constexpr):
    if MODE == "max":
        pooled = tl.where(present[:, None], _maximum(pooled, rows), pooled)
    else:
        pooled += rows
    return pooled


@triton.jit
def _finish(pooled, MODE: tl.constexpr):
    return tl.reduce(pooled, 0, _maximum) if MODE == "max" else tl.sum(pooled, 0)


@triton.jit
def _gather(pooled, source, start, count, column, inside, GROUP: tl.constexpr, MODE: tl.constexpr):
    table_ptr, entries, stride, indices_ptr, index_stride, weights_ptr, weight_stride = source
    ROWS: tl.constexpr = pooled.shape[0]
    for first in range(0, count, ROWS):
        lane = first + tl.arange(0, ROWS)
        row, present = start + lane, lane < count
        if indices_ptr is None:
            index = tl.where(present, row, -1)
        else:
            index = tl.load(indices_ptr + row * index_stride, mask=present, other=-1).to(tl.int64)
        known = (index >= 0) & (index < entries)
        row_ptr = table_ptr + (index * (stride * GROUP))[:, None] + column[None, :]
        rows = tl.load(row_ptr, mask=known[:, None] & inside[None, :], other=0).to(tl.float32)
        if weights_ptr is not None:
            weight = tl.load(weights_ptr + row * weight_stride, mask=known, other=0)
            rows *= weight.to(tl.float32)[:, None]
        pooled = _join(pooled, rows, present, MODE)
    return pooled


@_jit
def chunks_kernel(
    chunks_ptr,
    starts_ptr,
    table_ptr,
    indices_ptr,
    weights_ptr,
    sequences: tl.int64,
    width: tl.int64,
    entries: tl.int64,
    stride: tl.int64,
    index_stride: tl.int64,
    weight_stride: tl.int64,
    MODE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    slot, column = _columns(width, COLUMNS, GROUP)
    inside = column < width * GROUP
    valid, starts_ptr = wait_for_table(starts_ptr, OVERLAP)
    bag = find_sequence(starts_ptr, sequences, slot * CHUNK)
    start = tl.load(starts_ptr + bag)
    end = tl.load(starts_ptr + bag + 1, mask=bag < sequences, other=0)
    start += (slot * CHUNK - start) // CHUNK * CHUNK
    if valid & (start + CHUNK <= end):
        source = table_ptr, entries, stride, indices_ptr, index_stride, weights_ptr, weight_stride
        pooled = _nothing(ROWS, COLUMNS * GROUP, MODE)
        pooled = _gather(pooled, source, start, CHUNK, column, inside, GROUP, MODE)
        tl.store(chunks_ptr + slot * (width * GROUP) + column, _finish(pooled, MODE), mask=inside)


@_jit
def bags_kernel(
    out_ptr,
    chunks_ptr,
    starts_ptr,
    table_ptr,
    indices_ptr,
    weights_ptr,
    sequences: tl.int64,
    width: tl.int64,
    entries: tl.int64,
    stride: tl.int64,
    index_stride: tl.int64,
    weight_stride: tl.int64,
    MODE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    bag, column = _columns(width, COLUMNS, GROUP)
    inside = column < width * GROUP
    valid, starts_ptr = wait_for_table(starts_ptr, OVERLAP)
    start = tl.load(starts_ptr + bag)
    length = tl.where(valid, tl.load(starts_ptr + bag + 1) - start, 0)
    chunks, rest = (length // CHUNK).to(tl.int32), (length % CHUNK).to(tl.int32)
    source = table_ptr, entries, stride, indices_ptr, index_stride, weights_ptr, weight_stride
    pooled = _nothing(ROWS, COLUMNS * GROUP, MODE)
    pooled = _gather(pooled, source, start + length - rest, rest, column, inside, GROUP, MODE)
    for first in range(0, chunks, ROWS):
        chunk = first + tl.arange(0, ROWS)
        row_ptr = chunks_ptr + ((tl.cdiv(start, CHUNK) + chunk) * (width * GROUP))[:, None]
        present = chunk < chunks
        rows = tl.load(row_ptr + column[None, :], mask=present[:, None] & inside[None, :], other=0)
        pooled = _join(pooled, rows, present, MODE)
    result = _finish(pooled, MODE)
    if MODE == "mean":
        result = tl.div_rn(result, tl.maximum(length, 1).to(tl.float32))
    tl.store(out_ptr + bag * (width * GROUP) + column, tl.where(length > 0, result, 0), mask=inside)


def launch_bags(
    out: torch.Tensor,
    starts: torch.Tensor,
    chunks: torch.Tensor,
    chunk_rows: int,
    table: torch.Tensor,
    indices: torch.Tensor | None,
    offsets: torch.Tensor,
    mode: str,
    weights: torch.Tensor | None,
) -> None:
    """Without `indices`, the bags divide the rows of the table itself."""
    if out.numel() == 0:
        return
    table, sequences = with_whole_rows(table), out.shape[0]
    row_bytes = table.shape[1] * table.itemsize
    aligned = alignment([], row_bytes, byte_stride(table))
    width = row_bytes // aligned
    columns = min(1 << (width - 1).bit_length(), _COLUMNS)
    across = cdiv(width, columns)
    divided = table if indices is None else indices
    overlap = launch_starts(starts, sequences, [(offsets, None, divided.shape[0])])
    tensors = (chunks, starts, table, indices, weights)
    numbers = (
        *(sequences, width, table.shape[0], byte_stride(table) // aligned),
        *(0 if vector is None else vector.stride(0) for vector in (indices, weights)),
    )
    rows, group = min(_STEP // columns, chunk_rows), aligned // table.itemsize
    constants = (mode, chunk_rows, rows, columns, group, overlap)
    for kernel, count, given in (
        (chunks_kernel, chunks.shape[0], tensors),
        (bags_kernel, sequences, (out, *tensors)),
    ):
        grid = (count * across, 1, 1)
        launch_kernel(kernel, grid, given, numbers, constants, num_warps=_WARPS, launch_pdl=overlap)
