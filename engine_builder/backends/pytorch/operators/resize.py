"""`Resize` in the forms that PyTorch's `interpolate` exports to, one axis at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ....graph.ir import Node
from ....graph.walk import is_constant, present
from .table import operator

_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def _is_unambiguous(node: Node) -> bool:
    """In other forms, runtimes differ on a tie or on where the last corner lies."""
    attributes = node.attrs
    coordinates = attributes.get("coordinate_transformation_mode", "half_pixel")
    if attributes.get("mode", "nearest") == "nearest":
        return (coordinates, attributes.get("nearest_mode")) == ("asymmetric", "floor")
    if coordinates != "align_corners" or present(node.inputs[3:]):
        return True
    return is_constant(scales := node.inputs[2]) and not (scales.values % 1).any()


@operator(
    "Resize",
    numbers=(1, 2, 3),
    floats_only=True,
    accepts=_is_unambiguous,
    choices={
        "mode": ["nearest", "linear"],
        "coordinate_transformation_mode": _COORDINATES,
        "antialias": [0],
        "keep_aspect_ratio_policy": ["stretch"],
    },
)
def _resize(
    x: Tensor,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "nearest",
    **unused: object,
) -> Tensor:
    for place, axis in enumerate(axes or range(x.dim())):
        old = x.shape[axis]
        if sizes:
            new, scale = sizes[place], np.float32(sizes[place]) / np.float32(max(old, 1))
        else:
            scale = np.float32((scales or ())[place])
            new = int(np.float32(old) * scale)
        if new == old and (scale == 1 or not old):
            continue
        sources = _sources(old, new, float(scale), coordinate_transformation_mode, x.device)
        result = x.index_select(axis, sources.long())
        if mode == "linear":
            shares = sources.frac().to(x.dtype).view(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
            result = result.lerp(x.index_select(axis, sources.ceil().long()), shares)
        x = result
    return x


def _sources(old: int, new: int, scale: float, coordinates: str, device: torch.device) -> Tensor:
    """Where each new sample lies among the old ones."""
    steps = torch.arange(new, dtype=torch.float32, device=device)
    # A GPU would multiply by a number's reciprocal, which can land just short of a sample.
    divisor = steps.new_full((), scale)
    if coordinates == "asymmetric":
        steps = steps / divisor
    elif coordinates == "align_corners":
        steps = steps * (old - 1) / max(new - 1, 1)
    elif coordinates == "half_pixel" or new > 1:
        steps = (steps + 0.5) / divisor - 0.5
    return steps.clamp(0, old - 1)
