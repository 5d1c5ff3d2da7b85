"""Finds what values the graph needs: indices within their tables, and well-formed offsets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..backends.segments import host_tensors
from ..config import ValueRule
from ..graph.dims import Dim, dim_text, from_values, is_known, symbols_in
from ..graph.dtypes import BOOL, onnx_from_numpy
from ..graph.edit import Editor, tidy
from ..graph.walk import (
    RESHAPES,
    Graph,
    Node,
    Tensor,
    describe,
    is_constant,
    origin,
    producer,
    scalar_of,
)
from .jagged_rules import divider_behind, jagged_input_rules, jagged_watches

_ALONG_AXIS = ("Gather", "GatherElements", "ScatterElements")
_LOOKUPS = (*_ALONG_AXIS, "GatherND", "ScatterND")
# Every element of the result is one of the first input.
_PICKS = RESHAPES | {"Expand", "Gather", "GatherElements", "Slice", "Tile", "Transpose"}


def lookups(graph: Graph) -> Iterator[tuple[Node, list[Dim]]]:
    """Each node that indexes its first input with its second, and the sizes of those axes."""
    dims = symbols_in(dim for tensor in graph.inputs for dim in tensor.shape)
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


def watch_computed_values(graph: Graph, trusted: set[int]) -> list[ValueRule]:
    """Make each computed index, offsets or divisor an output, for the runtime to check.

    A GPU kernel cannot raise. It stays in bounds whatever it is given, and this turns the wrong
    answer that it then gives into an error. `trusted` has the ids of nodes that a pass made.
    """
    editor, outputs = Editor(graph), {}

    def shown(tensor: Tensor) -> str:
        if tensor.name not in outputs:
            outputs[tensor.name] = editor.add("Identity", [tensor], tensor.dtype, tensor.shape)
        return outputs[tensor.name].name

    watches = list(jagged_watches(graph, trusted))
    for node, sizes in lookups(graph):
        indices = node.inputs[1]
        if indexing_input(node) is None and not _always_fit(indices, sizes):
            rule = ValueRule("", "index", [*map(dim_text, sizes)], True, describe(node))
            watches.append((indices, rule, None))
    for node in _doubtful_divisions(graph):
        divisor = node.inputs[1]
        # The zeros are shown, not the divisor, since an output is zeroed at padding.
        nonzero = editor.add("Cast", [divisor], BOOL, divisor.shape, to=onnx_from_numpy(BOOL))
        zeros = editor.add("Not", [nonzero], BOOL, divisor.shape)
        watches.append((zeros, ValueRule("", "divisor", reader=describe(node)), None))
    rules: dict[tuple, ValueRule] = {}
    for tensor, rule, within in watches:
        rule.tensor = rule.tensor or shown(tensor)
        if within is not None:
            divider = divider_behind(within)
            rule.within = shown(within) if divider is None else divider[0].name
        rules.setdefault((rule.tensor, rule.kind, rule.within, rule.negative, *rule.sizes), rule)
    graph.outputs += outputs.values()
    tidy(graph)
    return list(rules.values())


def _doubtful_divisions(graph: Graph) -> list[Node]:
    """Those of integers whose divisor may be 0, but for shape arithmetic, which the host does."""
    host = host_tensors(graph)
    return [
        node
        for node in graph.nodes
        if node.op in ("Div", "Mod") and not node.domain and node.outputs[0].name not in host
        if (divisor := node.inputs[1]).dtype is not None and divisor.dtype.kind in "iu"
        if not (is_constant(divisor) and divisor.values.all())
    ]


def _always_fit(indices: Tensor, sizes: list[Dim]) -> bool:
    """Whether the indices are a range over the axis, or picked from constants within it."""
    if len(sizes) == 1:
        indices = origin(indices, _PICKS)
        if (steps := producer(indices, "Range")) is not None and indices.shape == sizes:
            return scalar_of(steps.inputs[0]) == 0 and scalar_of(steps.inputs[2]) == 1
    if not is_constant(indices):
        return False
    # An input dimension is at least 1, but an expression in one may be 0.
    least = [size if isinstance(size, int) else int(size.is_Symbol) for size in sizes]
    return bool(((-indices.values <= least) & (indices.values < least)).all())
