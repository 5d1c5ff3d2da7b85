"""Fits each layer's codes to the values that it was seen to read."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from ..graph.conversions import view_of
from ..graph.quantized_weights import MIDDLE, Codes, encoded, fp8_scales, int8_scales
from .layers import Layer, by_input
from .reference import Activations

# A fixed scale leaves room for values this many times the samples' largest.
_HEADROOM = 2
# After a GELU few values are negative, so a low zero point makes the steps finer.
_ZERO_POINTS = (MIDDLE, 48, 16)
# In fewer rows, a column may be large by chance, and smoothing it spoils other inputs.
_FEWEST_ROWS = 8
# The weight's other columns lose as much precision, which shows on inputs unlike those seen.
_MOST_SMOOTHING = 8


def fix_scales(layers: Sequence[Layer], seen: dict[str, Activations]) -> None:
    """Where the samples show no range, a layer keeps a scale for each token."""
    for layer in layers:
        if 0 < (peak := seen[layer.name].peak) < math.inf:
            layer.input_scale = float(fp8_scales(torch.tensor(_HEADROOM * peak)))


def fit_int8(layers: Sequence[Layer], seen: dict[str, Activations], device: torch.device) -> None:
    """Neither choice clips anything, so inputs unlike those seen lose only some precision."""
    # Inputs that meet the same weights, as ALBERT's do, are smoothed alike and so share the codes.
    by_weights: defaultdict[frozenset[int], list[list[Layer]]] = defaultdict(list)
    for group in by_input(layers):
        by_weights[frozenset(id(layer.codes) for layer in group)].append(group)
    for groups in by_weights.values():
        inputs = [seen[group[0].name].rows for group in groups]
        widths, depths = zip(*(layer.matrix.shape for layer in groups[0]), strict=True)
        # The outliers of a feed-forward's hidden values differ by token, and smoothing them hurt.
        factors = _smoothing(np.concatenate(inputs)) if max(widths) >= depths[0] else None
        smoothed: dict[int, Codes] = {}
        for group, rows in zip(groups, inputs, strict=True):
            zero_point = _zero_point(view_of(rows if factors is None else rows * factors))
            for layer in group:
                layer.zero_point, layer.smoothing = zero_point, factors
                if factors is not None:
                    if (key := id(layer.codes)) not in smoothed:
                        smoothed[key] = encoded(layer.matrix, "int8", device)
                    layer.codes = smoothed[key]


def _zero_point(rows: torch.Tensor) -> int:
    return min(_ZERO_POINTS, key=lambda zero: float(int8_scales(rows, zero).log().sum()))


def _smoothing(rows: np.ndarray) -> np.ndarray | None:
    """Factors that shrink the columns that are large in every row, and would set its scale.

    The weight grows to match, and takes half of their excess, as in SmoothQuant.
    """
    if len(rows) < _FEWEST_ROWS:
        return None
    sizes = np.sqrt(np.square(rows, dtype=np.float64).mean(0))
    if not (np.isfinite(sizes).all() and (usual := np.median(sizes)) > 0):
        return None
    return (1 / np.sqrt(sizes / usual).clip(1, _MOST_SMOOTHING)).astype(np.float32)
