"""The least and greatest values of the whole numbers in a graph, when a request runs alone."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import sympy

from ...format.config import Condition, ValueRule
from ...format.dims import Dim, from_values, parse_dim
from ...format.dtypes import BOOL, is_float
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import PICKS, RESHAPES, axes_of, axis_of, is_constant, present, producer

_LARGEST_READ = 2**16
# Repeated products would grow without end, and no index is near either of these.
_LARGEST_END, _MOST_STEPS = 2**63, 16


class Interval(NamedTuple):
    low: Dim
    high: Dim


_ANY = Interval(-sympy.oo, sympy.oo)


def at_least(value: Dim, least: Dim) -> bool:
    """Whether that holds at every size."""
    return bool(sympy.expand(value - least).is_extended_nonnegative)


class Bounds:
    def __init__(
        self, graph: Graph, rules: Iterable[ValueRule], assumed: Condition | None = None
    ) -> None:
        self._opset, self._known = graph.opset, {}
        for rule in rules:
            if rule.kind == "mask":
                self._known[rule.tensor] = Interval(0, 1)
            elif rule.kind == "index" and not rule.negative:
                sizes = [parse_dim(size) for size in rule.sizes]
                fixed = all(isinstance(size, int) for size in sizes)
                last = max(sizes) - 1 if sizes and fixed else sympy.oo
                self._known.setdefault(rule.tensor, Interval(0, last))
        # [batch, length] tensors, with a value that none of their rows begins with.
        self._first_not: dict[str, int | None] = {}
        if assumed is not None:
            self._first_not[assumed.tensor] = assumed.first_not
            if assumed.within:
                self._known[assumed.tensor] = Interval(*map(parse_dim, assumed.within))
        for node in (node for node in graph.nodes if not node.domain and node.inputs):
            self._first_not[node.outputs[0].name] = self._never_first(node)
            if (found := self._derive(node)) != _ANY:
                self._known[node.outputs[0].name] = found

    def __getitem__(self, tensor: Tensor) -> Interval:
        if is_constant(tensor) and 0 < tensor.values.size <= _LARGEST_READ:
            if is_float(tensor.dtype) and tensor.values.size > 1:
                return _ANY
            low, high = tensor.values.min().item(), tensor.values.max().item()
            return Interval(int(low), int(high)) if low % 1 == high % 1 == 0 else _ANY
        return self._known.get(tensor.name, Interval(0, 1) if tensor.dtype == BOOL else _ANY)

    def value(self, tensor: Tensor) -> Dim | None:
        """What all its elements are, as an expression in the input dimensions."""
        low, high = self[tensor]
        return low if low == high else None

    def index_within(self, tensor: Tensor, size: Dim) -> bool:
        low, high = self[tensor]
        return at_least(low, 0) and at_least(size - 1, high)

    def first(self, tensor: Tensor) -> int | None:
        """What each row of a mask begins with."""
        never = self._first_not.get(tensor.name)
        return 1 - never if never in (0, 1) and self[tensor] == (0, 1) else None

    def _never_first(self, node: Node) -> int | None:
        source, result = node.inputs[0], node.outputs[0]
        if (value := self._first_not.get(source.name)) is None or not (
            source.shape and result.shape
        ):
            return None
        if node.op == "Equal":
            return 1 if self.value(node.inputs[1]) == value else None
        if node.op == "Greater":
            return 0 if self.value(node.inputs[1]) == value == self[source].low else None
        if node.op == "Not":
            return 1 - value
        if node.op == "Cast" and result.dtype == BOOL and value == 0:
            return 0
        same_rows = source.shape[0] == result.shape[0] and math.prod(source.shape) == math.prod(
            result.shape
        )
        # A Gather with one index, and a Slice that goes forwards, then take every value, in order.
        whole = node.op == "Gather" and node.inputs[1].shape == ()
        moves = node.op in RESHAPES or whole or (node.op == "Slice" and self._forwards(node))
        return (
            value
            if same_rows and (moves or (node.op == "Cast" and self[source] == (0, 1)))
            else None
        )

    def _forwards(self, node: Node) -> bool:
        return not present(node.inputs[4:]) or self.value(node.inputs[4]) == 1

    def _derive(self, node: Node) -> Interval:
        op, inputs, result = node.op, present(node.inputs), node.outputs[0]
        if (
            not inputs
            or result.dtype is None
            or result.dtype.itemsize < 4
            or result.dtype.kind == "O"
        ):
            return _ANY
        shaped = producer(inputs[0], "Shape") if op == "Gather" else None
        if shaped and shaped.inputs[0].shape and isinstance(axis := self.value(inputs[1]), int):
            shape = shaped.inputs[0].shape[shaped.attrs.get("start") : shaped.attrs.get("end")]
            return Interval(shape[axis], shape[axis])
        if op in ("ArgMax", "ArgMin") and inputs[0].shape:
            return Interval(0, inputs[0].shape[axis_of(node, self._opset)] - 1)
        if op in PICKS:
            return self[inputs[0]]
        if op == "Cast":
            widens = inputs[0].dtype is not None and np.can_cast(inputs[0].dtype, result.dtype)
            return self[inputs[0]] if widens or _holds(result.dtype, self[inputs[0]]) else _ANY
        if op == "ReduceSum" and inputs[0].shape and self[inputs[0]] == (0, 1):
            shape, axes = inputs[0].shape, axes_of(node) or range(len(inputs[0].shape))
            summed = [shape[axis] for axis in axes]
            has_one = self._first_not.get(inputs[0].name) == 0 and 0 not in axes
            has_one = has_one and math.prod(summed) == math.prod(shape[1:])
            return Interval(int(has_one), math.prod(summed))
        if op == "CumSum" and not is_float(result.dtype) and self[inputs[0]] == (0, 1):
            shape, axis = inputs[0].shape, self.value(inputs[1])
            return Interval(0, shape[axis]) if shape and isinstance(axis, int) else _ANY
        if op in ("Add", "Sub", "Mul", "Max", "Min", "Clip", "Range", "Mod"):
            # NaN passes through a clamp, and any float that has no bounds may be NaN.
            if is_float(result.dtype) and any(self[each] == _ANY for each in inputs):
                return _ANY
            found = self._arithmetic(node)
            if op in ("Add", "Sub", "Mul") and not _holds(result.dtype, found):
                return _ANY
            return found if all(map(_is_modest, found)) else _ANY
        return _ANY

    def _arithmetic(self, node: Node) -> Interval:
        ranges = [self[tensor] if tensor.name else _ANY for tensor in node.inputs]
        if all(each == _ANY for each in ranges):
            return _ANY
        (a, b, c), (lows, highs) = (*ranges, _ANY, _ANY)[:3], zip(*ranges, strict=True)
        match node.op:
            case "Add":
                return Interval(a.low + b.low, a.high + b.high)
            case "Sub":
                return Interval(a.low - b.high, a.high - b.low)
            case "Mul" if all(at_least(low, 0) for low in lows) and sympy.oo not in highs:
                return Interval(a.low * b.low, a.high * b.high)
            case "Max":
                return Interval(sympy.Max(*lows), sympy.Max(*highs))
            case "Min":
                return Interval(sympy.Min(*lows), sympy.Min(*highs))
            case "Clip":
                floor = b if present(node.inputs[1:2]) else Interval(-sympy.oo, -sympy.oo)
                ceiling = c if present(node.inputs[2:]) else Interval(sympy.oo, sympy.oo)
                ends = zip(a, floor, ceiling, strict=True)
                return Interval(*(sympy.Min(sympy.Max(x, low), high) for x, low, high in ends))
            case "Mod" if at_least(b.low, 1) and not node.attrs.get("fmod"):
                return Interval(0, b.high - 1)
            case "Range" if at_least(c.low, 1) and not is_float(node.outputs[0].dtype):
                shape = node.outputs[0].shape
                if c.high in (1, sympy.oo) or not shape or from_values(*shape):
                    return Interval(a.low, b.high - 1)
                return Interval(a.low, a.high + (shape[0] - 1) * c.high)
        return _ANY


def _holds(dtype: np.dtype, values: Interval) -> bool:
    """Whether none of the values can overflow that type. Sizes are taken to fit."""
    kind = np.iinfo(np.int64 if is_float(dtype) else dtype)
    ends = map(sympy.sympify, values)
    return all(kind.min <= end <= kind.max for end in ends if end.is_number)


def _is_modest(end: Dim) -> bool:
    if isinstance(end, int) or end.is_Integer:
        return bool(abs(end) <= _LARGEST_END)
    powers = (power.exp for power in end.atoms(sympy.Pow))
    return max(powers, default=1) <= 4 and sympy.count_ops(end) <= _MOST_STEPS
