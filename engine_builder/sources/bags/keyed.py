"""Recognises a KeyedJaggedTensor that a model takes apart, and pools all its features at once.

    ids = values.split(lengths.view(F, B).sum(1))
    pooled[f] = embedding_bag(ids[f], table[f], a zero and the running total of row f)

The split fails unless the lengths add up to the values, so bag b of feature f is sequence
f * B + b of the values as they are.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....plugins.checks import FLOATS
from ....plugins.jagged.table_batched_embedding_bag import TABLE_BATCHED_EMBEDDING_BAG
from ....plugins.op import NAMESPACE
from ...format.dims import Dim, is_static
from ...format.dtypes import INT32, INT64
from ...graph.conversions import TORCH_FROM_NUMPY
from ...graph.ir import Node, Tensor
from ...graph.walk import (
    RESHAPES,
    Declined,
    axes_of,
    is_constant,
    origin,
    present,
    producer,
    scalar_of,
)
from ...graph.writer import Writer
from .loops import Bag


class Rows(NamedTuple):
    """A tensor with a row, or for "totals" one number, for each of some features."""

    # "lengths", "ends" (their running total), "offsets" (a zero, then that) or "totals".
    kind: str
    lengths: Tensor
    features: tuple[int, ...]
    # How many features the lengths hold.
    held: int


class KeyedBags:
    """Collects the bags of each keyed input during a sweep of the graph."""

    def __init__(self, write: Writer) -> None:
        self._write = write
        self._rows: dict[str, Rows] = {}
        self._sizes: dict[tuple[str, int, int], Dim] = {}
        # The parts of a split by feature: the whole, and that feature's totals.
        self._parts: dict[str, tuple[Tensor, Rows]] = {}
        self._groups: dict[tuple, list[Bag]] = defaultdict(list)

    def visit(self, node: Node) -> None:
        """Call it for each node, once that is annotated."""
        if any(tensor.shape is None for tensor in present((*node.inputs, *node.outputs))):
            return
        if node.op == "Split" and node.inputs[0].name not in self._rows:
            self._split_by_feature(node)
        for index, tensor in enumerate(node.outputs):
            if tensor.dtype in (INT32, INT64) and (rows := self._rows_of(node, index)):
                self._rows[tensor.name] = rows

    def claim(self, bag: Bag) -> bool:
        """Whether the bag pools one feature. It then waits in `groups`."""
        offsets, ids = self._rows.get(bag.offsets.name), self._part(bag.ids)
        if offsets is None or offsets.kind != "offsets":
            return False
        if ids is None:
            split = producer(origin(bag.ids), "Split")
            if split and is_static(bag.ids.shape) and not is_static(split.inputs[0].shape):
                raise Frozen(
                    "the export froze how many ids each feature has, as tracing does with "
                    "tolist(); export it with dynamo=True"
                )
            return False
        if not _same_features(offsets, ids[1]):
            return False
        self._groups[ids[0].name, offsets.lengths.name, offsets.held].append(bag)
        return True

    def groups(self) -> list[list[Bag]]:
        return list(self._groups.values())

    def pooled(self, bags: Sequence[Bag]) -> dict[str, Tensor]:
        """What replaces each result of a group. Raises `Declined` if one op cannot give all."""
        bags = sorted(bags, key=lambda bag: self._rows[bag.offsets.name].features)
        rows = [self._rows[bag.offsets.name] for bag in bags]
        if [row.features[0] for row in rows] != list(range(rows[0].held)):
            raise Declined(f"the {rows[0].held} features do not have one bag each")
        if any(bag.mode == "max" or bag.padding is not None for bag in bags):
            raise Declined("one takes a maximum, or has a padding id")
        tables = [origin(bag.table, ["Identity"]) for bag in bags]
        dtypes = {TORCH_FROM_NUMPY.get(table.dtype) for table in tables}
        if len(dtypes) > 1 or dtypes.isdisjoint(FLOATS):
            raise Declined("their tables are not of one float type")
        if not all(is_static(table.shape) for table in tables):
            raise Declined("a table has a dynamic size")
        write, values = self._write, self._parts[origin(bags[0].ids, RESHAPES).name][0]
        weights = self._weights(bags, rows)
        if weights and weights[0].shape != values.shape:
            if not all(str(t.shape[0]) in write.editor.input_axes for t in (values, *weights)):
                raise Declined("their weights cannot be shown to be as many as their ids")
            for tensor in write.editor.graph.inputs:
                old = weights[0].shape[0]
                tensor.shape = [values.shape[0] if dim == old else dim for dim in tensor.shape]
        offsets = write.plugin("lengths_to_offsets", rows[0].lengths)
        joined = write.plugin(
            TABLE_BATCHED_EMBEDDING_BAG.name,
            *(*tables, values, offsets, *weights),
            tables_count=len(tables),
            mode=",".join(bag.mode for bag in bags),
        )
        parts = write.split(joined, [table.shape[1] for table in tables], axis=1)
        return {
            bag.result.name: write.cast(part, bag.result.dtype or joined.dtype)
            for bag, part in zip(bags, parts, strict=True)
        }

    def _weights(self, bags: Sequence[Bag], rows: Sequence[Rows]) -> list[Tensor]:
        if all(bag.weights is None for bag in bags):
            return []
        parts = [self._part(bag.weights) if bag.weights else None for bag in bags]
        for part, row in zip(parts, rows, strict=True):
            if not (part and parts[0] and part[0] is parts[0][0] and _same_features(part[1], row)):
                raise Declined("their weights are not one vector that is split as their ids are")
        return [part[0] for part in parts[:1] if part]

    def _part(self, tensor: Tensor) -> tuple[Tensor, Rows] | None:
        return self._parts.get(origin(tensor, RESHAPES).name)

    def _split_by_feature(self, node: Node) -> None:
        whole, *sizes = present(node.inputs)
        totals = self._rows.get(sizes[0].name) if sizes and len(whole.shape) == 1 else None
        if not totals or totals.kind != "totals" or totals.features != tuple(range(totals.held)):
            return
        for feature, part in zip(totals.features, node.outputs, strict=False):
            self._parts[part.name] = whole, totals._replace(features=(feature,))
            # A feature has as many weights as ids.
            key = totals.lengths.name, totals.held, feature
            part.shape = [self._sizes.setdefault(key, part.shape[0])]
            self._write.inference.forget(part)

    def _rows_of(self, node: Node, index: int) -> Rows | None:
        if not node.inputs or (node.domain and node.domain != NAMESPACE):
            return None
        source, result = node.inputs[0], node.outputs[index]
        if node.op == "Concat":
            return self._joined(node)
        if (rows := self._rows.get(source.name)) is None:
            is_table = node.op == "Reshape" and (len(source.shape), len(result.shape)) == (1, 2)
            if not (is_table and isinstance(count := result.shape[0], int) and count > 1):
                return None
            return Rows("lengths", source, tuple(range(count)), count)
        last = len(source.shape) - 1
        match node.op, rows.kind:
            case "Cast" | "Identity", _:
                return rows
            case "ReduceSum", "lengths" if axes_of(node) == [last]:
                return rows._replace(kind="totals")
            case "CumSum", "lengths" if not any(node.attrs.values()):
                along_last = scalar_of(node.inputs[1]) in (last, -1)
                return rows._replace(kind="ends") if along_last else None
            case "lengths_to_offsets", "lengths" if last == 0:
                return rows._replace(kind="offsets")
            case op, kind if op in RESHAPES:
                is_row = len(rows.features) == 1 and list(result.shape[:-1]) in ([], [1])
                return rows if kind == "totals" or is_row else None
        is_stacked = list(source.shape[:1]) == [len(rows.features)]
        if is_stacked and (rows.kind == "totals" or last == 1):
            picks = _picked(node, index, rows.features)
            return rows._replace(features=picks) if picks else None
        return None

    def _joined(self, node: Node) -> Rows | None:
        parts, rank = [self._rows.get(t.name) for t in node.inputs], len(node.outputs[0].shape)
        if (last := parts[-1]) is None:
            return None
        if last.kind == "ends" and len(parts) == 2 and node.attrs["axis"] in (rank - 1, -1):
            return last._replace(kind="offsets") if _is_one_zero(node.inputs[0]) else None
        alike = [p for p in parts if p and p.kind == "totals" and _same_input(p, last)]
        if rank == 1 and len(alike) == len(parts):
            return last._replace(features=tuple(f for part in alike for f in part.features))
        return None


class Frozen(Declined):
    """The exported model works only at its example's sizes."""


def _same_input(one: Rows, other: Rows) -> bool:
    return one.lengths is other.lengths and one.held == other.held


def _same_features(one: Rows, other: Rows) -> bool:
    return _same_input(one, other) and one.features == other.features


def _is_one_zero(tensor: Tensor) -> bool:
    """Whether each row is a single 0."""
    if list(tensor.shape[-1:]) != [1]:
        return False
    source = origin(tensor, RESHAPES | {"Cast", "Expand"})
    if (fill := producer(source, "ConstantOfShape")) is not None:
        return "value" not in fill.attrs or not fill.attrs["value"].values.any()
    return is_constant(source) and not source.values.any()


def _picked(node: Node, index: int, features: tuple[int, ...]) -> tuple[int, ...] | None:
    """The features of one result of a node that takes whole rows."""
    rest = present(node.inputs[1:])
    if not all(map(is_constant, rest)) or node.attrs.get("axis", 0) != 0:
        return None
    match node.op, *(tensor.values.tolist() for tensor in rest):
        case ("Slice", [start], [end]) | ("Slice", [start], [end], [0]):
            return features[start:end]
        case "Slice", [start], [end], [0], [1]:
            return features[start:end]
        case "Gather", int(at) | [int(at)] if -len(features) <= at < len(features):
            return (features[at],)
        case "Split", *_ if is_static(sizes := [tensor.shape[0] for tensor in node.outputs]):
            ends = np.cumsum([0, *sizes])
            return features[ends[index] : ends[index + 1]]
    return None
