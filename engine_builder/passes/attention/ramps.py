"""Finds ALiBi that is written as a ramp over the keys alone, as MPT writes it.

slope * j + c differs from -slope * (i - j) by a constant for each query, which softmax ignores.
That constant may change with the length, so the graph must show that the slope does not.
"""

from typing import NamedTuple

import numpy as np

from ...format.dims import Dim, Sizes, is_static
from ...format.dtypes import FP32, is_float
from ...graph.evaluate import Probe
from ...graph.ir import Graph, Tensor
from ...graph.walk import RESHAPES, is_constant, present, producer, scalar_of


class Ramp(NamedTuple):
    term: Tensor
    # In the logits: one for each head, and the largest magnitude of the term.
    slopes: np.ndarray
    height: float


def read_ramp(
    graph: Graph, term: Tensor, factor: float, logits: Tensor, longest: Sizes
) -> Ramp | None:
    """None unless the term, which is added to the scores, rises evenly from key to key."""
    _, heads, length, _ = logits.shape
    shape = [1, 1, 1, *(term.shape or ())][-4:]
    if shape not in ([1, 1, 1, length], [1, heads, 1, length]):
        return None
    if not (is_constant(term) or _rises_evenly(term, length)):
        return None
    values = term.values if is_constant(term) else Probe(graph, [term], [])(longest, {})[0]
    lines = values.astype(np.float64).reshape(shape[1], -1)
    if (slopes := _slopes(lines)) is None or not slopes.any():
        return None
    slopes = np.broadcast_to(factor * slopes, heads).astype(FP32)
    return Ramp(term, slopes, float(np.abs(factor * lines).max()))


def _slopes(lines: np.ndarray) -> np.ndarray | None:
    """Of each line along the last axis. None if one bends by more than fp32 rounds."""
    if not np.isfinite(lines).all():
        return None
    slopes = (lines[..., -1] - lines[..., 0]) / max(1, lines.shape[-1] - 1)
    straight = lines[..., :1] + slopes[..., None] * np.arange(lines.shape[-1])
    rounding = 2 * np.finfo(FP32).eps * np.abs(lines).max(-1, keepdims=True)
    return slopes if (np.abs(lines - straight) <= rounding).all() else None


def _rises_evenly(tensor: Tensor, length: Dim) -> bool:
    """Whether its step from each position to the next is the same at every length."""
    node, shape = producer(tensor), list(tensor.shape or ())
    if node is None or node.domain or shape.count(length) != 1:
        return False
    first, axis = node.inputs[0], shape.index(length)
    if not is_static(shape[:axis] + shape[axis + 1 :]):
        return False
    if node.op == "Range":
        return is_constant(node.inputs[2]) and _is_of_sizes(first)
    if node.op == "Slice" and is_constant(first):
        steps = [scalar_of(step) for step in present(node.inputs[4:])]
        lines = np.moveaxis(first.values.astype(np.float64), axis, -1)
        whole = all(a == b for a, b in zip(first.shape, shape, strict=True) if b != length)
        by_sizes = all(map(_is_of_sizes, present(node.inputs[1:])))
        return whole and by_sizes and steps in ([], [1]) and _slopes(lines) is not None
    if node.op in RESHAPES:
        same = [d for d in shape if d != 1] == [d for d in first.shape or () if d != 1]
        return same and _rises_evenly(first, length)
    if node.op in ("Add", "Sub", "Mul") and is_constant(first):
        return _rises_evenly(node.inputs[1], length)
    exact = node.op in ("Add", "Sub", "Mul", "Neg")
    if exact or (node.op in ("Cast", "Div") and is_float(tensor.dtype)):
        return all(map(is_constant, node.inputs[1:])) and _rises_evenly(first, length)
    return False


def _is_of_sizes(tensor: Tensor) -> bool:
    """Whether no input's values reach it."""
    if is_constant(tensor):
        return True
    node = producer(tensor)
    return node is not None and (node.op == "Shape" or all(map(_is_of_sizes, present(node.inputs))))
