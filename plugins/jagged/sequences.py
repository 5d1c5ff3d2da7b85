"""What the ops on jagged tensors share on the host. This module does not import Triton."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..checks import INDICES, check_dtype
from ..op import Dim, Spec, dim_max

# Each entry in the table of tiles has this many int32 fields.
FIELDS = 5
# The coordinates of a TMA descriptor reach no further.
MAX_ROWS = 2**30
# No kernel that reads the table of tiles has a tile of fewer rows than this.
SMALLEST_BLOCK = 16


def surely(condition: Any) -> bool:
    """False for a condition on symbolic sizes, as testing it would specialise a trace on them."""
    return condition is True


def check_length(name: str, size: Dim) -> None:
    if surely(size < 0):
        raise ValueError(f"{name} is {size} but must be at least 0")


def starts_scratch(entries: Dim, sides: int = 1) -> Spec:
    """The table that `launch_starts` fills from offsets of this many entries."""
    return Spec((1 + entries * (2 * sides - 1),), torch.int64)


def row_places(offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row before `offsets[-1]`, its sequence and its position there."""
    offsets = offsets.long()
    sequence = torch.repeat_interleave(offsets.diff())
    return sequence, torch.arange(len(sequence), device=offsets.device) - offsets[sequence]


def movable(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in a type that PyTorch can assign by index."""
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return tensor.view(signed[tensor.dtype]) if tensor.dtype in signed else tensor


def rows_by_length(
    offsets: torch.Tensor, group_size: Callable[[int], int]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Sequence numbers `[G]` and their rows `[G, length]`, at most `group_size(length)` at a time.

    With these a CPU path loops over lengths and not over rows. Empty sequences are left out.
    """
    lengths, order = offsets.diff().sort(stable=True)
    distinct, counts = lengths.unique_consecutive(return_counts=True)
    for length, members in zip(distinct.tolist(), order.split(counts.tolist()), strict=True):
        if length:
            for group in members.split(max(1, group_size(length))):
                yield group, offsets[group, None] + torch.arange(length)


def table_spec(rows: int, offsets: Spec) -> Spec:
    """The table that `launch_tile_table` fills."""
    return Spec((1 + rows // SMALLEST_BLOCK + offsets.shape[0], FIELDS), torch.int32)


def check_rows(name: str, rows: Dim, limit: int = MAX_ROWS) -> None:
    if isinstance(rows, int) and rows > limit:
        raise ValueError(f"{name} has {rows} rows but the limit is {limit}; split the batch")


def check_one_for_each_row(name: str, tensor: torch.Tensor, rows: Dim) -> None:
    if tensor.dim() != 1 or surely(tensor.shape[0] != rows):
        raise ValueError(f"{name} has shape {list(tensor.shape)} but must be [{rows}], one a row")


def check_targets(num_targets: torch.Tensor | None, offsets: torch.Tensor) -> None:
    if num_targets is None:
        return
    check_dtype("num_targets", num_targets, INDICES)
    if num_targets.dim() != 1 or surely(num_targets.shape[0] != offsets.shape[0] - 1):
        raise ValueError(
            f"num_targets has shape {list(num_targets.shape)} but must be "
            f"[{offsets.shape[0] - 1}], one for each sequence of seq_offsets"
        )


def check_target_values(num_targets: torch.Tensor | None, offsets: torch.Tensor) -> None:
    if num_targets is None:
        return
    lengths, targets = offsets.diff().cpu(), num_targets.cpu()
    if len(wrong := ((targets < 0) | (targets > lengths)).nonzero()):
        at = int(wrong[0])
        raise ValueError(
            f"num_targets has {int(targets[at])} at index {at} but must be from 0 to that "
            f"sequence's length, {int(lengths[at])}; the length includes the targets"
        )


class Side(NamedTuple):
    """One side of a concat or split. It has offsets, or `max_len` rows in every sequence."""

    name: str
    # This is a tensor, a Spec or None.
    offsets: Any
    max_len: Dim


def sequence_count(left: Side, right: Side, rows: Dim) -> Dim:
    """`rows` counts the rows of both sides together."""
    for side in (left, right):
        if side.offsets is not None:
            return side.offsets.shape[0] - 1
    return rows // dim_max(left.max_len + right.max_len, 1)
