"""Adds each row's position and time embeddings in one pass. A program owns a tile of the result."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportGeneralTypeIssues=false, reportInvalidTypeForm=false

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from .move_kernel import with_whole_rows
from .offsets_kernel import find_sequence, launch_starts, wait_for_table

# A thread makes two 16-byte loads of each fp16 tensor.
_TILE, _COLUMNS, _WARPS = 2048, 256, 4


@triton.jit(
    do_not_specialize=["sequences", "rows", "context", "last_position", "last_bucket"],
    do_not_specialize_on_alignment=["table_ptr", "timestamps_ptr", "targets_ptr"],
)
def encoder_kernel(
    out_ptr,
    table_ptr,
    x_ptr,
    position_ptr,
    time_ptr,
    timestamps_ptr,
    targets_ptr,
    sequences: tl.int64,
    rows: tl.int64,
    context: tl.int64,
    last_position: tl.int64,
    last_bucket: tl.int64,
    x_stride,
    position_stride,
    time_stride,
    alpha,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS_A_TARGET: tl.constexpr,
    LOG: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows)[:, None] & (column < WIDTH)
    # This is on its way while the offsets are searched.
    x = tl.load(x_ptr + row[:, None] * x_stride + column, mask=inside, other=0)
    valid, starts_ptr = wait_for_table(table_ptr, OVERLAP)
    sequence = find_sequence(starts_ptr, sequences, row)
    real = valid & (sequence < sequences)
    start = tl.load(starts_ptr + sequence, mask=real, other=0)
    end = tl.load(starts_ptr + sequence + 1, mask=real, other=0)
    history, place = end - start, row - start
    if targets_ptr is not None:
        targets = tl.load(targets_ptr + sequence, mask=real, other=0)
        history -= tl.minimum(tl.maximum(targets, 0), history) * ROWS_A_TARGET
    position = tl.minimum(tl.maximum(history - place, 0) + context, last_position)
    position = tl.where(place < context, place, position)

    latest = tl.load(timestamps_ptr + end - 1, mask=real, other=0).to(tl.int64)
    age = tl.maximum(latest - tl.load(timestamps_ptr + row, mask=real, other=0), 0)
    # Exact rounding, as whole squares of minutes lie on a bucket's edge.
    minutes = tl.div_rn(age.to(tl.float32), 60.0)
    scaled = tl.log(tl.maximum(minutes, 1.0)) if LOG else tl.sqrt_rn(minutes)
    bucket = tl.minimum(scaled.to(tl.int32), last_bucket)

    used = inside & real[:, None]
    added = tl.load(position_ptr + position[:, None] * position_stride + column, used, 0)
    timed = tl.load(time_ptr + bucket[:, None] * time_stride + column, used, 0)
    total = added.to(tl.float32) + timed.to(tl.float32) + alpha * x.to(tl.float32)
    tl.store(out_ptr + row[:, None] * WIDTH + column, tl.where(used, total, 0.0), mask=inside)


def launch_encoder(
    out: torch.Tensor,
    starts: torch.Tensor,
    x: torch.Tensor,
    offsets: torch.Tensor,
    timestamps: torch.Tensor,
    position_table: torch.Tensor,
    time_table: torch.Tensor,
    alpha: float,
    num_targets: torch.Tensor | None,
    context: int,
    interleave_targets: bool,
    time_bucket_fn: str,
    last_bucket: int,
) -> None:
    (rows, width), sequences = out.shape, offsets.shape[0] - 1
    floats = [with_whole_rows(t) for t in (x, position_table, time_table)]
    counts = [None if t is None else t.contiguous() for t in (timestamps, num_targets)]
    columns = min(1 << (width - 1).bit_length(), _COLUMNS)
    # No thread searches the offsets for more than one row.
    tile_rows = min(_TILE // columns, 32 * _WARPS)
    lasts = len(position_table) - 1, last_bucket
    options = 1 + interleave_targets, time_bucket_fn == "log"
    overlap = launch_starts(starts, sequences, [(offsets, None, rows)])
    launch_kernel(
        encoder_kernel,
        (cdiv(rows, tile_rows) * cdiv(width, columns), 1, 1),
        (out, starts, *floats, *counts),
        (sequences, rows, context, *lasts, *(t.stride(0) for t in floats), float(alpha)),
        (width, tile_rows, columns, *options, overlap),
        num_warps=_WARPS,
        launch_pdl=overlap,
    )
