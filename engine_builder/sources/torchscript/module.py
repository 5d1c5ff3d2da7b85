"""Loads a saved TorchScript module, and calls it with arrays by name."""

import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....plugins.compat import script_has_forward
from ...batching.draw import Inputs
from ...errors import BuildError, InvalidInputs
from ...exact_arithmetic import exact_arithmetic
from ...format.dtypes import BF16, FP32
from ...graph.conversions import TORCH_FROM_NUMPY, array_from_tensor, tensor_from_array
from ...options import BuildOptions
from ..samples import load_samples

_NUMBERS = {"int": np.int64, "float": np.float64, "bool": np.bool_}


def is_torch_file(path: Path) -> bool:
    """Whether it begins as a zip archive does, which no ONNX file can."""
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"PK\x03\x04"
    except OSError:
        return False


def cause_of(error: BaseException) -> str:
    """TorchScript puts its own traceback first, and the cause last."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1 if "TorchScript interpreter" in lines[0] else 0][:400]


def load_module(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        raise BuildError(f"{str(path)!r} is cut short or damaged; copy it again") from None
    if not scripted:
        raise BuildError(
            f"{str(path)!r} is an archive, such as a checkpoint, but no TorchScript module; "
            "save the model with torch.jit.save, or export it with torch.onnx.export"
        )
    if not all(hasattr(torch.jit, name) for name in ("script", "load")):
        raise BuildError(
            f"{str(path)!r} is TorchScript, which torch {torch.__version__} does not have; build "
            "it after `pip install torch==2.13.0`, and the engine then runs on any torch"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            module = torch.jit.load(str(path), map_location="cpu").eval()
    except (RuntimeError, ValueError) as error:
        raise BuildError(f"cannot load {str(path)!r}: {cause_of(error)}") from None
    if not script_has_forward(module):
        raise BuildError(f"{str(path)!r} has no forward method; save a module that has one")
    return module


class SavedModule:
    def __init__(self, path: Path, options: BuildOptions) -> None:
        self.path, self._module = path, load_module(path)
        self._parameters = self._module.forward.schema.arguments[1:]
        if options.samples is None:
            names = ", ".join(f"{parameter.name}=..." for parameter in self._parameters)
            raise BuildError(
                f"{str(path)!r} is TorchScript, which does not record its inputs' shapes; give "
                f"--samples FILE.npz, written with numpy.savez(path, {names})"
            )
        self.samples = self._ordered(load_samples(options.samples))
        if any(weight.dtype == torch.bfloat16 for weight in self._module.parameters()):
            self._narrow_samples_if_needed()
        # The samples at other sizes, for the check.
        self.resized: list[Inputs] = []

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        """Copies, as an in-place op may write to them."""

        def argument(parameter: Any) -> Any:
            if (values := inputs.get(parameter.name)) is None:
                return parameter.default_value
            return (
                values.item() if _kind(parameter) in _NUMBERS else tensor_from_array(values.copy())
            )

        return {parameter.name: argument(parameter) for parameter in self._parameters}

    def __call__(self, inputs: Inputs) -> dict[str, np.ndarray]:
        try:
            with exact_arithmetic(), torch.jit.optimized_execution(False):  # pyright: ignore
                result = self._module(*self.arguments(inputs).values())
        except (RuntimeError, ValueError, IndexError, torch.jit.Error) as error:
            raise InvalidInputs(cause_of(error)) from None
        found = _named(result, "output")
        return {name + "_out" * (name in inputs): array_from_tensor(t).copy() for name, t in found}

    def _narrow_samples_if_needed(self) -> None:
        """An .npz file cannot hold bf16, so such an input is given as fp32."""
        try:
            self(self.samples)
        except InvalidInputs:
            wide = {name: values for name, values in self.samples.items() if values.dtype == FP32}
            self.samples |= {name: values.astype(BF16) for name, values in wide.items()}

    def _ordered(self, samples: Mapping[str, Any]) -> Inputs:
        known = [parameter.name for parameter in self._parameters]
        needed = [p.name for p in self._parameters if not p.has_default_value()]
        if set(needed) - samples.keys() or samples.keys() - set(known):
            raise BuildError(
                f"the samples hold {sorted(samples)} but the module's forward takes {known}; "
                "name each array after its argument"
            )
        return {p.name: _sample(p, samples[p.name]) for p in self._parameters if p.name in samples}


def _kind(parameter: Any) -> str:
    return str(parameter.type).removeprefix("Optional[").removesuffix("]")


def _sample(parameter: Any, value: Any) -> np.ndarray:
    kind = _kind(parameter)
    values = array_from_tensor(value.detach()) if torch.is_tensor(value) else np.asarray(value)
    if kind in _NUMBERS and not values.ndim and np.can_cast(values.dtype, _NUMBERS[kind]):
        return values.astype(_NUMBERS[kind])
    if kind != "Tensor" or values.dtype not in TORCH_FROM_NUMPY:
        raise BuildError(
            f"argument {parameter.name!r} is a {parameter.type} and its sample is {values.dtype} "
            f"{list(values.shape)}; an engine takes tensors and single numbers, so match the "
            "sample to it or wrap the module"
        )
    return values


def _named(result: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The result's tensors, in the order that the exporter gives them."""
    if isinstance(result, torch.Tensor):
        yield name, result.detach()
    elif isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, item in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from _named(item, str(key) if name == "output" else f"{name}_{key}")
    elif isinstance(result, tuple | list):
        for index, item in enumerate(result):
            yield from _named(item, f"{name}_{index}")
    else:
        raise BuildError(
            f"the module returns {result!r} as its {name}, but an engine gives only tensors and "
            "never writes to its inputs; return the tensor"
        )
