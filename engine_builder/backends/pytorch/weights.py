"""Constants as tensors on a device."""

import warnings

import numpy as np
import torch

from ...graph.conversions import tensor_on
from ...graph.walk import Tensor


def view_of(array: np.ndarray) -> torch.Tensor:
    """A tensor on the array's own memory, even if that is transposed or read-only."""
    if not array.flags.aligned or any(stride < 0 for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings():
        # No step writes to a constant.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return tensor_on(array)


class Weights:
    """Moves each constant once, however many nodes read it. Drop it after lowering."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._moved: dict[str, torch.Tensor] = {}

    def __call__(self, tensor: Tensor) -> torch.Tensor:
        """The constant on the device. A transposed one keeps its strides."""
        if tensor.name not in self._moved:
            self._moved[tensor.name] = view_of(tensor.values).to(self._device)
        return self._moved[tensor.name]

    def contiguous(self, tensor: Tensor) -> torch.Tensor:
        self._moved[tensor.name] = self(tensor).contiguous()
        return self._moved[tensor.name]
