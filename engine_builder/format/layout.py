"""How a batch lies in an engine's inputs: which axes count sequences, rows or positions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np

from ..errors import InputError
from .config import EngineConfig, Limits, Padding, TensorInfo, ValueRule
from .dims import Dim, Sizes, parse_dim, symbol, symbols_in

Role = Literal["batch", "length", "offsets", "rows", "other"]
Arrays = Mapping[str, np.ndarray]
# The kinds of input that divide jagged rows into sequences. Starts are offsets without the last.
DIVIDERS = ("offsets", "starts", "lengths")


class BatchLayout:
    """An input has an entry for each sequence, or is jagged: its rows are those of all the
    sequences, one after another, and an input of offsets, starts or lengths divides them.

    A keyed input holds several features, one after another. Each has a bag for every sequence.
    """

    def __init__(
        self,
        inputs: Sequence[TensorInfo],
        rules: Sequence[ValueRule],
        limits: Limits | None = None,
        padding: Padding | None = None,
    ) -> None:
        self.rules, self.limits, self.padding = rules, limits or Limits({}), padding
        # An input's dimension is a number or a plain name.
        self.shapes = {i.name: [d for d in i.shape or () if d is not None] for i in inputs}
        self.first_axes = {name: shape[0] for name, shape in self.shapes.items() if shape}
        self.dividers = [r for r in rules if r.kind in DIVIDERS and r.tensor in self.shapes]
        self.offsets = {rule.tensor for rule in self.dividers if rule.kind == "offsets"}
        # Each input of starts, with the number of rows at which its last sequence ends.
        self.starts = {r.tensor: r.sizes[0] for r in self.dividers if r.kind == "starts"}
        self.dims = [*{d: d for shape in self.shapes.values() for d in shape if isinstance(d, str)}]
        # Each dimension of rows, with an input that divides it.
        self.rows = {str(r.sizes[0]): r for r in self.dividers if r.sizes[0] in self.dims}
        # The other first axes, with how many more entries than sequences each has: 1 for offsets.
        of_offsets = {self.first_axes.get(name) for name in self.offsets}
        self.sequences = {
            dim: int(dim in of_offsets)
            for dim in self.first_axes.values()
            if isinstance(dim, str) and dim not in self.rows
        }
        # Each first axis that goes feature by feature, of rows or of bags, with its divider.
        self.keyed = {
            dim: rule
            for rule in self.dividers
            for dim in (self.first_axes.get(rule.tensor), rule.sizes[0])
            if rule.features > 1 and isinstance(dim, str)
        }
        self._may_end_early = [
            (rule.tensor, self.values_of(rule.sizes[0]))
            for rule in self.dividers
            if rule.spare_rows and rule.sizes[0] in self.first_axes.values()
        ]
        # Whether the token limit leaves out the padding at the ends of rows.
        self.trims = padding is not None and self.limits.counts_packed_tokens

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        return cls(config.inputs, config.value_rules, config.limits, config.padding)

    @cached_property
    def roles(self) -> dict[str, Role]:
        """What each dynamic dimension counts."""
        roles: dict[int | str, Role] = {}
        for rule in self.dividers:
            if rule.kind == "offsets":
                roles.update(dict.fromkeys(self.shapes[rule.tensor], "offsets"))
            roles.update(dict.fromkeys(symbols_in([parse_dim(rule.sizes[0])]), "rows"))
        for dim in self.first_axes.values():
            roles.setdefault(dim, "batch")
        for shape in self.shapes.values():
            if len(shape) > 1 and all(isinstance(dim, int) for dim in shape[2:]):
                roles.setdefault(shape[1], "length")
        return {dim: roles.get(dim, "other") for dim in self.dims}

    @property
    def padded_dim(self) -> str | None:
        """The dimension along which the engine knows how to pad a row."""
        dim = self.shapes[self.padding.input][1] if self.padding else None
        return dim if isinstance(dim, str) else None

    def sizes(self, inputs: Arrays) -> dict[str, int]:
        """The size of each dynamic dimension in valid inputs."""
        return {
            dim: size
            for name, shape in self.shapes.items()
            for dim, size in zip(shape, inputs[name].shape, strict=True)
            if isinstance(dim, str)
        }

    def features(self, dim: str) -> int:
        return self.keyed[dim].features if dim in self.keyed else 1

    def entries(self, count: Dim) -> dict[str, Dim]:
        """The size of each dimension of `sequences` in a batch of `count`."""
        return {dim: count * self.features(dim) + extra for dim, extra in self.sequences.items()}

    def sequences_in(self, dim: str, size: int) -> int:
        return (size - self.sequences[dim]) // self.features(dim)

    def sequence_range(self) -> tuple[int, int]:
        """The fewest and the most sequences that every input's limits allow."""
        spans = [(dim, self.limits.dims[dim]) for dim in self.sequences]
        return (
            max((self.sequences_in(dim, span.min) for dim, span in spans), default=1),
            min((self.sequences_in(dim, span.max) for dim, span in spans), default=2**63),
        )

    def one_count(self) -> tuple[str, dict[Dim, Dim]]:
        """A name for the number of sequences, and each dimension of `sequences` in its terms."""
        name = min(self.sequences, key=self.entries(2).__getitem__, default="_")
        return name, {symbol(dim): size for dim, size in self.entries(symbol(name)).items()}

    def count_sequences(self, sizes: Sizes) -> int | None:
        """None if the inputs disagree, which some models allow."""
        counts = {self.sequences_in(dim, sizes[dim]) for dim in self.sequences}
        return counts.pop() if len(counts) == 1 else None

    def disagreement(self, sizes: Sizes) -> str | None:
        """Names two inputs of a jagged model that count different numbers of sequences."""
        counts: dict[int, str] = {}
        for name, dim in self.first_axes.items():
            if self.rows and isinstance(dim, str) and dim in self.sequences:
                counts.setdefault(self.sequences_in(dim, sizes[dim]), name)
        if len(counts) < 2:
            return None
        (count, name), (other_count, other) = list(counts.items())[:2]
        return f"{name!r} describes {count} sequences but {other!r} describes {other_count}"

    def padded_shape(self, sizes: Sizes) -> tuple[int, int]:
        """The batch and length of the input with the most tokens."""
        most = (0, 0)
        for pair in self.limits.token_dims:
            batch, length = (sizes[dim] if isinstance(dim, str) else dim for dim in pair)
            if batch * length > most[0] * most[1]:
                most = batch, length
        return most

    def lengths(self, inputs: Arrays) -> np.ndarray:
        """Each padded row's tokens up to its last real one. The engine never counts more."""
        assert self.padding is not None
        return row_ends(inputs[self.padding.input] != self.padding.value)

    def tokens_fit(self, real: int, padded: int) -> bool:
        most = self.limits.max_num_tokens
        return most is None or (real if self.trims else padded) <= most

    def check_tokens(self, tokens: int, counted_as: str) -> None:
        if not self.tokens_fit(tokens, tokens):
            raise InputError(
                f"the batch has {tokens} tokens ({counted_as}) but this engine takes at most "
                f"{self.limits.max_num_tokens}; split the batch, or build with a larger "
                "--max-num-tokens"
            )

    def row_starts(self, inputs: Arrays) -> dict[str, np.ndarray]:
        """For each dimension of rows, how many come before each sequence, and then the total."""
        starts = {}
        for dim, rule in self.rows.items():
            if rule.features == 1:
                starts[dim] = self._edges(rule, inputs)
            else:
                edges = self.feature_edges(rule, inputs)
                starts[dim] = (edges - edges[:, :1]).sum(0)
        return starts

    def feature_edges(self, rule: ValueRule, inputs: Arrays) -> np.ndarray:
        """A row for each feature: where each of its bags starts, and then where the last ends."""
        edges = self._edges(rule, inputs)
        count = (len(edges) - 1) // rule.features
        return np.column_stack([edges[:-1].reshape(rule.features, count), edges[count::count]])

    def token_starts(self, inputs: Arrays, sizes: Sizes) -> np.ndarray:
        """How many tokens, or jagged rows, come before each sequence, and then the total."""
        if self.trims:
            return np.append(0, self.lengths(inputs)).cumsum()
        if self.rows:
            return np.sum([*self.row_starts(inputs).values()], axis=0)
        batch, length = self.padded_shape(sizes)
        return length * np.arange(batch + 1)

    def has_spare_rows(self, inputs: Arrays) -> bool:
        """Whether rows follow the last sequence. A merged run would give them to the next."""
        return any(
            inputs[offsets][-1] != len(inputs[rows]) for offsets, rows in self._may_end_early
        )

    def can_cut(self, inputs: Arrays) -> bool:
        """False where two inputs divide the same rows differently, or rows are spare."""
        starts = {dim: self._edges(rule, inputs) for dim, rule in self.rows.items()}
        return not self.has_spare_rows(inputs) and all(
            np.array_equal(self._edges(r, inputs), starts[str(r.sizes[0])]) for r in self.dividers
        )

    def cut_points(self, inputs: Arrays, sizes: Sizes, count: int) -> list[int]:
        """Where to cut `count` sequences into runs that fit: the first of each, then the end."""
        limits = self.limits
        most = {dim: span.max for dim, span in limits.dims.items()}
        # Pairs of a running total over the sequences and the most of it that a run may have.
        budgets = []
        if limits.max_num_tokens and self.trims:
            budgets.append((self.token_starts(inputs, sizes), limits.max_num_tokens))
        elif limits.max_num_tokens:
            for rows, length in limits.token_dims:
                each = length if isinstance(length, int) else sizes[length]
                most[str(rows)] = min(most[str(rows)], limits.max_num_tokens // max(each, 1))
        for dim, totals in self.row_starts(inputs).items():
            self._refuse_long_sequence(dim, np.diff(totals), most[dim])
            budgets.append((totals, most[dim]))
        longest = min(self.sequences_in(dim, most[dim]) for dim in self.sequences)
        shortest = self.sequence_range()[0]
        points = [0]
        while (start := points[-1]) < count:
            ends = (int(t.searchsorted(t[start] + limit, "right")) - 1 for t, limit in budgets)
            stop = min(count, start + longest, *ends)
            if stop < count:
                stop = min(stop, count - shortest)
            if stop - start < max(shortest, 1):
                raise InputError(
                    f"the request's {count} sequences cannot be cut into runs of {shortest} to "
                    f"{longest}; send another number, or build with smaller --min-shapes"
                )
            points.append(stop)
        return points

    def values_of(self, rows: int | str) -> str:
        """An input that has this dimension of rows."""
        return next(name for name, first in self.first_axes.items() if first == rows)

    def _edges(self, rule: ValueRule, inputs: Arrays) -> np.ndarray:
        values = inputs[rule.tensor].astype(np.int64)
        if rule.kind == "starts":
            return np.append(values, len(inputs[self.values_of(rule.sizes[0])]))
        return values if rule.kind == "offsets" else np.append(0, values).cumsum()

    def _refuse_long_sequence(self, dim: str, lengths: np.ndarray, most: int) -> None:
        if lengths.max() > most:
            name = self.values_of(dim)
            raise InputError(
                f"sequence {lengths.argmax()} of {name!r} has {lengths.max()} rows but this engine "
                f"takes at most {most}; shorten it, or build with a larger --max-num-tokens"
            )


def row_ends(keep: np.ndarray) -> np.ndarray:
    """One past the last kept token of each row. A row with none ends at its full length."""
    return keep.shape[1] - keep[:, ::-1].argmax(1)
