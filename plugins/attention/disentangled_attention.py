"""DeBERTa's attention on a jagged batch: each score gains two terms of the relative position."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from ..checks import check_dtype, check_key_mask, check_offsets, check_qkv, check_rank
from ..jagged.sequences import check_rows
from ..op import Op, Spec, Tensors, allocate
from . import attention_cpu
from .call import MAX_ROWS
from .deberta_buckets import Buckets, buckets_from_rule, check_rule

# No tile of the kernel is taller or wider than this.
LARGEST_BLOCK = 64


class DisentangledCall(NamedTuple):
    """In the schema's order. Shape rules fill it with Specs in place of tensors."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    offsets: torch.Tensor
    key_table: torch.Tensor | None
    query_table: torch.Tensor | None
    scale: float
    position_buckets: int
    max_distance: int
    key_mask: torch.Tensor | None

    @property
    def table(self) -> torch.Tensor:
        """Either table, for the shape and type that they share."""
        table = self.query_table if self.key_table is None else self.key_table
        if table is None:
            raise ValueError("key_table and query_table are both None; use jagged_attention")
        return table

    @property
    def buckets(self) -> Buckets:
        return buckets_from_rule(int(self.table.shape[0]), self.position_buckets, self.max_distance)

    def sequences(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """The rows of each sequence that has keys, and the positions of those keys."""
        for start, end in pairwise(self.offsets.tolist()):
            keys = torch.arange(end - start, device=self.q.device)
            keys = keys if self.key_mask is None else keys[self.key_mask[start:end] != 0]
            if len(keys):
                yield slice(start, end), keys


def _check(*arguments: Any) -> None:
    call = DisentangledCall(*arguments)
    check_qkv(call.q, call.k, call.v)
    check_rows("q", call.q.shape[0], MAX_ROWS)
    check_offsets("offsets", call.offsets)
    for name, table in (("key_table", call.key_table), ("query_table", call.query_table)):
        if table is None:
            continue
        check_rank(name, table, ["2 * span", "heads", "head size"])
        check_dtype(name, table, [call.q.dtype])
        if table.shape != (expected := (call.table.shape[0], *call.q.shape[1:])):
            raise ValueError(
                f"{name} has shape {list(table.shape)} but must be {list(expected)}: "
                "both tables have the same rows, and q's heads and head size"
            )
    check_rule(int(call.table.shape[0]), call.position_buckets, call.max_distance)
    if not math.isfinite(call.scale):
        raise ValueError(f"scale is {call.scale} but must be finite")
    check_key_mask(call.key_mask, call.k)


def _reference(*arguments: Any) -> list[torch.Tensor]:
    call = DisentangledCall(*arguments)
    wide = torch.promote_types(call.q.dtype, torch.float32)
    out = call.v.new_zeros(call.v.shape)
    for rows, keys in call.sequences():
        q, k, v = call.q[rows].to(wide), call.k[rows][keys].to(wide), call.v[rows][keys].to(wide)
        picked = call.buckets.rows(torch.arange(len(q), device=q.device)[:, None] - keys)
        picked = picked.expand(q.shape[1], -1, -1)
        scores = torch.einsum("ihd,jhd->hij", q, k)
        if call.key_table is not None:
            scores += torch.einsum("ihd,bhd->hib", q, call.key_table.to(wide)).gather(2, picked)
        if call.query_table is not None:
            scores += torch.einsum("jhd,bhd->hbj", k, call.query_table.to(wide)).gather(1, picked)
        out[rows] = torch.einsum("hij,jhd->ihd", (call.scale * scores).softmax(-1), v)
    return [out]


def _cpu(*arguments: Any) -> list[torch.Tensor]:
    """PyTorch's fused attention, on some heads and queries at a time so that memory is linear."""
    call = DisentangledCall(*arguments)
    out, budget = call.v.new_zeros(call.v.shape), attention_cpu.BLOCK_SCORES
    key_table, query_table = (
        None if table is None else table.transpose(0, 1).float() * call.scale
        for table in (call.key_table, call.query_table)
    )
    for rows, keys in call.sequences():
        length = rows.stop - rows.start
        line = call.buckets.rows(torch.arange(1 - length, length))
        # A short sequence needs few of the tables' rows.
        used = slice(int(line[0]), int(line[-1]) + 1)
        line, width = line - used.start, max(len(keys), used.stop - used.start)
        step, block = max(1, budget // (length * width)), max(16, budget // width)
        for heads in (slice(head, head + step) for head in range(0, out.shape[1], step)):
            q, k, v = (x[rows, heads].transpose(0, 1).float() for x in call[:3])
            k, v = (k, v) if len(keys) == length else (k[:, keys], v[:, keys])
            by_key = None if query_table is None else query_table[heads, used] @ k.mT
            for part in (slice(first, first + block) for first in range(0, length, block)):
                picked = line[torch.arange(length - 1, 2 * length - 1)[part, None] - keys]
                picked = picked.expand(len(q), -1, -1)
                bias = q.new_zeros(picked.shape) if by_key is None else by_key.gather(1, picked)
                if key_table is not None:
                    bias += (q[:, part] @ key_table[heads, used].mT).gather(2, picked)
                batch = (q[None, :, part], k[None], v[None], bias[None])
                result = scaled_dot_product_attention(*batch, scale=call.scale)
                out[rows][part, heads] = result[0].transpose(0, 1)
    return [out]


def _lines_spec(call: DisentangledCall) -> Spec:
    """Both tables with a row for each distance, and room for a tile past the reach at each end."""
    _, heads, d = call.table.shape
    return Spec((heads, 2, 2 * (call.buckets.reach + LARGEST_BLOCK), d), call.table.dtype)


def _fill_lines(lines: torch.Tensor, call: DisentangledCall) -> torch.Tensor:
    from .disentangled_kernel import launch_lines

    launch_lines(lines, call.key_table, call.query_table, call.buckets)
    return lines


def _prepare(*arguments: Any) -> dict[str, Any]:
    call = DisentangledCall(*arguments)
    return {"lines": _fill_lines(allocate([_lines_spec(call)], call.table.device)[0], call)}


def _launch(
    outputs: Tensors, scratch: Tensors, *arguments: Any, lines: torch.Tensor | None = None
) -> None:
    from .disentangled_kernel import launch_disentangled

    if outputs[0].numel() == 0:
        return
    call = DisentangledCall(*arguments)
    lines = _fill_lines(scratch[1], call) if lines is None else lines
    terms = (call.key_table is not None, call.query_table is not None)
    launch_disentangled(outputs[0], *call[:4], scratch[0], call.key_mask, lines, terms, call.scale)


DISENTANGLED_ATTENTION = Op(
    name="disentangled_attention",
    signature="(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? key_table, "
    "Tensor? query_table, float scale, int position_buckets, int max_distance, "
    "Tensor? key_mask=None) -> Tensor",
    check=_check,
    outputs=lambda q, k, v, *_: [Spec(v.shape, v.dtype)],
    reference=_reference,
    launch=_launch,
    cpu=_cpu,
    scratch=lambda *arguments: [Spec((1,), torch.int32), _lines_spec(DisentangledCall(*arguments))],
    prepare=_prepare,
    prepared_from=("key_table", "query_table"),
    offsets={"offsets": "q"},
)
