"""The rewrites that a graph gets as it is loaded, in their order."""

from collections.abc import Container

from ....graph.edit import tidy
from ....graph.walk import Graph, is_constant
from . import linears
from .clusters import find_clusters
from .idioms import replace_idioms
from .linears import allow_column_major, replace_sparse_calls
from .nodes import Target, substitute


def fuse_graph(graph: Graph, host: Container[str], target: Target) -> None:
    """Rewrites `graph` in place. Nodes that make the `host` tensors stay as they are."""
    _drop_copies(graph, host)
    replace_idioms(graph, host)
    replace_sparse_calls(graph, host)
    linears.find_linears(graph, host)
    if target == "cpu":
        linears.absorb_activations(graph)
        linears.absorb_operands(graph, ("Add", "Mul"), with_bias=True)
        linears.merge_linears(graph)
        return
    linears.merge_linears(graph)
    # cuBLAS adds either a bias or a residual. With both, the next row kernel adds the residual.
    linears.absorb_operands(graph, ("Add",), with_bias=False)
    find_clusters(graph, host)
    if target == "hopper":
        linears.absorb_epilogues(graph)
    allow_column_major(graph)
    linears.allow_in_place(graph)


def _drop_copies(graph: Graph, host: Container[str]) -> None:
    """A node that changes nothing would still stand between two that can be fused."""
    for node in graph.nodes:
        if node.domain or node.op not in ("Identity", "Reshape", "Cast"):
            continue
        source, result = node.inputs[0], node.outputs[0]
        if is_constant(source) or source.name in host or source.shape is None:
            continue
        if (source.dtype, source.shape) == (result.dtype, result.shape):
            substitute(graph, result, source)
    tidy(graph)
