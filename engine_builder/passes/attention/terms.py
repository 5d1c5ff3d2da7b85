"""Works out the bias and the mask of an attention layer from what they evaluate to.

Exporters spell both in many ways. But the bias depends on shapes alone and the mask on one
`[batch, length]` tensor, so the graph is run with zero scores and compared with the kernel's rule.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.value_rules import mask_inputs
from ...format.config import Limits
from ...format.dims import Dim, is_static, size_of
from ...format.dtypes import BOOL, FP32, is_float
from ...graph.evaluate import EvaluationError, Probe
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import (
    COMPARISONS,
    RANDOM,
    RESHAPES,
    SHAPE_READERS,
    Declined,
    ancestors,
    describe,
    free_inputs,
    is_constant,
    present,
    producer,
    scalar_of,
    value_sources,
    variables,
)
from .relative_bias import Bias, bias_from_buckets, bias_from_values

# A term this low hides its key: BERT's -10000, as bf16 rounds it, and anything lower.
MASKED = -9000.0
LONGEST_PROBE = 4096
_SHORTEST = 160
_LOOKUPS = ("Gather", "GatherElements", "GatherND")
# Only the first input of these holds values.
_MOVES = RESHAPES | {"Expand", "Slice", "Tile", "Transpose"}
_COUNTERS = SHAPE_READERS | {"Range", "CumSum", "ReduceSum", "NonZero"}
# Through these, a threshold on a position or a distance stays near a constant of the graph.
_PLAIN = _MOVES | {*_LOOKUPS, "Abs", "Add", "Cast", "Concat", "Max", "Min", "Neg", "Sub", "Where"}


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
        needed = probe_length(cone, lookup, longest)
        bias, size = None, min(needed, LONGEST_PROBE)
        if lookup is not None:
            bias, size = self._read_bias(lookup, heads, length, size)
        probe = Probe(self._graph, [scores.logits], [matmul, *leaves])
        candidates = [
            Terms(bias, Mask(leaves[0], padding) if leaves else None, causal)
            for padding in (0, 1)[: 1 + len(leaves)]
            for causal in (False, True)
        ]
        for sizes, pattern in self._trials(batch, length, size, bool(leaves)):
            values = {leaf.name: pattern.astype(leaf.dtype) for leaf in leaves}
            (added,) = probe(sizes, {**values, matmul.name: np.zeros((1, 1, 1, 1), FP32)})
            rows, columns = pattern.shape
            added = np.broadcast_to(added, (rows, added.shape[1], columns, columns))
            candidates = [terms for terms in candidates if _hides(added, pattern, terms)]
            if not candidates:
                raise Declined("the mask does more than hide padded or future keys")
            if lookup is None and is_static([length]):
                for terms in candidates:
                    terms.bias = terms.bias or _stored_bias(added, pattern, terms, heads)
            candidates = [terms for terms in candidates if _adds(added, pattern, terms)]
            if not candidates:
                raise Declined("what is added to the scores is not a bucketed relative bias")
        if needed > size:
            raise Declined(f"its bias or mask may change past {LONGEST_PROBE} tokens")
        return candidates[0]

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

    def _trials(
        self, batch: Dim, length: Dim, size: int, masked: bool
    ) -> Iterator[tuple[dict[str, int], np.ndarray]]:
        """Sizes and masks: short rows, then the whole reach. Each key is both kept and hidden."""
        random, seen = np.random.default_rng(0), set()
        for rows, columns in ((3, 1), (3, 13), (1, size)):
            sizes = self._sizes({batch: rows, length: columns})
            shape = (size_of(batch, sizes), size_of(length, sizes))
            if shape not in seen:
                seen.add(shape)
                full, some = np.ones(shape, bool), random.random(shape) < 0.5
                patterns = (full, ~full, some, ~some) if masked else (full,)
                yield from ((sizes, pattern) for pattern in patterns)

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


def _adds(added: np.ndarray, pattern: np.ndarray, terms: Terms) -> bool:
    """Whether `added` is just the bias at the keys that count."""
    bias = terms.bias
    expected = bias.table.astype(FP32)[:, bias.buckets(pattern.shape[1])] if bias else 0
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


def probe_length(cone: Sequence[Node], bias_lookup: Node | None, longest: int) -> int:
    """A length that shows all that `cone` adds: at 160 tokens, a window of 300 looks like none."""
    if not _counts_plainly(_value_nodes(cone, bias_lookup)):
        return longest
    return min(longest, max(_SHORTEST, 2 * _largest_distance(cone, bias_lookup, longest) + 3))


def _value_nodes(cone: Sequence[Node], bias_lookup: Node | None) -> list[Node]:
    """Without the nodes that only give shapes, buckets, or places in the mask."""
    wanted, kept = {tensor.name for node in cone[-1:] for tensor in node.outputs}, []
    for node in reversed(cone):
        if node is bias_lookup or not any(tensor.name in wanted for tensor in node.outputs):
            continue
        kept.append(node)
        moves = node.op in _MOVES or (node.op in _LOOKUPS and not is_constant(node.inputs[0]))
        if node.op != "ConstantOfShape":
            wanted.update(tensor.name for tensor in present(node.inputs[: 1 if moves else None]))
    return kept[::-1]


def _counts_plainly(nodes: Sequence[Node]) -> bool:
    counts: set[str] = set()
    for node in nodes:
        counted = any(tensor.name in counts for tensor in node.inputs)
        if node.op in COMPARISONS or not (counted or node.op in _COUNTERS):
            continue
        if node.op not in _PLAIN | _COUNTERS or is_float(node.outputs[0].dtype):
            return False
        counts.update(tensor.name for tensor in node.outputs)
    return True


def _largest_distance(cone: Sequence[Node], bias_lookup: Node | None, longest: int) -> int:
    """The largest constant that could be a window or a period."""
    largest = 0
    for node in cone:
        # ConstantOfShape holds its value as an attribute.
        for tensor in filter(is_constant, (*node.inputs, *node.attrs.values())):
            if tensor.dtype.kind in "iu" or node.op in (*COMPARISONS, "Mod"):
                values = np.abs(tensor.values.astype(np.float64))
                largest = max(largest, int(values[values <= longest].max(initial=0)))
            # A stored mask, or a vector that one is made from, can hold anything anywhere.
            if node is not bias_lookup:
                largest = max([largest, *(min(size, longest) // 2 for size in tensor.shape)])
    return largest
