"""Fits each layer's codes to the values that it was seen to read."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..graph.conversions import view_of
from ..graph.quantized_weights import MIDDLE, encoded, fp8_scales, int8_scales
from .layers import Layer, by_input
from .reference import Activations

# A fixed scale leaves room for values this many times the samples' largest.
_HEADROOM = 2
# After a GELU few values are negative, so a low zero point makes the steps finer.
_ZERO_POINTS = (MIDDLE, 48, 16)


def fix_scales(layers: Sequence[Layer], seen: dict[str, Activations]) -> None:
    """Where the samples show no range, a layer keeps a scale for each token."""
    for layer in layers:
        if 0 < (peak := seen[layer.name].peak) < math.inf:
            layer.input_scale = float(fp8_scales(torch.tensor(_HEADROOM * peak)))


def fit_int8(layers: Sequence[Layer], seen: dict[str, Activations], device: torch.device) -> None:
    """Neither choice clips anything, so inputs unlike those seen lose only some precision."""
    for group in by_input(layers):
        rows = seen[group[0].name].rows
        widths, depths = zip(*(layer.matrix.shape for layer in group), strict=True)
        # The outliers of a feed-forward's hidden values differ by token, and smoothing them hurt.
        factors = _smoothing(rows) if max(widths) >= depths[0] else None
        x = view_of(rows if factors is None else rows * factors)
        zero_point = min(_ZERO_POINTS, key=lambda zero: float(int8_scales(x, zero).log().sum()))
        for layer in group:
            layer.zero_point, layer.smoothing = zero_point, factors
            if factors is not None:
                layer.codes = encoded(layer.matrix, "int8", device)


def _smoothing(rows: np.ndarray) -> np.ndarray | None:
    """Factors that shrink the columns that are large in every row, and would set its scale.

    The weight grows to match, and takes half of their excess, as in SmoothQuant.
    """
    sizes = np.sqrt(np.square(rows, dtype=np.float64).mean(0)) if len(rows) else np.zeros(1)
    if not (np.isfinite(sizes).all() and (usual := np.median(sizes)) > 0):
        return None
    return (np.maximum(sizes / usual, 1) ** -0.5).astype(np.float32)
