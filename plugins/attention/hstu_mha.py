"""HSTU's attention: silu(alpha * q k^T) v / max_seq_len over the allowed pairs, with no softmax.

`delta_hstu_mha` is the same for only the last rows of each sequence.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import silu

from ..checks import FLOATS, check_at_least, check_dtype, check_head_sizes, check_offsets, check_qkv
from ..jagged.sequences import (
    check_one_for_each_row,
    check_rows,
    check_target_values,
    check_targets,
    rows_by_length,
    starts_scratch,
    surely,
    table_spec,
)
from ..op import Op, Spec, Tensors, dim_min
from .hstu_call import HstuCall

MAX_HEADS = 2**14
# The CPU path takes this many queries of a sequence at a time, and about this many scores.
_CPU_QUERIES, _CPU_SCORES = 128, 2**22
# For a small batch, `delta_hstu_mha` divides a query's keys among up to this many programs, whose
# partial sums fill at most this many rows of heads.
_MOST_SPLITS, _PARTIAL_ROWS = 32, 2**16


def _check_shared(call: HstuCall) -> None:
    check_at_least("max_seq_len", call.max_seq_len, 1)
    check_at_least("max_attn_len", call.window, 0)
    check_at_least("contextual_seq_len", call.context, 0)
    if not math.isfinite(call.alpha):
        raise ValueError(f"alpha is {call.alpha} but must be finite")
    if surely(call.q.shape[1] > MAX_HEADS):
        raise ValueError(f"q has {call.q.shape[1]} heads but the limit is {MAX_HEADS}")
    check_rows("q", call.q.shape[0])
    check_offsets("seq_offsets", call.offsets)
    check_targets(call.num_targets, call.offsets)


def _check(*arguments: Any) -> None:
    call = HstuCall(*arguments)
    check_qkv(call.q, call.k, call.v)
    _check_shared(call)
    check_at_least("min_full_attn_seq_len", call.full_rows, 0)
    if call.attn_scale is not None:
        check_dtype("attn_scale", call.attn_scale, FLOATS)
        if not surely(call.attn_scale.numel() == 1) or call.attn_scale.dim() > 1:
            check_one_for_each_row("attn_scale, if no scalar,", call.attn_scale, call.q.shape[0])
    call.bias.check(call.q.shape[0])


def _check_delta(*arguments: Any) -> None:
    call = HstuCall(*arguments)
    q, k, v = call.q, call.k, call.v
    check_head_sizes(q, k, v)
    if k.shape[1:] != q.shape[1:] or v.shape[:2] != k.shape[:2]:
        raise ValueError(
            f"delta_q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)} "
            "but k must have delta_q's heads and head size, and v must have k's rows and heads"
        )
    _check_shared(call)
    check_rows("k", k.shape[0])
    rows, sequences = q.shape[0], call.offsets.shape[0] - 1
    if surely((rows if surely(sequences == 0) else rows % sequences) != 0):
        raise ValueError(
            f"delta_q has {rows} rows but must have the same number for each of the {sequences} "
            "sequences of seq_offsets"
        )


def _check_values(*arguments: Any) -> None:
    call = HstuCall(*arguments)
    check_target_values(call.num_targets, call.offsets)


def _reference(*arguments: Any) -> list[torch.Tensor]:
    call = HstuCall(*arguments)
    wide, out = torch.promote_types(call.q.dtype, torch.float32), call.v.new_zeros(call.v.shape)
    for (start, end), history in zip(
        pairwise(call.offsets.tolist()), call.histories(), strict=True
    ):
        rows = torch.arange(start, end, device=out.device)
        q, k, v = (x[rows].to(wide) for x in (call.q, call.k, call.v))
        scores, positions = call.alpha * torch.einsum("ihd,jhd->hij", q, k), rows - start
        call.bias.add_to(scores, rows, rows)
        weights = silu(scores).where(call.allowed(positions[:, None], positions, history), 0)
        out[rows] = call.scaled(torch.einsum("hij,jhd->ihd", weights, v), rows).to(out.dtype)
    return [out]


def _delta_reference(*arguments: Any) -> list[torch.Tensor]:
    call = HstuCall(*arguments)
    starts, ends = (x.long()[:, None] for x in (call.offsets[:-1], call.offsets[1:]))
    rows = ends + torch.arange(-call.delta, 0, device=ends.device)
    exists, rows = (rows >= starts).flatten(), rows.flatten()
    q, out = call.k.new_zeros(call.k.shape), call.v.new_zeros(_outputs(*call)[0].shape)
    q[rows[exists]] = call.q[exists]
    out[exists] = _reference(*call._replace(q=q))[0][rows[exists]]
    return [out]


def _cpu(call: HstuCall, delta: int | None = None) -> list[torch.Tensor]:
    """Sequences of one length go together, in blocks of queries so that memory stays linear."""
    out, histories = call.v.new_zeros(_outputs(*call)[0].shape), call.histories()
    heads, widths = call.q.shape[1], 2 * call.q.shape[2] + call.v.shape[2]

    def group_size(length: int) -> int:
        return _CPU_SCORES // max(1, heads * length * (min(length, _CPU_QUERIES) + widths))

    for sequences, rows in rows_by_length(call.offsets, group_size):
        keys, values = (x[rows].transpose(1, 2).float() for x in (call.k, call.v))
        length, history = rows.shape[1], histories[sequences, None, None, None]
        positions = torch.arange(length)
        own = rows if delta is None else (sequences[:, None] + 1) * delta - length + positions
        for first in range(0 if delta is None else max(length - delta, 0), length, _CPU_QUERIES):
            block = slice(first, first + _CPU_QUERIES)
            seen = slice(None if first < call.context else block.stop)
            queries = call.q[own[:, block]].transpose(1, 2).float()
            scores = (queries @ keys[:, :, seen].mT).mul_(call.alpha)
            call.bias.add_to(scores, rows[:, block], rows[:, seen])
            allowed = call.allowed(positions[block, None], positions[seen], history)
            mixed = silu(scores, inplace=True).masked_fill_(~allowed, 0) @ values[:, :, seen]
            out[own[:, block]] = call.scaled(mixed.transpose(1, 2), own[:, block]).to(out.dtype)
    return [out]


def _delta_cpu(*arguments: Any) -> list[torch.Tensor]:
    call = HstuCall(*arguments)
    return _cpu(call, call.delta)


def _outputs(max_seq_len: int, alpha: float, q: Spec, k: Spec, v: Spec, *_: Any) -> list[Spec]:
    return [Spec((q.shape[0], *v.shape[1:]), v.dtype)]


def _scratch(*arguments: Any) -> list[Spec]:
    call = HstuCall(*arguments)
    return [table_spec(call.q.shape[0], call.offsets), *call.bias.scratch(call.q.shape[0])]


def _delta_scratch(*arguments: Any) -> list[Spec]:
    call = HstuCall(*arguments)
    rows = dim_min(_MOST_SPLITS * call.q.shape[0] * call.q.shape[1], _PARTIAL_ROWS)
    return [starts_scratch(call.offsets.shape[0]), Spec((rows, call.v.shape[2]), torch.float32)]


def _launch(outputs: Tensors, scratch: Tensors, *arguments: Any) -> None:
    from .hstu_kernel import launch_hstu

    if outputs[0].numel():
        launch_hstu(outputs[0], scratch, HstuCall(*arguments))


def _launch_delta(outputs: Tensors, scratch: Tensors, *arguments: Any) -> None:
    from .delta_hstu_kernel import launch_delta_hstu

    if outputs[0].numel():
        launch_delta_hstu(outputs[0], scratch[0], scratch[1], HstuCall(*arguments))


HSTU_MHA = Op(
    name="hstu_mha",
    signature="(int max_seq_len, float alpha, Tensor q, Tensor k, Tensor v, Tensor seq_offsets, "
    "Tensor? num_targets=None, int max_attn_len=0, int contextual_seq_len=0, "
    "Tensor? attn_scale=None, int min_full_attn_seq_len=0, Tensor? position_table=None, "
    "Tensor? time_table=None, Tensor? timestamps=None, Tensor? query_timestamps=None) -> Tensor",
    check=_check,
    outputs=lambda max_seq_len, alpha, q, k, v, *_: [Spec(v.shape, v.dtype)],
    reference=_reference,
    launch=_launch,
    cpu=lambda *arguments: _cpu(HstuCall(*arguments)),
    scratch=_scratch,
    offsets={"seq_offsets": "q"},
    counts=("num_targets",),
    check_values=_check_values,
)

DELTA_HSTU_MHA = Op(
    name="delta_hstu_mha",
    signature="(int max_seq_len, float alpha, Tensor delta_q, Tensor k, Tensor v, "
    "Tensor seq_offsets, Tensor? num_targets=None, int max_attn_len=0, int contextual_seq_len=0) "
    "-> Tensor",
    check=_check_delta,
    outputs=_outputs,
    reference=_delta_reference,
    launch=_launch_delta,
    cpu=_delta_cpu,
    scratch=_delta_scratch,
    offsets={"seq_offsets": "k"},
    counts=("num_targets",),
    check_values=_check_values,
)
