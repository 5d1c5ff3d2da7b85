"""Shows that the positions which merging adds to a shorter request reach none of its outputs.

It holds of every tensor that, cut to the request's own length, it is what the request gives alone.
A node may work along the length only where the added positions hold a value that it ignores.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ...format.config import Padding
from ...format.dims import from_values, symbol
from ...format.dtypes import BOOL, is_float
from ...format.markers import RUNTIME_DOMAIN
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import named_arguments, op_of
from ...graph.walk import MASKED, origin, present, producer, scalar_of
from .bounds import Bounds, at_least
from .follow import Column, Follower, Stop, counts_from_zero, is_reshape, quotient
from .operators import BROADCASTING, works_along

_ATTENTION = ("jagged_attention", "disentangled_attention")
_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "MatMul", "Conv")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.not_,
    "And": operator.mul,
    "Or": max,
    "Max": max,
    "Min": min,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Expand": float,
    "IsNaN": math.isnan,
}


class Fill(NamedTuple):
    """What a tensor holds at the added positions of one axis, counted from the last."""

    axis: int
    value: float
    # Set where a score was added to `value`, which is then only known to mask.
    rough: bool = False


class Lengths(Follower):
    what = "the padded length"

    def __init__(
        self, graph: Graph, bounds: Bounds, padding: Padding, length: str, first_is_real: bool
    ) -> None:
        super().__init__(graph, {length}, bounds)
        self._length, self._first_is_real = symbol(length), first_is_real
        self._fills = {padding.input: Fill(-1, padding.value)}

    def size_inputs(self, node: Node) -> set[int]:
        if op_of(node):
            return {1, 2} if node.op == "relative_position_bias" else set()
        return set() if node.op == "Resize" else super().size_inputs(node)

    def apply(self, node: Node, operands: list[tuple[int, Tensor]]) -> None:
        result = node.outputs[0]
        if (node.domain, node.op) == (RUNTIME_DOMAIN, "Spans"):
            return
        for tensor in present(node.outputs):
            sizes = [tensor.shape[axis] for axis in self.axes(tensor)]
            factors = [quotient(size, self._length) for size in sizes]
            if from_values(*tensor.shape) or any(f is None or self.counts(f) for f in factors):
                raise Stop(f"has the shape {tensor.shape}, which padding does more than lengthen")
            if len(factors) > 1 and set(factors) != {1}:
                raise Stop("folds one of two lengths into another axis")
        long = [(index, tensor) for index, tensor in operands if self.axes(tensor)]
        if node.op in _ATTENTION:
            self._attention(node)
        elif (columns := self.columns(node)) and self._picks_positions(node, columns):
            return
        elif not long:
            self._create(node)
        elif is_reshape(node):
            self.reshape(node)
            self._move_fill(node, self.axes(node.inputs[0]), self.axes(result))
        else:
            self._carry(node, long)

    def _starts_rows(self, node: Node) -> bool:
        """Whether it is `Range(0, batch * length + 1, length)`, the offsets of whole rows."""
        return node.op == "Range" and self.bounds.value(node.inputs[2]) == self._length

    def inputs(self, node: Node) -> list[tuple[int, Tensor]]:
        # Fused attention reads the length from its offsets, only to know where each row starts.
        inputs = super().inputs(node)
        return [pair for pair in inputs if pair[0] != 3] if self._by_rows(node) else inputs

    def _by_rows(self, node: Node) -> bool:
        maker = producer(origin(node.inputs[3])) if node.op in _ATTENTION else None
        if maker is None or maker.op == "Spans":
            return maker is not None
        return self._starts_rows(maker) and self.bounds.value(maker.inputs[0]) == 0

    def _create(self, node: Node) -> None:
        """A node that makes a length axis from sizes alone. A longer one must begin the same."""
        repeats_one = node.op == "Tile" and all(
            node.inputs[0].shape[axis] == 1 for axis in self.axes(node.outputs[0])
        )
        from_start = node.op == "Slice" and at_least(self.bounds[node.inputs[1]].low, 0)
        counted = node.op in ("Range", "relative_position_bias")
        if not (repeats_one or from_start or counted or node.op in ("Expand", "ConstantOfShape")):
            raise Stop("gives other values at another length")
        sizes = {node.outputs[0].shape[axis] for axis in self.axes(node.outputs[0])}
        if sizes != {self._length}:
            raise Stop("counts positions across rows")

    def _attention(self, node: Node) -> None:
        arguments, rows = named_arguments(node), node.outputs[0].shape[0]
        operands = [arguments[name] for name in ("q", "k", "v", "key_mask") if arguments[name]]
        batch, mask = quotient(rows, self._length), arguments["key_mask"]
        if not self._by_rows(node) or any(self.outer.get(t.name, 1) != batch for t in operands):
            raise Stop("does not attend row by row")
        if not arguments.get("causal") and not (mask and self._fill(mask, 0) == 0):
            raise Stop("attends to the added positions")
        self.outer[node.outputs[0].name] = batch

    def _picks_positions(self, node: Node, columns: list[Column]) -> bool:
        """Whether it is `x[row, position]`, at positions that the request has."""
        data, result = node.inputs[0], node.outputs[0]
        if node.op == "ScatterND" or len(columns) != 2 or not self.counts(columns[1].size):
            return False
        (_, rows), (place, width) = columns
        outer = rows if node.op == "Gather" else 1
        if (
            width != self._length
            or len(self.axes(data)) != 1
            or self.outer.get(data.name, 1) != outer
        ):
            raise Stop("does not pick row by row")
        if not self.bounds.index_within(place, self._length) or place.name in self.outer:
            raise Stop("picks a position that may count from the end")
        picked = origin(place, ("Unsqueeze", "Expand"))
        if counts_from_zero(picked, self.bounds) is not None:
            self._move_fill(node, self.axes(data), self.axes(result))
        return True

    def _carry(self, node: Node, long: list[tuple[int, Tensor]]) -> None:
        crossed, outers, sizes = (
            [],
            set(),
            {self._length} if node.op in ("Expand", "Tile") else set(),
        )
        for index, tensor in long:
            if (along := works_along(node, index, self.graph.opset)) is None:
                raise Stop("is an operator with no rule for padding")
            outers.add(self.outer.get(tensor.name, 1))
            sizes |= {tensor.shape[axis] for axis in self.axes(tensor)}
            crossed += [(tensor, axis) for axis in self.axes(tensor) if axis in along]
        result = node.outputs[0]
        made = {
            tensor.shape[axis] for tensor in present(node.outputs) for axis in self.axes(tensor)
        }
        if len(outers) > 1 or not made <= sizes:
            raise Stop("does not line its operands up position by position")
        if crossed and (sizes != {self._length} or not self._ignores_added(node, crossed)):
            raise Stop("works along the length, added positions included")
        if (outer := outers.pop()) != 1:
            self.outer.update((tensor.name, outer) for tensor in present(node.outputs))
        if node.op in BROADCASTING:
            self._broadcast_fill(node)
        elif node.op == "Transpose":
            order = node.attrs.get("perm", range(len(result.shape))[::-1])
            self._move_fill(node, list(order), list(range(len(order))))
        elif node.op in ("Gather", "Slice") and not crossed and long[0][0] == 0:
            self._move_fill(node, self.axes(node.inputs[0]), self.axes(result))
        elif node.op == "Softmax" and crossed:
            self._fills[result.name] = Fill(crossed[0][1] - len(result.shape), 0)

    def _ignores_added(self, node: Node, crossed: list[tuple[Tensor, int]]) -> bool:
        fills, (data, axis) = [self._fill(*pair) for pair in crossed], crossed[0]
        if node.op != "MatMul" and (len(crossed) > 1 or data is not node.inputs[0]):
            return False
        if node.op in _SUMS:
            return 0 in fills and (node.op != "Conv" or axis > 1)
        masks = fills[0] is not None and fills[0] <= MASKED
        match node.op:
            case "CumSum":
                return not node.attrs.get("reverse") or fills[0] == 0
            case "Softmax":
                # A row that masks all its own positions would spread over the added ones too.
                return masks and self._first_is_real and self.graph.opset >= 13
            case "ReduceMax" | "ArgMax" if not node.attrs.get("select_last_index"):
                least = self.bounds[data].low
                return masks or (fills[0] is not None and at_least(least, fills[0]))
            case "Gather" | "GatherElements":
                # A constant of 0 is within the length, as a sequence has at least one position.
                return self.bounds.index_within(node.inputs[1], self._length)
            case "Slice":
                first_only = node.outputs[0].shape[axis] == 1
                return first_only and self.bounds.value(node.inputs[1]) == 0
        return False

    def _fill(self, tensor: Tensor, axis: int) -> float | None:
        fill = self._fills.get(tensor.name)
        return fill.value if fill and fill.axis == axis - len(tensor.shape) else None

    def _move_fill(self, node: Node, before: list[int], after: list[int]) -> None:
        source, result = node.inputs[0], node.outputs[0]
        if (fill := self._fills.get(source.name)) and len(before) == len(after):
            axis = after[before.index(fill.axis + len(source.shape))]
            self._fills[result.name] = fill._replace(axis=axis - len(result.shape))

    def _broadcast_fill(self, node: Node) -> None:
        inputs = present(node.inputs[:1] if node.op in ("Expand", "CastLike") else node.inputs)
        for axis in sorted(
            {f.axis for t in inputs if (f := self._fills.get(t.name))}, reverse=True
        ):
            operands = [self._at_added(tensor, axis) for tensor in inputs]
            if (found := _evaluated(node, operands)) is not None:
                self._fills[node.outputs[0].name] = found._replace(axis=axis)
                return

    def _at_added(self, tensor: Tensor, axis: int) -> Fill | None:
        if (fill := self._fills.get(tensor.name)) and fill.axis == axis:
            return fill
        source = origin(tensor, ("Expand",))
        if (filled := producer(source, "ConstantOfShape")) and "value" in filled.attrs:
            source = filled.attrs["value"]
        return None if (value := scalar_of(source)) is None else Fill(axis, value)


def _evaluated(node: Node, operands: list[Fill | None]) -> Fill | None:
    """An elementwise node's value, from those of its operands that are known."""
    op, known, dtype = (
        node.op,
        [fill for fill in operands if fill is not None],
        node.outputs[0].dtype,
    )
    values, rough = [fill.value for fill in known], any(fill.rough for fill in known)
    if op == "Where":
        return operands[0] and operands[1 if operands[0].value else 2]
    if op in ("Cast", "CastLike"):
        if is_float(dtype):
            return operands[0]
        return None if rough else Fill(0, bool(values[0]) if dtype == BOOL else values[0] // 1)
    if op == "Exp" and values[0] <= MASKED:
        return Fill(0, 0)
    if op == "Div" and operands[0] and is_float(dtype):
        if values[0] == 0:
            return operands[0]
        exact = operands[1] and operands[1].value > 0 and not operands[1].rough
        return operands[0]._replace(value=values[0] / values[1]) if exact else None
    if len(known) == len(operands) and op in _ARITHMETIC and (not rough or is_float(dtype)):
        value = float(_ARITHMETIC[op](*values))
        return Fill(0, value, rough) if value <= MASKED or not rough else None
    if (op in ("Mul", "And") and 0 in values) or (op == "Or" and 1 in values):
        return Fill(0, op == "Or")
    if op in ("Add", "Sub") and len(known) == 1:
        value = -values[0] if op == "Sub" and operands[0] is None else values[0]
        return Fill(0, value, rough=True) if value <= MASKED else None
    return None
