"""Where the library's shape for a Reshape or a Resize holds only at some sizes."""

import math
from collections.abc import Sequence

import numpy as np
import sympy

from .dims import Dim, from_values
from .walk import Node, is_constant, present

# A size times a whole number of 256ths is exact in fp32 while the result is below 65,536.
_EXACT_SCALES = 256


def reshaped(node: Node, target: Sequence[Dim] | None) -> list[Dim | None] | None:
    """A computed size that turns out 0 copies the input's, and one that is -1 takes the rest."""
    given, data = node.outputs[0].shape, node.inputs[0].shape
    if not given or target is None or len(target) != len(given):
        return given
    copies = not node.attrs.get("allowzero")
    small = [axis for axis, size in enumerate(given) if not _is_positive(size)]
    # A second -1 is an error, and so is a 0 with nothing to copy.
    doubtful = [
        axis
        for axis in small
        if not isinstance(size := target[axis], int)
        and (
            (-1 not in target and _may_be_negative(size, data))
            or (copies and (data is None or (axis < len(data) and not _empties(size, data))))
        )
    ]
    if not doubtful or (data is not None and -1 not in target and _only_fits(node, small)):
        return given
    return [None if axis in doubtful or target[axis] == -1 else s for axis, s in enumerate(given)]


def _is_positive(size: Dim) -> bool:
    return bool(sympy.sympify(size).is_positive) and not from_values(size)


def _may_be_negative(size: Dim, data: Sequence[Dim] | None) -> bool:
    return size not in (data or ()) and (from_values(size) or not size.is_nonnegative)


def _empties(size: Dim, data: Sequence[Dim]) -> bool:
    """Whether `size` is 0 only where the data has no elements, so that none can be misplaced."""
    bounds = [b for dim in data for b in (dim.args if isinstance(dim, sympy.Min) else [dim])]
    factors = (factor for factor in sympy.Mul.make_args(size) if not _is_positive(factor))
    return all(any((bound / factor).is_integer for bound in bounds) for factor in factors)


def _only_fits(node: Node, small: Sequence[int]) -> bool:
    """Whether the count of elements rules out any other result. `small` sizes may be below 1."""
    given, data = node.outputs[0].shape, node.inputs[0].shape
    total, copies = math.prod(data), not node.attrs.get("allowzero")
    if copies and len(small) > 1:
        return False
    if sympy.expand(total - math.prod(given)) == 0:
        return True
    axis, size = small[0], given[small[0]]
    if not copies or _may_be_negative(size, data) or from_values(*data, *given):
        return False
    copied = math.prod([*given[:axis], data[axis], *given[axis + 1 :]])
    return bool(sympy.sympify(copied - total).is_nonzero)


def resized(node: Node) -> list[Dim | None] | None:
    """The library scales exactly, and runtimes in fp32: to them 10 x 0.7 is 7, not 6.9999999."""
    given, data = node.outputs[0].shape, node.inputs[0].shape
    if not given or data is None:
        return given
    shape, axes = list(given), node.attrs.get("axes", range(len(data)))
    scales = next((t.values for t in node.inputs[2:3] if is_constant(t) and t.values.size), None)
    if scales is None:
        stretched = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        exact = [stretched or not present(node.inputs[3:])] * len(axes)
    elif node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        exact = [False] * len(axes)
    else:
        exact = [_scales_exactly(data[a], s) for a, s in zip(axes, scales.flat, strict=False)]
    for axis, holds in zip(axes, exact, strict=False):
        shape[axis] = shape[axis] if holds else None
    return shape


def _scales_exactly(size: Dim, scale: np.floating) -> bool:
    if isinstance(size, int):
        return math.floor(np.float32(size) * scale) == math.floor(size * float(scale))
    return (float(scale) * _EXACT_SCALES).is_integer()
