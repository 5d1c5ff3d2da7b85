"""softmax(scale * q k^T + bias) v for each sequence of a jagged batch, with no stored bias."""

import math
from typing import Any

import torch

from ..checks import (
    FLOATS,
    check_dtype,
    check_head_sizes,
    check_key_heads,
    check_key_mask,
    check_offsets,
)
from ..jagged.sequences import check_rows
from ..op import Op, Spec, Tensors, allocate
from .attention_cpu import attend_on_cpu, softmax_or_zeros
from .call import MAX_ROWS, AttentionCall
from .t5_buckets import band_from_rule, check_table


def _check(*arguments: Any) -> None:
    call = AttentionCall(*arguments)
    _check_operands(call)
    check_key_mask(call.key_mask, call.k)
    check_terms(call)


def check_terms(call: AttentionCall) -> None:
    """The scale, and all that is added to the scores."""
    heads = call.q.shape[1]
    if not math.isfinite(call.scale):
        raise ValueError(f"scale is {call.scale} but must be finite")
    if (table := call.bias_table) is not None:
        if table.dim() == 2 and table.shape[0] != heads:
            raise ValueError(
                f"bias_table has shape {list(table.shape)} but must be "
                f"[{heads} heads, num_bucket]; transpose a Hugging Face weight"
            )
        check_table("bias_table", table, call.is_bidirectional, call.max_distance)
    if (keys := min(call.window_left, call.window_right)) < -1:
        name = "window_left" if keys == call.window_left else "window_right"
        raise ValueError(f"{name} is {keys} but must be at least 0, or -1 for no bound")
    if (slopes := call.alibi_slopes) is not None:
        check_dtype("alibi_slopes", slopes, FLOATS)
        if slopes.shape != (heads,):
            raise ValueError(
                f"alibi_slopes has shape {list(slopes.shape)} but must be [{heads}], "
                "one for each head of q"
            )
    if not 0 <= call.softcap < math.inf:
        raise ValueError(f"softcap is {call.softcap} but must be finite and above 0, or 0 for none")


def _check_operands(call: AttentionCall) -> None:
    check_head_sizes(call.q, call.k, call.v)
    q, k, v = call.q.shape, call.k.shape, call.v.shape
    check_rows("q", q[0], MAX_ROWS)
    check_offsets("offsets", call.offsets)
    if k[2] != q[2]:
        raise ValueError(f"k has shape {list(k)} but must match q's head size, {q[2]}")
    check_key_heads("k", k[1], q[1])
    if (v[0], v[1]) != (k[0], k[1]):
        raise ValueError(f"v has shape {list(v)} but must have k's rows and heads, {list(k[:2])}")
    if call.key_offsets is None:
        if k[0] != q[0]:
            raise ValueError(
                f"k has {k[0]} rows but q has {q[0]}; "
                "pass key_offsets if the keys have rows of their own"
            )
        return
    check_rows("k", k[0], MAX_ROWS)
    check_offsets("key_offsets", call.key_offsets)
    if call.key_offsets.shape != call.offsets.shape:
        raise ValueError(
            f"key_offsets has {call.key_offsets.shape[0]} entries but must have the "
            f"{call.offsets.shape[0]} of offsets, as both divide the same sequences"
        )


def _reference(*arguments: Any) -> list[torch.Tensor]:
    call = AttentionCall(*arguments)
    wide, device = torch.promote_types(call.q.dtype, torch.float32), call.q.device
    out = call.v.new_zeros(*call.q.shape[:2], call.v.shape[2])
    group = call.q.shape[1] // max(1, call.k.shape[1])
    for queries, keys in call.sequences():
        rows = torch.arange(queries.start, queries.stop, device=device)
        key_rows = torch.arange(keys.start, keys.stop, device=device)
        if call.key_mask is not None:
            key_rows = key_rows[call.key_mask[key_rows] != 0]
        if not len(key_rows):
            continue
        k, v = (x[key_rows].to(wide).repeat_interleave(group, 1) for x in (call.k, call.v))
        scores = call.scale * torch.einsum("ihd,jhd->hij", call.q[rows].to(wide), k)
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        # Counted from the end, the last query and the last key have one position.
        bias = call.bias((key_rows - keys.stop) - (rows - queries.stop)[:, None], wide)
        weights = softmax_or_zeros((scores + bias).masked_fill(bias == -math.inf, -math.inf))
        out[rows] = torch.einsum("hij,jhd->ihd", weights, v).to(out.dtype)
    return [out]


def _scratch(*arguments: Any) -> list[Spec]:
    call = AttentionCall(*arguments)
    # The faults of the offsets, and of the keys' offsets.
    specs = [Spec((2,), torch.int32)]
    if call.bias_table is not None:
        heads, num_buckets = call.bias_table.shape
        band = band_from_rule(num_buckets, call.is_bidirectional, call.max_distance)
        specs.append(Spec((heads, band.width), torch.float32))
    return specs


def fill_band(
    values: torch.Tensor, table: torch.Tensor, is_bidirectional: bool, max_distance: int
) -> torch.Tensor:
    from .bias_kernel import launch_band

    launch_band(values, table, is_bidirectional, max_distance)
    return values


def _prepare(*arguments: Any) -> dict[str, Any]:
    table, _, _, is_bidirectional, max_distance = arguments[4:9]
    values = allocate(_scratch(*arguments), table.device)[1]
    return {"band_values": fill_band(values, table, is_bidirectional, max_distance)}


def _launch(
    outputs: Tensors,
    scratch: Tensors,
    *arguments: Any,
    band_values: torch.Tensor | None = None,
    settled: bool = False,
) -> None:
    from .attention_kernel import launch_attention

    if outputs[0].numel() == 0:
        return
    call, band = AttentionCall(*arguments), None
    if (table := call.bias_table) is not None:
        band = band_from_rule(table.shape[1], call.is_bidirectional, call.max_distance)
        if band_values is None:
            band_values = fill_band(scratch[1], table, call.is_bidirectional, call.max_distance)
    launch_attention(outputs[0], call, scratch[0], band, band_values, settled)


JAGGED_ATTENTION = Op(
    name="jagged_attention",
    signature="(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? bias_table=None, "
    "float scale=1.0, bool causal=False, bool is_bidirectional=True, int max_distance=128, "
    "Tensor? key_mask=None, int window_left=-1, int window_right=-1, Tensor? alibi_slopes=None, "
    "float softcap=0.0, Tensor? key_offsets=None) -> Tensor",
    check=_check,
    outputs=lambda q, k, v, *_: [Spec((q.shape[0], q.shape[1], v.shape[2]), v.dtype)],
    reference=_reference,
    launch=_launch,
    cpu=lambda *arguments: [attend_on_cpu(AttentionCall(*arguments))],
    scratch=_scratch,
    prepare=_prepare,
    prepared_from=("bias_table",),
    reads_early=("offsets", "key_mask", "key_offsets"),
    offsets={"offsets": "q", "key_offsets": "k"},
)
