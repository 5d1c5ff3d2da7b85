"""The bucket rules: by exact shape, by rows of jagged inputs, and by packed tokens."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable

from ....plugins.launcher import cdiv
from ...backends.program import Program, Tensors
from ...format.dims import Sizes, is_known, shape_at
from ...format.layout import BatchLayout
from ...graph.ir import Graph
from ...graph.walk import is_constant, outputs_of
from .cache import BucketRule

MOST_GRAPHS, MOST_ROW_GRAPHS = 16, 64
# A graph holds its memory for good, so each element of a tensor needs this many bytes of GPU.
_BYTES_AN_ELEMENT = 192
_FEWEST_SEQUENCES, _SMALLEST_STEP = 8, 64
# How many times a bucket's rows, and its sequences, another may have and still stand in for it.
_MORE_ROWS, _MORE_SEQUENCES = 1.25, 2
# About 100 us of an H200, several times what launching a step from Python takes.
_FLOPS_A_STEP = 6e10


class ExactShapes(BucketRule):
    """Each shape that recurs gets a graph of its own."""

    def __init__(self, graph: Graph, layout: BatchLayout, gpu_bytes: int) -> None:
        self.most, self._largest = MOST_GRAPHS, gpu_bytes // _BYTES_AN_ELEMENT
        made = outputs_of(graph.nodes)
        self._shapes = {tuple(t.shape) for t in made if is_known(t.shape, layout.dims)}

    def bucket(self, sizes: Sizes) -> Sizes | None:
        return sizes

    def inputs(self, bucket: Sizes, tensors: Tensors) -> Tensors:
        return [tensor.clone() for tensor in tensors]

    def fits(self, bucket: Sizes) -> bool:
        return all(math.prod(shape_at(shape, bucket)) <= self._largest for shape in self._shapes)


class RowBuckets(ExactShapes):
    """Jagged inputs are rounded up with spare rows and empty sequences."""

    def __init__(
        self,
        graph: Graph,
        layout: BatchLayout,
        gpu_bytes: int,
        coarse: bool,
        padded: Callable[[Tensors, Sizes], Tensors],
    ) -> None:
        super().__init__(graph, layout, gpu_bytes)
        self.most = MOST_GRAPHS if coarse else MOST_ROW_GRAPHS
        self._layout, self._coarse, self._padded = layout, coarse, padded
        self._most_sequences = layout.sequence_range()[1]

    def bucket(self, sizes: Sizes) -> Sizes | None:
        """All the jagged inputs are rounded up by one step, which grows with their total.

        None if the inputs disagree on the number of sequences, which padding would hide.
        """
        rows, extra, dims = self._layout.rows, self._layout.sequences, self._layout.limits.dims
        if (count := self._layout.count_sequences(sizes) if extra else 1) is None:
            return None
        # Starts have no end of their own, so a spare sequence must take the spare rows.
        count += bool(self._layout.starts)
        sequences = max(_FEWEST_SEQUENCES, 1 << (count - 1).bit_length())
        if (sequences := min(sequences, self._most_sequences)) < count:
            return None
        entries = self._layout.entries(sequences)
        octave = 1 << sum(sizes[dim] for dim in rows).bit_length() >> 1
        step = max(_SMALLEST_STEP, octave // (4 if self._coarse else 8))
        return {
            dim: min(cdiv(max(size, 1), step) * step, dims[dim].max)
            if dim in rows
            else entries[dim]
            for dim, size in sizes.items()
        }

    def inputs(self, bucket: Sizes, tensors: Tensors) -> Tensors:
        return self._padded(tensors, bucket)

    def stand_in(self, bucket: Sizes, others: Iterable[Sizes]) -> Sizes | None:
        """The one with the fewest rows that holds `bucket` and is not much larger."""
        rows, counts = self._layout.rows, self._layout.sequences
        best, fewest = None, _MORE_ROWS * sum(bucket[dim] for dim in rows)
        for sizes in others:
            if (
                (total := sum(sizes[dim] for dim in rows)) <= fewest
                and all(bucket[dim] <= sizes[dim] for dim in bucket)
                and all(sizes[dim] <= _MORE_SEQUENCES * bucket[dim] for dim in counts)
            ):
                best, fewest = sizes, total
        return best


class TokenBuckets(BucketRule):
    """A packed core gets its graphs at load, for a ladder of token counts. All read `buffers`."""

    def __init__(self, core: Graph, program: Program, buffers: Tensors, most: Sizes) -> None:
        """`most` has the largest counts of "tokens" and "sequences"."""
        self._offsets, *self._rows = buffers
        coarse = program.graphs_are_costly
        self._tokens = ladder(most["tokens"], coarse)
        # Every possible sequence costs attention a few idle blocks, which a small bucket feels.
        self._sequences = [min(max(8, rung // 8), most["sequences"]) for rung in self._tokens[:-1]]
        self._sequences.append(most["sequences"])
        if not coarse and not any(step.slow_to_launch for step in program.steps):
            # Sizes that get no graph must be warm too.
            program(*self.inputs(most, ()))
            del self._tokens[bisect_left(self._tokens, _busy_from(core, program)) + 1 :]
        pairs = zip(self._tokens, self._sequences, strict=False)
        self._buckets = [{"tokens": tokens, "sequences": count} for tokens, count in pairs]
        self.most, self.at_load = len(self._buckets), self._buckets[::-1]

    def bucket(self, sizes: Sizes) -> Sizes | None:
        rung = bisect_left(self._tokens, sizes["tokens"])
        rung = max(rung, bisect_left(self._sequences, sizes["sequences"]))
        return self._buckets[rung] if rung < self.most else None

    def inputs(self, bucket: Sizes, tensors: Tensors) -> Tensors:
        offsets = self._offsets[: bucket["sequences"] + 1]
        return [offsets, *(rows[: bucket["tokens"]] for rows in self._rows)]


def ladder(most: int, coarse: bool) -> list[int]:
    """Token counts up to `most`. Past 2048, a fine ladder rounds up by at most a sixteenth."""
    rungs, tokens = [], 128 if coarse else 32
    while tokens < most:
        rungs.append(tokens)
        octave = 1 << (tokens.bit_length() - 1)
        if coarse:
            tokens += octave if tokens < 2048 else octave // 2
        else:
            tokens += max(min(octave, 128), octave // 16)
    return [*rungs, most]


def _busy_from(core: Graph, program: Program) -> float:
    """The number of tokens from which the matmuls alone keep the GPU well behind the launches."""
    matmuls = (node for node in core.nodes if node.op in ("MatMul", "Gemm"))
    weights = sum(t.values.size for node in matmuls for t in node.inputs if is_constant(t))
    return len(program.steps) * _FLOPS_A_STEP / max(1, 2 * weights)
