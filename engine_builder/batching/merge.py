"""Joins requests into one run and parts the results again, on the host.

Every input is joined along its first axis: offsets are rebased, and shorter rows are padded on
the right. A request's share of an output is that output's shape at the request's own sizes.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ..format.config import EngineConfig, ValueRule
from ..format.dims import parse_dim, size_of, symbol

Arrays = Mapping[str, np.ndarray]
Sizes = Mapping[str, int]


class Merger:
    """Whether merging keeps each answer is for the check to say: see `CheckRecord.batchable`."""

    def __init__(self, config: EngineConfig, pad: bool) -> None:
        """With `pad`, requests of different lengths merge too."""
        self._config = config
        self._shapes = {info.name: info.shape or [None] for info in config.inputs}
        rules = [r for r in config.value_rules if r.tensor in self._shapes]
        self._dividing = [r for r in rules if r.kind in ("offsets", "lengths") and r.sizes]
        # A dimension of rows -> an input that divides it into sequences.
        self._dividers = {rule.sizes[0]: rule for rule in self._dividing}
        self._offsets = {r.tensor for r in rules if r.kind == "offsets"}
        self._fenceposts = {self._shapes[name][0] for name in self._offsets}
        self._leading = {shape[0] for shape in self._shapes.values()}
        self._counting: set[Any] = self._leading - self._dividers.keys()
        self._padded: set[Any] = set()
        # Padding would move the end that such an index counts from.
        from_end = any(r.negative and str in map(type, r.sizes) for r in rules)
        if pad and config.padding and not from_end:
            self._padded = {
                d for d in self._shapes[config.padding.input][1:2] if isinstance(d, str)
            }
        self._fixed = [d for d in config.limits.dims if d not in self._leading | self._padded]
        self._output_shapes = lru_cache(4096)(self._shapes_at)

    @property
    def possible(self) -> bool:
        """Whether the shapes of the inputs and outputs allow merging at all."""
        inner = {dim for shape in self._shapes.values() for dim in shape[1:]}
        if not all(isinstance(dim, str) for dim in self._leading) or inner & self._leading:
            return False
        divided = [self._shapes[rule.tensor][0] for rule in self._dividing]
        if not self._dividers.keys() <= self._leading - set(divided):
            return False
        if any(
            s[0] in self._fenceposts and n not in self._offsets for n, s in self._shapes.items()
        ):
            return False
        return all(self._splits(info.shape) for info in self._config.outputs)

    def key(self, sizes: Sizes) -> Hashable:
        """Requests merge if their keys are equal. None for one that must run alone."""
        if self.sequences(sizes) is None:
            return None
        return tuple(sizes[dim] for dim in self._fixed)

    def sequences(self, sizes: Sizes) -> int | None:
        """How many sequences a request has. None if its inputs disagree."""
        counts = {sizes[dim] - (dim in self._fenceposts) for dim in self._counting}
        return counts.pop() if len(counts) == 1 else None

    def merged_sizes(self, sizes: Sequence[Sizes]) -> dict[str, int]:
        merged = dict(sizes[0])
        for entry in sizes[1:]:
            for dim, size in entry.items():
                if dim in self._leading:
                    merged[dim] += size - (dim in self._fenceposts)
                elif size > merged[dim]:
                    merged[dim] = size
        return merged

    def merge(self, requests: Sequence[Arrays]) -> dict[str, np.ndarray]:
        merged, padding = {}, self._config.padding
        for name in self._shapes:
            parts = [request[name] for request in requests]
            if name in self._offsets:
                lengths = np.concatenate([[0], *(part[1:] - part[:-1] for part in parts)])
                merged[name] = lengths.cumsum().astype(parts[0].dtype)
            elif len({part.shape[1:] for part in parts}) == 1:
                merged[name] = np.concatenate(parts)
            else:
                fill = padding.value if padding and padding.input == name else 0
                merged[name] = _padded_together(parts, fill)
        return merged

    def split(self, outputs: Arrays, sizes: Sequence[Sizes]) -> list[dict[str, np.ndarray]]:
        """Each request's part of the outputs, as views."""
        starts, parts = dict.fromkeys(outputs, 0), []
        for entry in sizes:
            part = {}
            for name, (rows, *rest) in self._output_shapes(tuple(entry.items())).items():
                part[name] = outputs[name][starts[name] : starts[name] + rows, *map(slice, rest)]
                starts[name] += rows
            parts.append(part)
        return parts

    def cut(self, inputs: Arrays, start: int, stop: int) -> dict[str, np.ndarray]:
        """The request that has only the sequences from `start` up to `stop`."""
        return next(self.cuts(inputs, [start, stop]))

    def cuts(self, inputs: Arrays, bounds: Sequence[int]) -> Iterator[dict[str, np.ndarray]]:
        """The request's sequences from each bound up to the next."""
        starts = self.row_starts(inputs)
        for start, stop in pairwise(bounds):
            part = {}
            for name, shape in self._shapes.items():
                values = inputs[name]
                if name in self._offsets:
                    part[name] = values[start : stop + 1] - values[start]
                elif (rows := starts.get(str(shape[0]))) is not None:
                    part[name] = values[rows[start] : rows[stop]]
                else:
                    part[name] = values[start:stop]
            yield part

    def row_starts(self, inputs: Arrays) -> dict[str, np.ndarray]:
        """For each dimension of rows, the row at which each sequence starts, and then the end."""
        return {str(dim): _starts(rule, inputs) for dim, rule in self._dividers.items()}

    def can_cut(self, inputs: Arrays) -> bool:
        """False where two inputs divide the same rows in different ways."""
        starts = self.row_starts(inputs)
        return all(
            np.array_equal(_starts(rule, inputs), starts[str(rule.sizes[0])])
            for rule in self._dividing
        )

    def output_bytes(self, sizes: Sizes) -> int:
        shapes = self._shapes_at(tuple(sizes.items()))
        return sum(
            math.prod(shapes[info.name]) * np.dtype(info.dtype).itemsize
            for info in self._config.outputs
        )

    def _shapes_at(self, sizes: tuple[tuple[str, int], ...]) -> dict[str, list[int]]:
        known = dict(sizes)
        return {
            info.name: [size_of(parse_dim(dim), known) for dim in info.shape or ()]
            for info in self._config.outputs
        }

    def _splits(self, shape: Sequence[Any] | None) -> bool:
        """Whether an output's rows add up over requests, and its other axes do not."""
        if not shape or None in shape or isinstance(shape[0], int):
            return False
        rows, *rest = map(parse_dim, shape)
        if any(
            not isinstance(d, int) and {*map(str, d.free_symbols)} & self._leading for d in rest
        ):
            return False
        if {*map(str, rows.free_symbols)} & self._padded:
            return False
        counts = [symbol(str(dim)) for dim in self._leading]
        # Only requests whose counts of sequences agree are merged.
        one = symbol(str(min(self._counting, default="_")))
        same = {symbol(dim): one + int(dim in self._fenceposts) for dim in self._counting}
        rows = rows.xreplace(same).expand()
        # A sum of multiples of the counts of rows and sequences, and nothing else.
        linear = sum(c * rows.coeff(c) for c in counts)
        return rows.is_polynomial() is True and (rows - linear).expand() == 0


def _starts(rule: ValueRule, inputs: Arrays) -> np.ndarray:
    values = inputs[rule.tensor].astype(np.int64)
    return values if rule.kind == "offsets" else np.append(0, values).cumsum()


def _padded_together(parts: Sequence[np.ndarray], fill: int) -> np.ndarray:
    shape = (sum(map(len, parts)), *map(max, zip(*(p.shape[1:] for p in parts), strict=True)))
    merged, row = np.full(shape, fill, parts[0].dtype), 0
    for part in parts:
        merged[row : row + len(part), *map(slice, part.shape[1:])] = part
        row += len(part)
    return merged
