"""The inverse of `concat_2D_jagged`."""

from collections.abc import Sequence
from typing import Any

import torch

from ..checks import check_at_least, check_rank
from ..compat import check_size
from ..op import Dim, Op, Spec
from .sequences import movable, surely
from .sides import (
    Side,
    both_sides,
    check_sides,
    joined_rows,
    needed_lengths,
    sequence_count,
    sides_scratch,
)

# Below, `rest` is the two lengths, the two offsets, the prefix and `total_len_left`.

_ASK_FOR_TOTAL = (
    "with two jagged sides, an export or a CUDA graph cannot read the left side's size from "
    "offsets_left; pass its number of rows as total_len_left, which may be a tensor's size"
)


def _settle(max_seq_len: int, values: Any, *rest: Any) -> list[Any]:
    (left, right), total = both_sides(*rest[:4]), rest[5]
    if total is None and left.offsets is not None and right.offsets is not None:
        total = _read_total(values, left.offsets, rest)
    return [max_seq_len, values, *needed_lengths(left, right), *rest[2:5], total]


def _read_total(values: torch.Tensor, offsets: torch.Tensor, rest: Sequence[Any]) -> Dim:
    exporting = torch.onnx.is_in_onnx_export()
    if exporting or (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise ValueError(f"split_2D_jagged: {_ASK_FOR_TOTAL}")
    SPLIT_2D_JAGGED.validate([0, values, *rest[:5], 0])
    # Garbage must not size an allocation. The op then finds that the offsets do not fit.
    total: Any = offsets[-1].long().clamp(0, values.shape[0]).item()
    check_size(total >= 0)
    check_size(total <= values.shape[0])
    return total


def _left_rows(rows: Dim, left: Side, right: Side, total_len_left: Dim | None) -> Dim:
    if left.offsets is None:
        return sequence_count(left, right, rows) * left.max_len
    if right.offsets is None:
        return rows - sequence_count(left, right, rows) * right.max_len
    if total_len_left is None:
        raise ValueError(_ASK_FOR_TOTAL)
    return total_len_left


def _check(max_seq_len: int, values: torch.Tensor, *rest: Any) -> None:
    check_rank("values", values, ["rows", "width"])
    check_at_least("n_prefix_to_right", rest[4], 0)
    sides, total, rows = both_sides(*rest[:4]), rest[5], values.shape[0]
    check_sides(*sides)
    sequences, dense = sequence_count(*sides, rows), [s for s in sides if s.offsets is None]
    needed = sequences * sum(side.max_len for side in dense)
    if surely(needed > rows) or (len(dense) == 2 and surely(needed != rows)):
        lengths = " and ".join(f"max_len_{side.name} = {side.max_len}" for side in dense)
        raise ValueError(
            f"values has {rows} rows but {sequences} sequences with {lengths} take {needed}"
        )
    left_rows = _left_rows(rows, *sides, total)
    if surely(left_rows < 0) or surely(left_rows > rows):
        raise ValueError(
            f"total_len_left is {total} but must be from 0 to the {rows} rows of values"
        )
    if total is not None and surely(total != left_rows):
        raise ValueError(
            f"total_len_left is {total} but the dense side makes it {left_rows}; leave it out"
        )


def _outputs(max_seq_len: int, values: Spec | torch.Tensor, *rest: Any) -> list[Spec]:
    rows, width = values.shape
    left_rows = _left_rows(rows, *both_sides(*rest[:4]), rest[5])
    return [Spec((count, width), values.dtype) for count in (left_rows, rows - left_rows)]


def _reference(max_seq_len: int, values: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    outputs = [values.new_zeros(spec.shape) for spec in _outputs(max_seq_len, values, *rest)]
    places = joined_rows(*both_sides(*rest[:4]), rest[4], values)
    for out, rows in zip(outputs, places, strict=True):
        movable(out)[: len(rows)] = movable(values).index_select(0, rows)
    return outputs


def _launch(
    outputs: Sequence[torch.Tensor],
    scratch: Sequence[torch.Tensor],
    max_seq_len: int,
    values: torch.Tensor,
    *rest: Any,
) -> None:
    from .move_kernel import launch_split

    launch_split(outputs[0], outputs[1], values, scratch[0], both_sides(*rest[:4]), rest[4])


def _backward(
    grads: Sequence[torch.Tensor], wanted: Any, max_seq_len: int, values: Spec, *rest: Any
) -> dict[str, torch.Tensor]:
    concat: Any = torch.ops.tensorrt_llm._concat_2D_jagged
    return {"values": concat(*grads, *rest[:5])}


SPLIT_2D_JAGGED = Op(
    name="split_2D_jagged",
    signature="(int max_seq_len, Tensor values, SymInt? max_len_left=None, "
    "SymInt? max_len_right=None, Tensor? offsets_left=None, Tensor? offsets_right=None, "
    "int n_prefix_to_right=0, SymInt? total_len_left=None) -> (Tensor, Tensor)",
    check=_check,
    outputs=_outputs,
    reference=_reference,
    launch=_launch,
    scratch=lambda _, values, *rest: sides_scratch(*both_sides(*rest[:4]), values.shape[0]),
    output_offsets={"offsets_left": 0, "offsets_right": 1},
    unused=("max_seq_len",),
    settle=_settle,
    backward=_backward,
    saved=("offsets_left", "offsets_right"),
)
