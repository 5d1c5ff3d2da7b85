"""The attention ops against cuDNN, FlashAttention-2, Hugging Face and a plain fill, in bf16."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Form:
    """The attention of one kind of layer."""

    name: str
    heads: int
    key_heads: int
    d: int
    causal: bool = False
    # Keys seen on each side of a query. -1 is all of them.
    window: int = -1
    # "alibi", "softcap" or "deberta". PyTorch's FlashAttention-2 has none, and is timed without.
    term: str = ""

    @property
    def peer(self) -> str:
        return f"flashattention-2, no {self.term}" if self.term else "flashattention-2"


QWEN3 = Form("Qwen3-0.6B", 16, 8, 128, causal=True)
FORMS = (
    Form("ModernBERT-base, local", 12, 12, 64, window=64),
    Form("ModernBERT-base, global", 12, 12, 64),
    QWEN3,
    Form("EmbeddingGemma, local", 3, 1, 256, window=256),
    Form("T5Gemma-base", 12, 12, 64, term="softcap"),
    Form("MPT-7B", 32, 32, 128, causal=True, term="alibi"),
    Form("DeBERTa-v3-base", 12, 12, 64, term="deberta"),
)
_SOFTCAP, _DEBERTA_RULE = 50.0, (256, 512)


class Operands:
    """Random tensors for a form, with q, k and v as the columns of one merged matmul."""

    def __init__(self, form: Form, workload: Workload, device: str) -> None:
        draw = partial(torch.randn, dtype=torch.bfloat16, device=device)
        ends, split = workload.lengths().cumsum().tolist(), [form.heads, *[form.key_heads] * 2]
        self.form, self.length, self.scale = form, workload.length, form.d**-0.5
        self.qkv = draw(ends[-1], sum(split), form.d).split(split, 1)
        self.offsets = torch.tensor([0, *ends], dtype=torch.int32, device=device)
        self.slopes = 2 ** (-8 * torch.arange(1, form.heads + 1, device=device) / form.heads)
        self.tables = draw(2, 2 * _DEBERTA_RULE[0], form.heads, form.d).unbind()

    def serrate(self) -> torch.Tensor:
        form, ops, given = self.form, plugin_ops(), (*self.qkv, self.offsets)
        if form.term == "deberta":
            return ops.disentangled_attention(*given, *self.tables, self.scale, *_DEBERTA_RULE)
        return ops.jagged_attention(
            *given,
            scale=self.scale,
            causal=form.causal,
            window_left=form.window,
            window_right=form.window,
            alibi_slopes=self.slopes if form.term == "alibi" else None,
            softcap=_SOFTCAP * (form.term == "softcap"),
        )

    def flash(self) -> torch.Tensor:
        window = None if self.form.window < 0 else self.form.window
        return torch.ops.aten._flash_attention_forward(
            *(*self.qkv, self.offsets, self.offsets, self.length, self.length),
            *(0.0, self.form.causal, False),
            scale=self.scale,
            window_size_left=window,
            window_size_right=window,
        )[0]

    def plain(self, form: Form, queries: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Some rows of the first sequence, which is a full one, with stored scores."""
        q, k, v = (x[: self.length].transpose(0, 1).to(dtype) for x in self.qkv)
        k, v = (x.repeat_interleave(form.heads // form.key_heads, 0) for x in (k, v))
        q, back = q[:, queries], queries[:, None] - torch.arange(self.length, device=q.device)
        scores = q @ k.mT
        if form.term == "deberta":
            keys, others = (table.transpose(0, 1).to(dtype) for table in self.tables)
            rows = _deberta_rows(back).expand_as(scores)
            scores += (q @ keys.mT).gather(2, rows) + (others @ k.mT).gather(1, rows)
        scores *= self.scale
        if form.term == "softcap":
            scores = _SOFTCAP * (scores / _SOFTCAP).tanh()
        if form.term == "alibi":
            scores -= self.slopes[:, None, None] * back.abs()
        hidden = ((back < 0) & form.causal) | ((back.abs() > form.window) & (form.window >= 0))
        return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def _deberta_rows(back: torch.Tensor) -> torch.Tensor:
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    span, buckets = _DEBERTA_RULE[0], make_log_bucket_position(back.cpu(), *_DEBERTA_RULE)
    return (buckets.long() + span).clamp(0, 2 * span - 1).to(back.device)


def variants(bench: Bench, form: Form, workloads: Sequence[Workload]) -> None:
    contenders = []
    for workload in workloads:
        operands = Operands(form, workload, bench.device)
        queries = torch.randperm(workload.length, device=bench.device)[:_CHECKED_QUERIES]
        calls = {"serrate": (operands.serrate, form)}
        if bench.device != "cpu":
            calls[form.peer] = (operands.flash, replace(form, term=""))
        for name, (call, its_form) in calls.items():
            own, exact = (
                operands.plain(its_form, queries, dtype)
                for dtype in (torch.bfloat16, torch.float32)
            )
            replay = graphed(call, bench.device)
            row = agreement(replay()[queries], exact, relative_error(own, exact))
            contenders.append(({"workload": workload.name, "contender": name} | row, call, replay))
    time_call_and_replay(bench, contenders)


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
