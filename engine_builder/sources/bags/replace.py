"""Puts one of our ops in the place of each embedding bag of a source."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....plugins.checks import FLOATS
from ....plugins.jagged.jagged_embedding_bag import JAGGED_EMBEDDING_BAG
from ...analysis.jagged import divider_behind, offsets_arguments
from ...errors import BuildError
from ...format.dtypes import INT64
from ...graph.control_flow import is_control, operators_in
from ...graph.conversions import TORCH_FROM_NUMPY
from ...graph.edit import Editor, copy_graph, redirect, tidy
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import named_arguments
from ...graph.terms import Terms
from ...graph.walk import OPEN_END, Declined, describe, is_constant, origin
from ...graph.writer import Writer
from .keyed import Frozen, KeyedBags
from .loops import REDUCTIONS, Bag, bag_from_loop
from .offsets import offsets_of

_OP = JAGGED_EMBEDDING_BAG.name
# Only the export of a saved module writes this attribute, with -1 for none. No engine has it.
PADDING_IDX = "padding_idx"

logger = logging.getLogger("serrate")


class Replaced(NamedTuple):
    graph: Graph
    # The graph with its loops, which the check takes its answers from. None if it is `graph`.
    written: Graph | None
    notes: list[str]
    # The inputs of offsets that may end before their ids do.
    may_end_early: frozenset[str] = frozenset()


def replace_bags(source: Graph, has_samples: bool) -> Replaced:
    if not any(map(_may_be_bag, source.nodes)):
        return Replaced(source, None, [])
    graph = copy_graph(source)
    sweep = _Sweep(graph, has_samples)
    for node in list(graph.nodes):
        sweep.visit(node)
    for group in sweep.keyed.groups():
        sweep.replace_group(group)
    bags, notes = [*sweep.singles, *sweep.batched], sweep.notes
    if not bags:
        return Replaced(source, None, notes)
    tidy(graph)
    _tie_weights_to_ids(graph, sweep.singles)
    if sweep.singles:
        notes.insert(0, f"embedding bags: {len(sweep.singles)} became {_OP}")
    if any(bag.reduces_nothing for bag in bags):
        notes.append("embedding bags: an empty bag gives zeros, as in PyTorch")
    written = _with_zeros_for_empty_bags(source, bags)
    return Replaced(graph, written, notes, _may_end_early(graph, sweep.singles))


class _Sweep:
    def __init__(self, graph: Graph, has_samples: bool) -> None:
        self._write, self._has_samples = Writer(graph), has_samples
        self._terms, self.keyed = Terms(graph, self._write.inference), KeyedBags(self._write)
        self._results: dict[str, Tensor] = {}
        # The node that each waiting bag was read from, by its result's name.
        self._nodes: dict[str, Node] = {}
        self.singles: list[Bag] = []
        self.batched: list[Bag] = []
        self.notes: list[str] = []

    def visit(self, node: Node) -> None:
        self._write.inference.annotate(node)
        self.keyed.visit(node)
        if _may_be_bag(node):
            with self._declining(node):
                bag = bag_from_loop(node, self._terms) if is_control(node) else _bag_from_node(node)
                self._nodes[bag.result.name] = node
                if not self.keyed.claim(bag):
                    self._results[bag.result.name] = self._single(bag)
        # One bag's result may size the next, so each takes its place as the sweep reaches it.
        for old in (tensor for tensor in node.outputs if tensor.name in self._results):
            redirect(old, self._results[old.name])

    def replace_group(self, bags: list[Bag]) -> None:
        try:
            results = self.keyed.pooled(bags)
        except Declined as reason:
            self.notes.append(f"embedding bags: {len(bags)} stay apart, because {reason}")
            for bag in bags:
                with self._declining(self._nodes[bag.result.name]):
                    redirect(bag.result, self._single(bag))
            return
        for bag in bags:
            redirect(bag.result, results[bag.result.name])
        self.batched += bags
        self.notes.append(f"embedding bags: {len(bags)} became one table_batched_embedding_bag")

    def _single(self, bag: Bag) -> Tensor:
        offsets = offsets_of(bag, self._write, self._terms, self._has_samples)
        result = _pooled(bag, offsets, self._write)
        self.singles.append(bag)
        return result

    @contextmanager
    def _declining(self, node: Node) -> Iterator[None]:
        """A loop can stay. A saved module's bag has no other form."""
        try:
            yield
        except Declined as reason:
            if not is_control(node):
                raise BuildError(f"cannot build {describe(node)}, because {reason}") from None
            if isinstance(reason, Frozen) and not any(str(reason) in note for note in self.notes):
                # The check is about to fail, and no report is then written.
                logger.warning("%s", reason)
            self.notes.append(
                f"embedding bags: {describe(node)} is left as written, because {reason}"
            )


def _may_be_bag(node: Node) -> bool:
    if is_control(node):
        return node.op == "Loop" and not operators_in(node).isdisjoint(REDUCTIONS.values())
    return node.op == _OP and PADDING_IDX in node.attrs


def _bag_from_node(node: Node) -> Bag:
    padding = node.attrs[PADDING_IDX]
    given = named_arguments(node).values()
    return replace(Bag(node.outputs[0], *given), padding=None if padding < 0 else padding)


def _pooled(bag: Bag, offsets: Tensor, write: Writer) -> Tensor:
    table, ids, weights = bag.table, bag.ids, bag.weights
    if TORCH_FROM_NUMPY.get(table.dtype) not in FLOATS:
        raise Declined(f"its table is {table.dtype}")
    if weights is not None and weights.shape != ids.shape and not _tied_dims(bag, write.editor):
        raise Declined("its weights cannot be shown to be as many as its ids")

    def pool(table: Tensor, mode: str, weights: Tensor | None = None) -> Tensor:
        given = [] if weights is None else [weights]
        return write.plugin(_OP, table, ids, offsets, *given, mode=mode)

    dtype = bag.result.dtype or table.dtype
    if bag.padding is None:
        return write.cast(pool(table, bag.mode, weights), dtype)
    table = _with_neutral_row(bag, write.editor)
    if weights is not None:
        weights = write("Where", write("Equal", ids, bag.padding), 0, weights)
    result = pool(table, "max" if bag.mode == "max" else "sum", weights)
    if bag.mode != "sum":
        is_real = (np.arange(table.shape[0]) != bag.padding)[:, None]
        counts = pool(write.editor.constant(is_real, table.dtype), "sum")
        if bag.mode == "mean":
            result = write("Div", result, write("Max", counts, 1))
        else:
            result = write("Where", write("Greater", counts, 0), result, 0)
    return write.cast(result, dtype)


def _with_neutral_row(bag: Bag, editor: Editor) -> Tensor:
    """The table, with a row at the padding id that changes no sum, or no maximum."""
    table, padding = origin(bag.table, ["Identity"]), bag.padding
    if not is_constant(table) or padding not in range(table.shape[0]):
        raise Declined("its padding id is not a row of a constant table")
    neutral = np.fmin.reduce(table.values) if bag.mode == "max" else 0
    if (table.values[padding] == neutral).all():
        return table
    values = table.values.copy()
    values[padding] = neutral
    return editor.constant(values)


def _tied_dims(bag: Bag, editor: Editor) -> bool:
    """Whether ids and weights are counted by input dimensions, which can be given one name."""
    dims = [tensor.shape[0] for tensor in (bag.ids, bag.weights) if tensor is not None]
    return all(str(dim) in editor.input_axes for dim in dims)


def _tie_weights_to_ids(graph: Graph, bags: list[Bag]) -> None:
    """PyTorch takes one weight for each id, though an export may name the two counts apart."""
    same = {bag.weights.shape[0]: bag.ids.shape[0] for bag in bags if bag.weights is not None}
    for tensor in graph.inputs:
        tensor.shape = [same.get(dim, dim) for dim in tensor.shape]


def _may_end_early(graph: Graph, bags: list[Bag]) -> frozenset[str]:
    """Offsets that only plain sums read. PyTorch's other bags give later ids to the last bag."""

    def inputs_behind(offsets: Iterable[Tensor]) -> Counter[str]:
        dividers = filter(None, map(divider_behind, offsets))
        return Counter(source.name for source, kind in dividers if kind == "offsets")

    read = inputs_behind(offsets for offsets, _, _ in offsets_arguments(graph))
    summed = inputs_behind(bag.offsets for bag in bags if (bag.mode, bag.padding) == ("sum", None))
    return frozenset(name for name, count in read.items() if summed[name] == count)


def _with_zeros_for_empty_bags(source: Graph, bags: list[Bag]) -> Graph:
    """The older exporter leaves the mean or maximum of nothing to the runtime."""
    graph = copy_graph(source)
    editor, tensors = Editor(graph), graph.tensors()

    def add(op: str, *inputs: Tensor | list[int]) -> Tensor:
        given = [editor.constant(t, INT64) if isinstance(t, list) else t for t in inputs]
        return editor.add(op, given, None, None)  # pyright: ignore

    for bag in (bag for bag in bags if bag.reduces_nothing):
        result, offsets = tensors[bag.result.name], tensors[bag.offsets.name]
        readers, column = list(result.outputs), add("Reshape", offsets, [-1, 1])
        empty = add("Equal", add("Slice", column, [0], [-1]), add("Slice", column, [1], [OPEN_END]))
        redirect(result, add("Where", empty, editor.constant(0, bag.table.dtype), result), readers)
    tidy(graph)
    return graph
