"""Replaces each node that has an exact spelling. The others stay, and run in ONNX Runtime."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from ...format.config import ValueRule
from ...graph.edit import copy_graph, redirect, tidy
from ...graph.ir import Graph, Node
from ...graph.walk import QUANTISERS, Declined, present
from .attention import AttentionWriter, attention, group_query_attention, multi_head_attention
from .layers import LAYERS
from .rotary import runtime_rotary

_SPELLINGS = LAYERS | {
    "Attention": attention,
    "MultiHeadAttention": multi_head_attention,
    "GroupQueryAttention": group_query_attention,
    "RotaryEmbedding": runtime_rotary,
}


class Spelled(NamedTuple):
    graph: Graph
    # What the spelling takes the inputs to hold.
    rules: list[ValueRule]
    notes: list[str]


def spell_out(written: Graph, any_mask: bool) -> Spelled | None:
    """None if there is nothing to spell out. `written` stays as it is."""
    if not any(map(_has_spelling, written.nodes)):
        return None
    if any(node.op.startswith(QUANTISERS) for node in written.nodes):
        # Other roundings flip its whole numbers, which moved a quantised MiniLM's output by 5%.
        return None
    graph, counts = copy_graph(written), Counter[str]()
    write = AttentionWriter(graph, any_mask)
    for node in list(graph.nodes):
        with suppress(Declined):
            _replace(node, write)
            counts[node.op] += 1
            continue
        write.inference.annotate(node)
    tidy(graph)
    if not counts:
        return None
    listed, masks = ", ".join(f"{op} {n}" for op, n in counts.items()), sorted(write.right_padded)
    notes = [f"ONNX Runtime's operators: spelled out {listed}"]
    notes += [
        f"mask: {name!r} must be padded on the right, as the file only counts its ones; "
        "--keep-padding takes any"
        for name in masks
    ]
    return Spelled(graph, [ValueRule(name, "right_padded") for name in masks], notes)


def _has_spelling(node: Node) -> bool:
    domain = None if node.op == "SimplifiedLayerNormalization" else "com.microsoft"
    return node.op in _SPELLINGS and node.domain == domain


def _replace(node: Node, write: AttentionWriter) -> None:
    if not _has_spelling(node):
        raise Declined
    if any(tensor.shape is None or tensor.dtype is None for tensor in present(node.inputs)):
        raise Declined
    results = dict(enumerate(_SPELLINGS[node.op](node, write)))
    read = {
        index: tensor for index, tensor in enumerate(node.outputs) if tensor.name and tensor.outputs
    }
    found = {index: result for index in read if (result := results.get(index)) is not None}
    if found.keys() != read.keys():
        raise Declined
    for index, tensor in read.items():
        redirect(tensor, found[index])
