"""Loads a saved TorchScript module, and calls it with arrays by name."""

import faulthandler
import gc
import logging
import os
import resource
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....plugins.compat import script_has_forward
from ...batching.draw import Inputs
from ...errors import BuildError, InvalidInputs
from ...exact_arithmetic import exact_arithmetic
from ...format.dtypes import FP32
from ...graph.conversions import TORCH_FROM_NUMPY, array_from_tensor, tensor_from_array
from ...options import BuildOptions
from ..samples import load_samples
from .libraries import provide_ops

_NUMBERS = {"int": np.int64, "float": np.float64, "bool": np.bool_}

logger = logging.getLogger("serrate")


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
            provide_ops(path, archive)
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
        self.path = path
        self._module: Any = load_module(path)
        self._parameters = self._module.forward.schema.arguments[1:]
        if options.samples is None:
            names = ", ".join(f"{parameter.name}=..." for parameter in self._parameters)
            raise BuildError(
                f"{str(path)!r} is TorchScript, which does not record its inputs' shapes; give "
                f"--samples FILE.npz, written with numpy.savez(path, {names})"
            )
        self.samples = self._ordered(load_samples(options.samples))
        self._convert_samples_if_needed()
        # The samples at other sizes, for the check.
        self.resized: list[Inputs] = []
        self.largest_weight = max((w.nbytes for w in self._module.state_dict().values()), default=0)
        self._answers: list[tuple[Inputs, dict[str, np.ndarray]]] = []

    def unload(self) -> None:
        """Keeps its answers for the check, and frees its weights. Other inputs load it again."""
        for inputs in (self.samples, *self.resized):
            with suppress(InvalidInputs):
                self._answers.append((inputs, self(inputs)))
        self._module = None
        gc.collect()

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
        if self._module is None:
            for known, answers in self._answers:
                if all(np.array_equal(inputs.get(name, ()), known[name]) for name in known):
                    return answers
            self._module = load_module(self.path)
        try:
            with exact_arithmetic(), torch.jit.optimized_execution(False):  # pyright: ignore
                result = self._module(*self.arguments(inputs).values())
        except (RuntimeError, ValueError, IndexError, torch.jit.Error) as error:
            raise InvalidInputs(cause_of(error)) from None
        found = _named(result, "output")
        return {name + "_out" * (name in inputs): array_from_tensor(t).copy() for name, t in found}

    def survives(self, inputs: Inputs) -> bool:
        """Whether it runs on inputs that may be invalid, on which another library's op may abort.

        So it runs in a fork, which needs no second copy of the weights.
        """
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            try:
                # A fork has none of OpenMP's threads, and its crash is not the user's to read.
                torch.set_num_threads(1)
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                self(inputs)
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    def _convert_samples_if_needed(self) -> None:
        """A module does not record its inputs' types, so those that it runs on are kept.

        Otherwise floats take the type of its weights, and integers become int64. NumPy's default
        is float64, and an .npz file cannot hold bf16.
        """
        held = {weight.dtype for weight in self._module.state_dict().values()}
        floats = [ours for ours, its in TORCH_FROM_NUMPY.items() if its in held and _is_float(ours)]
        given, tried = self.samples, {}
        tensors = {p.name for p in self._parameters if _kind(p) == "Tensor"} & given.keys()
        for floating, integer in product((None, *(floats or [FP32])), (None, np.dtype(np.int64))):
            types = {name: values.dtype for name, values in given.items()}
            for name in tensors:
                wanted = floating if _is_float(types[name]) else integer
                if wanted is not None and types[name] != np.bool_:
                    types[name] = wanted
            tried.setdefault(tuple(types.values()), types)
        for types in tried.values():
            # If none runs, the last is kept, as its error is the least likely to be about a type.
            self.samples = {name: given[name].astype(types[name], copy=False) for name in given}
            with suppress(InvalidInputs):
                if len(tried) > 1:
                    self(self.samples)
                return

    def _ordered(self, samples: Mapping[str, Any]) -> Inputs:
        known = [parameter.name for parameter in self._parameters]
        needed = [p.name for p in self._parameters if not p.has_default_value()]
        extra, unset = sorted(samples.keys() - set(known)), set(known) - samples.keys()
        # A misspelt name must not leave an argument at its default.
        if unset.intersection(needed) or any(_alike(*pair) for pair in product(extra, unset)):
            raise BuildError(
                f"the samples hold {sorted(samples)} but the module's forward takes {known}; "
                "name each array after its argument"
            )
        if extra:
            logger.warning("the samples %s are left out, as forward takes only %s", extra, known)
        return {p.name: _sample(p, samples[p.name]) for p in self._parameters if p.name in samples}


def _alike(key: str, argument: str) -> bool:
    key, argument = key.lower(), argument.lower()
    is_part = key in argument.split("_") or argument in key.split("_")
    return is_part or bool(get_close_matches(key, [argument], cutoff=0.7))


def _is_float(dtype: np.dtype) -> bool:
    return TORCH_FROM_NUMPY[dtype].is_floating_point


def _kind(parameter: Any) -> str:
    return str(parameter.type).removeprefix("Optional[").removesuffix("]")


def _sample(parameter: Any, value: Any) -> np.ndarray:
    kind = _kind(parameter)
    values = array_from_tensor(value.detach()) if torch.is_tensor(value) else np.asarray(value)
    if kind in _NUMBERS and not values.ndim and values.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            number = values.astype(_NUMBERS[kind])
        if kind == "float" or number == values:
            return number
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
