"""Constants as tensors on a device."""

import torch

from ...graph.conversions import view_of
from ...graph.ir import Tensor
from ..host_tables import HostTable


class Weights:
    """Moves each constant once, however many nodes read it. Drop it after lowering."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._moved: dict[str, torch.Tensor] = {}

    def __call__(self, tensor: Tensor) -> torch.Tensor:
        """The constant on the device. A transposed one keeps its strides."""
        if tensor.name not in self._moved:
            self._moved[tensor.name] = (
                tensor.seen_from(self._device)
                if isinstance(tensor, HostTable)
                else view_of(tensor.values).to(self._device)
            )
        return self._moved[tensor.name]

    def contiguous(self, tensor: Tensor) -> torch.Tensor:
        self._moved[tensor.name] = self(tensor).contiguous()
        return self._moved[tensor.name]
