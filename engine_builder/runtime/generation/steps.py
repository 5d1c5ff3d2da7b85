"""Runs a program on a batch's columns. On a GPU that is one copy and, by bucket, one CUDA graph."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from ...backends.program import Program, Tensors
from ...format.dims import Sizes
from ..cuda_graphs.cache import BucketRule, GraphCache
from ..decoding import PLAIN, Variant
from ..runners.base import can_capture
from ..transfers import stage
from .batch import OFFSET_COLUMNS, TOKEN_COLUMNS, Columns, column, repeated

# The program's last input, on the host.
VARIANT = "variant"
# A step with prompts has one of these counts of tokens, and of sequences. Above them, the tokens
# double in four rungs.
_TOKENS = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_SEQUENCES = (8, 64, 2**31)
# Each column starts at a multiple of this many integers, so no kernel meets a new alignment.
_ALIGNMENT = 32
_MOST_GRAPHS, _MOST_COSTLY_GRAPHS = 192, 32


class _Span(NamedTuple):
    """A column's place in the buffer."""

    name: str
    start: int
    end: int
    next_start: int


class StepRunner:
    def __init__(
        self, program: Program, most: Sizes, spare_lane: int, device: torch.device, decodes: bool
    ) -> None:
        """The program's inputs are columns, and then `VARIANT`.

        `most` limits the tokens and the sequences. If it `decodes`, they are often as many.
        """
        self.program, self.buckets = (
            program,
            StepBuckets(program, most, spare_lane, device, decodes),
        )
        captures = can_capture(program, device)
        self.graphs = GraphCache(program, self.buckets, device) if captures else None

    def __call__(self, columns: Columns, variant: Variant = PLAIN) -> Tensors:
        """The outputs hold until the next call."""
        sequences = max(len(columns["offsets"]) - 1, len(columns.get("picked", ())))
        sizes = _sizes(len(columns["tokens"]), sequences, variant)
        captured = None if self.graphs is None else self.graphs.find(sizes)
        if captured is None:
            self.buckets.upload(columns, sizes)
            return self.program(*self.buckets.views(sizes))
        self.buckets.upload(columns, captured.bucket)
        return captured.replay()


class StepBuckets(BucketRule):
    """All the graphs read their columns from one buffer. Those of greedy steps come at load."""

    def __init__(
        self, program: Program, most: Sizes, spare_lane: int, device: torch.device, decodes: bool
    ) -> None:
        self._names, self._spare_lane = tuple(program.inputs[:-1]), spare_lane
        self._device, limit = device, most["sequences"]
        steps = (1, 2, 4, 8, 16, *range(32, 128, 16), *range(128, limit, 64), limit)
        self._steps = _ladder(steps if decodes else (), limit)
        # A costly graph holds memory of its own, which grows with its tokens.
        tokens = _TOKENS if program.graphs_are_costly else _token_rungs(most["tokens"])
        self._tokens, self._sequences = _ladder(tokens, most["tokens"]), _ladder(_SEQUENCES, limit)
        self._buffer = torch.zeros(
            self._spans(most)[-1].next_start, dtype=torch.int64, device=device
        )
        sizes = {(size, size) for size in self._steps}
        if not program.graphs_are_costly:
            sizes |= set(product(self._tokens, self._sequences))
        self.at_load = [_sizes(*each, PLAIN) for each in sorted(sizes, reverse=True)]
        self.most = _MOST_COSTLY_GRAPHS if program.graphs_are_costly else _MOST_GRAPHS

    def bucket(self, sizes: Sizes) -> Sizes | None:
        tokens, sequences = sizes["tokens"], sizes["sequences"]
        step = _round_up(sequences, self._steps)
        if step is not None and tokens <= step:
            return {**sizes, "tokens": step, "sequences": step}
        tokens, sequences = _round_up(tokens, self._tokens), _round_up(sequences, self._sequences)
        return {**sizes, "tokens": tokens, "sequences": sequences} if tokens and sequences else None

    def inputs(self, bucket: Sizes, tensors: Tensors) -> Tensors:
        # A capture runs the program once first, which must change no request's state.
        self.upload({}, bucket)
        return self.views(bucket)

    def views(self, sizes: Sizes) -> Tensors:
        variant = torch.tensor([sizes[name] for name in Variant._fields], device="cpu")
        return [*(self._buffer[start:end] for _, start, end, _ in self._spans(sizes)), variant]

    def upload(self, columns: Columns, sizes: Sizes) -> None:
        """The rest of a bucket is empty sequences, and rows of the spare lane."""
        packed = column()
        for name, _, _, next_start in self._spans(sizes):
            packed.extend(values := columns.get(name, ()))
            filler = self._spare_lane if name.endswith("lanes") else 0
            if name in OFFSET_COLUMNS and values:
                filler = values[-1]
            packed += repeated(filler, next_start - len(packed))
        staged = stage(np.frombuffer(packed, np.int64), self._device)
        self._buffer[: len(packed)].copy_(staged, non_blocking=True)

    def _spans(self, sizes: Sizes) -> list[_Span]:
        return _spans(self._names, sizes["tokens"], sizes["sequences"])


@lru_cache(2 * _MOST_GRAPHS)
def _spans(names: tuple[str, ...], tokens: int, sequences: int) -> list[_Span]:
    spans, start = [], 0
    for name in names:
        count = (tokens if name in TOKEN_COLUMNS else sequences) + (name in OFFSET_COLUMNS)
        spans.append(_Span(name, start, start + count, start + count + -count % _ALIGNMENT))
        start = spans[-1].next_start
    return spans


def _sizes(tokens: int, sequences: int, variant: Variant) -> Sizes:
    return {"tokens": tokens, "sequences": sequences, **variant._asdict()}


def _token_rungs(limit: int) -> list[int]:
    rungs = [*_TOKENS]
    while rungs[-1] < limit:
        rungs += [rungs[-1] * quarters // 4 for quarters in (5, 6, 7, 8)]
    return rungs


def _ladder(sizes: Iterable[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})


def _round_up(size: int, ladder: list[int]) -> int | None:
    index = bisect_left(ladder, size)
    return ladder[index] if index < len(ladder) else None
