"""Joins requests into one run and parts the results again, on the host.

Every input is joined along its first axis: offsets are rebased, and shorter rows are padded on
the right. A keyed input is joined within each feature. A request's share of an output is that
output's shape at the request's own sizes.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ..format.config import EngineConfig
from ..format.dims import Sizes, adds_up, parse_dim, shape_at, symbols_in
from ..format.layout import Arrays, BatchLayout
from .keyed import merged_orders, picked


class Merger:
    """Whether merging keeps each answer is decided elsewhere: see `CheckRecord.batchable`."""

    def __init__(self, config: EngineConfig, pad: bool) -> None:
        """With `pad`, requests of different lengths merge too."""
        self._config, self.layout = config, BatchLayout.of(config)
        layout = self.layout
        # Each first axis, with the entries that it does not add to a merged one.
        self._leading = dict.fromkeys(layout.rows, 0) | layout.sequences
        self._padded = layout.padded_dim if pad else None
        self._fixed = [d for d in layout.dims if d not in self._leading and d != self._padded]
        self._axes = {info.name: self._request_axis(info.shape) for info in config.outputs}
        self._output_shapes = lru_cache(4096)(self._shapes_at)

    @property
    def obstacle(self) -> str | None:
        """Why the shapes of the inputs and outputs rule out merging, if they do."""
        layout = self.layout
        of_offsets = {layout.first_axes.get(name) for name in layout.offsets}
        for name, shape in layout.shapes.items():
            if not shape or shape[0] not in self._leading:
                return f"input {name!r} has no dynamic first axis"
            if again := [dim for dim in shape[1:] if dim in self._leading]:
                return f"input {name!r} has {again[0]} as a later axis"
            if shape[0] in of_offsets and name not in layout.offsets:
                return f"input {name!r} is as long as the offsets"
        for rule in layout.dividers:
            if rule.sizes[0] not in layout.rows or layout.first_axes[rule.tensor] in layout.rows:
                return f"input {rule.tensor!r} does not divide the first axis of another input"
            keyed = {
                id(layout.keyed.get(str(d))) for d in (rule.sizes[0], *layout.shapes[rule.tensor])
            }
            if keyed not in ({id(rule)}, {id(None)}):
                return f"input {rule.tensor!r} shares an axis with features that it does not divide"
        for name, axis in self._axes.items():
            if axis is None:
                return f"output {name!r} has no one axis whose size is the sum over the requests"
        return None

    def key(self, sizes: Sizes) -> Hashable:
        """Requests merge if their keys are equal. None for one that must run alone."""
        if self.layout.count_sequences(sizes) is None:
            return None
        return tuple(sizes[dim] for dim in self._fixed)

    def merged_sizes(self, sizes: Sequence[Sizes]) -> dict[str, int]:
        merged = dict(sizes[0])
        for entry in sizes[1:]:
            for dim, size in entry.items():
                if dim in self._leading:
                    merged[dim] += size - self._leading[dim]
                elif size > merged[dim]:
                    merged[dim] = size
        return merged

    def merge(self, requests: Sequence[Arrays]) -> dict[str, np.ndarray]:
        merged, padding = {}, self._config.padding
        orders = merged_orders(self.layout, requests)
        for name, shape in self.layout.shapes.items():
            parts = [request[name] for request in requests]
            if name in self.layout.offsets:
                lengths = np.concatenate([part[1:] - part[:-1] for part in parts])
                lengths = lengths[orders.get(shape[0], ...)]
                merged[name] = np.append(0, lengths).cumsum().astype(parts[0].dtype)
            elif shape[0] in orders:
                merged[name] = np.concatenate(parts).take(orders[shape[0]], axis=0)
            elif name in self.layout.starts:
                values = self.layout.values_of(self.layout.starts[name])
                before = np.cumsum([0, *(len(request[values]) for request in requests[:-1])])
                merged[name] = np.concatenate(parts)
                merged[name] += before.repeat([*map(len, parts)]).astype(parts[0].dtype)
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
            for name, shape in self._output_shapes(tuple(entry.items())).items():
                axis, cuts = self._axes[name] or 0, [*map(slice, shape)]
                cuts[axis] = slice(starts[name], starts[name] + shape[axis])
                part[name] = outputs[name][*cuts]
                starts[name] += shape[axis]
            parts.append(part)
        return parts

    def join(self, parts: Sequence[Arrays]) -> dict[str, np.ndarray]:
        """The outputs of a request that was cut, from those of its pieces."""
        return {
            name: np.concatenate([part[name] for part in parts], axis)
            for name, axis in self._axes.items()
        }

    def cut(self, inputs: Arrays, start: int, stop: int) -> dict[str, np.ndarray]:
        """The request that has only the sequences from `start` up to `stop`."""
        return next(self.cuts(inputs, [start, stop]))

    def cuts(self, inputs: Arrays, bounds: Iterable[int]) -> Iterator[dict[str, np.ndarray]]:
        """The request's sequences from each bound up to the next."""
        starts = self.layout.row_starts(inputs)
        edges = {dim: self.layout.feature_edges(r, inputs) for dim, r in self.layout.keyed.items()}
        for start, stop in pairwise(bounds):
            part, picks = {}, picked(self.layout, edges, start, stop)
            for name, shape in self.layout.shapes.items():
                values = inputs[name]
                if (at := picks.get(shape[0])) is not None and name in self.layout.offsets:
                    lengths = values[at + 1] - values[at]
                    part[name] = np.append(0, lengths).cumsum().astype(values.dtype)
                elif at is not None:
                    part[name] = values[at]
                elif name in self.layout.offsets:
                    part[name] = values[start : stop + 1] - values[start]
                elif name in self.layout.starts:
                    part[name] = values[start:stop] - values[start]
                elif (rows := starts.get(str(shape[0]))) is not None:
                    part[name] = values[rows[start] : rows[stop]]
                else:
                    part[name] = values[start:stop]
            yield part

    def output_bytes(self, sizes: Sizes) -> int:
        shapes = self._shapes_at(tuple(sizes.items()))
        return sum(
            math.prod(shapes[info.name]) * np.dtype(info.dtype).itemsize
            for info in self._config.outputs
        )

    def _shapes_at(self, sizes: tuple[tuple[str, int], ...]) -> dict[str, tuple[int, ...]]:
        known = dict(sizes)
        return {info.name: shape_at(info.shape or (), known) for info in self._config.outputs}

    def _request_axis(self, shape: Sequence[Any] | None) -> int | None:
        """The one axis of an output whose size adds up over the requests."""
        if not shape or None in shape:
            return None
        dims = [*map(parse_dim, shape)]
        axes = [a for a, dim in enumerate(dims) if not symbols_in([dim]).isdisjoint(self._leading)]
        if len(axes) != 1 or self._padded in symbols_in([dims[axes[0]]]):
            return None
        # Only requests whose counts of sequences agree are merged.
        size = dims[axes[0]].xreplace(self.layout.one_count()[1])
        # Rows that go feature by feature are not in the order of the requests.
        whole = frozenset(self._leading) - (self.layout.keyed.keys() & self.layout.rows.keys())
        return axes[0] if adds_up(size, whole) else None


def _padded_together(parts: Sequence[np.ndarray], fill: int) -> np.ndarray:
    shape = (sum(map(len, parts)), *map(max, zip(*(p.shape[1:] for p in parts), strict=True)))
    merged, row = np.full(shape, fill, parts[0].dtype), 0
    for part in parts:
        merged[row : row + len(part), *map(slice, part.shape[1:])] = part
        row += len(part)
    return merged
