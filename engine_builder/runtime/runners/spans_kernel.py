"""Finds on the GPU what `spans_from_mask` finds on the host, so that packing need not wait."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportAssignmentType=false, reportGeneralTypeIssues=false
# pyright: reportAttributeAccessIssue=false

import torch
import triton
import triton.language as tl

from ....plugins.launcher import launch_kernel

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["length", "from_start"], do_not_specialize_on_alignment=["keep_ptr"])
def ends_kernel(ends_ptr, keep_ptr, length, from_start):
    row = tl.program_id(0).to(tl.int64)
    first, end = length, 0
    for base in range(0, length, BLOCK):
        column = base + tl.arange(0, BLOCK)
        kept = tl.load(keep_ptr + row * length + column, mask=column < length, other=0) != 0
        first = tl.minimum(first, tl.min(tl.where(kept, column, length)))
        end = tl.maximum(end, tl.max(tl.where(kept, column + 1, 0)))
    # A row with nothing kept gets its first token, so no batch is empty.
    first = tl.where((from_start != 0) | (end == 0), 0, first)
    tl.store(ends_ptr + 2 * row, first)
    tl.store(ends_ptr + 2 * row + 1, tl.maximum(end, 1) - first)


@triton.jit(do_not_specialize=["batch", "length", "sequences", "room"])
def places_kernel(places_ptr, offsets_ptr, ends_ptr, batch, length, sequences, room):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    start, total = 0, 0
    for base in range(0, batch, BLOCK):
        counts = tl.load(ends_ptr + 2 * (base + lanes) + 1, mask=base + lanes < batch, other=0)
        start += tl.sum(tl.where(base + lanes < row, counts, 0))
        total += tl.sum(counts)
    tl.store(offsets_ptr + row, start)
    if row == 0:
        for base in range(batch, sequences + 1, BLOCK):
            tl.store(offsets_ptr + base + lanes, total, mask=base + lanes <= sequences)
    first, count = tl.load(ends_ptr + 2 * row), tl.load(ends_ptr + 2 * row + 1)
    for base in range(0, length, BLOCK):
        column = base + lanes
        place = row.to(tl.int64) * length + column
        packed = start + column
        tl.store(places_ptr + packed, place + first, mask=(column < count) & (packed < room))
        tl.store(places_ptr + place, 0, mask=(column < length) & (place >= total) & (place < room))


def launch_spans(
    places: torch.Tensor,
    offsets: torch.Tensor,
    ends: torch.Tensor,
    keep: torch.Tensor,
    from_start: bool,
) -> None:
    """Fill `offsets`, with empty sequences after the batch, and `places`, with zeros after it.

    `keep` is contiguous and `places` is no longer. `ends` is int32 scratch, two for each row.
    """
    batch, length = keep.shape
    grid, sizes = (batch, 1, 1), (batch, length, offsets.shape[0] - 1, places.shape[0])
    launch_kernel(ends_kernel, grid, (ends, keep), (length, int(from_start)), ())
    launch_kernel(places_kernel, grid, (places, offsets, ends), sizes, ())
