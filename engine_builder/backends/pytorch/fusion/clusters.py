"""Gathers neighbouring row-wise nodes into one node for a generated kernel.

Add -> Cast -> Pow -> ReduceMean -> ... -> Mul -> Cast        becomes    Rows
"""

from collections import defaultdict
from collections.abc import Container

from ....graph.edit import tidy
from ....graph.walk import Graph, Node, names, producer, used_outside, variables
from .formulas import Term, formula_from_terms, term_from_node
from .nodes import replace_nodes

# Alone, any other node is a single PyTorch kernel already, which needs no compiling.
_WORTH_ALONE = ("LayerNormalization", "RMSNormalization", "Gather", "Gelu", "Relu")


def find_clusters(graph: Graph, host: Container[str]) -> None:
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
        if term:
            terms[id(node)], leader[id(node)] = term, id(node)
            for maker in makers:
                if joins(term, maker) and depth[id(maker)] == depth[id(node)]:
                    leader[find(id(maker))] = id(node)
    groups = defaultdict(list)
    for key, term in terms.items():
        groups[find(key)].append(term)
    return list(groups.values())
