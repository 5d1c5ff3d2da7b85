"""A forward pass written by hand on packed tokens, as the fastest embedding servers have it.

It has merged matmuls in cuBLAS, FlashAttention-2 with lengths and windows, `torch.compile` for all
that lies between two attention calls, and one CUDA graph for the exact batch.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..harness.job import Bench
from ..harness.measure import graphed, timed
from .encoders import SIZES, Workload
from .reference import checked, model_for

Heads = tuple[Tensor, Tensor, Tensor]


class Projection(NamedTuple):
    norm: Tensor | None
    qkv: Tensor
    # The weights of the norms of each head of q and of k.
    head_norms: tuple[Tensor, Tensor] | None
    # By position: [length, 1, head size].
    cos: Tensor
    sin: Tensor


class FeedForward(NamedTuple):
    out: Tensor
    norm: Tensor
    gate_and_up: Tensor
    down: Tensor


class Layer(NamedTuple):
    projection: Projection
    window: int | None
    feed_forward: FeedForward


class Stack(NamedTuple):
    table: Tensor
    first_norm: Tensor | None
    layers: list[Layer]
    last_norm: Tensor
    norm: Callable[[Tensor, Tensor], Tensor]
    activation: Callable[[Tensor], Tensor]
    heads: tuple[int, int, int]
    causal: bool


def _rotary(model: Any, length: int, *kind: str) -> list[Tensor]:
    like = torch.empty(0, device=model.device)
    tables = model.rotary_emb(like, torch.arange(length, device=model.device)[None], *kind)
    return [table[0, :, None] for table in tables]


def _modernbert(model: Any, length: int) -> Stack:
    config = model.config
    tables = {kind: _rotary(model, length, kind) for kind in set(config.layer_types)}
    layers = [
        Layer(
            Projection(
                getattr(x.attn_norm, "weight", None), x.attn.Wqkv.weight, None, *tables[kind]
            ),
            config.local_attention // 2 if kind == "sliding_attention" else None,
            FeedForward(x.attn.Wo.weight, x.mlp_norm.weight, x.mlp.Wi.weight, x.mlp.Wo.weight),
        )
        for x, kind in zip(model.layers, config.layer_types, strict=True)
    ]
    embeddings, eps = model.embeddings, config.norm_eps
    return Stack(
        *(
            embeddings.tok_embeddings.weight,
            embeddings.norm.weight,
            layers,
            model.final_norm.weight,
        ),
        norm=lambda x, weight: functional.layer_norm(x, weight.shape, weight, eps=eps),
        activation=functional.gelu,
        heads=(config.num_attention_heads,) * 3,
        causal=False,
    )


def _qwen3(model: Any, length: int) -> Stack:
    tables, config, layers = _rotary(model, length), model.config, []
    for layer in model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = torch.cat([getattr(attention, f"{name}_proj").weight for name in "qkv"])
        head_norms = attention.q_norm.weight, attention.k_norm.weight
        gate_and_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        norm = layer.post_attention_layernorm.weight
        projection = Projection(layer.input_layernorm.weight, qkv, head_norms, *tables)
        rest = FeedForward(attention.o_proj.weight, norm, gate_and_up, mlp.down_proj.weight)
        layers.append(Layer(projection, None, rest))
    eps, key_heads = config.rms_norm_eps, config.num_key_value_heads
    return Stack(
        *(model.embed_tokens.weight, None, layers, model.norm.weight),
        norm=lambda x, weight: functional.rms_norm(x, weight.shape, weight, eps),
        activation=functional.silu,
        heads=(config.num_attention_heads, key_heads, key_heads),
        causal=True,
    )


def _attend(
    heads: Heads, offsets: Tensor, longest: int, causal: bool, window: int | None
) -> Tensor:
    if offsets.is_cuda:
        rule = (offsets, offsets, longest, longest, 0.0, causal, False)
        sides = {"window_size_left": window, "window_size_right": window}
        return torch.ops.aten._flash_attention_forward(*heads, *rule, **sides)[0]
    # For the dry run.
    results = []
    for start, end in pairwise(offsets.tolist()):
        steps = torch.arange(end - start)
        near = None if window is None else (steps[:, None] - steps).abs() <= window
        q, k, v = (tensor[start:end].transpose(0, 1) for tensor in heads)
        mixed = functional.scaled_dot_product_attention(q, k, v, near, 0, causal, enable_gqa=True)
        results.append(mixed.transpose(0, 1))
    return torch.cat(results)


def packed_forward(
    stack: Stack, ids: Tensor, mask: Tensor, compile: Callable[[Any], Any]
) -> Callable[[], Tensor]:
    """The batch is packed beforehand, so that costs the baseline nothing."""
    rows, positions = mask.nonzero(as_tuple=True)
    tokens, lengths = ids[rows, positions], mask.sum(1)
    offsets = functional.pad(lengths.cumsum(0), (1, 0)).int()
    members = (rows == torch.arange(len(ids), device=ids.device)[:, None]).to(stack.table.dtype)
    norm, activation, counts = stack.norm, stack.activation, stack.heads

    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * cos[positions] + torch.cat([-second, first], -1) * sin[positions]).to(x.dtype)

    def project(x: Tensor, p: Projection) -> Heads:
        qkv = functional.linear(x if p.norm is None else norm(x, p.norm), p.qkv)
        q, k, v = qkv.unflatten(1, (sum(counts), -1)).split(counts, 1)
        if p.head_norms is not None:
            q, k = norm(q, p.head_norms[0]), norm(k, p.head_norms[1])
        return rotated(q, p.cos, p.sin), rotated(k, p.cos, p.sin), v

    def feed_forward(x: Tensor, mixed: Tensor, f: FeedForward) -> Tensor:
        x = x + functional.linear(mixed.flatten(1), f.out)
        gate, up = functional.linear(norm(x, f.norm), f.gate_and_up).chunk(2, -1)
        return x + functional.linear(activation(gate) * up, f.down)

    @compile
    def first(table: Tensor, weight: Tensor | None, p: Projection) -> tuple[Tensor, Heads]:
        x = table[tokens] if weight is None else norm(table[tokens], weight)
        return x, project(x, p)

    @compile
    def between(x: Tensor, mixed: Tensor, f: FeedForward, p: Projection) -> tuple[Tensor, Heads]:
        x = feed_forward(x, mixed, f)
        return x, project(x, p)

    @compile
    def last(x: Tensor, mixed: Tensor, f: FeedForward, weight: Tensor) -> Tensor:
        return (members @ norm(feed_forward(x, mixed, f), weight)).float() / lengths[:, None]

    def forward() -> Tensor:
        layers, rule = stack.layers, (offsets, mask.shape[1], stack.causal)
        x, heads = first(stack.table, stack.first_norm, layers[0].projection)
        for layer, following in pairwise(layers):
            mixed = _attend(heads, *rule, layer.window)
            x, heads = between(x, mixed, layer.feed_forward, following.projection)
        mixed = _attend(heads, *rule, layers[-1].window)
        return last(x, mixed, layers[-1].feed_forward, stack.last_norm)

    return forward


def _compiled(function: Any) -> Any:
    # These have few distinct kernels, which compile sooner than a pool of workers starts.
    options: dict[str, Any] = {"compile_threads": 1}
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)


def packed_baseline(bench: Bench, name: str, workload: Workload) -> None:
    model, size = model_for(bench, name, torch.bfloat16).model, SIZES[name]
    stack = {"modernbert": _modernbert, "qwen3": _qwen3}[size.family](model, workload.length)
    compile = _compiled if bench.device == "cuda" else lambda function: function
    with torch.no_grad():
        forward = packed_forward(stack, *workload.inputs(size, bench.device).values(), compile)
        replay = graphed(forward, bench.device)
        row = checked(bench, name, workload, replay())
        with bench.alone():
            bench.record(**row, contender="packed baseline", **timed(replay, bench.device))
