"""HSTU's attention: silu(alpha * q k^T) v / max_seq_len over the allowed pairs, with no softmax."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import silu

from ..checks import INDICES, check_at_least, check_dtype, check_offsets, check_qkv
from ..jagged.sequences import check_rows, rows_by_length, surely, table_spec
from ..op import Op, Spec, Tensors

MAX_HEADS = 2**14
# The CPU path takes this many queries of a sequence at a time, and about this many scores.
_CPU_QUERIES, _CPU_SCORES = 128, 2**22


def _check(
    max_seq_len: int,
    alpha: float,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_offsets: torch.Tensor,
    num_targets: torch.Tensor | None,
    max_attn_len: int,
    contextual_seq_len: int,
) -> None:
    check_at_least("max_seq_len", max_seq_len, 1)
    check_at_least("max_attn_len", max_attn_len, 0)
    check_at_least("contextual_seq_len", contextual_seq_len, 0)
    if not math.isfinite(alpha):
        raise ValueError(f"alpha is {alpha} but must be finite")
    check_qkv(q, k, v)
    if surely(q.shape[1] > MAX_HEADS):
        raise ValueError(f"q has {q.shape[1]} heads but the limit is {MAX_HEADS}")
    check_rows("q", q.shape[0])
    check_offsets("seq_offsets", seq_offsets)
    if num_targets is not None:
        check_dtype("num_targets", num_targets, INDICES)
        if num_targets.dim() != 1 or surely(num_targets.shape[0] != seq_offsets.shape[0] - 1):
            raise ValueError(
                f"num_targets has shape {list(num_targets.shape)} but must be "
                f"[{seq_offsets.shape[0] - 1}], one for each sequence of seq_offsets"
            )


def _check_values(*arguments: Any) -> None:
    offsets, num_targets = arguments[5:7]
    if num_targets is None:
        return
    lengths, targets = offsets.diff().cpu(), num_targets.cpu()
    if len(wrong := ((targets < 0) | (targets > lengths)).nonzero()):
        at = int(wrong[0])
        raise ValueError(
            f"num_targets has {int(targets[at])} at index {at} but must be from 0 to that "
            f"sequence's length, {int(lengths[at])}; the length includes the targets"
        )


def _allowed(
    queries: torch.Tensor, keys: torch.Tensor, history: torch.Tensor, window: int, context: int
) -> torch.Tensor:
    """Which positions see which. `history` is the length less the targets; all three broadcast."""
    merged = max(context - 1, 0)
    top = history - merged
    i, j = (torch.minimum((position - merged).clamp(min=0), top) for position in (queries, keys))
    allowed = (queries == keys) | (i > j)
    if window:
        allowed &= i - j <= window
    return allowed | ((i == 0) & (j < top)) if context else allowed


def _histories(offsets: torch.Tensor, num_targets: torch.Tensor | None) -> torch.Tensor:
    lengths = offsets.diff().long()
    return lengths if num_targets is None else lengths - num_targets


def _reference(
    max_seq_len: int,
    alpha: float,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_offsets: torch.Tensor,
    num_targets: torch.Tensor | None,
    *rule: int,
) -> list[torch.Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    out, histories = v.new_zeros(v.shape), _histories(seq_offsets, num_targets)
    for (start, end), history in zip(pairwise(seq_offsets.tolist()), histories, strict=True):
        rows, positions = slice(start, end), torch.arange(end - start, device=q.device)
        weights = silu(alpha * torch.einsum("ihd,jhd->hij", q[rows].to(wide), k[rows].to(wide)))
        weights = weights.where(_allowed(positions[:, None], positions, history, *rule), 0)
        out[rows] = torch.einsum("hij,jhd->ihd", weights, v[rows].to(wide)) / max_seq_len
    return [out]


def _cpu(
    max_seq_len: int,
    alpha: float,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_offsets: torch.Tensor,
    num_targets: torch.Tensor | None,
    window: int,
    context: int,
) -> list[torch.Tensor]:
    """Sequences of one length go together, in blocks of queries so that memory stays linear."""
    out, histories = v.new_zeros(v.shape), _histories(seq_offsets, num_targets)

    def cost(length: int) -> int:
        return q.shape[1] * length * (min(length, _CPU_QUERIES) + 2 * q.shape[2] + v.shape[2])

    for sequences, rows in rows_by_length(seq_offsets, lambda n: _CPU_SCORES // max(1, cost(n))):
        queries, keys, values = (x[rows].transpose(1, 2).float() for x in (q, k, v))
        positions, history = torch.arange(rows.shape[1]), histories[sequences, None, None, None]
        for first in range(0, len(positions), _CPU_QUERIES):
            block = slice(first, first + _CPU_QUERIES)
            seen = slice(None if first < context else block.stop)
            weights = silu((queries[:, :, block] @ keys[:, :, seen].mT).mul_(alpha), inplace=True)
            allowed = _allowed(positions[block, None], positions[seen], history, window, context)
            mixed = weights.masked_fill_(~allowed, 0) @ values[:, :, seen] / max_seq_len
            out[rows[:, block]] = mixed.transpose(1, 2).to(out.dtype)
    return [out]


def _launch(outputs: Tensors, scratch: Tensors, *arguments: Any) -> None:
    from .hstu_kernel import launch_hstu

    if outputs[0].numel():
        launch_hstu(outputs[0], scratch[0], *arguments)


HSTU_MHA = Op(
    name="hstu_mha",
    signature="(int max_seq_len, float alpha, Tensor q, Tensor k, Tensor v, Tensor seq_offsets, "
    "Tensor? num_targets=None, int max_attn_len=0, int contextual_seq_len=0) -> Tensor",
    check=_check,
    outputs=lambda max_seq_len, alpha, q, k, v, *_: [Spec(v.shape, v.dtype)],
    reference=_reference,
    launch=_launch,
    cpu=_cpu,
    scratch=lambda max_seq_len, alpha, q, k, v, offsets, *_: [table_spec(q.shape[0], offsets)],
    offsets={"seq_offsets": "q"},
    counts=("num_targets",),
    check_values=_check_values,
)
