"""Spells out INT8 layers for ONNX Runtime, with a scale for each row of their inputs.

    x @ w  ->  MatMulIntegerToFloat(QuantizeLinear(x / scales), codes, scales, the weight's scales)

Its DynamicQuantizeLinear has one scale for a whole batch, so requests could not merge. Its
MatMulNBits has one for each block of a row, but with AVX2 took 1.6 times as long as fp32.
"""

import numpy as np

from ..format.dtypes import FP32
from ..graph.conversions import contiguous
from ..graph.edit import Editor, copy_graph, tidy
from ..graph.ir import Graph, Tensor
from ..graph.quantized_weights import quantized_matmuls
from ..graph.rounding import applied, int8_tops
from ..graph.walk import present

# x86 multiplies unsigned inputs by signed weights.
_CODES = np.dtype(np.uint8)


def with_integer_matmuls(graph: Graph) -> Graph:
    """`graph` is left as it is."""
    if not quantized_matmuls(graph, "int8"):
        return graph
    graph = copy_graph(graph)
    editor, inputs = Editor(graph), {}
    for node, (codes, _, _, zero_point) in quantized_matmuls(graph, "int8"):
        (x, _, *bias), result = present(node.inputs), node.outputs[0]
        if (x.name, zero_point) not in inputs:
            inputs[x.name, zero_point] = _quantized(editor, x, zero_point)
        rows, tops, zero = inputs[x.name, zero_point]
        weight = editor.constant(contiguous(codes.values.T))
        steps = editor.constant(codes.scales / (255 - zero_point), FP32)
        node.outputs.clear()
        # Its own bias would be added before the rows' scales are applied.
        total = editor.variable(FP32, result.shape) if bias else result
        operands = [rows, weight, tops, steps, zero]
        editor.node("MatMulIntegerToFloat", operands, [total], "com.microsoft").name = node.name
        if bias:
            editor.node("Add", [total, *bias], [result])
    tidy(graph)
    return graph


def _quantized(editor: Editor, x: Tensor, zero_point: int) -> tuple[Tensor, Tensor, Tensor]:
    """A row of zeros has the top 0, which makes its result 0 whatever its codes are."""
    tops, zero = int8_tops(editor, x, zero_point), editor.constant(zero_point, _CODES)
    operands = [
        applied(editor, "Div", x, tops),
        editor.constant(1 / (255 - zero_point), FP32),
        zero,
    ]
    return editor.add("QuantizeLinear", operands, _CODES, x.shape), tops, zero
