"""What the positions that merging adds hold, from the mask up to where they are ignored."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...format.config import Padding
from ...format.dtypes import BOOL, is_float
from ...graph.ir import Node, Tensor
from ...graph.walk import (
    MASKED,
    RESHAPES,
    ancestors,
    is_constant,
    origin,
    present,
    producer,
    scalar_of,
)
from .bounds import Bounds
from .follow import Stop
from .operators import BROADCASTING, MOVES

# A masking value comes through these as one.
_PASSES_MASKS = BROADCASTING | MOVES | {"ConstantOfShape", "ReduceMax", "Trilu"}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.not_,
    "And": operator.mul,
    "Or": max,
    "Max": lambda *values: max(values),
    "Min": lambda *values: min(values),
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
    # What it holds at the first position, and whether that is known not to mask.
    first: float | None = None
    opened: bool = False


class Fills:
    def __init__(self, padding: Padding, mask: Tensor, bounds: Bounds, windows: set[str]) -> None:
        """`windows` are the masks that positions alone make, for each query and key."""
        self._bounds, self._windows = bounds, windows
        self.known = {mask.name: Fill(-1, padding.value, first=bounds.first(mask))}

    def along(self, tensor: Tensor, axis: int) -> Fill | None:
        fill = self.known.get(tensor.name)
        return fill if fill and fill.axis == axis - len(tensor.shape) else None

    def move(self, node: Node, before: list[int], after: list[int]) -> None:
        source, result = node.inputs[0], node.outputs[0]
        if (fill := self.known.get(source.name)) and len(before) == len(after):
            axis = after[before.index(fill.axis + len(source.shape))]
            self.known[result.name] = fill._replace(axis=axis - len(result.shape))

    def broadcast(self, node: Node) -> None:
        inputs = present(node.inputs[:1] if node.op in ("Expand", "CastLike") else node.inputs)
        for axis in sorted({f.axis for t in inputs if (f := self.known.get(t.name))}, reverse=True):
            operands = [self._at_added(tensor, axis) for tensor in inputs]
            if (found := _evaluated(node, operands)) is None:
                continue
            kept, taken = operands[0], operands[-1]
            if node.op == "Sub" and kept and not (kept.opened or taken) and _may_mask(inputs[1]):
                # As in a softmax that is spelled out, on a row that masks all its positions.
                raise Stop("may take a masking value from itself")
            if (first := self._at_first(node, operands)) is not None:
                opened = abs(first) < -MASKED
            else:
                opened = abs(found.value) >= -MASKED and _opens(node, inputs, operands)
            found = found._replace(axis=axis, first=first, opened=opened)
            self.known[node.outputs[0].name] = found
            return

    def _at_added(self, tensor: Tensor, axis: int) -> Fill | None:
        if (fill := self.known.get(tensor.name)) and fill.axis == axis:
            return fill
        source = origin(tensor, ("Expand",))
        if (filled := producer(source, "ConstantOfShape")) and "value" in filled.attrs:
            source = filled.attrs["value"]
        value = scalar_of(source)
        return None if value is None else Fill(axis, value, first=value)

    def _at_first(self, node: Node, operands: list[Fill | None]) -> float | None:
        if (first := self._bounds.first(node.outputs[0])) is not None:
            return first
        firsts = [Fill(0, f.first) if f and f.first is not None else None for f in operands]
        if node.op == "And":
            # A window leaves each query its own key, which does as well as the first.
            pairs = zip(node.inputs, firsts, strict=True)
            firsts = [Fill(0, 1) if t.name in self._windows else first for t, first in pairs]
        found = _evaluated(node, firsts) if any(firsts) else None
        return found and found.value


def _opens(node: Node, inputs: list[Tensor], operands: list[Fill | None]) -> bool:
    """Whether the first position stays unmasked. A second mask may hide even a real token."""
    pairs = list(zip(inputs, operands, strict=True))
    if node.op == "Where":
        test = operands[0] and operands[0].first
        pairs = pairs[1:] if test is None else [pairs[1 if test else 2]]
    return all((fill and fill.opened) or not _may_mask(tensor) for tensor, fill in pairs)


def may_divide_by_zero(node: Node) -> bool:
    """Whether it divides by, or takes the logarithm of, what no epsilon keeps from 0."""
    inverts = node.op == "Pow" and (scalar_of(node.inputs[1]) or 0) < 0
    if not inverts and node.op not in ("Div", "Log", "Reciprocal"):
        return False
    source = origin(node.inputs[node.op == "Div"], RESHAPES | {"Cast", "Expand", "Sqrt"})
    guard = producer(source, "Add", "Clip", "Max")
    return guard is None or not any((scalar_of(t) or 0) > 0 for t in guard.inputs[:2])


def _may_mask(tensor: Tensor) -> bool:
    """Whether a masking constant, or the logarithm of a 0, may have gone into these scores."""

    def starts_anew(tensor: Tensor) -> bool:
        return not is_float(tensor.dtype) or producer(tensor, *_PASSES_MASKS) is None

    nodes = ancestors([tensor], starts_anew)
    read = [tensor, *(t for node in nodes for t in (*node.inputs, *node.attrs.values()))]
    constants = (t.values for t in read if is_constant(t) and is_float(t.dtype))
    peaks = (max(values.max(initial=0), -values.min(initial=0)) for values in constants)
    return any(node.op == "Log" for node in nodes) or any(peak >= -MASKED for peak in peaks)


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
        return (
            None
            if rough
            else Fill(0, float(bool(values[0]) if dtype == BOOL else np.trunc(values[0])))
        )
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
        return Fill(0, float(op == "Or"))
    if op in ("Add", "Sub") and len(known) == 1:
        value = -values[0] if op == "Sub" and operands[0] is None else values[0]
        return Fill(0, value, rough=True) if value <= MASKED else None
    return None
