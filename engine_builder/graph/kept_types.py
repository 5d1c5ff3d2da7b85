"""Shields the ops whose meaning depends on their operands' types from a change of precision."""

from collections.abc import Iterator
from contextlib import contextmanager

from .conversions import onnx_from_numpy
from .edit import Editor, set_input, tidy
from .plugin_nodes import op_of
from .walk import Graph, Node, Tensor, is_constant


def keeps_types(node: Node) -> bool:
    return (op := op_of(node)) is not None and op.keeps_types


@contextmanager
def types_kept(graph: Graph) -> Iterator[None]:
    """The block may retype any tensor. Such nodes then get their own types back, through casts."""
    nodes = [node for node in graph.nodes if keeps_types(node)]
    # A copy has the type, and a constant's values, as they are now.
    before = {t.name: t.copy() for node in nodes for t in (*node.inputs, *node.outputs) if t.name}
    yield
    if not nodes:
        return
    editor = Editor(graph)
    # Bits that pass between two such nodes take no detour: a cast may change a NaN.
    restored: dict[str, Tensor] = {}
    for node in nodes:
        for index, tensor in enumerate(node.inputs):
            old = before.get(tensor.name, tensor)
            if old.dtype == tensor.dtype:
                continue
            if tensor.name not in restored:
                restored[tensor.name] = (
                    editor.constant(old.values)
                    if is_constant(old)
                    else editor.cast(tensor, old.dtype)
                )
            set_input(node, index, restored[tensor.name])
        for index, tensor in enumerate(list(node.outputs)):
            if (dtype := before[tensor.name].dtype) != tensor.dtype:
                node.outputs[index] = restored[tensor.name] = editor.variable(dtype, tensor.shape)
                editor.node(
                    "Cast", [node.outputs[index]], [tensor], to=onnx_from_numpy(tensor.dtype)
                )
    tidy(graph)
