"""Where the entries of keyed inputs go, as requests are joined and cut within each feature."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..format.layout import Arrays, BatchLayout

# For each keyed dimension, positions along it. Those of offsets are positions of bags.
Positions = dict[int | str, np.ndarray]


def merged_orders(layout: BatchLayout, requests: Sequence[Arrays]) -> Positions:
    """The order of the merged entries, as positions in the requests laid end to end."""
    orders: Positions = {}
    for dim, rule in layout.keyed.items():
        dividers, features = [request[rule.tensor] for request in requests], rule.features
        if dim not in layout.rows:
            counts = [[len(divider) // features] * features for divider in dividers]
        elif rule.kind == "offsets":
            counts = [np.diff(divider[:: len(divider) // features]) for divider in dividers]
        else:
            counts = [divider.reshape(features, -1).sum(1) for divider in dividers]
        counts = np.array(counts, np.int64)
        starts = counts.cumsum().reshape(counts.shape) - counts
        orders[dim] = _ranges(starts.T.ravel(), counts.T.ravel())
    return orders


def picked(
    layout: BatchLayout, edges: Mapping[str, np.ndarray], start: int, stop: int
) -> Positions:
    """The entries of the sequences from `start` up to `stop`, given their `feature_edges`."""
    picks: Positions = {}
    for dim, rows in edges.items():
        if dim in layout.rows:
            picks[dim] = _ranges(rows[:, start], rows[:, stop] - rows[:, start])
        else:
            firsts = np.arange(len(rows)) * (rows.shape[1] - 1)
            picks[dim] = np.add.outer(firsts, np.arange(start, stop)).ravel()
    return picks


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` consecutive positions from each `starts[i]`."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) + (starts - (ends - counts)).repeat(counts)
