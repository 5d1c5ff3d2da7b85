"""The rounding of a quantized layer's input, in standard nodes of any opset."""

import math

from ..format.dtypes import FP32
from .edit import Editor
from .ir import Tensor
from .quantized_weights import LARGEST_FP8, LEAST_SCALE, MIDDLE

# FP8 has 3 bits after the point. Below its least normal number, the steps stay as they are there.
_FRACTION_BITS, _LEAST_NORMAL = 3, 2.0**-6


def applied(editor: Editor, op: str, x: Tensor, *others: Tensor | float) -> Tensor:
    """An elementwise node in fp32 that keeps the shape of `x`."""
    rest = [editor.constant(t, FP32) if isinstance(t, int | float) else t for t in others]
    return editor.add(op, [x, *rest], FP32, x.shape)


def _along_rows(editor: Editor, op: str, x: Tensor) -> Tensor:
    shape = x.shape and [*x.shape[:-1], 1]
    if editor.graph.opset < (13 if op == "ReduceSum" else 18):
        return editor.add(op, [x], FP32, shape, axes=[-1])
    return editor.add(op, [x, editor.sizes([-1])], FP32, shape)


def row_peaks(editor: Editor, x: Tensor) -> Tensor:
    """The largest magnitude along the last axis, which is kept."""
    return _along_rows(editor, "ReduceMax", applied(editor, "Abs", x))


def int8_tops(editor: Editor, x: Tensor, zero_point: int) -> Tensor:
    """What the highest code stands for in each row. On a short text, every node here counts.

    A maximum passes over NaN, and no code holds it. The sum or mean is there to carry it on.
    """
    if zero_point == MIDDLE:
        sizes = applied(editor, "Abs", x)
        peaks, sums = (_along_rows(editor, op, sizes) for op in ("ReduceMax", "ReduceSum"))
        return applied(editor, "Min", peaks, sums)
    ops = ("ReduceMax", "ReduceMin", "ReduceMean")
    most, least, mean = (_along_rows(editor, op, x) for op in ops)
    return applied(editor, "Max", most, applied(editor, "Mul", least, 1 - 255 / zero_point), mean)


def fp8_row_scales(editor: Editor, x: Tensor) -> Tensor:
    scales = applied(editor, "Div", row_peaks(editor, x), LARGEST_FP8)
    return _power_of_two(editor, applied(editor, "Max", scales, LEAST_SCALE), "Ceil")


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


def fake_int8(editor: Editor, x: Tensor, zero_point: int) -> Tensor:
    """`x`, which is fp32, at the values that INT8 holds."""
    scales = applied(editor, "Div", int8_tops(editor, x, zero_point), 255 - zero_point)
    scales = applied(editor, "Max", scales, LEAST_SCALE)
    return applied(
        editor, "Mul", applied(editor, "Round", applied(editor, "Div", x, scales)), scales
    )


def fake_fp8(editor: Editor, x: Tensor, scale: float | None) -> Tensor:
    scales = fp8_row_scales(editor, x) if scale is None else scale
    codes = applied(editor, "Clip", applied(editor, "Div", x, scales), -LARGEST_FP8, LARGEST_FP8)
    return applied(editor, "Mul", at_fp8_values(editor, codes), scales)
