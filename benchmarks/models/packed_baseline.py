"""A forward pass written by hand on packed tokens, as the fastest embedding servers have it.

It has merged matmuls in cuBLAS, FlashAttention-2 with lengths and windows, `torch.compile` for all
that lies between two attention calls, and one CUDA graph for the exact batch.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..harness.job import Bench
from ..harness.measure import graphed, timed
from .encoders import SIZES, Workload
from .packed_layers import Heads, Weights, bert, modernbert, qwen3
from .reference import checked, model_for

_STACKS = {"bert": bert, "modernbert": modernbert, "qwen3": qwen3}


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
    family: str, model: Any, ids: Tensor, mask: Tensor, compile: Callable[[Any], Any]
) -> Callable[[], Tensor]:
    """The batch is packed beforehand, so that costs the baseline nothing."""
    (rows, positions), lengths = mask.nonzero(as_tuple=True), mask.sum(1)
    offsets = functional.pad(lengths.cumsum(0), (1, 0)).int()
    members = (rows == torch.arange(len(ids), device=ids.device)[:, None]).to(model.dtype)
    embed, project, feed_forward, layers, finish, causal = _STACKS[family](
        model, ids[rows, positions], positions
    )

    @compile
    def first(before: Weights) -> tuple[Tensor, Heads]:
        x = embed()
        return x, project(x, before)

    @compile
    def between(x: Tensor, mixed: Tensor, after: Weights, before: Weights) -> tuple[Tensor, Heads]:
        x = feed_forward(x, mixed, after)
        return x, project(x, before)

    @compile
    def last(x: Tensor, mixed: Tensor, after: Weights) -> Tensor:
        return (members @ finish(feed_forward(x, mixed, after))).float() / lengths[:, None]

    def forward() -> Tensor:
        rule = (offsets, mask.shape[1], causal)
        x, heads = first(layers[0].before_attention)
        for layer, following in pairwise(layers):
            mixed = _attend(heads, *rule, layer.window)
            x, heads = between(x, mixed, layer.after_attention, following.before_attention)
        return last(x, _attend(heads, *rule, layers[-1].window), layers[-1].after_attention)

    return forward


def _compiled(function: Any) -> Any:
    # These have few distinct kernels, which compile sooner than a pool of workers starts.
    options: dict[str, Any] = {"compile_threads": 1}
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)


def packed_baseline(bench: Bench, name: str, workload: Workload) -> None:
    model, size = model_for(bench, name, torch.bfloat16).model, SIZES[name]
    compile = _compiled if bench.device == "cuda" else lambda function: function
    with torch.no_grad():
        ids, mask = workload.inputs(size, bench.device).values()
        forward = packed_forward(size.family, model, ids, mask, compile)
        replay = graphed(forward, bench.device)
        row = checked(bench, name, workload, replay())
        with bench.alone():
            bench.record(**row, contender="packed baseline", **timed(replay, bench.device))
