"""Evaluates what is added to the scores at the longest length, without a square of that size.

Where positions meet only as a difference, the terms depend on the distance and the mask alone.
About twice the root of the length in well-chosen positions then show every distance.

A `square` is a tensor with a value for each query and key, and its `cone` the nodes that make it.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...analysis.merging.bounds import Bounds
from ...analysis.merging.follow import Follower, Stop, counts_from_zero
from ...analysis.merging.operators import works_along
from ...analysis.merging.requests import Requests
from ...format.dims import Dim, Sizes, is_static, shape_at, symbols_in
from ...format.dtypes import BOOL, FP32
from ...format.layout import BatchLayout
from ...graph.edit import Editor, graph_from_nodes, set_input
from ...graph.evaluate import Probe
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import (
    COMPARISONS,
    ELEMENTWISE,
    RESHAPES,
    Declined,
    free_inputs,
    is_constant,
    names,
    present,
    scalar_of,
    unique,
    variables,
)

# From the sizes and a [batch, length] mask to what is added to the scores.
Evaluate = Callable[[Sizes, np.ndarray], np.ndarray]

# These treat every place of a square alike.
_UNIFORM = ELEMENTWISE | RESHAPES | {"ConstantOfShape", "Expand", "Tile", "Transpose"}
_MOST_VALUES = 2**20


class _Length(Follower):
    what = "the padded length or another size"

    def apply(self, node: Node, operands: list[tuple[int, Tensor]]) -> None:
        """A maximum, sum or flip along an axis tells its size as well as a shape does."""
        in_order = node.op == "Gather" and counts_from_zero(node.inputs[1], self.bounds) is not None
        if node.op == "Trilu" or in_order or len(self.columns(node)) > 1:
            return
        for index, tensor in operands:
            if set(works_along(node, index, self.graph.opset) or ()) & set(self.axes(tensor)):
                raise Stop("works along the length", mixes=True)


def refuse_sizes_as_values(
    graph: Graph, cone: Sequence[Node], square: Tensor, batch: Dim, length: Dim
) -> None:
    """Terms that compute with a size, or across rows, may differ at a size that no probe has."""
    part = graph_from_nodes(cone, free_inputs(cone), [square], graph)
    bounds = Bounds(part, ())
    sizes = symbols_in([length, *(dim for t in graph.inputs for dim in t.shape)]) - {str(batch)}
    for follower in (
        _Length(part, sizes, bounds),
        Requests(part, BatchLayout([], []), bounds, str(batch)),
    ):
        if (stop := follower.first_stop(part.outputs)) and stop.mixes:
            raise Declined(f"in its bias or mask, {stop.reason}")


def mask_patterns(shape: tuple[int, int], masked: bool) -> list[np.ndarray]:
    """Masks in which each key is both kept and hidden."""
    full, some = np.ones(shape, bool), np.random.default_rng(0).random(shape) < 0.5
    return [full, ~full, some, ~some] if masked else [full]


def given_values(
    zeroed: Sequence[Tensor], masks: Sequence[Tensor], pattern: np.ndarray
) -> dict[str, np.ndarray]:
    zeros = {tensor.name: np.zeros([1] * len(tensor.shape), FP32) for tensor in zeroed}
    return zeros | {mask.name: pattern.astype(mask.dtype) for mask in masks}


def sparse_probe(
    graph: Graph,
    cone: Sequence[Node],
    zeroed: Sequence[Tensor],
    masks: Sequence[Tensor],
    dims: tuple[Dim, Dim],
    largest: Sizes,
    least: int,
) -> tuple[Evaluate, np.ndarray] | None:
    """A probe of a few positions, and those. None unless distance and mask are all that count.

    `cone` ends in a square. It starts from `zeroed`, such as the matmul, and from any mask.
    """
    part = graph_from_nodes(cone, free_inputs(cone), cone[-1].outputs, graph)
    batch, length = dims
    if is_static([length]):
        return None

    def lengths(tensor: Tensor) -> list[int]:
        return [
            axis for axis, dim in enumerate(tensor.shape or ()) if str(length) in symbols_in([dim])
        ]

    squares = [n for n in part.nodes if any(len(lengths(t)) > 1 for t in (*n.inputs, *n.outputs))]
    if not all(_is_uniform(node) and len(lengths(node.outputs[0])) == 2 for node in squares):
        return None
    # What goes into a square varies along one length at most, so it is cheap to evaluate whole.
    sides = {
        id(node): [
            t for t in _values_of(node) if len(lengths(t)) < 2 and t.name not in names(zeroed)
        ]
        for node in squares
    }
    longest = largest[str(length)]
    rows = max(1, min(shape_at([batch], largest)[0], _MOST_VALUES // longest))
    sizes = {**largest, **dict.fromkeys(symbols_in([batch]), rows)}
    runs = _evaluated(part, unique(t for some in sides.values() for t in some), masks, sizes)
    positions, editor, fed = _cover(longest, least), Editor(part), {}
    for node in squares:
        if node.op == "Trilu":
            _cut_by_positions(node, positions, editor)
        varying = [t for t in sides[id(node)] if not _follows_mask(runs[t.name], lengths(t))]
        if not varying:
            continue
        steps = {_step(runs[tensor.name], lengths(tensor)) for tensor in varying}
        is_difference = node.op in (*COMPARISONS, "Sub") and len(varying) == 2
        if not is_difference or len(steps) > 1 or None in steps:
            return None
        for index, tensor in enumerate(varying):
            set_input(node, index, chosen := editor.variable(tensor.dtype, tensor.shape))
            values = runs[tensor.name][0][1].take(positions, lengths(tensor)[0])
            fed[chosen.name] = values[tuple(slice(1 if d == batch else None) for d in tensor.shape)]
    probe = Probe(part, part.outputs, [*zeroed, *masks])

    def evaluate(sizes: Sizes, pattern: np.ndarray) -> np.ndarray:
        return probe(sizes, fed | given_values(zeroed, masks, pattern))[0]

    return evaluate, positions


def is_even(graph: Graph, cone: Sequence[Node], zeroed: Sequence[Tensor], largest: Sizes) -> bool:
    """Whether the cone gives all queries and keys one value, which any small size then shows."""

    def is_square(tensor: Tensor) -> bool:
        return sum(not is_static([dim]) for dim in tensor.shape or ()) > 1

    squares = [node for node in cone if any(map(is_square, (*node.inputs, *node.outputs)))]
    if not all(_is_uniform(node) and node.op != "Trilu" for node in squares):
        return False
    read = unique(tensor for node in squares for tensor in _values_of(node))
    sides = [t for t in read if not is_square(t) and t.name not in names(zeroed)]
    return all(_follows_mask(runs, []) for runs in _evaluated(graph, sides, [], largest).values())


# A tensor's values under each of several masks.
_Runs = list[tuple[np.ndarray, np.ndarray]]


def _is_uniform(node: Node) -> bool:
    if node.op == "Trilu":
        on_square = len(set(node.outputs[0].shape[-2:])) == 1
        return on_square and all(map(is_constant, present(node.inputs[1:])))
    if node.op == "Slice":
        forwards = all(is_constant(t) and (t.values == 1).all() for t in present(node.inputs[4:]))
        return forwards and node.inputs[0].shape == node.outputs[0].shape
    return node.op in _UNIFORM or (node.op == "Gather" and is_constant(node.inputs[0]))


def _cut_by_positions(node: Node, positions: np.ndarray, editor: Editor) -> None:
    """Make a Trilu, which counts rows and columns, go by these positions."""
    diagonal = scalar_of(node.inputs[1]) if present(node.inputs[1:]) else 0
    ahead, square = positions[None, :] - positions[:, None], node.inputs[0]
    kept = editor.constant(ahead >= diagonal if node.attrs.get("upper", 1) else ahead <= diagonal)
    node.op, node.attrs = "And" if square.dtype == BOOL else "Where", {}
    node.inputs = [
        kept,
        square,
        *([] if square.dtype == BOOL else [editor.constant(0, square.dtype)]),
    ]


def _values_of(node: Node) -> list[Tensor]:
    """The inputs that give it values which may vary. The others give it a shape."""
    if node.op == "ConstantOfShape":
        return []
    return variables(node.inputs if node.op in (*ELEMENTWISE, "Gather") else node.inputs[:1])


def _evaluated(
    graph: Graph, tensors: Sequence[Tensor], masks: Sequence[Tensor], sizes: Sizes
) -> dict[str, _Runs]:
    made = [tensor for tensor in tensors if tensor.name not in names(masks)]
    probe = Probe(graph, made, masks) if made else None
    runs: dict[str, _Runs] = {tensor.name: [] for tensor in tensors}
    rows, columns = shape_at(masks[0].shape, sizes) if masks else (1, 1)
    for pattern in mask_patterns((rows, columns), bool(masks)):
        values = {mask.name: pattern.astype(mask.dtype) for mask in masks}
        values |= dict(zip(names(made), probe(sizes, values) if probe else (), strict=True))
        for name, found in runs.items():
            found.append((pattern, values[name]))
    return runs


def _follows_mask(runs: _Runs, axes: list[int]) -> bool:
    """Whether it has one value at kept positions and one at hidden ones, in every row."""
    if all((values == runs[0][1].flat[0]).all() for _, values in runs):
        return True
    if len(runs) == 1 or not axes:
        return False
    kept, hidden = runs[0][1].flat[0], runs[1][1].flat[0]
    for pattern, values in runs:
        by_row = np.moveaxis(values, axes[0], -1)
        if len(by_row) != len(pattern) or by_row.shape[-1] != pattern.shape[1]:
            return False
        by_row = by_row.reshape(len(pattern), -1, pattern.shape[1])
        if (by_row != np.where(pattern, kept, hidden)[:, None]).any():
            return False
    return True


def _step(runs: _Runs, axes: list[int]) -> float | None:
    """How much it grows from each position to the next, if that is all that it does."""
    first = runs[0][1]
    if not axes or first.dtype == bool or any((values != first).any() for _, values in runs):
        return None
    lines = np.moveaxis(first, axes[0], -1).reshape(-1, first.shape[axes[0]])
    steps = np.unique(np.diff(lines[0]))
    return float(steps[0]) if len(steps) == 1 and (lines == lines[0]).all() else None


def _cover(length: int, least: int) -> np.ndarray:
    """At least so many positions, in order, with every distance below `length` between two."""
    stride = math.isqrt(length) + 1
    return np.union1d(np.arange(min(max(stride, least), length)), np.arange(length - 1, 0, -stride))
