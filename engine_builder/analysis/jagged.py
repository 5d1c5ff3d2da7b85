"""Finds which tensors are offsets, lengths, counts or indices of an op, and what they describe."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from ...plugins.jagged.table_batched_embedding_bag import TABLE_BATCHED_EMBEDDING_BAG
from ..errors import BuildError
from ..format.config import ValueRule
from ..format.dims import Dim, dim_text, is_known, is_static
from ..format.layout import DIVIDERS, BatchLayout
from ..graph.ir import Graph, Node, Tensor
from ..graph.plugin_nodes import divided_by_offsets, named_arguments, op_of, plugin_calls
from ..graph.walk import describe, input_dims, is_constant, origin, present, producer, scalar_of

# A computed tensor, its rule, and for counts the offsets that they lie within.
Watch = tuple[Tensor, ValueRule, Tensor | None]


def declare_jagged(graph: Graph, declarations: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
    """Read `OFFSETS:VALUES[,VALUES]`, and give each one's values a common first dimension.

    Returns each declaration's offsets with the first of its values. Call it before `simplify`.
    """
    inputs, declared = {tensor.name: tensor for tensor in graph.inputs}, []
    for text in declarations:
        # Names can hold colons.
        cuts = ([text[:at], *text[at + 1 :].split(",")] for at, c in enumerate(text) if c == ":")
        found = next((parts for parts in cuts if set(parts) <= inputs.keys()), None)
        if found is None:
            raise BuildError(
                f"--jagged is {text!r} but must be OFFSETS:VALUES[,VALUES], all of them inputs; "
                f"the inputs are {', '.join(map(repr, inputs))}"
            )
        divider, *values = (inputs[name] for name in found)
        if len(divider.shape) != 1 or divider.dtype.kind != "i":
            raise BuildError(
                f"--jagged takes {divider.name!r} for offsets but it is {divider.dtype} "
                f"{divider.shape}; put a vector of whole numbers before the colon"
            )
        for tensor in values:
            if is_static(tensor.shape[:1]) or tensor.shape[0] == divider.shape[0]:
                raise BuildError(
                    f"--jagged takes {tensor.name!r} for values but it has shape {tensor.shape}; "
                    "its first axis must be dynamic, and not that of the offsets"
                )
            old, new = tensor.shape[0], values[0].shape[0]
            for other in graph.inputs:
                other.shape = [new if dim == old else dim for dim in other.shape]
        declared.append((divider, values[0]))
    return declared


def declared_rules(graph: Graph, declared: Sequence[tuple[Tensor, Tensor]]) -> list[ValueRule]:
    shown = {rule.tensor: rule for rule in jagged_input_rules(graph) if rule.kind in DIVIDERS}
    rules = []
    for divider, values in declared:
        summed = any(
            origin(node.inputs[0]) is divider
            for node in graph.nodes
            if node.op in ("CumSum", "lengths_to_offsets")
        )
        is_lengths = summed or "length" in divider.name.lower()
        guess = ValueRule(divider.name, "lengths" if is_lengths else "offsets")
        rules.append(replace(shown.get(divider.name, guess), sizes=[dim_text(values.shape[0])]))
    return rules


def jagged_input_rules(graph: Graph) -> Iterator[ValueRule]:
    """The rules that the ops set for the graph's inputs."""
    for offsets, rows, node in offsets_arguments(graph):
        if (rule := divider_rule(graph, offsets, rows, features_of(node))) is not None:
            yield rule
    for indices, rule, node in _indices(graph):
        if (rule := _on_inputs(graph, indices, rule, node)) is not None:
            yield rule


def jagged_watches(graph: Graph, trusted: set[int]) -> Iterator[Watch]:
    """What can be checked only as the graph runs. A rule that names its tensor is for an input."""
    for offsets, rows, node in offsets_arguments(graph):
        if id(node) not in trusted and not divider_rule(graph, offsets, rows, features_of(node)):
            sizes = [] if rows is None else [dim_text(rows)]
            yield offsets, ValueRule("", "offsets", sizes, reader=describe(node)), None
    for indices, rule, node in _indices(graph):
        if _on_inputs(graph, indices, rule, node) is None:
            within = named_arguments(node)["offsets"] if rule.kind == "feature_index" else None
            yield indices, replace(rule, reader=describe(node)), within
    for node, op, arguments in plugin_calls(graph):
        within = next((arguments[name] for name in op.offsets), None)
        for counts in (arguments[name] for name in op.counts if arguments[name] is not None):
            source = _input_behind(counts)
            name, reader = ("", describe(node)) if source is None else (source.name, "")
            yield counts, ValueRule(name, "counts", reader=reader), within


def features_of(node: Node) -> int:
    """How many features the node's offsets hold, one after another."""
    is_batched = op_of(node) is TABLE_BATCHED_EMBEDDING_BAG
    return len(named_arguments(node)["tables"]) if is_batched else 1


def divider_behind(offsets: Tensor) -> tuple[Tensor, Literal["offsets", "lengths"]] | None:
    """The input of offsets or lengths that this tensor is, or is the running total of."""
    kind, lengths = "offsets", summed_lengths(origin(offsets))
    if lengths is not None:
        offsets, kind = lengths, "lengths"
    source = _input_behind(offsets)
    return (source, kind) if source is not None and len(source.shape) == 1 else None


def divider_rule(
    graph: Graph, offsets: Tensor, rows: Dim | None, features: int = 1
) -> ValueRule | None:
    """The rule for an input that makes these offsets valid, and makes them end at `rows`."""
    divider, dims = divider_behind(offsets), input_dims(graph)
    starts, end = closed_starts(origin(offsets)) or (None, None)
    if starts is not None and end == rows and (source := _input_behind(starts)) is not None:
        # The last sequence ends where some input does.
        has_end = any(list(tensor.shape[:1]) == [rows] for tensor in graph.inputs)
        divider = (source, "starts") if has_end and len(source.shape) == 1 == features else None
    if divider is None or rows is None or not is_known([rows], dims):
        return None
    # A fixed size that no input has is a capacity, which the offsets need not fill.
    if is_static([rows]) and all(tensor.shape[:1] != [rows] for tensor in graph.inputs):
        return None
    source, kind = divider
    return ValueRule(source.name, kind, [dim_text(rows)], features=features)


def _on_inputs(graph: Graph, indices: Tensor, rule: ValueRule, node: Node) -> ValueRule | None:
    """The rule of `_indices`, if all that it reads are inputs."""
    if (source := _input_behind(indices)) is None:
        return None
    if rule.kind == "index":
        return replace(rule, tensor=source.name)
    offsets = named_arguments(node)["offsets"]
    divider = divider_rule(graph, offsets, indices.shape[0], features_of(node))
    is_whole = divider is not None and list(source.shape) == list(indices.shape)
    return (
        replace(rule, tensor=source.name, within=divider.tensor) if divider and is_whole else None
    )


def _input_behind(tensor: Tensor) -> Tensor | None:
    source = origin(tensor)
    is_input = not is_constant(source) and producer(source) is None
    # PyTorch cannot compare the wider unsigned types, so those are checked after their Cast.
    return source if is_input and (source.dtype.kind == "i" or source.dtype == "uint8") else None


def summed_lengths(offsets: Tensor) -> Tensor | None:
    """The lengths, if this is a zero followed by their running total."""
    if (node := producer(offsets, "lengths_to_offsets")) is not None:
        return node.inputs[0]
    if (totals := _after_a_zero(offsets)) is not None:
        return _totalled(totals)
    padded = _totalled(offsets)
    return None if padded is None else _after_a_zero(padded)


def closed_starts(offsets: Tensor) -> tuple[Tensor, Dim] | None:
    """The starts and the size, if this is a vector followed by the size of a first axis."""
    node = producer(offsets, "Concat")
    if node is None or len(node.inputs) != 2 or list(node.inputs[1].shape or ()) != [1]:
        return None
    starts, end = node.inputs[0], origin(node.inputs[1])
    if is_constant(end):
        return starts, int(end.values.item())
    pick = producer(end, "Gather")
    whole = producer(pick.inputs[0], "Shape") if pick and scalar_of(pick.inputs[1]) == 0 else None
    return (starts, whole.inputs[0].shape[0]) if whole and not whole.attrs else None


def _totalled(tensor: Tensor) -> Tensor | None:
    node = producer(origin(tensor), "CumSum")
    return node.inputs[0] if node is not None and not any(node.attrs.values()) else None


def _after_a_zero(tensor: Tensor) -> Tensor | None:
    node = producer(origin(tensor), "Concat", "Pad")
    if node is None or len(tensor.shape or ()) != 1:
        return None
    if node.op == "Concat":
        return node.inputs[1] if len(node.inputs) == 2 and scalar_of(node.inputs[0]) == 0 else None
    pads, fill = node.inputs[1], present(node.inputs[2:3])
    in_front = is_constant(pads) and pads.values.tolist() == [1, 0]
    zero = node.attrs.get("mode", "constant") == "constant" and not (
        fill and scalar_of(fill[0]) != 0
    )
    return node.inputs[0] if in_front and zero else None


def offsets_arguments(graph: Graph) -> Iterator[tuple[Tensor, Dim | None, Node]]:
    """Each offsets argument, with the rows that it divides if the input dimensions tell."""
    dims = input_dims(graph)
    for node, _, arguments in plugin_calls(graph):
        for name, values in divided_by_offsets(node).items():
            if arguments[name] is not None:
                rows = values.shape[0]
                yield arguments[name], rows if is_known([rows], dims) else None, node


def _indices(graph: Graph) -> Iterator[tuple[Tensor, ValueRule, Node]]:
    dims = input_dims(graph)
    for node, op, arguments in plugin_calls(graph):
        for name, table in op.indices.items():
            if is_known(size := arguments[table].shape[:1], dims):
                yield arguments[name], ValueRule("", "index", [dim_text(size[0])]), node
        if op is TABLE_BATCHED_EMBEDDING_BAG:
            sizes = [table.shape[0] for table in arguments["tables"]]
            if is_known(sizes, dims):
                kind = "index" if len(set(sizes)) == 1 else "feature_index"
                sizes = [*map(dim_text, sizes[:1] if kind == "index" else sizes)]
                yield arguments["indices"], ValueRule("", kind, sizes), node


def describe_jagged(layout: BatchLayout) -> list[str]:
    """A note for each jagged input."""
    notes = []
    for rule in layout.dividers:
        values = [name for name, dim in layout.first_axes.items() if dim == rule.sizes[0]]
        what = ", ".join(values) or f"{rule.sizes[0]} rows"
        most = f", with at most {rule.longest} rows in a sequence" if rule.longest else ""
        most += f", for {rule.features} features, one after another" * (rule.features > 1)
        notes.append(f"jagged: {rule.tensor} holds the {rule.kind} of {what}{most}")
    return notes
