"""Finds the input that marks padding, and whether padded positions can reach an output."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...format.config import Limits, Padding, ValueRule
from ...format.dims import shape_at, size_of
from ...format.dtypes import BOOL
from ...graph.evaluate import EvaluationError, Probe
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import (
    ELEMENTWISE,
    RESHAPES,
    SHAPE_READERS,
    Declined,
    ancestors,
    describe,
    is_constant,
    names,
    present,
    producer,
    scalar_of,
    value_sources,
)
from .core import Layer, TokenLayout
from .last_token import reads_last_token

_FINITE = RESHAPES | {"Add", "Cast", "Concat", "Gemm", "MatMul", "Mul", "Relu", "Sub", "Tanh"}
_GATE_STEPS = ELEMENTWISE | RESHAPES | {"Expand"}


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
        # What the model only tests may be weights too, unless its name says otherwise.
        masks |= (
            {source.name} - ids if "mask" in source.name.lower() or source.dtype == BOOL else set()
        )
        # Token ids can mark their own padding, as in `ids != 0`.
        tested = () if source.name in masks else {scalar_of(t) for n in cone for t in n.inputs}
        marks = {0, 1} | {int(v) for v in tested if v is not None and 0 <= v < 2**31}
        marks |= set() if source.name in masks else {max(marks) + 1}
        hidden = _hidden_values(graph, keep, source, sorted(marks), limits)
        if (
            padding is None
            and hidden
            and (source.name in masks or _tests_one_value(cone, source.name in ids))
        ):
            padding = Padding(source.name, hidden[0]) if len(hidden) == 1 else None
    return padding, [ValueRule(name, "mask") for name in sorted(masks)]


def right_padding_rule(padding: Padding | None, rules: Sequence[ValueRule]) -> ValueRule | None:
    """None unless the input is token ids, or a mask whose zeros are the padding."""
    if padding is None:
        return None
    kinds = {rule.kind for rule in rules if rule.tensor == padding.input}
    if "mask" in kinds:
        return None if padding.value else ValueRule(padding.input, "right_padded")
    is_ids = "index" in kinds
    return ValueRule(padding.input, "right_padded", padding=padding.value) if is_ids else None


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


def _tests_one_value(cone: Sequence[Node], never_negative: bool) -> bool:
    """Whether a mask made from data singles out one value of it: `ids != 3`, but not `ids > 3`."""
    tests = [node for node in cone if node.op not in ("Cast", "Not")]
    if len(tests) != 1:
        return not tests
    above_zero = (tests[0].op, scalar_of(tests[0].inputs[-1])) == ("Greater", 0)
    return tests[0].op == "Equal" or (above_zero and never_negative)


@dataclass
class Reach:
    reads_first_token: bool = False
    # Graph outputs with a value for each token. Their padded positions must be zeroed.
    per_token_outputs: list[Tensor] = field(default_factory=list)


def follow_padding(
    graph: Graph,
    core: Sequence[Node],
    layout: TokenLayout,
    limits: Limits,
    padding: Padding | None,
    left_only: bool = False,
    pads_right: bool = False,
) -> Reach:
    """Follow the core's results to the outputs. Raises `Declined` if padding gets through.

    With `left_only`, only the padding before a row's first token counts. `pads_right`
    promises that there is none there, and no hole.
    """
    inside = {id(node) for node in core}
    tainted = {tensor.name for node in core for tensor in node.outputs}
    # Computed from the zeros that Unpack leaves, so perhaps NaN, which no zero factor blanks.
    undefined: set[str] = set()
    reach, gates = Reach(), _Gates(graph, layout, limits, padding)
    for node in graph.nodes:
        hit = [index for index, tensor in enumerate(node.inputs) if tensor.name in tainted]
        if id(node) in inside or not hit or node.op in SHAPE_READERS:
            continue
        finite = undefined.isdisjoint(names(node.inputs))
        token = _token_read(node, layout) if hit == [0] else None
        is_last = hit == [0] and reads_last_token(graph, node, layout, padding, pads_right)
        is_last = is_last or (token == -1 and left_only)
        if token == 0:
            reach.reads_first_token = True
        elif is_last or (len(hit) == 1 and gates.blank(node, hit[0], finite)):
            continue
        elif _keeps_tokens_apart(node, hit, layout):
            tainted.update(names(node.outputs))
            undefined.update(() if finite and node.op in _FINITE else names(node.outputs))
        else:
            raise Declined(f"{describe(node)} lets padded positions reach an output")
    reach.per_token_outputs = [tensor for tensor in graph.outputs if tensor.name in tainted]
    return reach


def _keeps_tokens_apart(node: Node, hit: list[int], layout: TokenLayout) -> bool:
    result = node.outputs[0]
    if node.op in ELEMENTWISE:
        ranks = {len(layout.features(node.inputs[index])) for index in hit}
        return bool(layout.leading(result)) and ranks == {len(layout.features(result))}
    if node.op in RESHAPES:
        return hit == [0] and bool(layout.leading(result))
    if node.op in ("ArgMax", "ArgMin"):
        axis = node.attrs.get("axis", 0) % len(node.inputs[0].shape)
        return axis >= layout.leading(node.inputs[0]) == layout.leading(result)
    return set(hit) <= set(layout.token_inputs(node) or ())


def _token_read(node: Node, layout: TokenLayout) -> int | None:
    """The position of the one token that the node takes from each row, if that is what it does."""
    data, *rest = present(node.inputs)
    if layout.leading(data) != 2 or not all(map(is_constant, rest)):
        return None
    rank = len(data.shape)
    if node.op == "Gather" and node.attrs.get("axis", 0) % rank == 1:
        return int(rest[0].values.item()) if rest[0].values.size == 1 else None
    if node.op != "Slice" or not present(node.inputs[3:4]):
        return None
    if len(rest) > 3 and (rest[3].values != 1).any():
        return None
    for start, end, axis in zip(*(tensor.values.tolist() for tensor in rest[:3]), strict=True):
        if axis % rank == 1 and ((start, end) == (0, 1) or start == -1):
            return start
    return None


class _Gates:
    """Finds the nodes that multiply padded positions by zero, or select something else there."""

    def __init__(
        self, graph: Graph, layout: TokenLayout, limits: Limits, padding: Padding | None
    ) -> None:
        self._graph, self._layout, self._padding = graph, layout, padding
        self._sizes = {name: max(span.min, min(7, span.max)) for name, span in limits.dims.items()}
        self._sources = value_sources(graph)

    def blank(self, node: Node, hit: int, finite: bool) -> bool:
        data = node.inputs[hit]
        if self._layout.leading(data) != 2 or node.outputs[0].shape != data.shape:
            return False
        if node.op == "Mul":
            return finite and self._is_always(False, node.inputs[1 - hit], data)
        return node.op == "Where" and hit > 0 and self._is_always(hit == 2, node.inputs[0], data)

    def _is_always(self, truth: bool, gate: Tensor, data: Tensor) -> bool:
        """Whether the gate, broadcast against `data`, has this truth at every padded position."""
        if self._padding is None or self._sources.get(gate.name) != {self._padding.input}:
            return False
        factors = producer(gate, "Mul", "Div")
        if factors is not None and not truth:
            # A weighted mean.
            candidates = factors.inputs[: 1 + (factors.op == "Mul")]
            if any(self._is_always(False, factor, data) for factor in candidates):
                return True
        steps = ancestors([gate], lambda tensor: not self._sources.get(tensor.name))
        if not all(map(self._is_local, steps)):
            return False
        shape = [size_of(dim, self._sizes) for dim in data.shape]
        mask = next(tensor for tensor in self._graph.inputs if tensor.name == self._padding.input)
        some = np.random.default_rng(0).random(shape[:2]) < 0.5
        try:
            probe = Probe(self._graph, [gate], [])
            for padded in (some, ~some):
                values = np.where(padded, self._padding.value, self._padding.value == 0)
                (opened,) = probe(self._sizes, {mask.name: values.astype(mask.dtype)})
                if ((np.broadcast_to(opened, shape) != 0) != truth)[padded].any():
                    return False
        except EvaluationError:
            return False
        return True

    def _is_local(self, node: Node) -> bool:
        """Whether each position of the result is one function of that position of the mask."""
        operands = present(node.inputs) if node.op in ELEMENTWISE else node.inputs[:1]
        fits = (self._sources.get(t.name) or scalar_of(t) is not None for t in operands)
        return node.op in _GATE_STEPS and all(fits) and self._layout.leading(node.outputs[0]) > 0
