"""The rewrites that a graph gets as it is loaded, in their order."""

from collections import defaultdict
from collections.abc import Container

from ....graph.edit import tidy
from ....graph.ir import Graph, Node
from ....graph.walk import is_constant, names, producer, used_outside, variables
from . import linears
from .attention import find_attention
from .channels_last import put_channels_last
from .formulas import Term, formula_from_terms, term_from_node
from .fp8_casts import cast_fp8_inputs
from .idioms import replace_idioms
from .linears import allow_column_major, replace_sparse_calls
from .nodes import Linear, Target, plan_of, replace_nodes, substitute
from .rotations import replace_rotations
from .weighted_sums import replace_weighted_sums

# Alone, any other node is a single PyTorch kernel already, which needs no compiling.
_WORTH_ALONE = ("LayerNormalization", "RMSNormalization", "Gather", "Gelu", "Relu")


def fuse_graph(graph: Graph, host: Container[str], target: Target) -> None:
    """Rewrites `graph` in place. Nodes that make the `host` tensors stay as they are."""
    _drop_copies(graph, host)
    replace_idioms(graph, host)
    find_attention(graph, host)
    replace_sparse_calls(graph, host)
    if target != "cpu":
        put_channels_last(graph, host)
        replace_weighted_sums(graph, host)
    linears.find_linears(graph, host)
    if target == "cpu":
        linears.absorb_activations(graph)
        linears.absorb_operands(graph, ("Add", "Mul"), with_bias=True)
        linears.merge_linears(graph)
        return
    replace_rotations(graph, host)
    if target == "hopper":
        linears.split_gates(graph)
    linears.merge_linears(graph)
    linears.defer_biases(graph)
    linears.absorb_operands(graph, ("Add",), with_bias=False)
    find_clusters(graph, host)
    if target == "hopper":
        linears.absorb_epilogues(graph)
    cast_fp8_inputs(graph)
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


def find_clusters(graph: Graph, host: Container[str]) -> None:
    """Gathers neighbouring row-wise nodes, such as those of a norm, for one generated kernel."""
    wanted = set(names(graph.outputs))
    for terms in _groups(graph, host):
        nodes = [term.node for term in terms]
        if len(nodes) > 1 or nodes[0].op in _WORTH_ALONE:
            results = used_outside(nodes, wanted)
            formula = formula_from_terms(terms, results)
            replace_nodes(graph, nodes, formula, [t for t, _ in formula.operands], results)
    tidy(graph)


def _groups(graph: Graph, host: Container[str]) -> list[list[Term]]:
    """A node's depth counts the edges above it that cannot be fused. Only neighbours of one depth
    are joined, so no path can leave a group and come back to it."""
    terms: dict[int, Term] = {}
    depth: dict[int, int] = {}
    leader: dict[int, int] = {}

    def find(key: int) -> int:
        while leader[key] != key:
            key = leader[key]
        return key

    def joins(term: Term | None, maker: Node) -> bool:
        other = terms.get(id(maker))
        return bool(term and other and (term.lead, term.width) == (other.lead, other.width))

    for node in graph.nodes:
        makers = [maker for t in variables(node.inputs) if (maker := producer(t)) is not None]
        term = None if node.outputs[0].name in host else term_from_node(node, graph.opset)
        if term and term.width == 1 and makers:
            # Arithmetic on a row's statistic stays with the row.
            latest = terms.get(id(max(makers, key=lambda maker: depth[id(maker)])))
            term.width = latest.width if latest and latest.lead == term.lead else 1
        depth[id(node)] = max((depth[id(m)] + (not joins(term, m)) for m in makers), default=0)
        if isinstance(plan_of(node), Linear) and depth[id(node)] < len(graph.nodes):
            # Deeper than any table of positions, which would else cut the first layer's groups.
            depth[id(node)] += len(graph.nodes)
        if term:
            terms[id(node)], leader[id(node)] = term, id(node)
            for maker in makers:
                if joins(term, maker) and depth[id(maker)] == depth[id(node)]:
                    leader[find(id(maker))] = id(node)
    groups = defaultdict(list)
    for key, term in terms.items():
        groups[find(key)].append(term)
    return list(groups.values())
