"""Spells out FP8 layers as the QuantizeLinear and DequantizeLinear nodes that TensorRT fuses.

    x @ w  ->  DQ(Q(x, scale), scale) @ DQ(codes, the weight's scales)

TensorRT takes only constant scales. So those for each token are applied around the matmul:

    x @ w  ->  (DQ(Q(x / scales, 1), 1) @ DQ(codes, the weight's scales)) * scales
"""

import ml_dtypes
import numpy as np

from ...format.dtypes import FP32
from ...graph.conversions import contiguous, onnx_from_numpy
from ...graph.edit import Editor, tidy
from ...graph.ir import Graph, Tensor
from ...graph.quantized_weights import quantized_matmuls
from ...graph.rounding import applied, row_scales
from ...graph.walk import present

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


def add_qdq_nodes(graph: Graph) -> None:
    editor, inputs = Editor(graph), {}
    for node, (codes, scale, _) in quantized_matmuls(graph, "fp8"):
        (x, _, *bias), result = present(node.inputs), node.outputs[0]
        if (x.name, scale) not in inputs:
            inputs[x.name, scale] = _rounded(editor, x, scale)
        rounded, scales = inputs[x.name, scale]
        stored = editor.constant(contiguous(codes.values.T).view(FP8))
        weight = _dequantized(editor, stored, codes.scales, x.dtype)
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
    dtype, scales, x = x.dtype, None, editor.cast(x, FP32)
    if scale is None:
        scales = row_scales(editor, x, "fp8")
        x = applied(editor, "Div", x, scales)
    fixed = np.array(scale or 1, FP32)
    operands = [x, editor.constant(fixed), editor.constant(0, FP8)]
    codes = editor.add("QuantizeLinear", operands, FP8, x.shape)
    return _dequantized(editor, codes, fixed, dtype), scales


def _dequantized(editor: Editor, codes: Tensor, scales: np.ndarray, dtype: np.dtype) -> Tensor:
    """The scales stay in fp32, as fp16 cannot hold a small one."""
    operands = [codes, editor.constant(scales)]
    kind = {"output_dtype": onnx_from_numpy(dtype), "axis": 1}
    return editor.add("DequantizeLinear", operands, dtype, codes.shape, **kind)
