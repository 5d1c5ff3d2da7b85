"""Cuts a graph into runs of nodes that one executor takes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..analysis.host_tensors import host_tensors
from ..graph.edit import graph_from_nodes
from ..graph.ir import Graph, Node, Tensor
from ..graph.walk import ancestors, contents, free_inputs, names, present, variables


@dataclass
class Segment:
    kind: str
    # A graph of its own, which shares the weights and the tensor names of the whole.
    graph: Graph


def segments_from_graph(graph: Graph, kind_of: Callable[[Node], str]) -> list[Segment]:
    """As few segments as the dependencies allow, in running order.

    No shape tensor crosses an edge: each segment holds a copy of the shape arithmetic that it
    needs. Nodes of the kind "plugin" get a segment each.
    """
    host, wanted = host_tensors(graph), set(names(graph.outputs))
    kinds: list[str] = []
    members: dict[int, list[Node]] = defaultdict(list)
    made_in: dict[str, int] = {}
    for node in graph.nodes:
        ready = max((made_in.get(t.name, 0) for t in variables(node.inputs)), default=0)
        made = names(present(node.outputs))
        if not host.issuperset(made) or wanted.intersection(made):
            kind = kind_of(node)
            if kind != "plugin" and kind in kinds[ready:]:
                ready = kinds.index(kind, ready)
            else:
                ready = len(kinds)
                kinds.append(kind)
            members[ready].append(node)
        made_in.update(dict.fromkeys(made, ready))
    groups = [with_shape_arithmetic(members[index], host) for index in range(len(kinds))]
    wanted.update(name for nodes in groups for name in names(free_inputs(nodes)))
    segments = []
    for index, (kind, nodes) in enumerate(zip(kinds, groups, strict=True)):
        outputs = [t for node in members[index] for t in node.outputs if t.name in wanted]
        segments.append(Segment(kind, graph_from_nodes(nodes, free_inputs(nodes), outputs, graph)))
    return segments


def describe_segments(graph: Graph, kind_of: Callable[[Node], str]) -> list[str]:
    return [describe_segment(s.kind, s.graph.nodes) for s in segments_from_graph(graph, kind_of)]


def describe_segment(kind: str, nodes: Sequence[Node]) -> str:
    return f"{kind}: {nodes[-1].op if kind == 'plugin' else contents(nodes)}"


def with_shape_arithmetic(nodes: Sequence[Node], host: set[str]) -> list[Node]:
    """`nodes`, each after the host nodes that it needs."""
    ordered: dict[int, Node] = {}
    for node in nodes:
        for needed in (*_host_ancestors(node.inputs, host), node):
            ordered.setdefault(id(needed), needed)
    return list(ordered.values())


def _host_ancestors(tensors: Iterable[Tensor], host: set[str]) -> list[Node]:
    return ancestors(tensors, lambda tensor: tensor.name not in host)
