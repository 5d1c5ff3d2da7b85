"""The bodies of closed control-flow nodes as graphs: to infer their shapes, inline or run them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from onnx import helper

from ..format.dims import Dim
from ..format.dtypes import BOOL, INT64
from .control_flow import attributes_of, bodies_of, gives_containers, opened_node
from .edit import redirect, tidy
from .files import graph_from_model
from .ir import Graph, Node, Tensor
from .walk import is_constant, names, unique, variables

Shape = list[Dim] | None


class Shapes(Protocol):
    def annotate(self, node: Node) -> None: ...
    def forget(self, tensor: Tensor) -> None: ...
    def unknown(self) -> Dim: ...


class Bodies:
    """A body's inputs are its own, then the node's `captured` variables under their outer names."""

    def __init__(self, node: Node, like: Graph, widened: bool = False) -> None:
        self.node, proto = node, opened_node(node, widened)
        self.attributes = attributes_of(proto)
        self.own, outer = node.inputs[: len(proto.input)], unique(node.inputs[len(proto.input) :])
        self.captured = variables(outer)
        self.graphs: dict[str, Graph] = {}
        for key, body in bodies_of(proto).items():
            body.input.extend(map(helper.make_empty_tensor_value_info, names(outer)))
            opsets = [helper.make_opsetid("", like.opset), *(like.import_domains or ())]
            graph = graph_from_model(helper.make_model(body, opset_imports=opsets), Path())
            count = len(graph.inputs) - len(outer)
            for inner, tensor in zip(graph.inputs[count:], outer, strict=True):
                inner.dtype, inner.shape = tensor.dtype, tensor.shape
                if is_constant(tensor):
                    inner.to_constant(tensor.values)
            graph.inputs = variables(graph.inputs)
            tidy(graph)
            for inner in graph.nodes:
                inner.domain = None if inner.domain in ("", "ai.onnx") else inner.domain
            self.graphs[key] = graph

    def annotate(self, shapes: Shapes) -> None:
        """Type the bodies and the node's outputs. Declared shapes are not trusted."""
        if gives_containers(self.node):
            found: list[Shape] = [None] * len(self.node.outputs)
        elif self.node.op == "If":
            first, second = (_infer(graph, shapes) for graph in self.graphs.values())
            found = [_common(a, b, shapes) for a, b in zip(first, second, strict=True)]
        else:
            found = self._loop_shapes(shapes) if self.node.op == "Loop" else self._scan(shapes)
        for graph in self.graphs.values():
            results = graph.outputs[self.node.op == "Loop" :]
            for tensor, result in zip(self.node.outputs, results, strict=False):
                tensor.dtype = tensor.dtype if result.dtype is None else result.dtype
        for tensor, shape in zip(self.node.outputs, found, strict=False):
            tensor.shape = shape

    def _loop_shapes(self, shapes: Shapes) -> list[Shape]:
        count, going = self.graphs["body"].inputs[:2]
        count.dtype, going.dtype = INT64, BOOL
        count.shape, going.shape = count.shape or [], going.shape or []
        state, rows = self._settle(self.own[2:], 2, 1, shapes)
        # After no iteration, only the fixed sizes of a row are known to the runtime.
        rows = [r and [d if isinstance(d, int) else shapes.unknown() for d in r] for r in rows]
        return [*state, *(None if row is None else [shapes.unknown(), *row] for row in rows)]

    def _scan(self, shapes: Shapes) -> list[Shape]:
        count, length = len(self.own) - self.attributes["num_scan_inputs"], shapes.unknown()
        axes = self.attributes.get("scan_input_axes") or [0] * len(self.own)
        inputs = self.graphs["body"].inputs[count:]
        for inner, tensor, axis in zip(inputs, self.own[count:], axes, strict=False):
            inner.dtype, inner.shape = tensor.dtype, tensor.shape and list(tensor.shape)
            length = inner.shape.pop(axis) if inner.shape else length
        state, rows = self._settle(self.own[:count], 0, 0, shapes)
        axes = self.attributes.get("scan_output_axes") or [0] * len(rows)
        for row, axis in zip(rows, axes, strict=False):
            if row is not None:
                row.insert(axis % (len(row) + 1), length)
        return [*state, *rows]

    def _settle(
        self, initial: Sequence[Tensor], first_in: int, first_out: int, shapes: Shapes
    ) -> tuple[list[Shape], list[Shape]]:
        """Shapes of the carried values that hold in every iteration, and of the other results."""
        body = self.graphs["body"]
        carried = body.inputs[first_in : first_in + len(initial)]
        for inner, tensor in zip(carried, initial, strict=True):
            inner.dtype, inner.shape = tensor.dtype, _copy(tensor.shape)
        # Each size is given up at most once, so this ends.
        varying: set[Dim] = set()
        while True:
            results, settled = _infer(body, shapes)[first_out:], True
            for inner, after in zip(carried, results, strict=False):
                if inner.shape is not None and (after is None or len(after) != len(inner.shape)):
                    inner.shape, settled = None, False
                shape = inner.shape or []
                for axis, dim in enumerate(shape):
                    if after and dim != after[axis] and dim not in varying:
                        shape[axis], settled = shapes.unknown(), False
                        varying.add(shape[axis])
                shapes.forget(inner)
            if settled:
                return [_copy(inner.shape) for inner in carried], results[len(carried) :]


def inline_branch(node: Node, graph: Graph) -> list[Node]:
    """Replace an `If` on a constant by the branch that it takes. Returns the new nodes."""
    bodies = Bodies(node, graph)
    branch = bodies.graphs["then_branch" if node.inputs[0].values.item() else "else_branch"]
    for inner, tensor in zip(branch.inputs, bodies.captured, strict=True):
        redirect(inner, tensor)
    for old, new in zip(node.outputs, branch.outputs, strict=True):
        redirect(old, new)
    graph.nodes.extend(branch.nodes)
    return list(branch.nodes)


def _infer(body: Graph, shapes: Shapes) -> list[Shape]:
    for node in body.nodes:
        shapes.annotate(node)
    found = [_copy(tensor.shape) for tensor in body.outputs]
    for node in body.nodes:
        for tensor in node.outputs:
            shapes.forget(tensor)
    return found


def _copy(shape: Shape) -> Shape:
    return None if shape is None else list(shape)


def _common(first: Shape, second: Shape, shapes: Shapes) -> Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return [a if a == b else shapes.unknown() for a, b in zip(first, second, strict=True)]
