"""Takes a caller's tensors to the GPU and back, through pinned memory and without waiting."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import InputError
from ..format.config import TensorInfo
from ..graph.conversions import TORCH_FROM_NUMPY, array_from_tensor, tensor_from_array

# A smaller result is copied out of pinned memory, which callers should not hold by the thousand.
_PINNED_RESULT_BYTES = 2**22


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Contiguous, on `device`. The caller may reuse its own memory at once."""
    if tensor.is_cpu and device.type == "cuda":
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        return staged.to(device, non_blocking=True)
    return (tensor if tensor.device == device else tensor.to(device)).contiguous()


def stage(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy for `device` to read without waiting. PyTorch reuses its memory only after that."""
    dtype, pinned = TORCH_FROM_NUMPY[array.dtype], device.type == "cuda"
    staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    # PyTorch would wake its other threads for a large copy.
    staged.numpy()[...] = array
    return staged


def array_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return stage(array, device).to(device, non_blocking=True)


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


class InputTensors:
    def __init__(self, inputs: Sequence[TensorInfo]) -> None:
        self._inputs = {info.name: info for info in inputs}
        self._dtypes = {info.name: TORCH_FROM_NUMPY[np.dtype(info.dtype)] for info in inputs}

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The inputs in the model's order, sharing the caller's memory."""
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"the inputs are a {type(inputs).__name__} but must be a dict with {self._names()}"
            )
        if inputs.keys() != self._inputs.keys():
            unknown = [name for name in inputs if name not in self._inputs]
            missing = [name for name in self._inputs if name not in inputs]
            fault = f"{unknown[0]!r} is not an input" if unknown else f"{missing[0]!r} is missing"
            raise InputError(f"{fault}; the inputs are {self._names()}")
        return {name: self._tensor(info, inputs[name]) for name, info in self._inputs.items()}

    def _names(self) -> str:
        return ", ".join(map(repr, self._inputs))

    def _tensor(self, info: TensorInfo, value: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested or value.is_meta:
                raise InputError(f"{info.name!r} must be a dense tensor that holds its values")
            if value.dtype == self._dtypes[info.name]:
                return value.detach() if value.requires_grad else value
        elif not isinstance(value, np.ndarray | np.generic):
            raise InputError(
                f"{info.name!r} is a {type(value).__name__} but must be a NumPy array or a torch "
                f"tensor of {info.dtype}"
            )
        elif value.dtype == info.dtype:
            return tensor_from_array(np.asarray(value))
        found = str(value.dtype).removeprefix("torch.")
        raise InputError(f"{info.name!r} is {found} but must be {info.dtype}; convert it")
