"""The softmax of each column over a sequence's rows, in fp32.

One program takes some columns of one sequence, and reads them three times, mostly from the cache.
The programs after the last sequence's write the zeros of the spare rows.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportGeneralTypeIssues=false, reportInvalidTypeForm=false

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from .move_kernel import with_whole_rows
from .offsets_kernel import launch_starts, wait_for_table

# Scores are mostly one column of some hundred rows, which one warp takes in a step or two.
_TILE, _COLUMNS, _WARPS = 256, 16, 1
_SPARE_PROGRAMS = tl.constexpr(128)


@triton.jit
def _read(values_ptr, stride, first, end, inside, ROWS: tl.constexpr):
    row = first + tl.arange(0, ROWS)[:, None]
    scores = tl.load(values_ptr + row * stride, mask=(row < end) & inside, other=-float("inf"))
    return scores.to(tl.float32)


@triton.jit(
    do_not_specialize=["sequences", "rows", "width", "stride"],
    do_not_specialize_on_alignment=["out_ptr", "table_ptr", "values_ptr"],
)
def softmax_kernel(
    out_ptr,
    table_ptr,
    values_ptr,
    sequences: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    sequence = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, lanes = column < width, tl.arange(0, ROWS)[:, None]
    out_ptrs, values_ptrs = out_ptr + column, values_ptr + column
    valid, starts_ptr = wait_for_table(table_ptr, OVERLAP)
    start = tl.load(starts_ptr + tl.minimum(sequence, sequences), mask=valid, other=0)
    if sequence < sequences:
        end = tl.load(starts_ptr + sequence + 1, mask=valid, other=0)
        largest = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
        for first in range(start, end, ROWS):
            largest = tl.maximum(largest, _read(values_ptrs, stride, first, end, inside, ROWS))
        peak, powers = tl.max(largest, 0)[None, :], tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(start, end, ROWS):
            powers += tl.exp(_read(values_ptrs, stride, first, end, inside, ROWS) - peak)
        total = tl.sum(powers, 0)[None, :]
        for first in range(start, end, ROWS):
            weights = tl.exp(_read(values_ptrs, stride, first, end, inside, ROWS) - peak) / total
            tl.store(out_ptrs + (first + lanes) * width, weights, (first + lanes < end) & inside)
    else:
        for first in range(start + (sequence - sequences) * ROWS, rows, _SPARE_PROGRAMS * ROWS):
            tl.store(out_ptrs + (first + lanes) * width, 0.0, (first + lanes < rows) & inside)


def launch_softmax(
    out: torch.Tensor, starts: torch.Tensor, values: torch.Tensor, offsets: torch.Tensor
) -> None:
    values, (rows, width), sequences = with_whole_rows(values), out.shape, offsets.shape[0] - 1
    columns = min(1 << (width - 1).bit_length(), _COLUMNS)
    overlap = launch_starts(starts, sequences, [(offsets, None, rows)])
    launch_kernel(
        softmax_kernel,
        ((sequences + _SPARE_PROGRAMS.value) * cdiv(width, columns), 1, 1),
        (out, starts, values),
        (sequences, rows, width, values.stride(0)),
        (_TILE // columns, columns, overlap),
        num_warps=_WARPS,
        launch_pdl=overlap,
    )
