"""Moves tensors between the host and the GPU through pinned memory, without waiting."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..graph.conversions import array_from_tensor

# A smaller result is copied out of pinned memory, which callers should not hold by the thousand.
_PINNED_RESULT_BYTES = 2**22


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Contiguous, on `device`. The caller may reuse its own memory at once."""
    if tensor.is_cpu and device.type == "cuda":
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        return staged.to(device, non_blocking=True)
    return (tensor if tensor.device == device else tensor.to(device)).contiguous()


def deliver(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """The results, on the caller's device."""
    if all(tensor.device == device for tensor in tensors):
        return list(tensors)
    sources = {tensor.device for tensor in tensors if tensor.is_cuda}
    if device.type != "cpu" or not sources:
        return [tensor.to(device) for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    for source in sources:
        torch.cuda.current_stream(source).record_event().synchronize()
    return [copy if copy.nbytes > _PINNED_RESULT_BYTES else copy.clone() for copy in copies]


class HostCopy(NamedTuple):
    tensor: torch.Tensor
    array: np.ndarray
    # The index of the GPU that it came from, and an event of that GPU for the caller to use.
    source: int = -1
    event: torch.Event | None = None


Spare = dict[str, HostCopy]


def copy_to_host(tensor: torch.Tensor, spare: Spare, name: str) -> HostCopy:
    """Starts the copy. It takes `spare[name]` out, and reuses its memory if that fits."""
    if not tensor.is_cuda:
        tensor = tensor.cpu()
        return HostCopy(tensor, array_from_tensor(tensor))
    copy, source = spare.pop(name, None), tensor.get_device()
    if copy is None or copy.source != source or copy.tensor.shape != tensor.shape:
        with torch.inference_mode(False):
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        copy = HostCopy(pinned, array_from_tensor(pinned), source, torch.Event(tensor.device))
    copy.tensor.copy_(tensor, non_blocking=True)
    return copy
