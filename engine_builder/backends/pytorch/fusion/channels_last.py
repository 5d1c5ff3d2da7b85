"""Puts the channels of 16-bit images last, which is how tensor cores read them.

    Conv -> Relu -> Conv 1x1    becomes    Conv -> Transpose -> Add -> Relu -> MatMul -> Add

A pixel is then a row, so biases, activations and residuals fuse as a token's do. The transposes are
views: given channels-last memory, PyTorch's convolutions and pools give that too.
"""

from collections.abc import Container

import numpy as np

from ....format.dtypes import NARROW
from ....graph.edit import Editor, tidy
from ....graph.ir import Graph, Node, Tensor
from ....graph.walk import ELEMENTWISE, is_constant, names, present, variables
from .nodes import substitute

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_KEEP_LAYOUT = ("AveragePool", "BatchNormalization", "Concat", "MaxPool", "Pad")


def put_channels_last(graph: Graph, host: Container[str]) -> None:
    editor = Editor(graph)
    # For each image with channels-last memory, the same with its axes in that order.
    twins: dict[str, Tensor] = {}

    def turned(tensor: Tensor) -> Tensor:
        if tensor.name in twins or not tensor.name or not tensor.shape:
            return twins.get(tensor.name, tensor)
        if is_constant(tensor):
            return editor.constant(np.array(tensor.values, ndmin=4).transpose(_TO_LAST).copy())
        return editor.transpose(tensor, _TO_LAST)

    for node in list(graph.nodes):
        result = node.outputs[0]
        if node.domain or result.name in host or len(result.shape or ()) != 4:
            continue
        read = variables(node.inputs)
        follows = any(tensor.name in twins for tensor in read)
        if follows and node.op in _KEEP_LAYOUT:
            twins[result.name] = turned(result)
            continue
        if any(tensor.shape is None or len(tensor.shape) not in (0, 4) for tensor in read):
            continue
        shape = [result.shape[axis] for axis in _TO_LAST]
        if follows and node.op in ELEMENTWISE:
            twin = editor.add(
                node.op, [*map(turned, node.inputs)], result.dtype, shape, **node.attrs
            )
        elif node.op == "Conv" and result.dtype in NARROW and names(read) == names(node.inputs[:1]):
            x, weight, *bias = present(node.inputs)
            if _is_pointwise(node):
                matrix = editor.constant(weight.values[:, :, 0, 0].T)
                twin = editor.add("MatMul", [turned(x), matrix], result.dtype, shape)
            else:
                kernel = editor.constant(turned(weight).values.transpose(_TO_FIRST))
                twin = turned(editor.add("Conv", [x, kernel], x.dtype, result.shape, **node.attrs))
            twin = editor.add("Add", [twin, *bias], result.dtype, shape) if bias else twin
        else:
            continue
        substitute(graph, result, view := editor.transpose(twin, _TO_FIRST))
        twins[view.name] = twin
    tidy(graph)


def _is_pointwise(conv: Node) -> bool:
    sizes = (*conv.inputs[1].shape[2:], *conv.attrs.get("strides", ()), conv.attrs.get("group", 1))
    return set(sizes) == {1} and not any(conv.attrs.get("pads", ()))
