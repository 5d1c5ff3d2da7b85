"""The attention ops against cuDNN, Hugging Face and a plain fill. 12 heads of 64, in bf16."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..harness.job import Bench, Row
from ..harness.measure import agreement, graphed, relative_error, with_peak
from ..models.encoders import Workload
from .calls import Call, Contender, plugin_ops, time_call_and_replay

HEADS, HEAD_SIZE, BUCKETS, MAX_DISTANCE = 12, 64, 32, 128
# Queries of each sequence that are checked in fp32.
_CHECKED_QUERIES = 256


def _t5_attention(device: str) -> Any:
    from transformers import T5Config
    from transformers.models.t5.modeling_t5 import T5Attention

    torch.manual_seed(0)
    layer = T5Attention(T5Config.from_dict({"num_heads": HEADS}), has_relative_attention_bias=True)
    return layer.to(device, torch.bfloat16).requires_grad_(False)


def _table(layer: Any) -> torch.Tensor:
    return layer.relative_attention_bias.weight.T.contiguous()


def _bias_rows(layer: Any, queries: torch.Tensor, length: int) -> torch.Tensor:
    """Hugging Face's bias for some queries, as [heads, queries, length]."""
    distances = torch.arange(1 - length, length)
    buckets = layer._relative_position_bucket(distances, True, BUCKETS, MAX_DISTANCE)
    line = _table(layer)[:, buckets.to(queries.device)]
    return line[:, torch.arange(length, device=queries.device) - queries[:, None] + length - 1]


def _cudnn(qkv: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if qkv.is_cuda else SDPBackend.MATH):
        return scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], bias, scale=1.0)


def _jagged(rows: torch.Tensor, offsets: torch.Tensor, table: torch.Tensor) -> Call:
    op, (q, k, v) = plugin_ops().jagged_attention, rows
    return lambda: op(q, k, v, offsets, table)


def _contenders(workload: Workload, layer: Any, stored: bool, device: str) -> list[Contender]:
    """Each contender's row so far, its plain call and its graph."""
    batch, length = workload.batch, workload.length
    qkv = torch.randn(3, batch, HEADS, length, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    qkv[0] *= HEAD_SIZE**-0.5
    queries = torch.randperm(length, device=device)[:_CHECKED_QUERIES]

    def check(result: torch.Tensor, bias: torch.Tensor | float) -> Row:
        if result.dim() == 3:
            result = result.unflatten(0, (batch, length)).transpose(1, 2)
        own, exact = (
            (q[:, :, queries] @ k.mT + bias).softmax(-1) @ v for q, k, v in (qkv, qkv.float())
        )
        return agreement(result[:, :, queries], exact, relative_error(own, exact))

    rows = qkv.transpose(2, 3).flatten(1, 2).contiguous()
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
    bias = _bias_rows(layer, queries, length)
    calls: dict[str, tuple[Call, torch.Tensor | float]] = {
        "serrate": (_jagged(rows, offsets, _table(layer)), bias),
        "cudnn, no bias": (partial(_cudnn, qkv, None), 0.0),
    }
    if stored:
        whole = _bias_rows(layer, torch.arange(length, device=device), length).contiguous()
        calls["cudnn, stored bias"] = (partial(_cudnn, qkv, whole[None]), bias)
    contenders = []
    for name, (call, its_bias) in calls.items():
        replay = graphed(call, device)
        row = {"workload": workload.name, "contender": name, "tokens": batch * length}
        row |= {"peak_bytes": with_peak(call, device)[1], **check(replay(), its_bias)}
        contenders.append((row, call, replay))
    return contenders


def attention(bench: Bench, workloads: Sequence[Workload], stored: bool) -> None:
    """`stored` is whether the whole bias fits in memory, for cuDNN."""
    layer = _t5_attention(bench.device)
    prepared = [_contenders(workload, layer, stored, bench.device) for workload in workloads]
    time_call_and_replay(bench, [contender for group in prepared for contender in group])


def _bias_calls(layer: Any, side: int, device: str) -> dict[str, Call]:
    ops, table = plugin_ops(), _table(layer)
    out = torch.empty(HEADS, side, side, dtype=torch.bfloat16, device=device)

    def in_place() -> torch.Tensor:
        ops.relative_attention_bias(out, table, HEADS, side - 1, BUCKETS, True, MAX_DISTANCE)
        return out

    return {
        "relative_position_bias": lambda: ops.relative_position_bias(table, side, side),
        "relative_attention_bias": in_place,
        "hugging face": lambda: layer.compute_bias(side, side)[0],
        "fill": lambda: out.fill_(1.5),
    }


def stored_bias(bench: Bench, sides: Sequence[int]) -> None:
    layer, contenders = _t5_attention(bench.device), []
    for side in sides:
        expected = _bias_rows(layer, torch.arange(side, device=bench.device), side)
        for name, call in _bias_calls(layer, side, bench.device).items():
            replay = graphed(call, bench.device)
            row: Row = {"workload": str(side), "contender": name}
            if name != "fill":
                row["agrees"] = torch.equal(replay(), expected)
            contenders.append((row, call, replay))
    time_call_and_replay(bench, contenders)
