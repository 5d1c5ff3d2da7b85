"""Recognises a lookup of each row's last token, which never reads padding.

hidden[arange(batch), mask.sum(1) - 1]                      if rows are padded on the right
hidden[arange(batch), (arange(length) * mask).argmax(1)]    with any padding
"""

from ...analysis.merging.bounds import Bounds
from ...analysis.merging.follow import counts_from_zero
from ...analysis.value_rules import input_rules
from ...format.config import Padding
from ...format.dims import Dim
from ...format.dtypes import FP32, INT32, INT64
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import RESHAPES, axes_of, either_order, origin, producer, scalar_of
from .core import TokenLayout


def reads_last_token(
    graph: Graph, node: Node, layout: TokenLayout, padding: Padding | None, pads_right: bool
) -> bool:
    if padding is None or padding.value or node.op not in ("Gather", "GatherElements", "GatherND"):
        return False
    reader = _Reader(graph, layout, padding.input)
    place = reader.place(node)
    if place is None:
        return False
    return reader.is_highest_kept(place) or (pads_right and reader.is_count_less_one(place))


class _Reader:
    def __init__(self, graph: Graph, layout: TokenLayout, mask: str) -> None:
        self._layout, self._mask, self._bounds = layout, mask, Bounds(graph, [])
        self._is_ids = any(rule.tensor == mask for rule in input_rules(graph))

    def place(self, node: Node) -> Tensor | None:
        """The one position that the lookup reads in each row, as it was computed."""
        (data, indices), layout = node.inputs, self._layout
        lead, axis = layout.leading(data), node.attrs.get("axis", 0) % len(data.shape)
        if node.op == "GatherElements":
            return self._by_row(indices) if (lead, axis) == (2, 1) else None
        pairs = []
        if node.op == "GatherND" and lead == 2 and not node.attrs.get("batch_dims"):
            joined = producer(indices, "Concat")
            widths = [t.shape and t.shape[-1] for t in (*joined.inputs, indices)] if joined else []
            if joined and widths == [1, 1, 2]:
                pairs = [joined.inputs]
        elif node.op == "Gather" and (lead, axis) == (1, 0):
            # The older exporter flattens the rows, and reads at `row * length + place`.
            for start, place in either_order(producer(indices, "Add")):
                for row, width in either_order(producer(start, "Mul")):
                    if self._bounds.value(width) == layout.length:
                        pairs.append([row, place])
        for row, place in pairs:
            if self._counts(self._by_row(row), layout.batch) and len(row.shape) == len(place.shape):
                return self._by_row(place)
        return None

    def is_count_less_one(self, place: Tensor) -> bool:
        node = producer(place, "Sub", "Add", "Clip", "Max")
        if node is None:
            return False
        (first, *rest), values = node.inputs, [scalar_of(t) for t in node.inputs[1:] if t.name]
        source = self._by_row(first)
        if node.op in ("Clip", "Max"):
            at_zero = values == [0] and bool(rest[0].name)
            return at_zero and source is not None and self.is_count_less_one(source)
        total = producer(source, "ReduceSum") if source else None
        if not total or values != [1 if node.op == "Sub" else -1]:
            return False
        return axes_of(total) == [1] and self._is_counted(total.inputs[0])

    def is_highest_kept(self, place: Tensor) -> bool:
        """With only a first token all products are 0, and the first of them is taken."""
        node = producer(place, "ArgMax")
        if (
            node is None
            or node.attrs.get("select_last_index")
            or node.attrs.get("axis") not in (1, -1)
        ):
            return False
        length = self._layout.length
        return any(
            self._is_mask(mask)
            and list(positions.shape) in ([length], [1, length])
            and self._counts(origin(positions), length)
            for mask, positions in either_order(producer(_uncast(node.inputs[0]), "Mul"))
        )

    def _by_row(self, tensor: Tensor) -> Tensor | None:
        """What it is a copy of, if each step keeps the rows on the first axis."""
        while list(tensor.shape or ())[:1] == [self._layout.batch]:
            node = producer(tensor := _uncast(tensor), *RESHAPES, "Expand", "Tile")
            if node is None:
                return tensor
            if node.op not in RESHAPES and len(node.inputs[0].shape or ()) != len(tensor.shape):
                break
            tensor = node.inputs[0]
        return None

    def _counts(self, tensor: Tensor | None, size: Dim) -> bool:
        return tensor is not None and counts_from_zero(tensor, self._bounds) == size

    def _is_counted(self, tensor: Tensor) -> bool:
        """Whether it is 1 at tokens and 0 at padding. For token ids, that is `ids != 0`."""
        if not self._is_ids:
            return self._is_mask(tensor)
        negation = producer(_uncast(tensor), "Not")
        test = negation and producer(negation.inputs[0], "Equal")
        return bool(test and self._is_mask(test.inputs[0]) and scalar_of(test.inputs[1]) == 0)

    def _is_mask(self, tensor: Tensor) -> bool:
        return _uncast(tensor).name == self._mask


def _uncast(tensor: Tensor) -> Tensor:
    """Only through types that hold any position."""
    while (node := producer(tensor, "Cast")) and tensor.dtype in (INT32, INT64, FP32):
        tensor = node.inputs[0]
    return tensor
