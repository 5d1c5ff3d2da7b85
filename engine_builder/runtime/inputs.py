"""Takes a caller's arrays or tensors as an engine's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..format.config import TensorInfo
from ..graph.conversions import TORCH_FROM_NUMPY, tensor_from_array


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
