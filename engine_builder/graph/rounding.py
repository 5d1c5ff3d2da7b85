"""The rounding of a quantized layer's input, in standard nodes of any opset."""

import math

from ..format.dtypes import FP32
from .edit import Editor
from .ir import Tensor
from .quantized_weights import LARGEST, LEAST_SCALE

# FP8 has 3 bits after the point. Below its least normal number, the steps stay as they are there.
_FRACTION_BITS, _LEAST_NORMAL = 3, 2.0**-6


def applied(editor: Editor, op: str, x: Tensor, *others: Tensor | float) -> Tensor:
    """An elementwise node in fp32 that keeps the shape of `x`."""
    rest = [editor.constant(t, FP32) if isinstance(t, int | float) else t for t in others]
    return editor.add(op, [x, *rest], FP32, x.shape)


def row_peaks(editor: Editor, x: Tensor) -> Tensor:
    """The largest magnitude along the last axis, which is kept."""
    sizes, shape = applied(editor, "Abs", x), x.shape and [*x.shape[:-1], 1]
    if editor.graph.opset < 18:
        return editor.add("ReduceMax", [sizes], FP32, shape, axes=[-1])
    return editor.add("ReduceMax", [sizes, editor.sizes([-1])], FP32, shape)


def row_scales(editor: Editor, x: Tensor, kind: str) -> Tensor:
    scales = applied(editor, "Div", row_peaks(editor, x), LARGEST[kind])
    scales = applied(editor, "Max", scales, LEAST_SCALE)
    return scales if kind == "int8" else _power_of_two(editor, scales, "Ceil")


def _power_of_two(editor: Editor, x: Tensor, rounding: str) -> Tensor:
    exponent = applied(editor, "Div", applied(editor, "Log", x), math.log(2))
    whole = applied(editor, rounding, exponent)
    return editor.add("Pow", [editor.constant(2, FP32), whole], FP32, x.shape)


def at_fp8_values(editor: Editor, codes: Tensor) -> Tensor:
    """Rounds values that are within FP8's range."""
    sizes = applied(editor, "Max", applied(editor, "Abs", codes), _LEAST_NORMAL)
    step = applied(editor, "Div", _power_of_two(editor, sizes, "Floor"), 2**_FRACTION_BITS)
    steps = applied(editor, "Round", applied(editor, "Div", codes, step))
    return applied(editor, "Mul", steps, step)


def fake_quantized(editor: Editor, x: Tensor, kind: str, scale: float | None) -> Tensor:
    """`x`, which is fp32, at the values that `kind` holds."""
    scales, most = row_scales(editor, x, kind) if scale is None else scale, LARGEST[kind]
    codes = applied(editor, "Clip", applied(editor, "Div", x, scales), -most, most)
    codes = applied(editor, "Round", codes) if kind == "int8" else at_fp8_values(editor, codes)
    return applied(editor, "Mul", codes, scales)
