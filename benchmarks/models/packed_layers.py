"""The layers of BERT, ModernBERT and Qwen3 written by hand for packed tokens, with merged matmuls.

Weights are arguments, so that one compiled function serves every layer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Heads = tuple[Tensor, Tensor, Tensor]
Weights = tuple[Any, ...]
Norm = Callable[[Tensor, Tensor], Tensor]


class Layer(NamedTuple):
    before_attention: Weights
    after_attention: Weights
    window: int | None = None


class Stack(NamedTuple):
    embed: Callable[[], Tensor]
    project: Callable[[Tensor, Weights], Heads]
    # From the residual stream and attention's result.
    feed_forward: Callable[[Tensor, Tensor, Weights], Tensor]
    layers: list[Layer]
    finish: Callable[[Tensor], Tensor] = lambda x: x
    causal: bool = False


def bert(model: Any, tokens: Tensor, positions: Tensor) -> Stack:
    config, tables, layers = model.config, model.embeddings, []
    for layer in model.encoder.layer:
        own, mixing = layer.attention.self, layer.attention.output
        parts = (own.query, own.key, own.value)
        qkv = torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        rest = (mixing.dense, mixing.LayerNorm, layer.intermediate.dense)
        rest += (layer.output.dense, layer.output.LayerNorm)
        layers.append(Layer(qkv, tuple((module.weight, module.bias) for module in rest)))

    def norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, config.layer_norm_eps)

    def embed() -> Tensor:
        x = tables.word_embeddings(tokens) + tables.token_type_embeddings.weight[0]
        return tables.LayerNorm(x + tables.position_embeddings(positions))

    def project(x: Tensor, weights: Weights) -> Heads:
        qkv = functional.linear(x, *weights).unflatten(1, (3, config.num_attention_heads, -1))
        return qkv[:, 0], qkv[:, 1], qkv[:, 2]

    def feed_forward(x: Tensor, mixed: Tensor, weights: Weights) -> Tensor:
        out, first_norm, up, down, second_norm = weights
        x = norm(x + functional.linear(mixed.flatten(1), *out), *first_norm)
        hidden = functional.gelu(functional.linear(x, *up))
        return norm(x + functional.linear(hidden, *down), *second_norm)

    return Stack(embed, project, feed_forward, layers)


def modernbert(model: Any, tokens: Tensor, positions: Tensor) -> Stack:
    config, layers = model.config, []
    tables = {kind: _rotary(model, positions, kind) for kind in set(config.layer_types)}
    for x, kind in zip(model.layers, config.layer_types, strict=True):
        before = (getattr(x.attn_norm, "weight", None), x.attn.Wqkv.weight, None, *tables[kind])
        after = (x.attn.Wo.weight, x.mlp_norm.weight, x.mlp.Wi.weight, x.mlp.Wo.weight)
        window = config.local_attention // 2 if kind == "sliding_attention" else None
        layers.append(Layer(before, after, window))

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, eps=config.norm_eps)

    return Stack(
        lambda: model.embeddings.norm(model.embeddings.tok_embeddings(tokens)),
        _rotary_projection(norm, [config.num_attention_heads] * 3, positions),
        _gated(norm, functional.gelu),
        layers,
        lambda x: norm(x, model.final_norm.weight),
    )


def qwen3(model: Any, tokens: Tensor, positions: Tensor) -> Stack:
    config, tables, layers = model.config, _rotary(model, positions), []
    for layer in model.layers:
        own, mlp = layer.self_attn, layer.mlp
        qkv = torch.cat([own.q_proj.weight, own.k_proj.weight, own.v_proj.weight])
        before = (layer.input_layernorm.weight, qkv, (own.q_norm.weight, own.k_norm.weight))
        gate_and_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        after = (own.o_proj.weight, layer.post_attention_layernorm.weight, gate_and_up)
        layers.append(Layer((*before, *tables), (*after, mlp.down_proj.weight)))

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, config.rms_norm_eps)

    heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
    return Stack(
        lambda: model.embed_tokens(tokens),
        _rotary_projection(norm, heads, positions),
        _gated(norm, functional.silu),
        layers,
        lambda x: norm(x, model.norm.weight),
        causal=True,
    )


def _rotary(model: Any, positions: Tensor, *kind: str) -> list[Tensor]:
    """The cosines and sines, as [length, 1, head size]."""
    steps = torch.arange(int(positions.max()) + 1, device=positions.device)[None]
    return [table[0, :, None] for table in model.rotary_emb(steps.float(), steps, *kind)]


def _rotary_projection(
    norm: Norm, heads: list[int], positions: Tensor
) -> Callable[[Tensor, Weights], Heads]:
    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * cos[positions] + torch.cat([-second, first], -1) * sin[positions]).to(x.dtype)

    def project(x: Tensor, weights: Weights) -> Heads:
        scale, qkv, head_scales, *tables = weights
        merged = functional.linear(x if scale is None else norm(x, scale), qkv)
        q, k, v = merged.unflatten(1, (sum(heads), -1)).split(heads, 1)
        if head_scales is not None:
            q, k = norm(q, head_scales[0]), norm(k, head_scales[1])
        return rotated(q, *tables), rotated(k, *tables), v

    return project


def _gated(
    norm: Norm, activation: Callable[[Tensor], Tensor]
) -> Callable[[Tensor, Tensor, Weights], Tensor]:
    def feed_forward(x: Tensor, mixed: Tensor, weights: Weights) -> Tensor:
        out, scale, gate_and_up, down = weights
        x = x + functional.linear(mixed.flatten(1), out)
        gate, up = functional.linear(norm(x, scale), gate_and_up).chunk(2, -1)
        return x + functional.linear(activation(gate) * up, down)

    return feed_forward
