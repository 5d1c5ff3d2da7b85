"""Changing a graph: adding nodes, redirecting readers, copying, dropping dead nodes."""

import itertools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import sympy

from ..format.dims import Dim, is_polynomial, plain, symbols_in
from ..format.dtypes import FLOATS, FP32, INT64
from .conversions import converted, numpy_from_onnx, onnx_from_numpy
from .ir import Graph, Node, Tensor, gs
from .walk import ancestors, is_constant, outputs_of, present


class Editor:
    """Adds nodes, with types and shapes. Call `tidy` on the graph afterwards.

    A new name is one that the graph has never had, as a caller may still know a tensor that has
    left it by name.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._taken = _remember_names(graph)
        self._counter = itertools.count()
        self._made: dict[Any, Tensor] = {}
        self.input_axes = {
            dim.name: (tensor, axis)
            for tensor in reversed(graph.inputs)
            for axis, dim in enumerate(tensor.shape or ())
            if isinstance(dim, sympy.Symbol)
        }

    def fresh(self, stem: str) -> str:
        while (name := f"{stem}_{next(self._counter)}") in self._taken:
            pass
        self._taken.add(name)
        return name

    def constant(self, values: Any, dtype: np.dtype | None = None) -> Tensor:
        return gs.Constant(self.fresh("constant"), np.asarray(values, dtype))

    def variable(self, dtype: np.dtype, shape: Sequence[Dim] | None) -> Tensor:
        shape = None if shape is None else [plain(dim) for dim in shape]
        return gs.Variable(self.fresh("value"), dtype, shape)

    def node(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        domain: str | None = None,
        **attributes: Any,
    ) -> Node:
        given = [gs.Variable.empty() if tensor is None else tensor for tensor in inputs]
        node = gs.Node(op, self.fresh(op), attributes, given, list(outputs), domain)
        self.graph.nodes.append(node)
        return node

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        dtype: np.dtype,
        shape: Sequence[Dim] | None,
        **attributes: Any,
    ) -> Tensor:
        """Add a node with one output, and return that output."""
        return self.node(op, inputs, [self.variable(dtype, shape)], **attributes).outputs[0]

    def cast(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        key = ("cast", tensor.name, dtype)
        if key not in self._made:
            self._made[key] = (
                self.constant(converted(tensor.values, dtype))
                if is_constant(tensor)
                else self.add("Cast", [tensor], dtype, tensor.shape, to=onnx_from_numpy(dtype))
            )
        return self._made[key]

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        shape = [tensor.shape[axis] for axis in order]
        return self.add("Transpose", [tensor], tensor.dtype, shape, perm=list(order))

    def reshape(self, tensor: Tensor, shape: Sequence[Dim]) -> Tensor:
        shape = [plain(dim) for dim in shape]
        if list(tensor.shape) == shape:
            return tensor
        return self.add("Reshape", [tensor, self.reshape_target(shape)], tensor.dtype, shape)

    def reshape_target(self, shape: Sequence[Dim]) -> Tensor:
        if sum(not isinstance(dim, int) for dim in shape) == 1:
            shape = [dim if isinstance(dim, int) else -1 for dim in shape]
        return self.sizes(shape)

    def can_compute(self, dims: Sequence[Dim]) -> bool:
        """Whether `sizes` can: each is a whole-number polynomial in the input dimensions."""
        return symbols_in(dims) <= self.input_axes.keys() and all(map(is_polynomial, dims))

    def sizes(self, dims: Sequence[Dim]) -> Tensor:
        """An int64 vector of these dimensions, computed from the shapes of the graph's inputs."""
        key = tuple(plain(dim) for dim in dims)
        if key not in self._made:
            self._made[key] = self._new_sizes(key)
        return self._made[key]

    def size(self, dim: Dim) -> Tensor:
        """The same for one dimension, as a scalar."""
        if isinstance(plain(dim), int):
            return self.constant(int(dim), INT64)
        if ("scalar", dim) not in self._made:
            self._made["scalar", dim] = self.reshape(self.sizes([dim]), [])
        return self._made["scalar", dim]

    def _new_sizes(self, dims: Sequence[Dim]) -> Tensor:
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims, INT64)
        if len(dims) > 1:
            return self.add("Concat", [self.sizes([d]) for d in dims], INT64, [len(dims)], axis=0)
        dim = dims[0]
        if dim.is_Symbol:
            tensor, axis = self.input_axes[dim.name]
            whole = self.add("Shape", [tensor], INT64, [len(tensor.shape)])
            return self.add("Gather", [whole, self.sizes([axis])], INT64, [1], axis=0)
        first, rest = (dim.base, dim / dim.base) if dim.is_Pow else dim.as_two_terms()
        op = "Add" if dim.is_Add else "Mul"
        return self.add(op, [self.sizes([first]), self.sizes([rest])], INT64, [1])


def _remember_names(graph: Graph) -> set[str]:
    """Adds the graph's present names to a set that stays with the graph, and returns that set."""
    known: set[str] = vars(graph).setdefault("known_names", set())
    known.update(tensor.name for tensor in graph.inputs)
    for node in graph.nodes:
        known.update(item.name for item in (node, *node.inputs, *node.outputs))
    return known


def set_input(node: Node, index: int, tensor: Tensor) -> None:
    if node.inputs[index] is not tensor:
        node.inputs[index] = tensor


def redirect(old: Tensor, new: Tensor, readers: Sequence[Node] | None = None) -> None:
    """Make the readers of `old` read `new`."""
    for node in list(old.outputs if readers is None else readers):
        for index, tensor in enumerate(node.inputs):
            if tensor is old:
                node.inputs[index] = new


def tidy(graph: Graph) -> None:
    """Put the nodes in running order and drop those that no output needs."""
    _remember_names(graph)
    live = ancestors(graph.outputs)
    kept = {id(node) for node in live}
    for node in graph.nodes:
        if id(node) not in kept:
            node.inputs.clear()
    graph.nodes = live


def graph_from_nodes(
    nodes: Sequence[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor], like: Graph
) -> Graph:
    """A separate graph with copies of `nodes`. Weights are shared, never written."""
    copies: dict[str, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if not tensor.name:
            return gs.Variable.empty()
        if tensor.name not in copies:
            copies[tensor.name] = tensor.copy()
        return copies[tensor.name]

    new_nodes = [
        gs.Node(
            n.op, n.name, dict(n.attrs), [*map(copy, n.inputs)], [*map(copy, n.outputs)], n.domain
        )
        for n in nodes
    ]
    new_inputs, new_outputs = [*map(copy, inputs)], [*map(copy, outputs)]
    return gs.Graph(
        new_nodes, new_inputs, new_outputs, opset=like.opset, import_domains=like.import_domains
    )


def copy_graph(graph: Graph) -> Graph:
    return graph_from_nodes(graph.nodes, graph.inputs, graph.outputs, graph)


def copy_with_dims(graph: Graph, dims: dict[Dim, Dim]) -> Graph:
    """A copy in whose shapes each of `dims` is replaced."""
    graph, known = copy_graph(graph), {}
    for tensor in (*graph.inputs, *outputs_of(graph.nodes)):
        for dim in {dim for dim in tensor.shape or () if not isinstance(dim, int)} - known.keys():
            known[dim] = plain(dim.xreplace(dims))
        tensor.shape = tensor.shape and [known.get(dim, dim) for dim in tensor.shape]
    return graph


def widen(graph: Graph) -> None:
    """Turn every fp16 and bf16 value into fp32, the graph's inputs and outputs included."""
    retype(graph, FP32)


def retype(graph: Graph, dtype: np.dtype) -> None:
    """Give every float that type, as `model.to(dtype)` would."""
    others = [other for other in FLOATS if other != dtype]
    tensors = [*graph.inputs, *graph.outputs]
    for node in graph.nodes:
        tensors += present([*node.inputs, *node.outputs])
        for key, value in node.attrs.items():
            if is_constant(value) and value.dtype in others:
                node.attrs[key] = gs.Constant(value.name, _saturated(value.values, dtype))
            elif key in ("to", "dtype") and not node.domain and numpy_from_onnx(value) in others:
                node.attrs[key] = onnx_from_numpy(dtype)
    for tensor in (t for t in tensors if t.dtype is not None and t.dtype in others):
        if is_constant(tensor):
            tensor.values = _saturated(tensor.values, dtype)
        else:
            tensor.dtype = dtype


def _saturated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A mask's lowest fp32 must become the lowest narrow number, not an infinity."""
    if values.size == 1 and np.isfinite(values).all():
        most = float(ml_dtypes.finfo(dtype).max)
        values = np.asarray(np.clip(values.astype(FP32), -most, most))
    return converted(values, dtype)
