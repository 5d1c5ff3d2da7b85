"""Finds what values the graph needs: indices within their tables, and well-formed offsets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..format.config import ValueRule
from ..format.dims import Dim, dim_text, from_values, is_known
from ..format.dtypes import BOOL
from ..graph.ir import Graph, Node, Tensor
from ..graph.walk import input_dims, is_constant, origin, producer, value_sources
from .jagged import jagged_input_rules

_ALONG_AXIS = ("Gather", "GatherElements", "ScatterElements")
_LOOKUPS = (*_ALONG_AXIS, "GatherND", "ScatterND")


def lookups(graph: Graph) -> Iterator[tuple[Node, list[Dim]]]:
    """Each node that indexes its first input with its second, and the sizes of those axes."""
    dims = input_dims(graph)
    for node in graph.nodes:
        if (sizes := _inferred_sizes(node)) is not None and is_known(sizes, dims):
            yield node, sizes


def is_unwatched_lookup(node: Node) -> bool:
    """Whether no rule can cover the node's indices, as only a run tells what they index."""
    sizes = _inferred_sizes(node)
    return node.op in _LOOKUPS and not node.domain and (sizes is None or from_values(*sizes))


def indexed_sizes(
    op: str, attributes: Mapping[str, Any], data: Sequence[Dim], indices: Sequence[Dim]
) -> list[Dim] | None:
    """The sizes of the axes that a lookup indexes, from the shapes of its first two inputs."""
    if op in _ALONG_AXIS:
        return [data[attributes.get("axis", 0)]]
    depth = indices[-1]
    return list(data[attributes.get("batch_dims", 0) :][:depth]) if isinstance(depth, int) else None


def _inferred_sizes(node: Node) -> list[Dim] | None:
    if node.op not in _LOOKUPS or node.domain:
        return None
    shapes = [tensor.shape for tensor in node.inputs[:2]]
    return None if None in shapes else indexed_sizes(node.op, node.attrs, *shapes)


def indexing_input(node: Node) -> Tensor | None:
    """The graph input whose values are the node's indices, if one is."""
    source = origin(node.inputs[1]) if node.op in _ALONG_AXIS else node.inputs[1]
    is_input = not is_constant(source) and producer(source) is None
    return source if is_input and source.dtype.kind in "iu" else None


def input_rules(graph: Graph) -> list[ValueRule]:
    """The rules that can be checked before the graph runs."""
    rules = []
    for node, sizes in lookups(graph):
        if (source := indexing_input(node)) is not None:
            # ONNX takes -1 for a table's last row, but as a token id it is a mistake.
            from_end = not is_constant(node.inputs[0])
            rule = ValueRule(source.name, "index", [*map(dim_text, sizes)], from_end)
            rules += [rule] if rule not in rules else []
    for rule in jagged_input_rules(graph):
        rules += [rule] if rule not in rules else []
    return rules


def mask_inputs(graph: Graph) -> set[str]:
    """The inputs that may be held to 0 and 1, if attention reads them as a mask.

    Token ids and features can mark their own padding, and must stay free to take any value.
    """
    sources, data = value_sources(graph), frozenset[str]()
    for node in graph.nodes:
        matmul = node.op == "MatMul" and not any(map(is_constant, node.inputs))
        if (matmul or node.op in ("jagged_attention", "disentangled_attention")) and not data:
            data = sources.get(node.inputs[0].name, data)
    return {
        tensor.name
        for tensor in graph.inputs
        if tensor.dtype == BOOL or tensor.name not in data or "mask" in tensor.name.lower()
    }
