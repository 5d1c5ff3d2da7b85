"""Makes a matmul of a weighted sum of rows, as in mean pooling, which then reads them only once.

ReduceSum(x [batch, n, width] * w [batch, n, 1], axis 1)    becomes    MatMul(Transpose(w), x)
"""

from collections.abc import Container

from ....format.dims import is_static
from ....format.dtypes import FP32, INT64
from ....graph.edit import Editor, tidy
from ....graph.ir import Graph, Tensor
from ....graph.walk import axes_of, is_constant, producer
from .nodes import last_reader, substitute


def replace_weighted_sums(graph: Graph, host: Container[str]) -> None:
    editor = Editor(graph)
    for node in [node for node in graph.nodes if node.op == "ReduceSum" and not node.domain]:
        terms, result = node.inputs[0], node.outputs[0]
        product, shape = producer(terms, "Mul"), list(terms.shape or ())
        if product is None or last_reader(graph, terms) is None or result.name in host:
            continue
        if (
            terms.dtype != FP32
            or len(shape) != 3
            or not is_static(shape[2:])
            or axes_of(node) != [1]
        ):
            continue
        for x, given in (product.inputs, product.inputs[::-1]):
            weights = _unexpanded(given)
            if x.shape == shape and weights.shape == [*shape[:2], 1] and not is_constant(x):
                operands = [editor.transpose(weights, (0, 2, 1)), x]
                total = editor.add("MatMul", operands, FP32, [shape[0], 1, shape[2]])
                if not node.attrs.get("keepdims", 1):
                    flat = editor.constant([0, shape[2]], INT64)
                    total = editor.add("Reshape", [total, flat], FP32, result.shape)
                substitute(graph, result, total)
                break
    tidy(graph)


def _unexpanded(weights: Tensor) -> Tensor:
    expand = producer(weights, "Expand")
    return expand.inputs[0] if expand else weights
