"""Plugin nodes in a graph: their arguments, and the types that some must keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...plugins import OPS
from ...plugins.adapters.onnx_node import arguments_from_node, input_parameters
from ...plugins.jagged.jagged_embedding_bag import JAGGED_EMBEDDING_BAG
from ...plugins.jagged.table_batched_embedding_bag import TABLE_BATCHED_EMBEDDING_BAG
from ...plugins.op import NAMESPACE, Op
from .conversions import onnx_from_numpy
from .edit import Editor, set_input, tidy
from .ir import Graph, Node, Tensor
from .walk import is_constant, origin

_BAGS = (JAGGED_EMBEDDING_BAG.name, TABLE_BATCHED_EMBEDDING_BAG.name)


def op_of(node: Node) -> Op | None:
    return OPS.get(node.op) if node.domain == NAMESPACE else None


def named_arguments(node: Node) -> dict[str, Any]:
    """The op's arguments by name: the node's tensors, and attributes or their defaults."""
    op = OPS[node.op]
    inputs = [tensor if tensor.name else None for tensor in node.inputs]
    return dict(zip(op.positions, arguments_from_node(op, inputs, node.attrs), strict=True))


def divided_by_offsets(node: Node) -> dict[str, Tensor]:
    """For each of the op's offsets arguments, the input or output whose rows it divides."""
    op, arguments = OPS[node.op], named_arguments(node)
    inputs = {name: arguments[values] for name, values in op.offsets.items()}
    return inputs | {name: node.outputs[index] for name, index in op.output_offsets.items()}


def bag_tables(node: Node) -> list[Tensor]:
    """The table of each feature of an embedding bag. Any other node has none."""
    if op_of(node) is None or node.op not in _BAGS:
        return []
    given = named_arguments(node)
    return [origin(table, ["Identity"]) for table in given.get("tables") or [given["table"]]]


def plugin_calls(graph: Graph) -> list[tuple[Node, Op, dict[str, Any]]]:
    return [(node, op, named_arguments(node)) for node in graph.nodes if (op := op_of(node))]


def size_positions(node: Node) -> list[int]:
    """Which inputs of the node are sizes, which live on the host."""
    slots = input_parameters(OPS[node.op], node.attrs)[: len(node.inputs)]
    return [index for index, parameter in enumerate(slots) if parameter.kind == "size"]


def set_argument(node: Node, name: str, tensor: Tensor) -> None:
    slots = [parameter.name for parameter in input_parameters(OPS[node.op], node.attrs)]
    node.inputs[slots.index(name)] = tensor


def keeps_types(node: Node) -> bool:
    return (op := op_of(node)) is not None and (op.keeps_types or "dtype" in node.attrs)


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
                to = onnx_from_numpy(tensor.dtype)
                editor.node("Cast", [node.outputs[index]], [tensor], to=to)
    tidy(graph)
