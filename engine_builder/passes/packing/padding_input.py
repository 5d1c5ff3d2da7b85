"""Finds the input that marks padding, and its value there."""

from collections.abc import Sequence

import numpy as np

from ...analysis.value_rules import mask_inputs
from ...format.config import Limits, Padding, ValueRule
from ...format.dims import shape_at
from ...graph.evaluate import EvaluationError, Probe
from ...graph.walk import (
    ELEMENTWISE,
    Graph,
    Node,
    Tensor,
    ancestors,
    is_constant,
    scalar_of,
    value_sources,
)
from .core import Layer


def find_padding(
    graph: Graph, layers: Sequence[Layer], rules: Sequence[ValueRule], limits: Limits
) -> tuple[Padding | None, list[ValueRule]]:
    """The input that marks padding, and a rule for each input that was taken to be 0 or 1."""
    sources, ids = value_sources(graph), {rule.tensor for rule in rules}
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    keeps = {layer.keep.name: layer.keep for layer in layers if layer.keep is not None}
    masks = {layer.mask.name for layer in layers if layer.mask is not None} & inputs.keys()
    padding = None
    for keep in keeps.values():
        source, cone = inputs[min(sources[keep.name])], ancestors([keep])
        if len(sources[keep.name]) > 1 or source.shape != keep.shape:
            continue
        operands = [tensor for node in cone for tensor in node.inputs if is_constant(tensor)]
        if any(node.op not in ELEMENTWISE for node in cone) or None in map(scalar_of, operands):
            continue
        masks |= ({source.name} & mask_inputs(graph)) - ids
        # Token ids can mark their own padding, as in `ids != 0`.
        tested = () if source.name in masks else {scalar_of(t) for n in cone for t in n.inputs}
        marks = {0, 1} | {int(v) for v in tested if v is not None and 0 <= v < 2**31}
        marks |= set() if source.name in masks else {max(marks) + 1}
        hidden = _hidden_values(graph, keep, source, sorted(marks), limits)
        if padding is None and hidden and (source.name in masks or _tests_one_value(cone)):
            padding = Padding(source.name, hidden[0]) if len(hidden) == 1 else None
    return padding, [ValueRule(name, "mask") for name in sorted(masks)]


def _hidden_values(
    graph: Graph, keep: Tensor, source: Tensor, values: Sequence[int], limits: Limits
) -> list[int]:
    """Those of the values with which the input hides a key."""
    sizes = {name: span.min for name, span in limits.dims.items()}
    shape = shape_at(source.shape, sizes)
    try:
        probe = Probe(graph, [keep], [])
        fills = ({source.name: np.full(shape, value, source.dtype)} for value in values)
        return [v for v, fill in zip(values, fills, strict=True) if not probe(sizes, fill)[0].any()]
    except EvaluationError:
        return []


def _tests_one_value(cone: Sequence[Node]) -> bool:
    """Whether a mask made from data singles out one value of it: `ids != 3`, but not `ids > 3`."""
    tests = [node for node in cone if node.op not in ("Cast", "Not")]
    if len(tests) != 1:
        return not tests
    return tests[0].op == "Equal" or (tests[0].op, scalar_of(tests[0].inputs[-1])) == ("Greater", 0)
