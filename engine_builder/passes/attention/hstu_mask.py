"""Proves that a mask is `hstu_mha`'s own, for every query, key and length of history.

The mask is read as a formula in the history h, which is a sequence's length less its targets. It
may add, compare and take extremes, so each element is linear in h between a few points. Every
element is evaluated at each of its own points, and none can differ in between.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ...analysis.jagged import summed_lengths
from ...format.dims import is_static
from ...format.dtypes import BOOL, INT32, INT64
from ...graph.evaluate import EvaluationError, Probe
from ...graph.ir import Graph, Tensor
from ...graph.walk import (
    COMPARISONS,
    OPEN_END,
    RESHAPES,
    Declined,
    ancestors,
    describe,
    free_inputs,
    is_constant,
    origin,
    producer,
    scalar_of,
)

LONGEST = 4096
# So that no sum leaves int32, and fp32 holds each number exactly.
_LARGEST, _NEVER, _MOST_POINTS, _BLOCK = 2**24, 2**30, 64, 2**16
_FORMULAS = COMPARISONS | {"Add", "Sub", "Min", "Max", "And", "Or", "Not", "Where"}

# An array that broadcasts to [queries, keys], a `_Linear`, or an operator and its operands.
Formula = Any
# A letter for each axis: b for sequences, h for heads, i for queries and j for keys.
Axes = str


class Rule(NamedTuple):
    """`hstu_mha`'s arguments."""

    num_targets: Tensor | None
    max_attn_len: int
    contextual_seq_len: int


class _Linear(NamedTuple):
    """A number for each sequence: so many times its length and its targets, and a constant."""

    lengths: int
    targets: int
    constant: int


def rule_of(graph: Graph, masks: Sequence[Tensor], axes: Axes, offsets: Tensor, size: int) -> Rule:
    """`masks` multiply weights that have these `axes`, and `size` queries and keys."""
    if not masks:
        raise Declined("it has no mask, and hstu_mha is causal")
    if size > LONGEST:
        raise Declined(f"it pads to {size} rows but a mask is proved only up to {LONGEST}")
    reader = _Reader(graph, offsets)
    if not all(tensor.dtype == BOOL or is_constant(tensor) for tensor in masks):
        raise Declined("its weights are multiplied by a tensor that is no mask")
    mask = ("Mul", *(reader.read(tensor, axes) for tensor in masks))
    if reader.targets and any(part.lengths != -part.targets for part in reader.linear):
        raise Declined("its mask reads a sequence's length other than less its targets")
    # With a full history, only rows of context see the last key.
    full = np.full((1, 1), size, np.int32)
    seen = _Point(full, slice(None), slice(-1, None)).value(mask)[0]
    context = int(np.broadcast_to(seen, (size, 1))[:-1].astype(bool).sum())
    last = np.broadcast_to(_Point(full, slice(-1, None), slice(None)).value(mask)[0], (1, size))
    window = 0 if last[0, 0] else max(int(last.astype(bool).sum()) - 1, 0)
    ours, positions = _formula(size, window, context), np.arange(size, dtype=np.int32)
    diagonal = ("Equal", positions[:, None], positions[None])
    for start in range(0, size, step := max(1, _BLOCK // size)):
        rows = slice(start, start + step)
        # With no targets, a pair exists only in a history that holds both.
        least = np.maximum(positions[rows, None], positions) + 1
        _compare(mask, ours, least * np.int32(reader.targets is None), rows)
        if reader.targets is not None:
            # More targets than rows make a history negative. The op then gets one of 0.
            _compare(mask, diagonal, np.zeros_like(least), rows, direction=-1)
    return Rule(reader.targets, window, context)


def _formula(size: int, window: int, context: int) -> Formula:
    merged, positions = max(context - 1, 0), np.arange(size, dtype=np.int32)
    top, ids = _Linear(1, -1, -merged), np.maximum(positions - merged, 0)
    i, j = ("Min", ids[:, None], top), ("Min", ids[None], top)
    allowed = ("Or", ("Equal", positions[:, None], positions[None]), ("Greater", i, j))
    if window:
        allowed = ("And", allowed, ("LessOrEqual", ("Sub", i, j), _number(window)))
    if context:
        allowed = ("Or", allowed, ("And", ("Equal", i, _number(0)), ("Less", j, top)))
    return allowed


def _number(value: int) -> np.ndarray:
    return np.full((1, 1), value, np.int32)


def _compare(
    mask: Formula, ours: Formula, history: np.ndarray, rows: slice, direction: int = 1
) -> None:
    """At `history` and at every longer one, or with a `direction` of -1 every shorter one."""
    for _ in range(_MOST_POINTS):
        point = _Point(history, rows, slice(None), direction)
        if (wrong := point.value(mask)[0] != point.value(ours)[0]).any():
            at = np.unravel_index(np.broadcast_to(wrong, history.shape).argmax(), history.shape)
            raise Declined(
                f"its mask is not hstu_mha's for query {rows.start + at[0]} and key {at[1]}, "
                f"with a history of {history[at]}"
            )
        if (point.holds == _NEVER).all():
            return
        history = history + direction * point.holds * (point.holds < _NEVER)
    raise Declined("its mask changes too often with a sequence's length")


class _Point:
    """Formulas at one history for each element."""

    def __init__(
        self, history: np.ndarray, rows: slice, columns: slice, direction: int = 1
    ) -> None:
        self._history, self._block, self._direction = history, (rows, columns), direction
        # For how many more steps of the history all that was evaluated stays linear.
        self.holds = _number(_NEVER)
        self._known: dict[int, tuple[Any, Any]] = {}

    def value(self, formula: Formula) -> tuple[Any, Any]:
        """The value, and what it gains with each step of the history."""
        if id(formula) not in self._known:
            self._known[id(formula)] = self._evaluate(formula)
        return self._known[id(formula)]

    def _evaluate(self, formula: Formula) -> tuple[Any, Any]:
        if isinstance(formula, np.ndarray):
            cuts = zip(self._block, formula.shape, strict=True)
            return formula[*(cut if n > 1 else slice(None) for cut, n in cuts)].astype(np.int32), 0
        if isinstance(formula, _Linear):
            slope = np.int32(formula.lengths * self._direction)
            return formula.lengths * self._history + formula.constant, slope
        op, operands = formula[0], [*map(self.value, formula[1:])]
        if op in ("Mul", "And"):
            # Their operands are 0 or 1, or constants, so they have no slope.
            return reduce(np.multiply, (value for value, _ in operands)), 0
        if op == "Not":
            return 1 - operands[0][0], 0
        if op == "Where":
            return _chosen(operands[0][0], *operands[1:])
        (a, a_slope), (b, b_slope) = operands
        if op == "Or":
            return a | b, 0
        if op == "Add":
            return a + b, a_slope + b_slope
        gap, slope = a - b, a_slope - b_slope
        if op == "Sub":
            return gap, slope
        if np.any(slope):
            nears = (gap * slope <= 0) & (slope != 0)
            steps = np.maximum(abs(gap) // np.maximum(abs(slope), 1), 1)
            self.holds = np.minimum(self.holds, np.where(nears, steps, np.int32(_NEVER)))
        if op in ("Min", "Max"):
            return _chosen(gap < 0 if op == "Min" else gap > 0, *operands)
        name = op.lower().replace("or", "_")
        return getattr(np, name)(gap, 0).astype(np.int32), 0


def _chosen(first: Any, one: tuple[Any, Any], other: tuple[Any, Any]) -> tuple[Any, Any]:
    slopes = np.int32(one[1]), np.int32(other[1])
    return np.where(first, one[0], other[0]), np.where(first, *slopes)


class _Reader:
    """Reads tensors as formulas."""

    def __init__(self, graph: Graph, offsets: Tensor) -> None:
        self._graph, self._offsets = graph, offsets
        self.targets: Tensor | None = None
        self.linear: list[_Linear] = []
        self._known: dict[tuple[str, Axes], Formula] = {}

    def read(self, tensor: Tensor, axes: Axes) -> Formula:
        """`axes` are those of a tensor to which this one broadcasts."""
        if tensor.shape is None or len(tensor.shape) > len(axes):
            raise Declined(f"the shape of {tensor.name!r} in its mask cannot be inferred")
        pairs = zip(tensor.shape, axes[len(axes) - len(tensor.shape) :], strict=True)
        key = tensor.name, "".join("." if size == 1 else letter for size, letter in pairs)
        if key not in self._known:
            self._known[key] = self._read(tensor, key[1])
        return self._known[key]

    def _read(self, tensor: Tensor, axes: Axes) -> Formula:
        if is_constant(tensor):
            return _placed(tensor.values, axes)
        if axes.strip(".") == "b" and tensor.dtype in (INT32, INT64):
            self.linear.append(self._linear(tensor))
            return self.linear[-1]
        if (node := producer(tensor)) is None:
            raise Declined(f"its mask reads the input {tensor.name!r}")
        source, op = node.inputs[0], None if node.domain else node.op
        if op == "Expand" or (op == "Cast" and (source.dtype == BOOL or _stays_whole(tensor))):
            return self.read(source, axes)
        if op == "Transpose":
            order = list(node.attrs.get("perm", range(len(axes))[::-1]))
            return self.read(source, "".join(axes[order.index(n)] for n in range(len(axes))))
        if op in RESHAPES and _without_ones(source) == _without_ones(tensor):
            letters = iter(axes.replace(".", ""))
            return self.read(
                source, "".join("." if n == 1 else next(letters) for n in source.shape)
            )
        if op == "Clip":
            formula = self.read(source, axes)
            for name, bound in zip(("Max", "Min"), node.inputs[1:], strict=False):
                formula = (name, formula, self.read(bound, axes)) if bound.name else formula
            return formula
        if op in _FORMULAS and (op not in ("Min", "Max") or len(node.inputs) == 2):
            return (op, *(self.read(operand, axes) for operand in node.inputs))
        if is_static(tensor.shape) and not free_inputs(ancestors([tensor])):
            try:
                return _placed(Probe(self._graph, [tensor], [])({}, {})[0], axes)
            except EvaluationError:
                pass
        raise Declined(f"its mask has {describe(node)}, for which there is no rule")

    def _linear(self, tensor: Tensor) -> _Linear:
        while (copy := producer(tensor, *RESHAPES, "Cast")) and _stays_whole(copy.outputs[0]):
            tensor = copy.inputs[0]
        if (value := scalar_of(tensor)) is not None and abs(value) < _LARGEST:
            return _Linear(0, 0, int(value))
        if _are_lengths(tensor, self._offsets):
            return _Linear(1, 0, 0)
        node = producer(tensor, "Add", "Sub")
        steps = [t for step in ancestors([tensor]) for t in step.inputs]
        if node is not None and any(_are_lengths(t, self._offsets) for t in steps):
            sign, (one, other) = 1 if node.op == "Add" else -1, map(self._linear, node.inputs)
            return _Linear(*(a + sign * b for a, b in zip(one, other, strict=True)))
        is_vector = tensor.dtype in (INT32, INT64) and len(tensor.shape or ()) == 1
        if not is_vector or is_static(tensor.shape) or (self.targets or tensor) is not tensor:
            raise Declined("its mask reads more of a sequence than its length and its targets")
        self.targets = tensor
        return _Linear(0, 1, 0)


def _placed(values: np.ndarray, axes: Axes) -> np.ndarray:
    """A constant as [queries or 1, keys or 1]."""
    letters = axes.replace(".", "")
    if not set(letters) <= {"i", "j"}:
        raise Declined("its mask differs between heads or sequences")
    if values.dtype != BOOL and not ((abs(values) < _LARGEST) & (values % 1 == 0)).all():
        raise Declined("its weights are multiplied by other than whole numbers")
    values = values.squeeze().T if letters == "ji" else values.squeeze()
    return np.expand_dims(values, [n for n, letter in enumerate("ij") if letter not in letters])


def _stays_whole(result: Tensor) -> bool:
    return all(tensor.dtype in (INT32, INT64) for tensor in (result, result.inputs[0].inputs[0]))


def _without_ones(tensor: Tensor) -> list | None:
    return None if tensor.shape is None else [size for size in tensor.shape if size != 1]


def _are_lengths(tensor: Tensor, offsets: Tensor) -> bool:
    if (summed := summed_lengths(offsets)) is not None and tensor is origin(summed, ["Cast"]):
        return True
    if (node := producer(tensor, "Sub")) is None:
        return False
    ends, starts = (_cut_of(operand, offsets) for operand in node.inputs)
    return starts == (0, -1) and ends is not None and ends[0] == 1 and ends[1] >= OPEN_END


def _cut_of(tensor: Tensor, offsets: Tensor) -> tuple[float, float] | None:
    node = producer(tensor, "Slice")
    if node is None or node.inputs[0] is not offsets:
        return None
    start, end, *rest = map(scalar_of, node.inputs[1:])
    return None if start is None or end is None or rest[1:] not in ([], [1]) else (start, end)
