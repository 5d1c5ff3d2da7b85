"""Checks the names, types and shapes of a run's inputs against the engine's limits."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..format.config import EngineConfig, Limits, TensorInfo, ValueRule
from ..graph.conversions import TORCH_FROM_NUMPY, tensor_from_array
from ..runtime.cuda_graphs.row_buckets import row_dims
from ..runtime.value_checks import ValueChecks


class InputRules:
    def __init__(self, config: EngineConfig) -> None:
        self._limits = config.limits
        # Dimensions that may be 0, as when every sequence of a jagged input is empty.
        self._emptiable = row_dims(config) if config.rows_are_independent else set()
        self._inputs = {info.name: info for info in config.inputs}
        self._dtypes = {info.name: TORCH_FROM_NUMPY[np.dtype(info.dtype)] for info in config.inputs}

    def tensors(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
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

    def sizes(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
        """The size of each dynamic dimension."""
        sizes: dict[str, int] = {}
        for name, tensor in tensors.items():
            wanted, shape = self._inputs[name].shape or [], tensor.shape
            if len(shape) != len(wanted):
                raise _wrong_shape(name, tensor, wanted)
            for axis, dim in enumerate(wanted):
                size = shape[axis]
                if not isinstance(dim, str):
                    if dim != size:
                        raise _wrong_shape(name, tensor, wanted)
                elif dim not in sizes:
                    sizes[dim] = size
                    self._check_range(name, tensor, dim, size)
                elif sizes[dim] != size:
                    first = next(i.name for i in self._inputs.values() if dim in (i.shape or ()))
                    raise InputError(
                        f"{name!r} has shape {list(tensor.shape)}, so {dim} is {size}, but it is "
                        f"{sizes[dim]} in {first!r}; give them the same size"
                    )
        if not self._limits.counts_packed_tokens:
            for pair in self._limits.token_dims:
                batch, length = (sizes[dim] if isinstance(dim, str) else dim for dim in pair)
                check_token_count(self._limits, batch * length, f"{batch} x {length}")
        return sizes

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

    def _check_range(self, name: str, tensor: torch.Tensor, dim: str, size: int) -> None:
        span = self._limits.dims[dim]
        if span.min <= size <= span.max or (size == 0 and span.min == 1 and dim in self._emptiable):
            return
        remedy = "send less, or build the engine with a larger limit"
        if size < span.min:
            remedy = "send more" + (", or build with smaller --min-shapes" if size else "")
        elif span.capped_by:
            remedy = f"{span.capped_by} ends there, so shorten the input"
        raise InputError(
            f"{name!r} has shape {list(tensor.shape)}, so {dim} is {size}, but this engine takes "
            f"{span.min} to {span.max}; {remedy}"
        )


def _wrong_shape(name: str, tensor: torch.Tensor, wanted: list) -> InputError:
    return InputError(
        f"{name!r} has shape {list(tensor.shape)} but must be [{', '.join(map(str, wanted))}]"
    )


def check_token_count(limits: Limits, tokens: int, counted_as: str) -> None:
    if limits.max_num_tokens is not None and tokens > limits.max_num_tokens:
        raise InputError(
            f"the batch has {tokens} tokens ({counted_as}) but this engine takes at most "
            f"{limits.max_num_tokens}; split the batch, or build with a larger --max-num-tokens"
        )


_Test = Callable[[np.ndarray, Mapping[str, int]], bool]


class Screen:
    """For arrays that have the model's names and types. Its methods raise `InputError`."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._inputs = config, InputRules(config)
        dtypes = {info.name: np.dtype(info.dtype) for info in config.inputs}
        # A rule on a tensor that the model computes is left to the run.
        self._rules = [
            rule
            for rule in config.value_rules
            if rule.tensor in dtypes and (not rule.within or rule.within in dtypes)
        ]
        # Valid lengths are valid counts.
        lengths = {rule.tensor for rule in self._rules if rule.kind == "lengths"}
        self._tests = [
            (rule.tensor, _quick_test(rule, dtypes[rule.tensor]))
            for rule in self._rules
            if rule.kind != "counts" or rule.within or rule.tensor not in lengths
        ]

    def sizes(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        return self._inputs.sizes(inputs)

    def sizes_of_any_batch(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        """With no limit on first axes or on tokens."""
        dims = dict(self._config.limits.dims)
        for info in self._config.inputs:
            if info.shape and isinstance(dim := info.shape[0], str):
                dims[dim] = replace(dims[dim], max=max(dims[dim].max, len(inputs[info.name])))
        limits = replace(self._config.limits, dims=dims, max_num_tokens=None)
        return InputRules(replace(self._config, limits=limits)).sizes(inputs)

    def check_values(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> None:
        for name, test in self._tests:
            if not test(inputs[name], sizes):
                checks = ValueChecks(self._rules, sizes)
                checks.start({name: tensor_from_array(array) for name, array in inputs.items()})
                checks.finish()
                return


def _quick_test(rule: ValueRule, dtype: np.dtype) -> _Test:
    """True only of values that obey the rule. The engine's own, slower checks judge the rest."""
    bounds = [2] if rule.kind == "mask" else rule.sizes
    if dtype.kind == "b" and rule.kind == "mask":
        return lambda values, sizes: True
    if dtype.kind not in "iu" or rule.within or len(bounds) > 1:
        return lambda values, sizes: False
    if rule.kind == "counts":
        return lambda values, sizes: _is_short(values) and min(values.tolist()) >= 0
    bound, ceiling = next(iter(bounds), ""), np.iinfo(dtype).max + 1
    unsigned, indexes = np.dtype(f"u{dtype.itemsize}"), rule.kind in ("index", "mask")

    def test(values: np.ndarray, sizes: Mapping[str, int]) -> bool:
        if (end := bound if isinstance(bound, int) else sizes.get(bound)) is None:
            return False
        if indexes:
            # Read without a sign, a negative value is large. `max` takes longer to set up.
            read = values.view(unsigned)
            return not read.size or read.item(read.argmax()) < min(end, ceiling)
        if not _is_short(values):
            return False
        items = values.tolist()
        if rule.kind == "lengths":
            return min(items) >= 0 and sum(items) == end
        return items[0] == 0 and items[-1] == end and items == sorted(items)

    return test


def _is_short(values: np.ndarray) -> bool:
    """Short enough that a list is quicker than NumPy."""
    return values.ndim == 1 and 0 < len(values) <= 256
