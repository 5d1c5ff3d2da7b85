"""Shapes and shape values that onnx-shape-inference leaves unknown or only guesses.

Passes replace `Shape` nodes by what is inferred, so a guess would change a model's answers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy

from ..format.dims import Dim, from_values, plain, symbols_in
from .ir import Node, Tensor
from .walk import ELEMENTWISE, OPEN_END, is_constant, present

Elements = Callable[[Tensor], list[Dim] | None]
# A dimension is None where nothing is known of it.
Shape = list[Dim | None]

_BROADCASTING = ELEMENTWISE | {"BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mean", "PRelu"}
_POOLS = ("AveragePool", "LpPool", "MaxPool")
# A size times a whole number of 256ths is exact in fp32 while the result is below 65,536.
_EXACT_SCALES = 256


def corrected_shapes(node: Node, elements: Elements) -> list[Shape | None]:
    """The shape of each output, which is the library's unless a rule here applies."""
    given = [tensor.shape for tensor in node.outputs]
    if node.domain:
        return given
    if node.op == "Split" and present(node.inputs[1:]):
        return _split(node, elements)
    if node.op == "Reshape" and len(node.inputs) == 2:
        return [reshaped(node, elements(node.inputs[1]))]
    if node.op == "Resize":
        return [resized(node)]
    if node.op in _POOLS and node.attrs.get("ceil_mode"):
        return [shape and _pooled(node, shape) for shape in given]
    return [_first_shape(node, elements), *given[1:]]


def _first_shape(node: Node, elements: Elements) -> Shape | None:
    given = node.outputs[0].shape
    shapes = [tensor.shape for tensor in present(node.inputs)]
    if not shapes or any(shape is None for shape in shapes):
        return given
    if node.op in _BROADCASTING:
        return given and _broadcast(shapes)
    if node.op == "MatMul" and given and min(map(len, shapes)) > 2:
        return [*_broadcast([shape[:-2] for shape in shapes]), *given[-2:]]
    if node.op == "Einsum" and given:
        return _summed(node.attrs["equation"], shapes, given)
    if node.op in ("ConstantOfShape", "Expand"):
        return _filled(node, elements)
    if node.op == "Slice":
        return _sliced(node, elements)
    if node.op == "Squeeze" and len(shapes) == 1 and "axes" not in node.attrs:
        # It also drops a dynamic dimension, whenever that is 1.
        return None if symbols_in(shapes[0]) else given
    if node.op == "Squeeze" and len(shapes) == 2 and not is_constant(node.inputs[1]):
        return None
    return given


def derived_elements(node: Node, elements: Elements) -> list[Dim] | None:
    """The values of a shape tensor. The TorchScript exporter needs Equal and Where for `expand`."""
    rule = None if node.domain else _ELEMENT_RULES.get(node.op)
    operands = [elements(tensor) for tensor in node.inputs] if rule else []
    if rule is None or any(operand is None for operand in operands):
        return None
    columns = np.broadcast_arrays(*(np.array(operand, object) for operand in operands))
    results = [plain(rule(*column)) for column in zip(*columns, strict=True)]
    return None if any(result is None for result in results) else results


def _equal(left: Dim, right: Dim) -> int | None:
    gap = plain(left - right)
    if isinstance(gap, int):
        return int(gap == 0)
    return 0 if gap.is_nonzero and (right == -1 or not from_values(gap)) else None


def _quotient(left: Dim, right: Dim) -> Dim | None:
    # ONNX rounds towards zero, which is down only for these signs.
    rounds_down = sympy.sympify(left).is_nonnegative and sympy.sympify(right).is_positive
    return left // right if rounds_down and not from_values(left, right) else None


_ELEMENT_RULES: dict[str, Callable[..., Any]] = {
    "Equal": _equal,
    "Where": lambda pick, left, right: left if pick else right,
    "Div": _quotient,
    "Min": lambda *dims: None if from_values(*dims) else sympy.Min(*dims),
    "Max": lambda *dims: None if from_values(*dims) else sympy.Max(*dims),
}


def _broadcast(shapes: Sequence[Sequence[Dim]]) -> Shape:
    result: Shape = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        fixed = [size for size in sizes if isinstance(size, int)]
        if fixed or len(sizes) <= 1:
            result.append(next(iter(fixed or sizes), 1))
        else:
            # Either of two different dimensions may be the one that is 1.
            result.append(None if from_values(*sizes) else plain(sympy.Max(*sizes)))
    return result


def _summed(equation: str, shapes: Sequence[Sequence[Dim]], given: Sequence[Dim]) -> Shape:
    """Axes of an Einsum that share a letter broadcast."""

    def places(term: str) -> dict[str, int]:
        first, _, last = term.partition("...")
        return {c: at for at, c in (*enumerate(first), *enumerate(last, -len(last)))}

    operands, _, result = equation.replace(" ", "").partition("->")
    terms, shape = list(zip(map(places, operands.split(",")), shapes, strict=True)), list(given)
    for letter, axis in places(result).items():
        (shape[axis],) = _broadcast([[own[at[letter]]] for at, own in terms if letter in at])
    return shape


def _split(node: Node, elements: Elements) -> list[Shape | None]:
    """The library takes sizes that are not constants to be even."""
    data, sizes = node.inputs
    if not data.shape:
        return [None] * len(node.outputs)
    axis, parts = node.attrs.get("axis", 0) % len(data.shape), elements(sizes) or []
    parts = parts if len(parts) == len(node.outputs) else [None] * len(node.outputs)
    return [[*data.shape[:axis], part, *data.shape[axis + 1 :]] for part in parts]


def _pooled(node: Node, given: Sequence[Dim]) -> Shape:
    """With `ceil_mode`, the library's formula counts a window that starts past the input's end."""
    shape, kernel = list(given), node.attrs["kernel_shape"]
    rank, ones = len(kernel), [1] * len(kernel)
    strides, dilations = (node.attrs.get(key, ones) for key in ("strides", "dilations"))
    after = node.attrs.get("pads", [0] * 2 * rank)[rank:]
    for axis in range(rank):
        may_pass = strides[axis] + after[axis] > (kernel[axis] - 1) * dilations[axis] + 1
        if may_pass and not isinstance(shape[2 + axis], int):
            shape[2 + axis] = None
    return shape


def _filled(node: Node, elements: Elements) -> Shape | None:
    *data, sizes = node.inputs
    shapes = [tensor.shape for tensor in data]
    if (target := elements(sizes)) is not None:
        return _broadcast([*shapes, target])
    if len(sizes.shape) != 1 or not isinstance(sizes.shape[0], int):
        return None
    return [None] * max([sizes.shape[0], *map(len, shapes)])


def _sliced(node: Node, elements: Elements) -> Shape:
    data, *rest = node.inputs
    given = {index: elements(tensor) for index, tensor in enumerate(rest) if tensor.name}
    count = rest[0].shape[0] if rest[0].shape else None
    if not isinstance(count, int):
        return [None] * len(data.shape)
    axes, steps = given.get(2, range(count)), given.get(3, [1] * count)
    if axes is None or symbols_in(axes):
        return [None] * len(data.shape)
    shape = list(data.shape)
    for index, axis in enumerate(axes):
        bounds = [values and values[index] for values in (given[0], given[1], steps)]
        shape[axis] = None if None in bounds else _slice_size(shape[axis], *bounds)
    return shape


def _slice_size(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim | None:
    if not isinstance(step, int) or step == 0:
        return None
    if isinstance(start, int) and isinstance(end, int):
        if isinstance(size, int) and (step > 0 or start >= -size):
            return len(range(size)[start:end:step])
        backwards = step == -1 and (start == -1 or start >= OPEN_END) and end <= -OPEN_END
        if backwards or (step == 1 and start == 0 and end >= OPEN_END):
            return size
    if step < 0 or from_values(size, start, end):
        return None
    first, last = _position(start, size), _position(end, size)
    if first is None or last is None:
        return None
    return plain((sympy.Max(0, last - first) + step - 1) // step)


def _position(bound: Dim, size: Dim) -> Dim | None:
    value = sympy.sympify(bound)
    if isinstance(bound, int) and abs(bound) >= OPEN_END:
        return size if bound > 0 else 0
    if value.is_nonnegative:
        return sympy.Min(value, size)
    return sympy.Max(0, size + value) if value.is_negative else None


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
