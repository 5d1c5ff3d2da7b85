"""Shows that the positions which merging adds to a shorter request reach none of its outputs.

It holds of every tensor that, cut to the request's own length, it is what the request gives alone.
A node may work along the length only where the added positions hold a value that it ignores.
"""

from ...format.config import Padding
from ...format.dims import from_values, symbol
from ...format.dtypes import is_float
from ...format.markers import RUNTIME_DOMAIN
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import named_arguments, op_of
from ...graph.walk import MASKED, origin, present, producer, value_sources
from .bounds import Bounds, at_least
from .fills import Fill, Fills, may_divide_by_zero
from .follow import Column, Follower, Stop, counts_from_zero, is_reshape, quotient
from .operators import BROADCASTING, works_along

_ATTENTION = ("jagged_attention", "disentangled_attention")
_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "MatMul", "Conv")


class Lengths(Follower):
    what = "the padded length"

    def __init__(self, graph: Graph, bounds: Bounds, padding: Padding, length: str) -> None:
        super().__init__(graph, {length}, bounds)
        mask = next(tensor for tensor in graph.inputs if tensor.name == padding.input)
        sources = value_sources(graph)
        squares = (t for node in graph.nodes for t in node.outputs if len(self.axes(t)) == 2)
        windows = {tensor.name for tensor in squares if not sources[tensor.name]}
        self._length, self._fills = symbol(length), Fills(padding, mask, bounds, windows)
        # What may be NaN at the added positions, and so after a sum with zero weights too.
        self._undefined: set[str] = set()

    def visit(self, node: Node, inputs: list[tuple[int, Tensor]]) -> None:
        super().visit(node, inputs)
        outputs, spoiled = present(node.outputs), any(t.name in self._undefined for _, t in inputs)
        # The batcher reruns a request only if a NaN shows in its answer.
        if spoiled and not all(is_float(t.dtype) or self.axes(t) for t in outputs):
            raise Stop("would hide a NaN that comes of the added positions")
        if spoiled or (may_divide_by_zero(node) and self.axes(node.inputs[node.op == "Div"])):
            self._undefined.update(tensor.name for tensor in outputs if is_float(tensor.dtype))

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
            self._fills.move(node, self.axes(node.inputs[0]), self.axes(result))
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
        if arguments.get("key_offsets"):
            # Queries and keys then line up at their ends, which padding moves.
            raise Stop("has keys with offsets of their own")
        operands = [arguments[name] for name in ("q", "k", "v", "key_mask") if arguments[name]]
        batch, mask = quotient(rows, self._length), arguments["key_mask"]
        if not self._by_rows(node) or any(self.outer.get(t.name, 1) != batch for t in operands):
            raise Stop("does not attend row by row")
        fill = mask and self._fills.along(mask, 0)
        if not arguments.get("causal") and not (fill and fill.value == 0):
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
            self._fills.move(node, self.axes(data), self.axes(result))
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
        if len(outers) > 1 or not made <= sizes or not (made or crossed):
            raise Stop("does not line its operands up position by position")
        if crossed and (sizes != {self._length} or not self._ignores_added(node, crossed)):
            raise Stop("works along the length, added positions included")
        if (outer := outers.pop()) != 1:
            self.outer.update((tensor.name, outer) for tensor in present(node.outputs))
        if node.op in BROADCASTING:
            self._fills.broadcast(node)
        elif node.op == "Transpose":
            order = node.attrs.get("perm", range(len(result.shape))[::-1])
            self._fills.move(node, list(order), list(range(len(order))))
        elif node.op in ("Gather", "Slice") and not crossed and long[0][0] == 0:
            self._fills.move(node, self.axes(node.inputs[0]), self.axes(result))
        elif node.op == "Softmax" and crossed:
            self._fills.known[result.name] = Fill(crossed[0][1] - len(result.shape), 0)

    def _ignores_added(self, node: Node, crossed: list[tuple[Tensor, int]]) -> bool:
        fills, (data, axis) = [self._fills.along(*pair) for pair in crossed], crossed[0]
        if node.op != "MatMul" and (len(crossed) > 1 or data is not node.inputs[0]):
            return False
        fill, zero = fills[0], any(fill and fill.value == 0 for fill in fills)
        if node.op in _SUMS:
            return zero and (node.op != "Conv" or axis > 1)
        match node.op:
            case "CumSum":
                return not node.attrs.get("reverse") or zero
            case "Softmax" if fill:
                # A row that masks all its own positions would spread over the added ones too.
                return fill.value <= MASKED and fill.opened and self.graph.opset >= 13
            case "ReduceMax" | "ArgMax" if fill and not node.attrs.get("select_last_index"):
                # In such a row, a score that was added to the mask would decide.
                masks = fill.value <= MASKED and (fill.opened or not fill.rough)
                return masks or at_least(self.bounds[data].low, fill.value)
            case "Gather" | "GatherElements":
                # A constant of 0 is within the length, as a sequence has at least one position.
                return self.bounds.index_within(node.inputs[1], self._length)
            case "Slice":
                first_only = node.outputs[0].shape[axis] == 1
                return first_only and self.bounds.value(node.inputs[1]) == 0
        return False
