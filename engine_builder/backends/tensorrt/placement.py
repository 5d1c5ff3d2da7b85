"""Decides where each node runs: in a plan, as a plugin between plans, or in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ....plugins.op import Op
from ...format.config import Ranges
from ...format.dims import Dim, is_known
from ...format.dtypes import BOOL, FLOATS, INT32, INT64
from ...format.markers import SLOTS
from ...graph.control_flow import holds_plugins, is_control
from ...graph.edit import Editor, copy_graph
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import op_of, size_positions
from ...graph.shape_inference import Inference
from ...graph.walk import RESHAPES, SHAPE_READERS, is_constant, present, producer, readers
from .profiles import fits_profile

MAX_RANK = 8
COMPUTED = (*FLOATS, INT32, INT64, BOOL)
# TensorRT stores these but does no arithmetic on them.
BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_TAKE_BYTES = ("Cast", "QuantizeLinear", "DequantizeLinear")


@dataclass
class Placement:
    # Whether plugins are layers of a plan.
    inside: bool
    # The values of the plugins' size inputs, by tensor name.
    sizes: dict[str, Dim]
    # Node name -> why TensorRT does not run it.
    refused: dict[str, str] = field(default_factory=dict)

    def kind_of(self, node: Node) -> str:
        if node.name in self.refused:
            return "torch"
        if self.inside:
            return "plan"
        if op_of(node):
            return "plugin"
        return "torch" if _reshapes_for_plugin(node) else "plan"


def place_nodes(
    graph: Graph, ranges: Ranges, inside: bool, host_tables: Sequence[Tensor]
) -> Placement:
    placement = Placement(inside, _size_values(graph, ranges))
    for node in (node for table in host_tables for node in readers(table)):
        # A plan holds its constants, but a plugin between plans is handed them.
        if node.op not in SHAPE_READERS and (inside or not op_of(node)):
            placement.refused[node.name] = "its table does not fit the GPU"
    for node in graph.nodes:
        if node.op not in SHAPE_READERS and (reason := _obstacle(node, ranges, placement)):
            placement.refused[node.name] = reason
    return placement


def _reshapes_for_plugin(node: Node) -> bool:
    """Between plans a reshape is a view. At the edge of a plan it can be a copy."""
    if node.op not in RESHAPES:
        return False
    source, after = producer(node.inputs[0]), node.outputs[0].outputs
    return bool(source and op_of(source)) or (bool(after) and all(map(op_of, after)))


def whole_plan_obstacles(graph: Graph, ranges: Ranges) -> dict[str, str]:
    """A plan that stands alone may hold control flow, and shapes that depend on values."""
    placement = Placement(True, _size_values(graph, ranges))
    found = {
        node.name: "it holds a plugin" if holds_plugins(node) else _lack(node, placement)
        for node in graph.nodes
    }
    return {name: reason for name, reason in found.items() if reason}


def _obstacle(node: Node, ranges: Ranges, placement: Placement) -> str | None:
    if is_control(node):
        return "it is control flow, which runs on the CPU"
    if _reads_cache(node):
        return "a plan would copy the cache"
    if node.op == "Split" and _feeds_cache(node):
        # TensorRT-RTX 1.7 crashes on it.
        return "between plans it is a view"
    return _lack(node, placement) or _shape_obstacle(node, ranges)


def _reads_cache(node: Node) -> bool:
    return any(SLOTS in (tensor.shape or ()) for tensor in node.inputs)


def _feeds_cache(node: Node) -> bool:
    after = (reader for tensor in node.outputs for reader in tensor.outputs)
    return any(_reads_cache(n) or (n.op in RESHAPES and _feeds_cache(n)) for n in after)


def _lack(node: Node, placement: Placement) -> str | None:
    op = op_of(node)
    if node.domain and op is None and not is_control(node):
        return f"TensorRT has no operators of the domain {node.domain!r}"
    takes_bytes = op or node.op in _TAKE_BYTES or node.op in SHAPE_READERS
    allowed = (*COMPUTED, *BYTES) if takes_bytes else COMPUTED
    for tensor in present([*node.inputs, *node.outputs]):
        if tensor.dtype is None or tensor.dtype not in allowed:
            return f"TensorRT does not compute in {tensor.dtype or 'an unknown type'}"
        if (rank := len(tensor.shape or ())) > MAX_RANK:
            return f"a tensor has {rank} axes and TensorRT allows {MAX_RANK}"
    return _plugin_obstacle(node, op, placement) if op else None


def _shape_obstacle(node: Node, ranges: Ranges) -> str | None:
    for tensor in present([*node.inputs, *node.outputs]):
        if tensor.shape is None or not is_known(tensor.shape, ranges):
            return "a shape does not follow from the shapes of the inputs"
        if not fits_profile(tensor.shape, ranges):
            return f"no profile covers the shape {list(tensor.shape)}"
    return None


def _plugin_obstacle(node: Node, op: Op, placement: Placement) -> str | None:
    sizes = present(node.inputs[index] for index in size_positions(node))
    if not all(is_constant(tensor) or tensor.name in placement.sizes for tensor in sizes):
        return "a size depends on values"
    numbers = [*node.attrs.values(), *(t.values.item() for t in sizes if is_constant(t))]
    if placement.inside and not all(-(2**31) <= n < 2**31 for n in numbers if isinstance(n, int)):
        return f"TensorRT's parser would cut an argument of {op.name} to 32 bits"
    return None


def _size_values(graph: Graph, ranges: Ranges) -> dict[str, Dim]:
    wanted = {
        tensor.name
        for node in filter(op_of, graph.nodes)
        for tensor in present(node.inputs[index] for index in size_positions(node))
        if not is_constant(tensor)
    }
    if not wanted:
        return {}
    graph = copy_graph(graph)
    inference, readable = Inference(graph), Editor(graph).input_axes.keys() & ranges.keys()
    values = {}
    for node in graph.nodes:
        inference.annotate(node)
        for tensor in node.outputs:
            elements = inference.elements(tensor) if tensor.name in wanted else None
            if elements and is_known(elements, readable):
                values[tensor.name] = elements[0]
    return values
