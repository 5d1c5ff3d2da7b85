"""onnx-graphsurgeon's classes, as they are used here. Its own annotations leave out most fields."""

from typing import Any, Protocol

import numpy as np
import onnx_graphsurgeon
from onnx_graphsurgeon.exporters import onnx_exporter

from ..format.dims import Dim

# For making and writing graphs. The annotations leave out that most arguments may be None.
gs: Any = onnx_graphsurgeon
OnnxExporter: Any = onnx_exporter.OnnxExporter


class Tensor(Protocol):
    """A constant, a variable, or with an empty name a missing optional."""

    name: str
    # Either is None until it is inferred, which most code relies on. `| Any` spares it the test.
    dtype: np.dtype | Any
    shape: list[Dim] | Any
    # A constant has values. A variable has ONNX's kind of type, such as "tensor_type".
    values: np.ndarray
    type: str | None
    # The node that makes it, if one does, and those that read it.
    inputs: list["Node"]
    outputs: list["Node"]

    def copy(self) -> "Tensor": ...
    def to_constant(self, values: np.ndarray) -> "Tensor": ...


class Node(Protocol):
    op: str
    name: str
    domain: str | None
    attrs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]


class Graph(Protocol):
    # In running order.
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    opset: int
    import_domains: Any

    def tensors(self) -> dict[str, Tensor]: ...
