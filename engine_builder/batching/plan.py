"""Decides what fits in one run: which requests may share it, and where to cut a large one."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..format.config import Condition, EngineConfig
from ..format.dims import Sizes, size_of
from .merge import Merger
from .validate import InputRules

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
    def __init__(self, config: EngineConfig, merge: bool = True) -> None:
        """Without `merge`, every piece runs alone. A large request is cut either way."""
        record = config.check
        self.merger = Merger(config, pad=record.batchable_across_lengths)
        self._has_sequences = self.merger.obstacle is None
        self._merges = merge and record.batchable and self._has_sequences
        self._cuts = (record.cuttable or record.batchable) and self._has_sequences
        self._condition = record.merging_condition
        self._rules, self._layout = InputRules(config), self.merger.layout
        # With --min-shapes, a part of a valid request may be too small to run.
        least = dict.fromkeys(self._layout.rows, 1) | self._layout.entries(1)
        self._any_part_runs = all(config.limits.dims[d].min <= n for d, n in least.items())
        self._takes_no_rows = config.rows_are_independent
        self._most = [(dim, span.max) for dim, span in config.limits.dims.items()]
        # The inputs' names and shapes -> their untrimmed load and merging key.
        self._by_shapes: dict[tuple, tuple[Load, Hashable]] = {}

    def plan(self, inputs: Arrays) -> Plan:
        """Raises `InputError` for a request that the engine would refuse, whole or cut."""
        shapes = (*inputs, *[array.shape for array in inputs.values()])
        if known := self._by_shapes.get(shapes):
            load, key = known
            self._rules.check_values(inputs, load.sizes)
            return Plan([self._piece(inputs, load, key)])
        try:
            sizes, refusal = self._rules.sizes(inputs), None
        except InputError as error:
            if not self._cuts:
                raise
            sizes, refusal = self._rules.sizes_of_any_batch(inputs), str(error)
        self._rules.check_values(inputs, sizes)
        load, key = self._untrimmed(sizes)
        # Only shapes that fit in one run whatever their mask holds.
        if refusal is None and self._fits(load, load.area):
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[shapes] = load, key
        whole = self._piece(inputs, load, key)
        if refusal is None and self._fits(whole.load, load.area):
            return Plan([whole])
        if not (
            self._cuts and self._layout.count_sequences(sizes) and self._layout.can_cut(inputs)
        ):
            if refusal is not None:
                raise InputError(refusal)
            # The engine's own count of tokens may be lower, and decides.
            return Plan([whole._replace(key=None)])
        bounds = self._layout.cut_points(inputs, sizes, load.sequences)
        return Plan(self._pieces(inputs, bounds), self.merger.output_bytes(sizes))

    def in_short_runs(self, plan: Plan, most_tokens: Callable[[], int]) -> Plan:
        """Cuts further, where that provably changes no answer. A sequence is never cut."""
        reply_bytes = plan.reply_bytes
        if isinstance(plan.pieces, list):
            if not self._is_divisible(whole := plan.pieces[0], most_tokens()):
                return plan
            reply_bytes = self.merger.output_bytes(whole.load.sizes)
        parts = (part for piece in plan.pieces for part in self._divided(piece, most_tokens))
        return Plan(parts, reply_bytes)

    def together(self, first: Load, second: Load) -> Load | None:
        """The load of both in one run, or None if that is too much."""
        sizes = self.merger.merged_sizes([first.sizes, second.sizes])
        sequences, tokens = first.sequences + second.sequences, first.tokens + second.tokens
        load = Load(sizes, sequences, tokens, first.area + second.area)
        # Where padding is computed on, it may at most double the work.
        allowed, padded = load.area, math.prod(self._layout.padded_shape(sizes))
        if self._layout.trims:
            allowed = _ADDED_PADDING * (self._layout.limits.max_num_tokens or load.area)
        return load if self._fits(load, padded) and padded - load.area <= allowed else None

    def _is_divisible(self, piece: Piece, most_tokens: int) -> bool:
        is_long = piece.load.tokens > most_tokens and piece.load.sequences > 1
        is_proved = piece.key is not None and self._any_part_runs
        if not (is_long and is_proved and self._layout.can_cut(piece.inputs)):
            return False
        # Empty sequences could end up alone in a part.
        starts = self._layout.row_starts(piece.inputs).values()
        return self._takes_no_rows or all(np.diff(each).all() for each in starts)

    def _divided(self, piece: Piece, most_tokens: Callable[[], int]) -> Iterable[Piece]:
        def bounds() -> Iterator[int]:
            starts = self._layout.token_starts(piece.inputs, piece.load.sizes)
            yield (start := 0)
            while start < piece.load.sequences:
                fitting = int(starts.searchsorted(starts[start] + most_tokens(), "right")) - 1
                yield (start := max(fitting, start + 1))

        if not self._is_divisible(piece, most_tokens()):
            return [piece]
        return self._pieces(piece.inputs, bounds())

    def _pieces(self, inputs: Arrays, bounds: Iterable[int]) -> Iterator[Piece]:
        for part in self.merger.cuts(inputs, bounds):
            yield self._piece(part, *self._untrimmed(self._rules.sizes(part)))

    def _piece(self, inputs: Arrays, load: Load, key: Hashable) -> Piece:
        layout, padding = self._layout, self._layout.padding
        if layout.trims and padding and padding.value in inputs[padding.input][:, -1].tolist():
            load = Load(load.sizes, load.sequences, sum(layout.lengths(inputs).tolist()), load.area)
        is_unproved = self._condition and not meets(self._condition, inputs, load.sizes)
        if is_unproved or layout.has_spare_rows(inputs):
            key = None
        return Piece(inputs, load, key)

    def _untrimmed(self, sizes: dict[str, int]) -> tuple[Load, Hashable]:
        layout = self._layout
        tokens = area = math.prod(layout.padded_shape(sizes))
        if layout.rows and not layout.trims:
            tokens = sum(sizes[dim] for dim in layout.rows)
        sequences = layout.count_sequences(sizes) if self._has_sequences else None
        key = self.merger.key(sizes) if self._merges else None
        return Load(sizes, sequences or 1, tokens, area), key

    def _fits(self, load: Load, padded: int) -> bool:
        return self._layout.tokens_fit(load.tokens, padded) and all(
            load.sizes[dim] <= limit for dim, limit in self._most
        )


def meets(condition: Condition, inputs: Mapping[str, np.ndarray], sizes: Sizes) -> bool:
    values = inputs[condition.tensor]
    if condition.first_not is not None and condition.first_not in values[:, 0].tolist():
        return False
    if condition.within is None:
        return True
    least, most = condition.within[0], size_of(condition.within[1], sizes)
    return bool(((values >= least) & (values <= most) & (values % 1 == 0)).all())
