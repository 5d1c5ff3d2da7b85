"""Checks the shapes and values of a run's inputs. Every fault is an `InputError`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..errors import InputError
from ..format.config import EngineConfig, ValueRule
from ..format.dims import Sizes, parse_dim, size_of
from ..format.layout import Arrays, BatchLayout

# Each integer type -> its unsigned twin, and one past its own largest value.
_UNSIGNED = {
    np.dtype(f"{kind}{size}"): (np.dtype(f"u{size}"), np.iinfo(f"{kind}{size}").max + 1)
    for kind in "iu"
    for size in (1, 2, 4, 8)
}


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


class InputRules:
    """For inputs that have the model's names and types."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, self.layout = config, BatchLayout.of(config)
        self.checks = [ValueCheck(rule, config.value_rules) for rule in config.value_rules]
        # A rule on a tensor that the model computes is left to the run.
        self._early = [c for c in self.checks if self.layout.shapes.keys() >= set(c.tensors)]

    def sizes(self, inputs: Mapping[str, Shaped]) -> dict[str, int]:
        """The size of each dynamic dimension."""
        sizes: dict[str, int] = {}
        layout = self.layout
        for name, value in inputs.items():
            wanted, shape = layout.shapes[name], value.shape
            if len(shape) != len(wanted):
                raise _wrong_shape(name, shape, wanted)
            for dim, size in zip(wanted, shape, strict=True):
                if not isinstance(dim, str):
                    if dim != size:
                        raise _wrong_shape(name, shape, wanted)
                elif dim not in sizes:
                    sizes[dim] = size
                    if dim in layout.keyed and dim in layout.sequences:
                        self._check_features(name, dim, size)
                    self._check_range(name, shape, dim, size)
                elif sizes[dim] != size:
                    first = next(other for other in inputs if dim in layout.shapes[other])
                    raise InputError(
                        f"{name!r} has shape {list(shape)}, so {dim} is {size}, but it is "
                        f"{sizes[dim]} in {first!r}; give them the same size"
                    )
        if not layout.limits.counts_packed_tokens:
            batch, length = layout.padded_shape(sizes)
            layout.check_tokens(batch * length, f"{batch} x {length}")
        return sizes

    def sizes_of_any_batch(self, inputs: Arrays) -> dict[str, int]:
        """With no limit on first axes or on tokens."""
        dims = dict(self._config.limits.dims)
        for name, dim in self.layout.first_axes.items():
            if isinstance(dim, str):
                dims[dim] = replace(dims[dim], max=max(dims[dim].max, len(inputs[name])))
        limits = replace(self._config.limits, dims=dims, max_num_tokens=None)
        return InputRules(replace(self._config, limits=limits)).sizes(inputs)

    def check_values(self, inputs: Arrays, sizes: Sizes) -> None:
        for check in self._early:
            check(inputs, sizes)

    def _check_features(self, name: str, dim: str, size: int) -> None:
        features, extra = self.layout.features(dim), self.layout.sequences[dim]
        if (size - extra) % features:
            raise InputError(
                f"{name!r} has {size} entries but needs {features} for each user"
                f"{' and one more' * extra}, as the model has {features} features; give every "
                "feature a bag for every user, even an empty one"
            )

    def _check_range(self, name: str, shape: Sequence[int], dim: str, size: int) -> None:
        span = self.layout.limits.dims[dim]
        if span.min <= size <= span.max:
            return
        # Every sequence of a jagged input may be empty, if spare rows can be added to it.
        if (
            (size, span.min) == (0, 1)
            and dim in self.layout.rows
            and self._config.rows_are_independent
        ):
            return
        remedy = "send less, or build the engine with a larger limit"
        if size < span.min:
            remedy = "send more" + (", or build with smaller --min-shapes" if size else "")
        elif span.capped_by:
            remedy = f"{span.capped_by} ends there, so shorten the input"
        raise InputError(
            f"{name!r} has shape {list(shape)}, so {dim} is {size}, but this engine takes "
            f"{span.min} to {span.max}; {remedy}"
        )


def _wrong_shape(name: str, shape: Sequence[int], wanted: Sequence[int | str]) -> InputError:
    return InputError(
        f"{name!r} has shape {list(shape)} but must be [{', '.join(map(str, wanted))}]"
    )


class ValueCheck:
    """Applies one of an engine's value rules, to a request or to what its run computes."""

    def __init__(self, rule: ValueRule, rules: Sequence[ValueRule]) -> None:
        self.tensors = (rule.tensor, rule.within) if rule.within else (rule.tensor,)
        self._rule, self._bounds = rule, [parse_dim(size) for size in rule.sizes]
        self._name = f"the values computed for {rule.reader}" if rule.reader else repr(rule.tensor)
        self._within_lengths = any((r.tensor, r.kind) == (rule.within, "lengths") for r in rules)

    def table_rows(self, sizes: Sizes) -> list[int]:
        """If the rule is only that ids index a table, its rows, or those of each feature's."""
        kind = self._rule.kind
        is_ids = kind == "feature_index" or (kind == "index" and len(self._bounds) == 1)
        return [size_of(bound, sizes) for bound in self._bounds] if is_ids else []

    def __call__(self, arrays: Arrays, sizes: Sizes) -> None:
        rule, values = self._rule, arrays[self._rule.tensor]
        if not values.size:
            return
        match rule.kind:
            case "index":
                if len(self._bounds) > 1 or not _all_below(values, size_of(self._bounds[0], sizes)):
                    self._index(values, [size_of(bound, sizes) for bound in self._bounds])
            case "feature_index":
                tables = np.array([size_of(bound, sizes) for bound in self._bounds])
                self._feature_index(values, tables, arrays[rule.within])
            case "mask":
                if values.dtype.kind != "b" and not _all_below(values, 2):
                    self._refuse(values, (values != 0) & (values != 1), "a mask holds only 0 and 1")
            case "right_padded" if rule.padding is not None:
                why = f"this engine takes the padding id {rule.padding} only at a row's end"
                real = values != rule.padding
                early = np.arange(values.shape[1]) < real.sum(1, keepdims=True)
                self._refuse(values, early & ~real, f"{why}; pad on the right")
            case "right_padded":
                why = "this engine takes only rows of ones and then zeros; pad on the right"
                ones = np.arange(values.shape[1]) < (values == 1).sum(1, keepdims=True)
                self._refuse(values, values != ones, why)
            case "offsets" | "starts":
                rows = size_of(self._bounds[0], sizes) if self._bounds else 2**63
                self._offsets(values.reshape(-1), rows)
            case "lengths":
                self._lengths(values, size_of(self._bounds[0], sizes))
            case "counts" if rule.within:
                within = arrays[rule.within]
                self._counts(values, within if self._within_lengths else np.diff(within))
            case "counts":
                if not _all_below(values, 2**63):
                    self._refuse(values, values < 0, "a count is never negative")
            case "divisor":
                if values.any():
                    raise InputError(f"{rule.reader} divides an integer by zero")
        if rule.longest is not None:
            rows = size_of(self._bounds[0], sizes)
            self._longest(values if rule.kind == "lengths" else np.diff(values, append=rows))

    def _longest(self, lengths: np.ndarray) -> None:
        if (found := lengths.item(at := lengths.argmax())) > self._rule.longest:
            raise InputError(
                f"sequence {at} of {self._name} has {found} rows but this engine takes at most "
                f"{self._rule.longest} in one; the model's positions end there, so shorten it"
            )

    def _index(self, values: np.ndarray, bounds: list[int]) -> None:
        ends = np.array(bounds if len(bounds) > 1 else bounds[0])
        starts = -ends if self._rule.negative else np.zeros_like(ends)
        if values.min() < starts.max() or values.max() >= ends.min():
            why = f"it indexes a table, so it must be from {starts} to {ends - 1}"
            remedy = "" if self._rule.reader else "; check that the ids were made for this model"
            self._refuse(values, (values < starts) | (values >= ends), why + remedy)

    def _feature_index(self, ids: np.ndarray, tables: np.ndarray, divider: np.ndarray) -> None:
        """`divider` holds offsets or lengths. Its own rule comes first, so it is valid here."""
        count, has_end = divmod(len(divider), len(tables))
        if _all_below(ids, int(tables.min())) or not count:
            return
        if has_end:
            counts = np.diff(divider.astype(np.int64)[::count])
        else:
            counts = divider.reshape(len(tables), count).sum(1, np.int64)
        ends, filled = counts.cumsum(), counts > 0
        used = ids[: ends[-1]]
        highest = np.maximum.reduceat(used, (ends - counts)[filled])
        if used.min(initial=0) >= 0 and (highest < tables[filled]).all():
            return
        wrong = (used < 0) | (used >= tables.repeat(counts))
        feature = ends.searchsorted(wrong.argmax(), "right")
        why = f"it indexes the table of feature {feature}, so it must be from 0 to "
        self._refuse(
            used, wrong, f"{why}{tables[feature] - 1}; order the ids by feature, then by user"
        )

    def _offsets(self, offsets: np.ndarray, rows: int) -> None:
        name, start, end = self._name, offsets.item(0), offsets.item(-1)
        if start != 0:
            raise InputError(f"{name} starts at {start} but must start at 0")
        falls = offsets[1:] < offsets[:-1]
        if falls.size and falls.item(at := falls.argmax()):
            raise InputError(
                f"{name} falls from {offsets[at]} to {offsets[at + 1]} at index {at + 1}; "
                "offsets are running totals of lengths and never decrease"
            )
        if end > rows:
            raise InputError(f"{name} ends at {end} but there are only {rows} rows")
        # Offsets that the model computes may leave rows spare.
        rule = self._rule
        if end < rows and rule.kind == "offsets" and not (rule.reader or rule.spare_rows):
            raise InputError(f"{name} ends at {end} but must end at the number of rows, {rows}")

    def _lengths(self, lengths: np.ndarray, rows: int) -> None:
        if not _all_below(lengths, rows + 1):
            why = f"a length is from 0 to the {rows} rows"
            self._refuse(lengths, (lengths < 0) | (lengths > rows), why)
        if (total := int(np.add.reduce(lengths, None, np.int64))) != rows:
            raise InputError(
                f"{self._name} adds up to {total} but must add up to the number of rows, {rows}"
            )

    def _counts(self, counts: np.ndarray, lengths: np.ndarray) -> None:
        if counts.shape != lengths.shape:
            raise InputError(
                f"{self._name} has {counts.size} entries but needs one for each of "
                f"{lengths.size} sequences"
            )
        wrong = (counts < 0) | (counts > lengths)
        most = lengths[wrong.argmax()]
        self._refuse(counts, wrong, f"it counts rows of a sequence that has {most}")

    def _refuse(self, values: np.ndarray, wrong: np.ndarray, why: str) -> None:
        if wrong.any():
            where = np.unravel_index(wrong.argmax(), wrong.shape)
            raise InputError(
                f"found {values[where]} at {list(map(int, where))} in {self._name}, but {why}"
            )


def _all_below(values: np.ndarray, end: int) -> bool:
    """Whether all are integers from 0 up to `end`. One pass, as the host limits a short run."""
    if (found := _UNSIGNED.get(values.dtype)) is None:
        return False
    # Read without a sign, a negative value is large. `max` takes longer to start than `argmax`.
    unsigned = values.view(found[0])
    return unsigned.item(unsigned.argmax()) < min(end, found[1])
