"""Copies rows between jagged and padded layouts.

A program owns a fixed tile of the output and looks up where each of its rows comes from. So every
row is written once, and the time depends on the rows, not on how they divide into sequences.
Rows of any type are copied as machine words. Widths and strides are counted in aligned accesses of
WORDS words, which lets the compiler vectorise without specialising on their values.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportGeneralTypeIssues=false, reportInvalidTypeForm=false

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from .offsets_kernel import find_sequence, launch_starts, wait_for_table
from .sequences import Side, sequence_count

# A tile has this many accesses. On an H200, 512 and 2048 (with 8 warps) were no faster.
_TILE = 1024
_WARPS = 4
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


_jit = triton.jit(
    do_not_specialize=[
        *("sequences", "rows", "left_rows", "right_rows", "width", "max_len", "prefix"),
        *("stride", "left_stride", "right_stride", "sequence_stride", "even_fill", "odd_fill"),
    ],
    do_not_specialize_on_alignment=["out_ptr", "left_ptr", "right_ptr", "values_ptr", "table_ptr"],
)


@triton.jit
def _tile(width, COLUMNS: tl.constexpr, WORDS: tl.constexpr):
    """This program's place among the tiles of rows, and its columns."""
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    first = (tl.program_id(0) % across).to(tl.int64) * (COLUMNS * WORDS)
    return (tl.program_id(0) // across).to(tl.int64), first + tl.arange(0, COLUMNS * WORDS)[None, :]


@triton.jit
def _copy(out_ptr, row, rows, source_ptr, found, fill, column, width, WORDS: tl.constexpr):
    """Output row `row[i]` gets the words at `source_ptr[i]`, or `fill` unless `found[i]`."""
    WORD: tl.constexpr = out_ptr.dtype.element_ty.primitive_bitwidth // 8
    inside = column < width * WORDS
    source_ptr = tl.multiple_of(source_ptr[:, None] + column, [WORD, WORD * WORDS])
    target_ptr = out_ptr + (row * (width * WORDS))[:, None]
    target_ptr = tl.multiple_of(target_ptr + column, [WORD, WORD * WORDS])
    words = tl.load(source_ptr, mask=found[:, None] & inside, other=fill, cache_modifier=".cg")
    tl.store(target_ptr, words, mask=(row < rows)[:, None] & inside)


@triton.jit
def _bounds(starts_ptr, sequence, found):
    start = tl.load(starts_ptr + sequence, mask=found, other=0)
    return start, tl.load(starts_ptr + sequence + 1, mask=found, other=0)


@_jit
def concat_kernel(
    table_ptr,
    out_ptr,
    left_ptr,
    right_ptr,
    sequences: tl.int64,
    rows: tl.int64,
    prefix: tl.int64,
    width: tl.int64,
    left_stride: tl.int64,
    right_stride: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    tile, column = _tile(width, COLUMNS, WORDS)
    row = tile * ROWS + tl.arange(0, ROWS)
    valid, lefts_ptr = wait_for_table(table_ptr, OVERLAP)
    rights_ptr = lefts_ptr + (sequences + 1)
    sequence = find_sequence(rights_ptr + (sequences + 1), sequences, row)
    found = valid & (sequence < sequences)
    left, left_end = _bounds(lefts_ptr, sequence, found)
    right, right_end = _bounds(rights_ptr, sequence, found)
    left_row = row - tl.minimum(right_end - right, prefix) - right
    right_row = row - tl.where(left_row < left, left, left_end)
    source_ptr = tl.where(
        (left_row >= left) & (left_row < left_end),
        left_ptr + left_row * (left_stride * WORDS),
        right_ptr + right_row * (right_stride * WORDS),
    )
    _copy(out_ptr, row, rows, source_ptr, found, 0, column, width, WORDS)


@_jit
def split_kernel(
    table_ptr,
    left_ptr,
    right_ptr,
    values_ptr,
    sequences: tl.int64,
    left_rows: tl.int64,
    right_rows: tl.int64,
    prefix: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    tile, column = _tile(width, COLUMNS, WORDS)
    left_tiles = tl.cdiv(left_rows, ROWS)
    is_left = tile < left_tiles
    row = tl.where(is_left, tile, tile - left_tiles) * ROWS + tl.arange(0, ROWS)
    valid, lefts_ptr = wait_for_table(table_ptr, OVERLAP)
    rights_ptr = lefts_ptr + (sequences + 1)
    sequence = find_sequence(tl.where(is_left, lefts_ptr, rights_ptr), sequences, row)
    found = valid & (sequence < sequences)
    left, left_end = _bounds(lefts_ptr, sequence, found)
    right, right_end = _bounds(rights_ptr, sequence, found)
    prefix_end = tl.minimum(right_end - right, prefix) + right
    others = tl.where(is_left, prefix_end, tl.where(row < prefix_end, left, left_end))
    source_ptr = values_ptr + (row + others) * (stride * WORDS)
    out_ptr, rows = tl.where(is_left, left_ptr, right_ptr), tl.where(is_left, left_rows, right_rows)
    _copy(out_ptr, row, rows, source_ptr, found, 0, column, width, WORDS)


@_jit
def pad_kernel(
    table_ptr,
    out_ptr,
    values_ptr,
    rows: tl.int64,
    max_len: tl.int64,
    even_fill: tl.int64,
    odd_fill: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    tile, column = _tile(width, COLUMNS, WORDS)
    row = tile * ROWS + tl.arange(0, ROWS)
    sequence = row // max_len
    valid, starts_ptr = wait_for_table(table_ptr, OVERLAP)
    start, end = _bounds(starts_ptr, sequence, row < rows)
    source = start + (row - sequence * max_len)
    # A complex128 takes two words.
    fill = tl.where(column % 2 == 0, even_fill, odd_fill).to(out_ptr.dtype.element_ty)
    source_ptr, found = values_ptr + source * (stride * WORDS), valid & (source < end)
    _copy(out_ptr, row, rows, source_ptr, found, fill, column, width, WORDS)


@_jit
def unpad_kernel(
    table_ptr,
    out_ptr,
    values_ptr,
    sequences: tl.int64,
    rows: tl.int64,
    max_len: tl.int64,
    width: tl.int64,
    sequence_stride: tl.int64,
    stride: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    tile, column = _tile(width, COLUMNS, WORDS)
    row = tile * ROWS + tl.arange(0, ROWS)
    valid, starts_ptr = wait_for_table(table_ptr, OVERLAP)
    sequence = find_sequence(starts_ptr, sequences, row)
    position = row - tl.load(starts_ptr + sequence)
    source_ptr = values_ptr + (sequence * sequence_stride + position * stride) * WORDS
    found = valid & (sequence < sequences) & (position < max_len)
    _copy(out_ptr, row, rows, source_ptr, found, 0, column, width, WORDS)


def with_whole_rows(tensor: torch.Tensor, leading: int = 1) -> torch.Tensor:
    """`tensor`, copied only if what lies past its `leading` axes is not contiguous."""
    if tensor.is_contiguous() or tensor[(slice(1),) * leading].is_contiguous():
        return tensor
    return tensor.contiguous()


def byte_stride(tensor: torch.Tensor, axis: int = 0) -> int:
    # The stride of an axis of one entry is arbitrary, and must not lower the alignment.
    return tensor.stride(axis) * tensor.itemsize if tensor.shape[axis] > 1 else 0


def alignment(tensors: Sequence[torch.Tensor], *byte_counts: int) -> int:
    """The widest access, up to 16 bytes, that suits these addresses, widths and strides."""
    return math.gcd(16, *byte_counts, *(tensor.data_ptr() for tensor in tensors))


def _as_words(tensors: Sequence[torch.Tensor], aligned: int) -> list[Any]:
    """Kernel arguments that point to words. One compiled kernel then serves every type."""
    return [triton.reinterpret(tensor, _WORDS[aligned]) for tensor in tensors]


def _launch(
    kernel: Any,
    tensors: Sequence[torch.Tensor],
    table: torch.Tensor,
    sizes: Sequence[int],
    byte_counts: Sequence[int],
    output_rows: Sequence[int],
    overlap: bool,
) -> None:
    """`byte_counts` is the width, then the strides."""
    aligned = alignment(tensors, *byte_counts)
    width, *strides = (count // aligned for count in byte_counts)
    columns = min(1 << (width - 1).bit_length(), _TILE)
    rows = _TILE // columns
    programs = sum(cdiv(count, rows) for count in output_rows) * cdiv(width, columns)
    launch_kernel(
        kernel,
        (programs, 1, 1),
        (table, *_as_words(tensors, aligned)),
        (*sizes, width, *strides),
        (rows, columns, 2 if aligned == 16 else 1, overlap),
        num_warps=_WARPS,
        launch_pdl=overlap,
    )


def _row_bytes(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize


def _launch_two_starts(
    table: torch.Tensor, sides: Sequence[Side], rows: Sequence[int]
) -> tuple[int, bool]:
    sequences = sequence_count(sides[0], sides[1], sum(rows))
    described = [(s.offsets, s.max_len, count) for s, count in zip(sides, rows, strict=True)]
    return sequences, launch_starts(table, sequences, described)


def launch_concat(
    out: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    table: torch.Tensor,
    sides: Sequence[Side],
    prefix: int,
) -> None:
    if out.numel() == 0:
        return
    left, right, rows = with_whole_rows(left), with_whole_rows(right), out.shape[0]
    sequences, overlap = _launch_two_starts(table, sides, (left.shape[0], right.shape[0]))
    sizes, counts = (sequences, rows, prefix), (_row_bytes(out), *map(byte_stride, (left, right)))
    _launch(concat_kernel, (out, left, right), table, sizes, counts, [rows], overlap)


def launch_split(
    left: torch.Tensor,
    right: torch.Tensor,
    values: torch.Tensor,
    table: torch.Tensor,
    sides: Sequence[Side],
    prefix: int,
) -> None:
    if values.numel() == 0:
        return
    values, rows = with_whole_rows(values), (left.shape[0], right.shape[0])
    sequences, overlap = _launch_two_starts(table, sides, rows)
    sizes, counts = (sequences, *rows, prefix), (_row_bytes(values), byte_stride(values))
    _launch(split_kernel, (left, right, values), table, sizes, counts, rows, overlap)


def launch_pad(
    out: torch.Tensor,
    values: torch.Tensor,
    offsets: torch.Tensor,
    table: torch.Tensor,
    fill: Sequence[int],
) -> None:
    """`fill` is 16 bytes of padding, as two int64."""
    if out.numel() == 0:
        return
    values, (sequences, max_len) = with_whole_rows(values), out.shape[:2]
    overlap = launch_starts(table, sequences, [(offsets, None, values.shape[0])])
    rows, counts = sequences * max_len, (_row_bytes(values), byte_stride(values))
    _launch(pad_kernel, (out, values), table, (rows, max_len, *fill), counts, [rows], overlap)


def launch_unpad(
    out: torch.Tensor, dense: torch.Tensor, offsets: torch.Tensor, table: torch.Tensor
) -> None:
    if out.numel() == 0:
        return
    dense, (sequences, max_len), rows = with_whole_rows(dense, 2), dense.shape[:2], out.shape[0]
    overlap = launch_starts(table, sequences, [(offsets, None, rows)])
    counts = (_row_bytes(out), byte_stride(dense), byte_stride(dense, 1))
    _launch(unpad_kernel, (out, dense), table, (sequences, rows, max_len), counts, [rows], overlap)
