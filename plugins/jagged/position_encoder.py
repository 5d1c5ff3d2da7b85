"""HSTU's input encoder: out[i] = alpha * x[i] + position_table[p] + time_table[b].

p counts back from the end of the history, and b is the bucket of the row's age in minutes.
"""

import math
from typing import Any, NamedTuple

import torch

from ..checks import FLOATS, INDICES, check_at_least, check_dtype, check_offsets, check_rank
from ..op import Op, Spec, Tensors
from .sequences import (
    check_one_for_each_row,
    check_target_values,
    check_targets,
    row_places,
    starts_scratch,
    surely,
)


class _Call(NamedTuple):
    x: torch.Tensor
    offsets: torch.Tensor
    timestamps: torch.Tensor
    position_table: torch.Tensor
    time_table: torch.Tensor
    alpha: float
    num_targets: torch.Tensor | None
    context: int
    interleave_targets: bool
    time_bucket_fn: str
    max_bucket: int

    @property
    def last_bucket(self) -> int:
        return self.time_table.shape[0] - 1 if self.max_bucket == -1 else self.max_bucket


def _check(*arguments: Any) -> None:
    call = _Call(*arguments)
    check_rank("x", call.x, ["rows", "width"])
    check_dtype("x", call.x, FLOATS)
    check_offsets("seq_offsets", call.offsets)
    check_dtype("timestamps", call.timestamps, INDICES)
    check_one_for_each_row("timestamps", call.timestamps, call.x.shape[0])
    check_targets(call.num_targets, call.offsets)
    check_at_least("contextual_seq_len", call.context, 0)
    check_at_least("max_bucket", call.max_bucket, -1)
    for name, table, least, why in (
        ("position_table", call.position_table, call.context, "contextual_seq_len"),
        ("time_table", call.time_table, call.max_bucket + 1, "max_bucket"),
    ):
        check_rank(name, table, ["entries", "width"])
        check_dtype(name, table, FLOATS)
        if surely(table.shape[1] != call.x.shape[1]):
            raise ValueError(f"{name} has width {table.shape[1]} but x has {call.x.shape[1]}")
        if surely(table.shape[0] < max(least, 1)):
            reason = f", for that {why}" if least else ""
            raise ValueError(f"{name} has {table.shape[0]} rows but needs {max(least, 1)}{reason}")
    if not math.isfinite(call.alpha):
        raise ValueError(f"alpha is {call.alpha} but must be finite")
    if call.time_bucket_fn not in ("sqrt", "log"):
        raise ValueError(f"time_bucket_fn is {call.time_bucket_fn!r} but must be 'sqrt' or 'log'")


def _check_values(*arguments: Any) -> None:
    call = _Call(*arguments)
    check_target_values(call.num_targets, call.offsets)


def _reference(*arguments: Any) -> list[torch.Tensor]:
    call = _Call(*arguments)
    (sequence, place), history = row_places(call.offsets), call.offsets.diff().long()
    if call.num_targets is not None:
        history = history - call.num_targets.long() * (1 + call.interleave_targets)
    position = (history[sequence] - place).clamp(min=0) + call.context
    position = place.where(place < call.context, position.clamp(max=len(call.position_table) - 1))
    times, used = call.timestamps.long(), len(place)
    ages = times[call.offsets[1:][sequence] - 1] - times[:used]
    minutes = (ages.float() / 60).clamp(min=0)
    bucket = getattr(minutes, call.time_bucket_fn)().clamp(min=0).long().clamp(max=call.last_bucket)
    wide, out = torch.promote_types(call.x.dtype, torch.float32), call.x.new_zeros(call.x.shape)
    added = call.position_table[position].to(wide) + call.time_table[bucket]
    out[:used] = added.add_(call.x[:used], alpha=call.alpha)
    return [out]


def _launch(outputs: Tensors, scratch: Tensors, *arguments: Any) -> None:
    from .position_encoder_kernel import launch_encoder

    call = _Call(*arguments)
    if outputs[0].numel():
        launch_encoder(outputs[0], scratch[0], *call._replace(max_bucket=call.last_bucket))


ADD_TIMESTAMP_POSITIONAL_EMBEDDINGS = Op(
    name="add_timestamp_positional_embeddings",
    signature="(Tensor x, Tensor seq_offsets, Tensor timestamps, Tensor position_table, "
    "Tensor time_table, float alpha=1.0, Tensor? num_targets=None, int contextual_seq_len=0, "
    'bool interleave_targets=False, str time_bucket_fn="sqrt", int max_bucket=-1) -> Tensor',
    check=_check,
    outputs=lambda x, *_: [Spec(x.shape, x.dtype)],
    reference=_reference,
    launch=_launch,
    scratch=lambda x, offsets, *_: [starts_scratch(offsets.shape[0])],
    offsets={"seq_offsets": "x"},
    counts=("num_targets",),
    check_values=_check_values,
)
