"""Finds a way for one request to change another's answer, which the check's inputs may not show.

A clip by the batch's largest value, or a switch at some length, does nothing at small ones.
"""

from ..format.config import EngineConfig
from ..format.dims import is_known, symbols_in
from ..graph.control_flow import is_control
from ..graph.walk import COMPARISONS, Graph, Node, present, value_sources

_DIVIDERS = ("offsets", "lengths", "counts")
_THRESHOLDS = COMPARISONS - {"Equal"}


def mixing_node(graph: Graph, config: EngineConfig) -> Node | None:
    """The first node that makes one value, or one choice, for all the requests in a run."""
    leading = symbols_in(tensor.shape[0] for tensor in graph.inputs if tensor.shape)
    inner = config.limits.dims.keys() - leading
    # The longest or the total of the lengths only sizes a jagged model's tensors.
    dividers = {rule.tensor for rule in config.value_rules if rule.kind in _DIVIDERS}
    sources = value_sources(graph)
    for node in graph.nodes:
        if is_control(node):
            return node
        for tensor in present(node.outputs):
            chooses = node.op in _THRESHOLDS and set(tensor.shape or ()) <= {1}
            if chooses or (sources[tensor.name] - dividers and is_known(tensor.shape, inner)):
                return node
    return None
