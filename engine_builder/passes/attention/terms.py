"""Works out the bias and the mask of an attention layer from what they evaluate to.

Exporters spell both in many ways. But the bias depends on shapes alone and the mask on one
`[batch, length]` tensor, so the graph is run with zero scores and compared with the kernel's rule.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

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
    names,
    producer,
    scalar_of,
    value_sources,
    variables,
)
from .distances import (
    Evaluate,
    given_values,
    is_even,
    mask_patterns,
    refuse_sizes_as_values,
    sparse_probe,
)
from .ramps import Ramp, read_ramp
from .relative_bias import Bias, bias_from_buckets, bias_from_values
from .skeleton import Scores
from .variant import AttentionVariant, Mask

# The lengths at which every query and key is evaluated: as a rule, and at most.
_USUAL_PROBE, LONGEST_PROBE = 160, 4096
# A term between these is neither rounding nor a mask.
_FAINT, _STRONG = 1e-3, -MASKED
_OTHER_MASK = "the mask does more than hide padding, future keys and keys outside a window"
_WEAK_MASK = "its mask is too weak to hide a near key from a query whose keys are far, under ALiBi"
_OTHER_BIAS = "what is added to the scores is neither a bucketed relative bias nor ALiBi"


class Trial(NamedTuple):
    evaluate: Evaluate
    sizes: Sizes
    # Where in a sequence each query and key of the result stands.
    positions: np.ndarray


class TermReader:
    def __init__(self, graph: Graph, limits: Limits) -> None:
        self._graph, self._limits = graph, limits
        self._sources = value_sources(graph)
        self._mask_inputs = mask_inputs(graph)
        # Layers mostly share their terms.
        self._known: dict[Hashable, AttentionVariant | Declined] = {}

    def read(self, scores: Scores) -> AttentionVariant:
        chain = {id(scores.product), *(id(node.outputs[0]) for node in scores.steps)}

        def identity(tensor: Tensor) -> Hashable:
            value = scalar_of(tensor)
            return "scores" if id(tensor) in chain else tensor.name if value is None else value

        steps = [(node.op, *map(identity, node.inputs)) for node in scores.steps]
        key = (*scores.logits.shape, *steps)
        if key not in self._known:
            try:
                self._known[key] = (self._cross if scores.is_cross else self._evaluate)(scores)
            except Declined as reason:
                self._known[key] = reason
            except EvaluationError as error:
                self._known[key] = Declined(f"its bias or mask cannot be evaluated: {error}")
        variant = self._known[key]
        if isinstance(variant, Declined):
            raise variant
        return variant

    def _evaluate(self, scores: Scores) -> AttentionVariant:
        batch, heads, length, _ = scores.logits.shape
        longest = self._range(length)[1]
        ramp = self._ramp(scores)
        zeroed = [scores.product, *([ramp.term] if ramp else [])]
        cone, leaves = self._cone(scores, zeroed)
        lookup = self._bias_lookup(cone, heads)
        refuse_sizes_as_values(self._graph, cone, scores.logits, batch, length)
        bias, size = None, min(longest, _USUAL_PROBE)
        if lookup is not None:
            bias, size = self._read_bias(lookup, heads, length, size)
        trials = self._trials(scores.logits, cone, zeroed, leaves, (batch, length), size)
        candidates = list(_candidates(trials[-1], scores.logits, bias, leaves))
        for trial in trials:
            rows, columns = shape_at([batch, length], trial.sizes)
            for pattern in mask_patterns((rows, columns), bool(leaves)):
                added = trial.evaluate(trial.sizes, pattern)
                added = np.broadcast_to(added, (rows, added.shape[1], columns, columns))
                seen = _Seen(added, pattern, trial.positions, ramp)
                before, candidates = candidates, [v for v in candidates if seen.hides(v, longest)]
                if not candidates:
                    is_weak = any(seen.hides(variant, longest, MASKED) for variant in before)
                    raise Declined(_WEAK_MASK if is_weak else _OTHER_MASK)
                if lookup is None and is_static([length]):
                    for variant in (each for each in candidates if each.slopes is None):
                        variant.bias = variant.bias or seen.stored_bias(variant, heads)
                candidates = [variant for variant in candidates if seen.adds(variant)]
                if not candidates:
                    raise Declined(_OTHER_BIAS)
        if leaves and leaves[0].dtype != BOOL:
            self._refuse_weights(trials[1].evaluate, trials[1].sizes, leaves[0])
        return _with_ramp(candidates[0], ramp)

    def _cross(self, scores: Scores) -> AttentionVariant:
        """Between two sequences, nothing may be added."""
        batch, _, *lengths = scores.logits.shape
        zeroed = [scores.product]
        cone, masks = self._cone(scores, zeroed)
        refuse_sizes_as_values(self._graph, cone, scores.logits, batch, lengths[0])
        largest = self._sizes({length: self._range(length)[1] for length in lengths})
        if not masks and is_even(self._graph, cone, zeroed, largest):
            probe = Probe(self._graph, [scores.logits], zeroed)
            if not probe(self._sizes({}), given_values(zeroed, [], np.ones(0)))[0].any():
                return AttentionVariant(cross=True)
        raise Declined("its keys have a length of their own, and a bias or mask")

    def squares(self, indices: Tensor, logits: Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
        """Some positions, and the `[..., length, length]` indices there. The last are longest."""
        batch, _, length, _ = logits.shape
        if is_constant(indices):
            return [(np.arange(indices.shape[-1]), indices.values)]
        cone = ancestors([indices])
        if self._sources.get(indices.name) or any(node.op.startswith(RANDOM) for node in cone):
            raise Declined("its relative positions do not follow from the length alone")
        refuse_sizes_as_values(self._graph, cone, indices, batch, length)
        try:
            trials = self._trials(indices, cone, [], [], (batch, length))
            return [(t.positions, t.evaluate(t.sizes, np.ones((1, 1), bool))) for t in trials]
        except EvaluationError as error:
            raise Declined(f"its relative positions cannot be evaluated: {error}") from None

    def _trials(
        self,
        square: Tensor,
        cone: list[Node],
        zeroed: list[Tensor],
        masks: list[Tensor],
        dims: tuple[Dim, Dim],
        size: int = _USUAL_PROBE,
    ) -> list[Trial]:
        """Ways to evaluate `square`, which `cone` makes. The last shows the longest length.

        It has every distance there, or if that does not say it all, every pair.
        """
        (batch, length), probe = dims, Probe(self._graph, [square], [*zeroed, *masks])
        least, longest = self._range(length)

        def dense(sizes: Sizes, pattern: np.ndarray) -> np.ndarray:
            return probe(sizes, given_values(zeroed, masks, pattern))[0]

        def trial(rows: int, count: int) -> Trial:
            sizes = self._sizes({batch: rows, length: count})
            return Trial(dense, sizes, np.arange(size_of(length, sizes)))

        trials = [trial(3, 1), trial(3, 13), trial(1, size)]
        # With no nodes, nothing is added at any length.
        if size >= longest or not cone:
            return trials
        largest = self._sizes({batch: self._range(batch)[1], length: longest})
        if sparse := sparse_probe(self._graph, cone, zeroed, masks, dims, largest, least):
            evaluate, positions = sparse
            sizes = self._sizes({batch: 1, length: len(positions)})
            return [*trials, Trial(evaluate, sizes, positions)]
        if longest > LONGEST_PROBE:
            raise Declined(
                f"its bias or mask cannot be shown to go by distance alone, so it may change past "
                f"{LONGEST_PROBE} tokens; --max-seq-len {LONGEST_PROBE} lets it be checked in full"
            )
        return [*trials, trial(1, longest)]

    def _ramp(self, scores: Scores) -> Ramp | None:
        length = scores.logits.shape[2]
        sizes = self._sizes({length: self._range(length)[1]})
        cone = ancestors([scores.logits], lambda tensor: tensor is scores.product)
        reads = Counter(tensor.name for node in cone for tensor in node.inputs)
        # It is left out of the evaluation, so nothing else there may read it.
        once = (addend for addend in scores.addends if reads[addend[0].name] == 1)
        ramps = (read_ramp(self._graph, *addend, scores.logits, sizes) for addend in once)
        # Nor would the evaluation show where a floor on the scores cuts it off.
        floored = any(node.op == "Max" for node in scores.steps)
        return None if floored else next(filter(None, ramps), None)

    def _refuse_weights(self, dense: Evaluate, sizes: Sizes, mask: Tensor) -> None:
        """`log(weight)` is a mask at 0 and 1 too, but such a model is meant for other values."""
        shape = shape_at(mask.shape, sizes)
        usual = dense(sizes, np.ones(shape))
        for value in (0.5, 2) if is_float(mask.dtype) else (2,):
            with np.errstate(invalid="ignore"):
                change = np.abs(dense(sizes, np.full(shape, value)) - usual)
            if ((change > _FAINT) & (change < _STRONG)).any():
                raise Declined(f"{mask.name!r} weighs the keys, and does not only hide some")

    def _cone(self, scores: Scores, zeroed: list[Tensor]) -> tuple[list[Node], list[Tensor]]:
        """The nodes that add the terms, and the mask that they start from, if there is one."""
        batch, _, length, _ = scores.logits.shape
        given = set(names(zeroed))

        def is_mask(tensor: Tensor) -> bool:
            leaf = tensor.dtype == BOOL or producer(tensor) is None
            return leaf and tensor.shape == [batch, length] and bool(self._sources.get(tensor.name))

        cone = ancestors([scores.logits], lambda tensor: tensor.name in given or is_mask(tensor))
        read = {t.name for n in cone if n.op not in SHAPE_READERS for t in variables(n.inputs)}
        leaves = [t for t in free_inputs(cone) if t.name in read - given]
        masks = [t for t in leaves if is_mask(t) and (producer(t) or t.name in self._mask_inputs)]
        inputs = {name for tensor in leaves for name in self._sources[tensor.name]}
        if len(masks) == len(leaves) > len(inputs) == 1:
            raise Declined(f"its bias or mask reads {min(inputs)!r} in more than one way")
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


def _candidates(
    longest: Trial, logits: Tensor, bias: Bias | None, masks: list[Tensor]
) -> Iterator[AttentionVariant]:
    """The variants that a row with no padding suggests, the simplest first."""
    batch, heads, length, _ = logits.shape
    shape, positions = shape_at([batch, length], longest.sizes), longest.positions
    ahead = positions[None, :] - positions[:, None]
    for padding in (0, 1)[: 1 + len(masks)]:
        added = longest.evaluate(longest.sizes, np.full(shape, not padding))[0]
        added = np.broadcast_to(added, (len(added), *ahead.shape))
        # What a query adds for the key just before it.
        step = np.broadcast_to(added[:, 1, 0], heads) if len(ahead) > 1 else np.zeros(heads)
        sloped = bias is None and step.any() and (step > MASKED).all()
        for slopes in (None, -step)[: 1 + bool(sloped)]:
            visible = ahead[(added > _floor(slopes, positions[-1])).any(0)]
            if not visible.size or visible.min() > 0 or visible.max() < 0:
                continue
            # A window that reaches across the longest row is none.
            reaches = (int(-visible.min()), int(visible.max()))
            left, right = (-1 if keys == positions[-1] else keys for keys in reaches)
            variant = AttentionVariant(
                bias, causal=right == 0, window_left=left, window_right=right or -1, slopes=slopes
            )
            if not masks:
                yield variant
            for hides_queries in (False, True) if masks else ():
                yield replace(variant, mask=Mask(masks[0], padding, hides_queries))


def _floor(slopes: np.ndarray | None, longest: int) -> float:
    """A mask must stay this low, to hide a near key from a query whose real keys are far."""
    return MASKED - (0 if slopes is None else float(np.abs(slopes).max()) * longest)


def _with_ramp(variant: AttentionVariant, ramp: Ramp | None) -> AttentionVariant:
    if ramp is None:
        return variant
    if not variant.causal:
        raise Declined("its bias rises with the key's position, which is ALiBi only if causal")
    return replace(variant, slopes=ramp.slopes + (0 if variant.slopes is None else variant.slopes))


class _Seen(NamedTuple):
    """What was added to the scores, but for a ramp, under one mask."""

    added: np.ndarray
    pattern: np.ndarray
    positions: np.ndarray
    ramp: Ramp | None

    def hides(self, variant: AttentionVariant, longest: int, hidden: float | None = None) -> bool:
        """Whether just the variant's keys are hidden. A query with none is unspecified.

        `hidden` is the most that a hidden key may get, if that need not outweigh the bias.
        """
        floor = _floor(variant.slopes, longest - 1) - (2 * self.ramp.height if self.ramp else 0)
        for row, allowed in self._rows(variant):
            agrees = np.where(allowed, row > floor, row <= (hidden or floor))
            # A model that lets padding see padding is meant for segments, not for 0 and 1.
            strict = variant.mask is not None and variant.mask.hides_queries
            if not (agrees if strict else agrees | ~allowed.any(1, keepdims=True)).all():
                return False
        return True

    def adds(self, variant: AttentionVariant) -> bool:
        """Whether just its bias is added at the keys that count."""
        bias, slopes, positions = variant.bias, variant.slopes, self.positions
        if slopes is None:
            expected = bias.table.astype(FP32)[:, bias.buckets(positions)] if bias else 0
            return all(((row == expected) | ~allowed).all() for row, allowed in self._rows(variant))
        distances = np.abs(positions[None, :] - positions[:, None]).astype(FP32)
        expected, rounding = -slopes[:, None, None] * distances, 4 * float(np.finfo(FP32).eps)
        return all(
            (np.isclose(row, expected, rounding, 0) | ~allowed).all()
            for row, allowed in self._rows(variant)
        )

    def stored_bias(self, variant: AttentionVariant, heads: int) -> Bias | None:
        if variant.mask and (self.pattern == variant.mask.padding).any():
            return None
        values = np.where(variant.sees(self.pattern[:1], self.positions), self.added[0], 0)
        if not values.any():
            return None
        return bias_from_values(np.broadcast_to(values, (heads, *values.shape[1:])), variant.causal)

    def _rows(self, variant: AttentionVariant) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(self.added, variant.sees(self.pattern, self.positions), strict=True)
