"""Finds the shape arithmetic of a graph."""

import math

from ..format.dims import is_static
from ..graph.control_flow import is_control
from ..graph.ir import Graph
from ..graph.plugin_nodes import op_of
from ..graph.walk import SHAPE_READERS, names, present, variables

_LARGEST_ON_HOST = 64


def host_tensors(graph: Graph) -> set[str]:
    """The small tensors that follow from shapes alone. Their arithmetic belongs on the host."""
    host: set[str] = set()
    for node in graph.nodes:
        read, made = variables(node.inputs), present(node.outputs)
        small = all(is_static(t.shape) and math.prod(t.shape) <= _LARGEST_ON_HOST for t in made)
        follows = bool(read) and set(names(read)) <= host and op_of(node) is None
        if node.op in SHAPE_READERS or (small and follows and not is_control(node)):
            host.update(names(made))
    return host
