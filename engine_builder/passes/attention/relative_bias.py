"""Recovers a bucketed relative bias, its table and its rule, from a graph's values."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch

from ....plugins.attention.t5_buckets import bucket_starts, buckets_from_relative
from ...graph.walk import Declined


@dataclass
class Bias:
    table: np.ndarray  # [heads, buckets]
    is_bidirectional: bool
    max_distance: int

    def buckets(self, positions: np.ndarray) -> np.ndarray:
        relative = torch.from_numpy(positions[None, :] - positions[:, None])
        rule = (self.table.shape[1], self.is_bidirectional, self.max_distance)
        return buckets_from_relative(relative, *rule).numpy()

    def reach(self) -> int:
        """The distance from which the bias stays the same."""
        return bucket_starts(self.table.shape[1], self.is_bidirectional, self.max_distance)[-1]


def bias_from_buckets(table: np.ndarray, buckets: np.ndarray) -> Bias:
    """The rule that gives the first row and column of `[length, length]` buckets."""
    bias = _fit_rule(table, _line(buckets))
    if bias is None:
        raise Declined("the bias table is not indexed by T5's bucket rule")
    return bias


def bias_from_values(values: np.ndarray, causal: bool) -> Bias | None:
    """The same for `[heads, length, length]` values, as exporters store at a fixed length."""
    line, length = _line(values), values.shape[-1]
    past = line[:, length - 1 :: -1]
    steps = np.concatenate([[0], np.cumsum((past[:, 1:] != past[:, :-1]).any(0))])
    one_sided = causal or bool((line[:, length:] == past[:, :1]).all())
    seen = slice(length if one_sided else None)
    for per_side in (16, 32, 64, steps[-1] + 1):
        if per_side <= steps[-1]:
            continue
        buckets = np.concatenate([steps[::-1], (steps[1:] + per_side) * (not one_sided)])
        table = np.zeros((len(values), per_side * (2 - one_sided)), values.dtype)
        table[:, buckets[seen]] = line[:, seen]
        if (bias := _fit_rule(table, buckets)) is not None:
            return bias
    return None


def _line(square: np.ndarray) -> np.ndarray:
    """One entry for each key position minus query position, from the lowest."""
    return np.concatenate([square[..., :0:-1, 0], square[..., 0, :]], -1)


def _fit_rule(table: np.ndarray, buckets: np.ndarray) -> Bias | None:
    count, line = table.shape[1], torch.from_numpy(buckets.astype(np.int64))
    relative = torch.arange(len(line)) - len(line) // 2
    for is_bidirectional in (True, False):
        exact = (count // 2 if is_bidirectional else count) // 2
        if exact == 0:
            continue

        def rule(distance: int, both: bool = is_bidirectional) -> torch.Tensor:
            return buckets_from_relative(relative, count, both, distance)

        # Buckets only fall as max_distance grows. Of the values that fit, report the roundest.
        distances = range(exact + 1, 2**16)
        first = bisect_left(distances, True, key=lambda d: bool((rule(d) <= line).all()))
        fitting = [d for d in distances[first : first + 16] if torch.equal(rule(d), line)]
        if fitting:
            return Bias(table, is_bidirectional, max(fitting, key=lambda d: d & -d))
    return None
