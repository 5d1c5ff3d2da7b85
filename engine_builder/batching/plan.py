"""Decides what fits in one run: which requests may share it, and where to cut a large one."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..format.config import EngineConfig
from ..runtime.cuda_graphs.row_buckets import row_dims
from .merge import Merger
from .validate import Screen

# An engine that skips padding still holds it, and returns it in a per-token output. So merging may
# add this many times the token limit.
_ADDED_PADDING = 2
_MOST_SHAPES = 4096


Arrays = dict[str, np.ndarray]


class Load(NamedTuple):
    """How much of a run something takes."""

    # The size of each dynamic dimension.
    sizes: dict[str, int]
    sequences: int
    tokens: int
    # Rows times their length as they were sent, so without the padding that merging adds.
    area: int


class Piece(NamedTuple):
    """A request, or as many of its sequences as fit in one run."""

    inputs: Arrays
    load: Load
    # Pieces with equal keys may share a run. One with None runs alone.
    key: Hashable


class Plan(NamedTuple):
    pieces: Iterable[Piece]
    # What the outputs of a request in several pieces will take. 0 for one piece.
    reply_bytes: int = 0


class Planner:
    def __init__(self, config: EngineConfig) -> None:
        self.merger = Merger(config, pad=config.check.batchable_across_lengths)
        self._has_sequences = self.merger.possible
        self._merges = config.check.batchable and self._has_sequences
        self._screen, self._limits = Screen(config), config.limits
        self._rows = row_dims(config)
        self._first_axes = {i.name: i.shape[0] for i in config.inputs if i.shape}
        self._most = [(dim, span.max) for dim, span in config.limits.dims.items()]
        self._padding = config.padding if config.limits.counts_packed_tokens else None
        # The inputs' names and shapes -> their untrimmed load and merging key.
        self._by_shapes: dict[tuple, tuple[Load, Hashable]] = {}

    def plan(self, inputs: Arrays) -> Plan:
        """Raises `InputError` for a request that the engine would refuse, whole or cut."""
        shapes = (*inputs, *[array.shape for array in inputs.values()])
        if known := self._by_shapes.get(shapes):
            load, key = known
            self._screen.check_values(inputs, load.sizes)
            return Plan([Piece(inputs, self._trimmed(inputs, load), key)])
        try:
            sizes, refusal = self._screen.sizes(inputs), None
        except InputError as error:
            if not self._merges:
                raise
            sizes, refusal = self._screen.sizes_of_any_batch(inputs), str(error)
        self._screen.check_values(inputs, sizes)
        load, key = self._untrimmed(sizes)
        # Only shapes that fit in one run whatever their mask holds.
        if refusal is None and self._fits(load):
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[shapes] = load, key
        whole = Piece(inputs, self._trimmed(inputs, load), key)
        if refusal is None and self._fits(whole.load):
            return Plan([whole])
        if whole.key is None or not self.merger.can_cut(inputs):
            if refusal is not None:
                raise InputError(refusal)
            # The engine's own count of tokens may be lower, and decides.
            return Plan([whole._replace(key=None)])
        parts = self.merger.cuts(inputs, self._bounds(inputs, whole.load))
        pieces = (self._piece(part, self._screen.sizes(part)) for part in parts)
        return Plan(pieces, self.merger.output_bytes(sizes))

    def together(self, first: Load, second: Load) -> Load | None:
        """The load of both in one run, or None if that is too much."""
        sizes = self.merger.merged_sizes([first.sizes, second.sizes])
        sequences, tokens = first.sequences + second.sequences, first.tokens + second.tokens
        load = Load(sizes, sequences, tokens, first.area + second.area)
        # Where padding is computed on, it may at most double the work.
        allowed = load.area
        if self._padding:
            allowed = _ADDED_PADDING * (self._limits.max_num_tokens or load.area)
        return load if self._fits(load) and self._area(sizes) - load.area <= allowed else None

    def _piece(self, inputs: Arrays, sizes: dict[str, int]) -> Piece:
        load, key = self._untrimmed(sizes)
        return Piece(inputs, self._trimmed(inputs, load), key)

    def _untrimmed(self, sizes: dict[str, int]) -> tuple[Load, Hashable]:
        tokens = area = self._area(sizes)
        if self._rows and not self._padding:
            tokens = sum(sizes[dim] for dim in self._rows)
        sequences = self.merger.sequences(sizes) if self._has_sequences else None
        key = self.merger.key(sizes) if self._merges else None
        return Load(sizes, sequences or 1, tokens, area), key

    def _trimmed(self, inputs: Arrays, load: Load) -> Load:
        if self._padding and self._padding.value in inputs[self._padding.input][:, -1].tolist():
            return Load(load.sizes, load.sequences, sum(self._lengths(inputs).tolist()), load.area)
        return load

    def _fits(self, load: Load) -> bool:
        sizes, most = load.sizes, self._limits.max_num_tokens
        if most is not None and (load.tokens if self._padding else self._area(sizes)) > most:
            return False
        return all(sizes[dim] <= limit for dim, limit in self._most)

    def _area(self, sizes: Mapping) -> int:
        area = 0
        for rows, length in self._limits.token_dims:
            area = max(area, sizes.get(rows, rows) * sizes.get(length, length))
        return area

    def _lengths(self, inputs: Arrays) -> np.ndarray:
        """Each row up to its last unmasked token, which is never less than the engine counts."""
        assert self._padding is not None
        kept = inputs[self._padding.input][:, ::-1] != self._padding.value
        return kept.shape[1] - kept.argmax(1)

    def _bounds(self, inputs: Arrays, load: Load) -> list[int]:
        """The sequence at which each piece starts, and then the end."""
        count, sizes, limits = load.sequences, load.sizes, self._limits
        starts = self.merger.row_starts(inputs)
        most = {dim: limits.dims[dim].max for dim in map(str, self._first_axes.values())}
        # Pairs of a running total over the sequences and the most of it that a piece may have.
        budgets = []
        if limits.max_num_tokens and self._padding:
            budgets.append((np.append(0, self._lengths(inputs)).cumsum(), limits.max_num_tokens))
        elif limits.max_num_tokens:
            for rows, length in limits.token_dims:
                each = length if isinstance(length, int) else sizes[length]
                most[str(rows)] = min(most[str(rows)], limits.max_num_tokens // max(each, 1))
        for dim, totals in starts.items():
            self._refuse_long_sequence(dim, np.diff(totals), most[dim])
            budgets.append((totals, most[dim]))
        # Offsets have one entry more than there are sequences.
        spare = {dim: sizes[dim] - count for dim in most.keys() - starts.keys()}
        longest = min(most[dim] - extra for dim, extra in spare.items())
        shortest = max(limits.dims[dim].min - extra for dim, extra in spare.items())
        bounds = [0]
        while (start := bounds[-1]) < count:
            ends = (int(t.searchsorted(t[start] + limit, "right")) - 1 for t, limit in budgets)
            stop = min(count, start + longest, *ends)
            if stop < count:
                stop = min(stop, count - shortest)
            if stop - start < max(shortest, 1):
                raise InputError(
                    f"the request's {count} sequences cannot be cut into runs of {shortest} to "
                    f"{longest}; send another number, or build with smaller --min-shapes"
                )
            bounds.append(stop)
        return bounds

    def _refuse_long_sequence(self, dim: str, lengths: np.ndarray, most: int) -> None:
        if lengths.max() > most:
            name = next(name for name, first in self._first_axes.items() if first == dim)
            raise InputError(
                f"sequence {lengths.argmax()} of {name!r} has {lengths.max()} rows but this engine "
                f"takes at most {most}; shorten it, or build with a larger --max-num-tokens"
            )
