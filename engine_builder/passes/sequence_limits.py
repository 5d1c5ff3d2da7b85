"""Limits each sequence of a jagged input, where a longer one would index past a table's end."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..analysis.value_rules import lookups
from ..backends import onnxruntime
from ..errors import SerrateError
from ..format.config import Limits, ValueRule
from ..format.dims import is_static, shape_at
from ..format.layout import BatchLayout
from ..graph.conversions import array_from_tensor, tensor_from_array
from ..graph.edit import graph_from_nodes
from ..graph.ir import Graph, Tensor
from ..graph.walk import ancestors, names, unique, value_sources


def limit_sequences(
    graph: Graph, layout: BatchLayout, limits: Limits, asked: int | None
) -> list[ValueRule]:
    """The layout's rules, with `longest` set wherever the model ends at `asked` or later.

    It is the model's own end, so no sequence that would have run is refused.
    """
    rules = list(layout.rules)
    if asked is None or not layout.rows:
        return rules
    sources = value_sources(graph)
    for dim, rule in layout.rows.items():
        # An index that another input's values reach has no one length at which it ends.
        tables = [
            (node.inputs[1], sizes)
            for node, sizes in lookups(graph)
            if is_static(sizes) and sources.get(node.inputs[1].name) == {rule.tensor}
        ]
        if not tables or dim in layout.keyed:
            continue
        fails, most = _trial(graph, layout, limits, rule, tables), limits.dims[dim].max
        if asked < most and fails(most) and not fails(asked):
            longest = bisect_left(range(most), True, asked, key=fails) - 1
            rules[rules.index(rule)] = replace(rule, longest=longest)
    return rules


def _trial(
    graph: Graph,
    layout: BatchLayout,
    limits: Limits,
    rule: ValueRule,
    tables: Sequence[tuple[Tensor, list[int]]],
) -> Callable[[int], bool]:
    """Whether one sequence of a given length takes any of these indices out of its table."""
    indices = [tensor for tensor, _ in tables]
    part = graph_from_nodes(ancestors(indices), graph.inputs, unique(indices), graph)
    program = onnxruntime.program_from_graph(part, reference=True)
    least = {dim: span.min for dim, span in limits.dims.items()}
    least |= layout.entries(1)

    def fails(length: int) -> bool:
        sizes = least | {str(rule.sizes[0]): length}
        inputs = {t.name: np.zeros(shape_at(t.shape, sizes), t.dtype) for t in graph.inputs}
        inputs[rule.tensor][-1] = 0 if rule.kind == "starts" else length
        try:
            results = program(*(tensor_from_array(inputs[name]) for name in program.inputs))
        except (SerrateError, ValueError):
            return True
        found = dict(zip(names(part.outputs), map(array_from_tensor, results), strict=True))
        return any((found[tensor.name] >= ends).any() for tensor, ends in tables)

    return fails
