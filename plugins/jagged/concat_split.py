"""`concat_2D_jagged` and its inverse, `split_2D_jagged`.

A joined sequence is a prefix of the right side, then the left side, then the rest of the right.
In both ops `rest` is the two maximum lengths, the two offsets and the prefix's length. The split
adds `total_len_left`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..checks import check_at_least, check_dtype, check_offsets, check_rank
from ..compat import check_size
from ..op import Dim, Op, Spec, Tensors
from .sequences import (
    Side,
    check_length,
    movable,
    row_places,
    sequence_count,
    starts_scratch,
    surely,
)

_ASK_FOR_TOTAL = (
    "with two jagged sides, an export or a CUDA graph cannot read the left side's size from "
    "offsets_left; pass its number of rows as total_len_left, which may be a tensor's size"
)


def _sides(
    max_len_left: Dim, max_len_right: Dim, offsets_left: Any, offsets_right: Any
) -> tuple[Side, Side]:
    return Side("left", offsets_left, max_len_left), Side("right", offsets_right, max_len_right)


def _needed_lengths(left: Side, right: Side) -> list[Dim | None]:
    """Each `max_len`, or None where it means nothing and would only tie an export to its source."""
    return [side.max_len if side.offsets is None else None for side in (left, right)]


def _check_sides(left: Side, right: Side) -> None:
    for name, offsets, max_len in (left, right):
        if offsets is not None:
            check_offsets(f"offsets_{name}", offsets)
        elif max_len is None:
            raise ValueError(f"the {name} side needs offsets_{name}, or max_len_{name} if dense")
        else:
            check_length(f"max_len_{name}", max_len)
    if left.offsets is not None and right.offsets is not None:
        entries = left.offsets.shape[0], right.offsets.shape[0]
        if surely(entries[0] != entries[1]):
            raise ValueError(
                f"offsets_right has {entries[1]} entries but must have as many as offsets_left, "
                f"{entries[0]}"
            )


def _sides_scratch(left: Side, right: Side, rows: Dim) -> list[Spec]:
    # With two dense sides the count falls as a length grows, and scratch may not.
    dense = left.offsets is None and right.offsets is None
    return [starts_scratch((rows if dense else sequence_count(left, right, rows)) + 1, sides=2)]


def _joined_rows(
    left: Side, right: Side, prefix: int, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Where in the joined `values` each row of the left side lies, and each row of the right."""
    steps = torch.arange(sequence_count(left, right, len(values)) + 1, device=values.device)
    lefts, rights = (
        steps * side.max_len if side.offsets is None else side.offsets.long()
        for side in (left, right)
    )
    starts = lefts + rights
    sequence, position = row_places(lefts)
    of_left = (starts[:-1] + rights.diff().clamp(max=prefix))[sequence] + position
    sequence, position = row_places(rights)
    return of_left, starts[sequence] + position + lefts.diff()[sequence] * (position >= prefix)


def _concat_settle(values_left: Any, values_right: Any, *rest: Any) -> list[Any]:
    return [values_left, values_right, *_needed_lengths(*_sides(*rest[:4])), *rest[2:]]


def _concat_check(values_left: torch.Tensor, values_right: torch.Tensor, *rest: Any) -> None:
    check_rank("values_left", values_left, ["rows", "width"])
    check_rank("values_right", values_right, ["rows", "width"])
    check_dtype("values_right", values_right, [values_left.dtype])
    if values_right.shape[1] != values_left.shape[1]:
        raise ValueError(
            f"values_right has width {values_right.shape[1]} but must have that of values_left, "
            f"{values_left.shape[1]}"
        )
    check_at_least("n_prefix_from_right", rest[4], 0)
    sides, rows = _sides(*rest[:4]), (values_left.shape[0], values_right.shape[0])
    _check_sides(*sides)
    sequences = sequence_count(*sides, rows[0] + rows[1])
    for (name, offsets, max_len), count in zip(sides, rows, strict=True):
        if offsets is None and surely(count != sequences * max_len):
            raise ValueError(
                f"values_{name} has {count} rows but must have max_len_{name} = {max_len} for each "
                f"of {sequences} sequences; give offsets_{name} if their lengths differ"
            )


def _concat_outputs(values_left: Any, values_right: Any, *_: Any) -> list[Spec]:
    rows = values_left.shape[0] + values_right.shape[0]
    return [Spec((rows, values_left.shape[1]), values_left.dtype)]


def _concat_reference(
    values_left: torch.Tensor, values_right: torch.Tensor, *rest: Any
) -> list[torch.Tensor]:
    out = values_left.new_zeros(_concat_outputs(values_left, values_right)[0].shape)
    places = _joined_rows(*_sides(*rest[:4]), rest[4], out)
    for values, rows in zip((values_left, values_right), places, strict=True):
        movable(out)[rows] = movable(values)[: len(rows)]
    return [out]


def _concat_scratch(values_left: Spec, values_right: Spec, *rest: Any) -> list[Spec]:
    return _sides_scratch(*_sides(*rest[:4]), values_left.shape[0] + values_right.shape[0])


def _concat_launch(
    outputs: Tensors,
    scratch: Tensors,
    values_left: torch.Tensor,
    values_right: torch.Tensor,
    *rest: Any,
) -> None:
    from .move_kernel import launch_concat

    launch_concat(outputs[0], values_left, values_right, scratch[0], _sides(*rest[:4]), rest[4])


def _concat_backward(
    grads: Tensors, wanted: Any, values_left: Spec, values_right: Spec, *rest: Any
) -> dict[str, torch.Tensor]:
    split: Any = torch.ops.tensorrt_llm._split_2D_jagged
    left, right = split(0, grads[0], *rest, values_left.shape[0])
    return {"values_left": left, "values_right": right}


CONCAT_2D_JAGGED = Op(
    name="concat_2D_jagged",
    signature="(Tensor values_left, Tensor values_right, SymInt? max_len_left, "
    "SymInt? max_len_right, Tensor? offsets_left=None, Tensor? offsets_right=None, "
    "int n_prefix_from_right=0) -> Tensor",
    check=_concat_check,
    outputs=_concat_outputs,
    reference=_concat_reference,
    launch=_concat_launch,
    scratch=_concat_scratch,
    offsets={"offsets_left": "values_left", "offsets_right": "values_right"},
    settle=_concat_settle,
    backward=_concat_backward,
    saved=("offsets_left", "offsets_right"),
)


def _split_settle(max_seq_len: int, values: Any, *rest: Any) -> list[Any]:
    (left, right), total = _sides(*rest[:4]), rest[5]
    if total is None and left.offsets is not None and right.offsets is not None:
        total = _read_total(values, left.offsets, rest)
    return [max_seq_len, values, *_needed_lengths(left, right), *rest[2:5], total]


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


def _split_check(max_seq_len: int, values: torch.Tensor, *rest: Any) -> None:
    check_rank("values", values, ["rows", "width"])
    check_at_least("n_prefix_to_right", rest[4], 0)
    sides, total, rows = _sides(*rest[:4]), rest[5], values.shape[0]
    _check_sides(*sides)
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


def _split_outputs(max_seq_len: int, values: Spec | torch.Tensor, *rest: Any) -> list[Spec]:
    rows, width = values.shape
    left_rows = _left_rows(rows, *_sides(*rest[:4]), rest[5])
    return [Spec((count, width), values.dtype) for count in (left_rows, rows - left_rows)]


def _split_reference(max_seq_len: int, values: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    outputs = [values.new_zeros(spec.shape) for spec in _split_outputs(max_seq_len, values, *rest)]
    places = _joined_rows(*_sides(*rest[:4]), rest[4], values)
    for out, rows in zip(outputs, places, strict=True):
        movable(out)[: len(rows)] = movable(values).index_select(0, rows)
    return outputs


def _split_launch(
    outputs: Tensors, scratch: Tensors, max_seq_len: int, values: torch.Tensor, *rest: Any
) -> None:
    from .move_kernel import launch_split

    launch_split(outputs[0], outputs[1], values, scratch[0], _sides(*rest[:4]), rest[4])


def _split_backward(
    grads: Tensors, wanted: Any, max_seq_len: int, values: Spec, *rest: Any
) -> dict[str, torch.Tensor]:
    concat: Any = torch.ops.tensorrt_llm._concat_2D_jagged
    return {"values": concat(*grads, *rest[:5])}


SPLIT_2D_JAGGED = Op(
    name="split_2D_jagged",
    signature="(int max_seq_len, Tensor values, SymInt? max_len_left=None, "
    "SymInt? max_len_right=None, Tensor? offsets_left=None, Tensor? offsets_right=None, "
    "int n_prefix_to_right=0, SymInt? total_len_left=None) -> (Tensor, Tensor)",
    check=_split_check,
    outputs=_split_outputs,
    reference=_split_reference,
    launch=_split_launch,
    scratch=lambda _, values, *rest: _sides_scratch(*_sides(*rest[:4]), values.shape[0]),
    output_offsets={"offsets_left": 0, "offsets_right": 1},
    unused=("max_seq_len",),
    settle=_split_settle,
    backward=_split_backward,
    saved=("offsets_left", "offsets_right"),
)
