"""softmax(scale * q k^T + bias) v for each sequence of a jagged batch, with no stored bias."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from ..checks import check_offsets, check_qkv
from ..jagged.sequences import check_rows
from ..op import Op, Spec, Tensors, allocate
from .t5_buckets import band_from_rule, bias_from_table, check_table

MAX_ROWS = 2**31 - 2**16
# The CPU path holds this many bias values at a time.
_CPU_BLOCK = 2**23


def _check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    bias_table: torch.Tensor | None,
    scale: float,
    causal: bool,
    is_bidirectional: bool,
    max_distance: int,
    key_mask: torch.Tensor | None,
) -> None:
    check_qkv(q, k, v)
    check_rows("q", q.shape[0], MAX_ROWS)
    check_offsets("offsets", offsets)
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale} but must be finite")
    if bias_table is not None:
        if bias_table.dim() == 2 and bias_table.shape[0] != q.shape[1]:
            raise ValueError(
                f"bias_table has shape {list(bias_table.shape)} but must be "
                f"[{q.shape[1]} heads, num_bucket]; transpose a Hugging Face weight"
            )
        check_table("bias_table", bias_table, is_bidirectional, max_distance)
    if key_mask is not None and key_mask.shape != q.shape[:1]:
        raise ValueError(
            f"key_mask has shape {list(key_mask.shape)} but must be [{q.shape[0]}], one a row"
        )


def _reference(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    bias_table: torch.Tensor | None,
    scale: float,
    causal: bool,
    is_bidirectional: bool,
    max_distance: int,
    key_mask: torch.Tensor | None,
) -> list[torch.Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    out = v.new_zeros(v.shape)
    for start, end in pairwise(offsets.tolist()):
        rows, length = slice(start, end), end - start
        scores = scale * torch.einsum("ihd,jhd->hij", q[rows].to(wide), k[rows].to(wide))
        if bias_table is not None:
            scores += bias_from_table(bias_table, length, length, is_bidirectional, max_distance)
        allowed = torch.ones(length, length, dtype=torch.bool, device=q.device)
        values = v[rows].to(wide)
        if causal:
            allowed = allowed.tril()
        if key_mask is not None:
            allowed = allowed & (key_mask[rows] != 0)
            values = values.masked_fill((key_mask[rows] == 0)[:, None, None], 0)
        weights = scores.masked_fill(~allowed, -math.inf).softmax(-1).masked_fill(~allowed, 0)
        out[rows] = torch.einsum("hij,jhd->ihd", weights, values)
    return [out]


def _cpu(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    bias_table: torch.Tensor | None,
    scale: float,
    causal: bool,
    is_bidirectional: bool,
    max_distance: int,
    key_mask: torch.Tensor | None,
) -> list[torch.Tensor]:
    """PyTorch's fused attention, on blocks of queries so that memory stays linear."""
    out = v.new_zeros(v.shape)
    heads = q.shape[1]
    starts_by_length = defaultdict(list)
    for start, end in pairwise(offsets.tolist() if heads else []):
        starts_by_length[end - start].append(start)
    for length, starts in starts_by_length.items():
        block = max(16, _CPU_BLOCK // max(1, heads * length))
        rows, grid = slice(starts[0], starts[-1] + length), (len(starts), length)
        # Neighbours of one length are a dense batch, which takes a quarter less time.
        dense = rows.stop - rows.start == len(starts) * length
        dense = dense and (key_mask is None or bool(key_mask[rows].all()))
        for first in range(0, length, block):
            count = min(block, length - first)
            bias = None
            if bias_table is not None:
                rule = (is_bidirectional, max_distance, first)
                bias = bias_from_table(bias_table.float(), count, length, *rule)[None]
            if causal:
                future = torch.full((1, 1, count, length), -math.inf).triu(first + 1)
                bias = future if bias is None else bias + future
            if dense:
                part = slice(first, first + count)
                qs, ks, vs, outs = (
                    t[rows].unflatten(0, grid).transpose(1, 2) for t in (q, k, v, out)
                )
                batch = (qs[:, :, part].float(), ks.float(), vs.float())
                outs[:, :, part] = scaled_dot_product_attention(*batch, bias, scale=scale)
                continue
            for start in starts:
                queries = slice(start + first, start + first + count)
                keys: slice | torch.Tensor = slice(start, start + length)
                seen = bias
                if key_mask is not None and not key_mask[keys].all():
                    kept = key_mask[keys].nonzero()[:, 0]
                    keys, seen = start + kept, None if bias is None else bias[..., kept]
                operands = (_heads_first(q[queries]), _heads_first(k[keys]), _heads_first(v[keys]))
                if operands[1].numel():
                    result = scaled_dot_product_attention(*operands, seen, scale=scale)
                    out[queries] = result[0].transpose(0, 1)
    return [out]


def _heads_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1)[None].float()


def _scratch(
    q: Spec,
    k: Spec,
    v: Spec,
    offsets: Spec,
    bias_table: Spec | None,
    scale: float,
    causal: bool,
    is_bidirectional: bool,
    max_distance: int,
    key_mask: Spec | None,
) -> list[Spec]:
    specs = [Spec((1,), torch.int32)]
    if bias_table is not None:
        heads, num_buckets = bias_table.shape
        band = band_from_rule(num_buckets, is_bidirectional, max_distance)
        specs.append(Spec((heads, band.width), torch.float32))
    return specs


def _fill_band(
    values: torch.Tensor, table: torch.Tensor, is_bidirectional: bool, max_distance: int
) -> torch.Tensor:
    from .bias_kernel import launch_band

    launch_band(values, table, is_bidirectional, max_distance)
    return values


def _prepare(*arguments: Any) -> dict[str, Any]:
    table, _, _, is_bidirectional, max_distance = arguments[4:9]
    values = allocate(_scratch(*arguments), table.device)[1]
    return {"band_values": _fill_band(values, table, is_bidirectional, max_distance)}


def _launch(
    outputs: Tensors,
    scratch: Tensors,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    bias_table: torch.Tensor | None,
    scale: float,
    causal: bool,
    is_bidirectional: bool,
    max_distance: int,
    key_mask: torch.Tensor | None,
    band_values: torch.Tensor | None = None,
    settled: bool = False,
) -> None:
    from .attention_kernel import launch_attention

    if outputs[0].numel() == 0:
        return
    band = None
    if bias_table is not None:
        band = band_from_rule(bias_table.shape[1], is_bidirectional, max_distance)
        if band_values is None:
            band_values = _fill_band(scratch[1], bias_table, is_bidirectional, max_distance)
    rule = (band, band_values, scale, causal, settled)
    launch_attention(outputs[0], q, k, v, offsets, scratch[0], key_mask, *rule)


JAGGED_ATTENTION = Op(
    name="jagged_attention",
    signature="(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? bias_table=None, "
    "float scale=1.0, bool causal=False, bool is_bidirectional=True, int max_distance=128, "
    "Tensor? key_mask=None) -> Tensor",
    check=_check,
    outputs=lambda q, k, v, *_: [Spec(v.shape, v.dtype)],
    reference=_reference,
    launch=_launch,
    cpu=_cpu,
    scratch=_scratch,
    prepare=_prepare,
    prepared_from=("bias_table",),
    reads_early=("offsets", "key_mask"),
    offsets={"offsets": "q"},
)
