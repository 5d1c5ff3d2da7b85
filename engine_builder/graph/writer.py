"""Adds standard nodes at the model's own opset, each with its type and shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...plugins.op import NAMESPACE
from ..format.dims import Dim
from ..format.dtypes import FP32, INT64, NARROW
from .conversions import onnx_from_numpy
from .edit import Editor
from .ir import Graph, Node, Tensor
from .shape_inference import Inference

# From these opsets on, the axes are an input.
_AXES_AS_INPUT = {"ReduceMean": 18, "ReduceSum": 13, "Unsqueeze": 13}


class Writer:
    """Unlike an `Editor`, it infers each result's shape, so a rewrite reads as a formula."""

    def __init__(self, graph: Graph) -> None:
        self.editor, self.inference = Editor(graph), Inference(graph)
        # Rotary tables with an axis for the heads, by the names of the model's own.
        self.tables: dict[str, Tensor] = {}

    def __call__(self, op: str, *inputs: Tensor | float, **attributes: Any) -> Tensor:
        """A number takes the type of the last tensor."""
        like = next(t for t in reversed(inputs) if not isinstance(t, int | float)).dtype
        given = [self.editor.constant(t, like) if isinstance(t, int | float) else t for t in inputs]
        result = self.editor.add(op, given, like, None, **attributes)
        self.inference.annotate(result.inputs[0])
        return result

    def plugin(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """One of our own ops, with one result."""
        result = self.editor.variable(FP32, None)
        self.inference.annotate(self.editor.node(op, inputs, [result], NAMESPACE, **attributes))
        return result

    def split(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        parts = [self.editor.variable(tensor.dtype, None) for _ in sizes]
        if self.editor.graph.opset < 13:
            node = self.editor.node("Split", [tensor], parts, axis=axis, split=list(sizes))
        else:
            node = self.editor.node("Split", [tensor, self.int64(sizes)], parts, axis=axis)
        self.inference.annotate(node)
        return parts

    def int64(self, values: int | Sequence[int]) -> Tensor:
        return self.editor.constant(values, INT64)

    def size(self, dim: Dim) -> Tensor:
        """A scalar that is computed from the inputs' shapes."""
        size = self.editor.size(dim)
        self.inference.set_elements(size, [dim])
        return size

    def cast(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else self("Cast", tensor, to=onnx_from_numpy(dtype))

    def wide(self, tensor: Tensor) -> Tensor:
        """In fp16, a constant such as a scale would be rounded."""
        return self.cast(tensor, FP32) if tensor.dtype in NARROW else tensor

    def times(self, tensor: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return tensor
        return self.cast(self("Mul", self.wide(tensor), factor), tensor.dtype)

    def plus(self, tensor: Tensor, term: Tensor | None) -> Tensor:
        return tensor if term is None else self("Add", tensor, term)

    def along(self, op: str, tensor: Tensor, axes: Sequence[int], **attributes: Any) -> Tensor:
        if self.editor.graph.opset < _AXES_AS_INPUT[op]:
            return self(op, tensor, axes=list(axes), **attributes)
        return self(op, tensor, self.int64(axes), **attributes)

    def positions(self, tensor: Tensor, axis: int = 1) -> Tensor:
        """0, 1, 2 and so on, for each entry of one of the tensor's axes."""
        return self("Range", 0, self("Gather", self("Shape", tensor), self.int64(axis)), 1)


def operands(node: Node, count: int) -> list[Tensor | Any]:
    """The first `count` inputs, with None for a missing one."""
    given = [tensor if tensor.name else None for tensor in node.inputs]
    return (given + [None] * count)[:count]
