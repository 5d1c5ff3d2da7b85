"""Finds the core: the fused attention layers and the token-wise nodes around them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...format.dims import Dim
from ...format.dtypes import is_float
from ...graph.walk import Declined, Graph, Node, Tensor, ancestors, describe, present, producer
from .tokenwise import TokenLayout

# Nodes in running order, each with the positions of its inputs that have a value for each token.
Core: TypeAlias = list[tuple[Node, list[int]]]


@dataclass
class Layer:
    """A fused attention layer."""

    node: Node
    batch: Dim
    length: Dim
    # The model's own [batch, length] mask, and the same as bool, true at the keys that count.
    mask: Tensor | None
    keep: Tensor | None


def find_core(graph: Graph, layers: Sequence[Layer]) -> tuple[TokenLayout, Core]:
    first = layers[0]
    layout = TokenLayout(first.batch, first.length, graph.opset)
    for layer in layers:
        if (layer.batch, layer.length) != (
            first.batch,
            first.length,
        ) or layer.keep is not first.keep:
            raise Declined("the attention layers differ in length or mask")
    varying = {id(node): layout.token_inputs(node) for node in graph.nodes}
    varying.update((id(layer.node), [0, 1, 2]) for layer in layers)
    upstream = ancestors(layer.node.outputs[0] for layer in layers)

    reached = {id(layer.node) for layer in layers}
    for node in upstream:
        if any(id(producer(tensor)) in reached for tensor in present(node.inputs)):
            if varying[id(node)] is None:
                raise Declined(f"{describe(node)}, between attention layers, is not token-wise")
            reached.add(id(node))

    # Masks, and whatever mixes tokens, must run with all that they need before tokens are packed.
    before = set()
    for node in reversed(upstream):
        packs = varying[id(node)] is not None and is_float(node.outputs[0].dtype)
        if id(node) in before or not (packs or id(node) in reached):
            before.add(id(node))
            before.update(id(producer(tensor)) for tensor in present(node.inputs))
    inside = {id(node) for node in upstream} - before

    # Each output's own Identity stays outside, to read the unpacked value.
    finals = {id(producer(tensor)) for tensor in graph.outputs}
    for node in graph.nodes:
        read = {id(producer(node.inputs[index])) for index in varying[id(node)] or ()}
        if read <= inside and read & reached and id(node) not in finals:
            inside.add(id(node))
            reached.add(id(node))
    return layout, [(node, varying[id(node)] or []) for node in graph.nodes if id(node) in inside]
