"""Works out the bias and the mask of an attention layer from what they evaluate to.

Exporters spell both in many ways. But the bias depends on shapes alone and the mask on one
`[batch, length]` tensor, so the graph is run with zero scores and compared with the kernel's rule.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.value_rules import mask_inputs
from ...format.config import Limits
from ...format.dims import Dim, Sizes, is_static, shape_at, size_of
from ...format.dtypes import BOOL, FP32, is_float
from ...graph.evaluate import EvaluationError, Probe
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import (
    MASKED,
    RANDOM,
    SHAPE_READERS,
    Declined,
    ancestors,
    describe,
    free_inputs,
    is_constant,
    producer,
    scalar_of,
    value_sources,
    variables,
)
from .distances import Evaluate, mask_patterns, refuse_sizes_as_values, sparse_probe
from .relative_bias import Bias, bias_from_buckets, bias_from_values

# The lengths at which every query and key is evaluated: as a rule, and at most.
_USUAL_PROBE, LONGEST_PROBE = 160, 4096
# A term between these is neither rounding nor a mask.
_FAINT, _STRONG = 1e-3, -MASKED

# How to evaluate the terms, at which sizes, and at which positions if not at all of them.
Trial = tuple[Evaluate, Sizes, np.ndarray | None]


@dataclass
class Scores:
    matmul: Node
    # The nodes between the matmul and the softmax, last first.
    steps: list[Node]
    logits: Tensor
    scale: float


@dataclass
class Mask:
    source: Tensor  # [batch, length], of 0 and 1
    padding: int  # which of the two hides a key


@dataclass
class Terms:
    bias: Bias | None
    mask: Mask | None
    causal: bool

    def describe(self) -> str:
        parts = ["no bias", "key mask" if self.mask else "no mask", *["causal"] * self.causal]
        if self.bias:
            direction = "bidirectional" if self.bias.is_bidirectional else "unidirectional"
            buckets, distance = self.bias.table.shape[1], self.bias.max_distance
            parts[0] = f"{direction} bias, {buckets} buckets, max_distance {distance}"
        return ", ".join(parts)


class TermReader:
    def __init__(self, graph: Graph, limits: Limits) -> None:
        self._graph, self._limits = graph, limits
        self._sources = value_sources(graph)
        self._mask_inputs = mask_inputs(graph)
        # Layers mostly share their terms.
        self._known: dict[Hashable, Terms | Declined] = {}

    def read(self, scores: Scores) -> Terms:
        chain = {id(node.outputs[0]) for node in (scores.matmul, *scores.steps)}

        def identity(tensor: Tensor) -> Hashable:
            value = scalar_of(tensor)
            return "scores" if id(tensor) in chain else tensor.name if value is None else value

        steps = [(node.op, *map(identity, node.inputs)) for node in scores.steps]
        key = (*scores.logits.shape, *steps)
        if key not in self._known:
            try:
                self._known[key] = self._evaluate(scores)
            except Declined as reason:
                self._known[key] = reason
            except EvaluationError as error:
                self._known[key] = Declined(f"its bias or mask cannot be evaluated: {error}")
        terms = self._known[key]
        if isinstance(terms, Declined):
            raise terms
        return terms

    def _evaluate(self, scores: Scores) -> Terms:
        batch, heads, length, _ = scores.logits.shape
        matmul = scores.matmul.outputs[0]
        cone, leaves = self._cone(scores)
        lookup, longest = self._bias_lookup(cone, heads), self._range(length)[1]
        refuse_sizes_as_values(self._graph, cone, scores.logits)
        bias, size = None, min(longest, _USUAL_PROBE)
        if lookup is not None:
            bias, size = self._read_bias(lookup, heads, length, size)
        probe = Probe(self._graph, [scores.logits], [matmul, *leaves])
        zeros = {matmul.name: np.zeros((1, 1, 1, 1), FP32)}

        def dense(sizes: Sizes, pattern: np.ndarray) -> np.ndarray:
            return probe(sizes, zeros | {t.name: pattern.astype(t.dtype) for t in leaves})[0]

        shapes = [{batch: rows, length: n} for rows, n in ((3, 1), (3, 13), (1, size))]
        trials: list[Trial] = [(dense, self._sizes(shape), None) for shape in shapes]
        if size < longest:
            trials.append(self._longest_trial(scores, cone, leaves, dense))
        candidates = [
            Terms(bias, Mask(leaves[0], padding) if leaves else None, causal)
            for padding in (0, 1)[: 1 + len(leaves)]
            for causal in (False, True)
        ]
        for evaluate, sizes, positions in trials:
            rows, columns = shape_at([batch, length], sizes)
            positions = np.arange(columns) if positions is None else positions
            for pattern in mask_patterns((rows, columns), bool(leaves)):
                added = evaluate(sizes, pattern)
                added = np.broadcast_to(added, (rows, added.shape[1], columns, columns))
                candidates = [terms for terms in candidates if _hides(added, pattern, terms)]
                if not candidates:
                    raise Declined("the mask does more than hide padded or future keys")
                if lookup is None and is_static([length]):
                    for terms in candidates:
                        terms.bias = terms.bias or _stored_bias(added, pattern, terms, heads)
                candidates = [t for t in candidates if _adds(added, pattern, t, positions)]
                if not candidates:
                    raise Declined("what is added to the scores is not a bucketed relative bias")
        if leaves and leaves[0].dtype != BOOL:
            self._refuse_weights(dense, trials[1][1], leaves[0])
        return candidates[0]

    def _longest_trial(
        self, scores: Scores, cone: list[Node], leaves: list[Tensor], dense: Evaluate
    ) -> Trial:
        """Every distance at the longest length, or if that does not say it all, every pair."""
        batch, _, length, _ = scores.logits.shape
        least, longest = self._range(length)
        largest = self._sizes({batch: self._range(batch)[1], length: longest})
        given = [scores.matmul.outputs[0], *leaves]
        if sparse := sparse_probe(self._graph, cone, given, largest, least):
            evaluate, positions = sparse
            return evaluate, self._sizes({batch: 1, length: len(positions)}), positions
        if longest > LONGEST_PROBE:
            raise Declined(
                f"its bias or mask does not go by distance alone, and may change past "
                f"{LONGEST_PROBE} tokens"
            )
        return dense, self._sizes({batch: 1, length: longest}), None

    def _refuse_weights(self, dense: Evaluate, sizes: Sizes, mask: Tensor) -> None:
        """`log(weight)` is a mask at 0 and 1 too, but such a model is meant for other values."""
        shape = shape_at(mask.shape, sizes)
        usual = dense(sizes, np.ones(shape))
        for value in (0.5, 2) if is_float(mask.dtype) else (2,):
            with np.errstate(invalid="ignore"):
                change = np.abs(dense(sizes, np.full(shape, value)) - usual)
            if ((change > _FAINT) & (change < _STRONG)).any():
                raise Declined(f"{mask.name!r} weighs the keys, and does not only hide some")

    def _cone(self, scores: Scores) -> tuple[list[Node], list[Tensor]]:
        """The nodes that add the terms, and the mask that they start from, if there is one."""
        batch, _, length, _ = scores.logits.shape
        matmul = scores.matmul.outputs[0]

        def is_mask(tensor: Tensor) -> bool:
            leaf = tensor.dtype == BOOL or producer(tensor) is None
            return leaf and tensor.shape == [batch, length] and bool(self._sources.get(tensor.name))

        cone = ancestors([scores.logits], lambda tensor: tensor is matmul or is_mask(tensor))
        read = {t.name for n in cone if n.op not in SHAPE_READERS for t in variables(n.inputs)}
        leaves = [t for t in free_inputs(cone) if t.name in read and t is not matmul]
        masks = [t for t in leaves if is_mask(t) and (producer(t) or t.name in self._mask_inputs)]
        if len(leaves) > 1 or len(masks) < len(leaves):
            found = ", ".join(f"{tensor.name!r} {tensor.shape}" for tensor in leaves[:3])
            raise Declined(f"the scores depend on {found}, not on one [batch, length] mask")
        for node in cone:
            if node.op.startswith(RANDOM):
                raise Declined(f"{describe(node)} makes the scores random")
        return cone, leaves

    def _range(self, dim: Dim) -> tuple[int, int]:
        span = None if is_static([dim]) else self._limits.dims[str(dim)]
        return (dim, dim) if span is None else (span.min, span.max)

    def _sizes(self, wanted: dict[Dim, int]) -> dict[str, int]:
        sizes = {name: span.min for name, span in self._limits.dims.items()}
        for dim, size in wanted.items():
            low, high = self._range(dim)
            sizes[str(dim)] = max(low, min(size, high))
        return sizes

    def _bias_lookup(self, cone: Sequence[Node], heads: int) -> Node | None:
        """The one Gather on a constant table whose indices depend on shapes alone."""
        found = [
            node
            for node in cone
            if node.op == "Gather"
            and is_constant(node.inputs[0])
            and is_float(node.inputs[0].dtype)
            and len(node.inputs[0].shape) == 2
            and len(_table(node)) in (1, heads)
            and not self._sources.get(node.inputs[1].name)
        ]
        return found[0] if len(found) == 1 else None

    def _read_bias(
        self, lookup: Node, heads: int, length: Dim, size: int
    ) -> tuple[Bias | None, int]:
        """The bias, and a length that shows all of it."""
        table, indices = _table(lookup), lookup.inputs[1]
        table = np.broadcast_to(table, (heads, table.shape[1])).copy()
        probe = None if is_constant(indices) else Probe(self._graph, [indices], [])
        longest = self._range(length)[1]
        while True:
            sizes = self._sizes({length: size})
            size = size_of(length, sizes)
            buckets = probe(sizes, {})[0] if probe else indices.values
            if buckets.shape[-2:] != (size, size):
                return None, size
            bias = bias_from_buckets(table, buckets.reshape(-1, size, size)[0])
            if size >= min(longest, bias.reach() + bias.reach() // 2):
                return bias, size
            if size >= LONGEST_PROBE:
                raise Declined(f"the bias still changes at a distance of {LONGEST_PROBE}")
            size = min(2 * size, LONGEST_PROBE)


def _table(lookup: Node) -> np.ndarray:
    values = lookup.inputs[0].values
    return values if lookup.attrs.get("axis", 0) % 2 else values.T


def _allowed(pattern: np.ndarray, terms: Terms) -> np.ndarray:
    """`[batch, queries, keys]`: what the kernel would attend to."""
    rows, length = pattern.shape
    keys = pattern != terms.mask.padding if terms.mask else np.ones_like(pattern)
    allowed = np.broadcast_to(keys[:, None, :], (rows, length, length))
    return np.tril(allowed) if terms.causal else allowed


def _hides(added: np.ndarray, pattern: np.ndarray, terms: Terms) -> bool:
    """Whether `added` hides just the keys that `terms` would. A query with none is unspecified."""
    return all(
        (((row <= MASKED) != allowed) | ~allowed.any(1, keepdims=True)).all()
        for row, allowed in zip(added, _allowed(pattern, terms), strict=True)
    )


def _adds(added: np.ndarray, pattern: np.ndarray, terms: Terms, positions: np.ndarray) -> bool:
    """Whether `added` is just the bias at the keys that count."""
    bias = terms.bias
    expected = bias.table.astype(FP32)[:, bias.buckets(positions)] if bias else 0
    return all(
        ((row == expected) | ~allowed).all()
        for row, allowed in zip(added, _allowed(pattern, terms), strict=True)
    )


def _stored_bias(added: np.ndarray, pattern: np.ndarray, terms: Terms, heads: int) -> Bias | None:
    if terms.mask and (pattern == terms.mask.padding).any():
        return None
    values = np.where(_allowed(pattern[:1], terms), added[0], 0)
    if not values.any():
        return None
    return bias_from_values(np.broadcast_to(values, (heads, *values.shape[1:])), terms.causal)
