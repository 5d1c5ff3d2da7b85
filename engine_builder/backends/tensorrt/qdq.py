"""Spells out FP8 layers as the QuantizeLinear and DequantizeLinear nodes that TensorRT fuses.

    x @ w  ->  DQ(Q(x, scale), scale) @ DQ(codes, the weight's scales)

TensorRT takes only constant scales. So those for each token are applied around the matmul:

    x @ w  ->  (DQ(Q(x / scales, c), c) @ DQ(codes, the weight's scales)) * scales
"""

import ml_dtypes
import numpy as np

from ...format.dtypes import FP8, FP32
from ...graph.conversions import contiguous
from ...graph.edit import Editor, tidy
from ...graph.ir import Graph, Tensor
from ...graph.quantized_weights import quantized_matmuls
from ...graph.rounding import applied, fp8_row_scales
from ...graph.walk import present

# The `c` above. Rows then peak near 1, so that their products fit fp16.
_UNIT = 2.0**-8


def add_qdq_nodes(graph: Graph) -> None:
    editor, inputs = Editor(graph), {}
    for node, (codes, scale, *_) in quantized_matmuls(graph, "fp8"):
        (x, _, *bias), result = present(node.inputs), node.outputs[0]
        if (x.name, scale) not in inputs:
            inputs[x.name, scale] = _rounded(editor, x, scale)
        rounded, scales = inputs[x.name, scale]
        stored = editor.constant(contiguous(codes.values.T).view(FP8))
        operands = [stored, _scales(editor, codes.scales, x.dtype)]
        weight = editor.add("DequantizeLinear", operands, x.dtype, stored.shape, axis=1)
        total = editor.add("MatMul", [rounded, weight], x.dtype, result.shape)
        total.inputs[0].name = node.name
        if scales is not None:
            total = editor.cast(applied(editor, "Mul", editor.cast(total, FP32), scales), x.dtype)
        for term in bias:
            total = editor.add("Add", [total, term], x.dtype, result.shape)
        node.outputs, total.inputs[0].outputs = [], [result]
    tidy(graph)


def _rounded(editor: Editor, x: Tensor, scale: float | None) -> tuple[Tensor, Tensor | None]:
    """What the matmul reads, and any scales that its result must then be multiplied by."""
    scales, fixed = None, _scales(editor, scale or _UNIT, x.dtype)
    if scale is None:
        wide = editor.cast(x, FP32)
        scales = applied(editor, "Div", fp8_row_scales(editor, wide), _UNIT)
        x = editor.cast(applied(editor, "Div", wide, scales), x.dtype)
    codes = editor.add("QuantizeLinear", [x, fixed, editor.constant(0, FP8)], FP8, x.shape)
    return editor.add("DequantizeLinear", [codes, fixed], x.dtype, x.shape), scales


def _scales(editor: Editor, scales: np.ndarray | float, dtype: np.dtype) -> Tensor:
    """None may be 0, which that of a row of zeros would be in fp16."""
    return editor.constant(
        np.maximum(scales, float(ml_dtypes.finfo(dtype).smallest_subnormal)), dtype
    )
