"""Chooses the layers to quantize: those that lose little by it, and on a GPU run faster so."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..exact_arithmetic import exact_arithmetic
from ..format.dtypes import PRECISIONS
from ..graph.conversions import TORCH_FROM_NUMPY, view_of
from ..graph.plugin_nodes import op_of
from ..graph.quantized_weights import rounded_rows
from ..graph.walk import RESHAPES, origin, producer
from .layers import Layer, Left, by_input
from .reference import Activations

# FP8 changes the product of two normal matrices by 3.7%.
MOST_LOSS = 0.06
# The lead that FP8 needs to be worth its error.
_MARGIN = 1.05

logger = logging.getLogger("serrate")


def loss_of(layer: Layer, rows: np.ndarray, device: torch.device) -> float:
    """The matmul's relative error. Rows count alike, or a few large ones would hide it."""
    rows = rows if layer.smoothing is None else rows * layer.smoothing
    x, exact, rounded = (
        view_of(values).to(device, torch.float32)
        for values in (rows, layer.matrix, layer.codes.decoded())
    )
    with exact_arithmetic():
        wanted = x @ exact.T
        found = rounded_rows(x, layer.codes.kind, layer.input_scale, layer.zero_point) @ rounded.T
    errors, sizes = (found - wanted).norm(dim=1), wanted.norm(dim=1)
    errors = (errors / sizes)[sizes != 0]
    return float(errors.square().mean().sqrt()) if len(errors) else 0.0


def accurate_layers(
    layers: Sequence[Layer], seen: dict[str, Activations], device: torch.device, left: Left
) -> list[Layer]:
    kept = []
    for layer in layers:
        loss = loss_of(layer, seen[layer.name].rows, device)
        logger.debug("rounding changes the result of %r by %.1f%%", layer.name, 100 * loss)
        if loss <= MOST_LOSS:
            kept.append(layer)
        else:
            left[f"rounding changes the result by more than {MOST_LOSS:.0%}"].append(layer.name)
    return kept


def faster_layers(
    layers: Sequence[Layer],
    rows_of: Callable[[Layer], int],
    precision: str,
    device: torch.device,
    left: Left,
) -> list[Layer]:
    """Matmuls of one input run as one, and are timed so. Each shape is timed once.

    The choice is for all sizes: one by size would make an answer depend on its batch mates.
    """
    # Triton is needed on a GPU only.
    from ..backends.pytorch.linear.fp8_matmuls import speed_over_dense

    speeds, kept = {}, []
    for group in by_input(layers):
        widths, depths = zip(*(layer.codes.values.shape for layer in group), strict=True)
        maker = producer(origin(group[0].node.inputs[0], RESHAPES | {"Cast", "Transpose"}))
        # No row kernel comes between a plugin and the matmul, so the cast is one of its own.
        key = (rows_of(group[0]), depths[0], sum(widths), maker is None or bool(op_of(maker)))
        if key not in speeds:
            speeds[key] = speed_over_dense(*key, TORCH_FROM_NUMPY[PRECISIONS[precision]], device)
        if speeds[key] >= _MARGIN:
            kept += group
        else:
            reason = f"FP8 runs at {speeds[key]:.2f} times the speed at {key[0]:,} rows"
            left[reason] += [layer.name for layer in group]
    return kept
