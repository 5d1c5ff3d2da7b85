"""Draws valid inputs for a model, at sizes chosen to exercise its engine."""

import math
from collections.abc import Mapping
from os import PathLike
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ...plugins.launcher import cdiv
from ..config import EngineConfig, TensorInfo
from ..errors import BuildError, InputError
from ..graph.dims import parse_dim, size_of
from ..graph.dtypes import BF16, FP32, array_from_tensor, is_float
from ..runtime.inputs import InputRules
from ..runtime.rows import row_dims, sequence_dims
from ..runtime.spans import NOT_WORTH_TRIMMING
from ..runtime.values import ValueChecks

Inputs = dict[str, np.ndarray]
_CPU_SEQUENCE_ROWS = 1024


def small_sizes(config: EngineConfig, max_distance: int) -> list[dict[str, int]]:
    """The smallest; padded; padded enough to be trimmed; past `max_distance` and a bucket."""
    long = max(NOT_WORTH_TRIMMING + 1, min(max_distance + 3, 2049))
    wanted = [(1, 1), (3, 13), (5, 67), (1, long)]
    return _distinct([_sizes(config, batch, length) for batch, length in wanted])


def largest_sizes(config: EngineConfig, on_gpu: bool) -> list[dict[str, int]]:
    """Each dimension at its limit: on a GPU with the others as large as the engine allows."""
    dims, found, counting = config.limits.dims, [], sequence_dims(config)
    for name, span in dims.items():
        sizes = _sizes(config, 2**31, 2**31) if on_gpu else _sizes(config, 1, 13)
        if name in counting and not on_gpu:
            # Jagged inputs must agree on the number of sequences.
            sizes = _sizes(config, span.max - counting[name], 1)
        elif name in row_dims(config) and not on_gpu:
            # Attention over one sequence of all the rows would take a CPU hours.
            most = [dims[dim].max - extra for dim, extra in counting.items()]
            sizes = _sizes(config, min([cdiv(span.max, _CPU_SEQUENCE_ROWS), *most]), 1)
        found.append(_within_budget(config, sizes | {name: span.max}, name))
    return _distinct(found)


def usual_sizes(config: EngineConfig) -> dict[str, int]:
    return _within_budget(config, {name: s.opt for name, s in config.limits.dims.items()}, None)


def tied_sizes(config: EngineConfig, sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, with the dimensions that were equal in every case of the check equal again.

    A file that leaves its dimensions unnamed does not say which of them must agree.
    """
    dims, tied = config.limits.dims, {}
    for name in sizes:
        peers = [other for other in sizes if all(s[other] == s[name] for s in config.check.sizes)]
        tied[name] = min(max(sizes[other] for other in peers), *(dims[p].max for p in peers))
    return _within_budget(config, tied, None)


def _sizes(config: EngineConfig, batch: int, length: int) -> dict[str, int]:
    dims, shapes = config.limits.dims, {info.name: info.shape or [] for info in config.inputs}
    wanted: dict[Any, int] = {name: span.opt for name, span in dims.items()}
    wanted |= {shape[0]: batch for shape in shapes.values() if shape}
    wanted |= {pair[1]: length for pair in config.limits.token_dims}
    for rule in config.value_rules:
        if rule.kind == "offsets" and rule.tensor in shapes:
            wanted[shapes[rule.tensor][0]] = batch + 1
    # Each jagged input gets its own number of rows, so that a mix-up shows.
    wanted |= {dim: batch * length + rank for rank, dim in enumerate(sorted(row_dims(config)))}
    sizes = {name: max(span.min, min(wanted[name], span.max)) for name, span in dims.items()}
    return _within_budget(config, sizes, None)


def _within_budget(
    config: EngineConfig, sizes: dict[str, int], fixed: str | None
) -> dict[str, int]:
    limits = config.limits
    for pair in limits.token_dims:
        for dim, other in (pair, pair[::-1]):
            if isinstance(dim, str) and dim != fixed and limits.max_num_tokens:
                most = limits.max_num_tokens // size_of(parse_dim(other), sizes)
                sizes[dim] = max(limits.dims[dim].min, min(sizes[dim], most))
    return sizes


def _distinct(sizes: list[dict[str, int]]) -> list[dict[str, int]]:
    return [entry for index, entry in enumerate(sizes) if entry not in sizes[:index]]


def sizes_of(inputs: Inputs, config: EngineConfig) -> dict[str, int]:
    return {
        dim: size
        for info in config.inputs
        for dim, size in zip(info.shape or (), inputs[info.name].shape, strict=True)
        if isinstance(dim, str)
    }


def draw_inputs(config: EngineConfig, sizes: Mapping[str, int], padded: bool = True) -> Inputs:
    random = np.random.default_rng(list(sizes.values()))
    return {info.name: _draw(info, config, sizes, random, padded) for info in config.inputs}


def _draw(
    info: TensorInfo,
    config: EngineConfig,
    sizes: Mapping[str, int],
    random: np.random.Generator,
    padded: bool,
) -> np.ndarray:
    shape = [size_of(parse_dim(dim), sizes) for dim in info.shape or ()]
    dtype, rules = np.dtype(info.dtype), [r for r in config.value_rules if r.tensor == info.name]
    bounds = {
        kind: [[size_of(parse_dim(n), sizes) for n in r.sizes] for r in rules if r.kind == kind]
        for kind in ("index", "offsets", "lengths")
    }
    padding = config.padding if config.padding and config.padding.input == info.name else None
    if bounds["offsets"]:
        values = _offsets(math.prod(shape) - 1, bounds["offsets"][0][0], random, padded)
    elif bounds["lengths"]:
        values = np.diff(_offsets(math.prod(shape), bounds["lengths"][0][0], random, padded))
    elif any(rule.kind == "counts" for rule in rules):
        # Sequences of drawn offsets have at least one row, but for the third.
        fit = all(sizes[dim] >= shape[0] for dim in row_dims(config))
        values = (np.arange(shape[0]) % 2 == 1) & fit
    elif bounds["index"]:
        most = min(np.iinfo(dtype).max, np.iinfo(np.int64).max)
        end = np.minimum(np.min(bounds["index"], axis=0), most).squeeze()
        values = random.integers(0, end, shape)
        if padding:
            values = np.where(values == padding.value, (values + 1) % end, values)
            values = np.where(_kept(shape, padded), values, padding.value)
    elif rules or (len(shape) == 2 and "mask" in info.name.lower()):
        values = _kept(shape, padded) != bool(padding and padding.value)
    elif is_float(dtype):
        values = random.standard_normal(shape, FP32)
    else:
        low, end = {"bool": (0, 2), "uint8": (0, 256)}.get(info.dtype, (1, 4))
        values = random.integers(low, end, shape)
    return np.asarray(values).astype(dtype)


def _offsets(sequences: int, rows: int, random: np.random.Generator, uneven: bool) -> np.ndarray:
    weights = random.uniform(0.2, 1, sequences) if uneven else np.ones(sequences)
    weights[2:3] *= not uneven
    least = (weights > 0) * (rows >= sequences)
    ends = np.cumsum(least) + np.round(np.cumsum(weights) / weights.sum() * (rows - least.sum()))
    return np.append(0, ends)


def _kept(shape: list[int], padded: bool) -> np.ndarray:
    """Rows in turn: full, padded on the right, on the left, and with holes."""
    kept = np.ones(shape, bool)
    if padded and len(shape) == 2 and shape[1] > 1:
        length = shape[1]
        kept[1::4, length // 2 :] = False
        kept[2::4, : length // 3] = False
        kept[3::4, 1::3] = False
    return kept


def load_samples(samples: str | PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(samples, Mapping):
        try:
            with np.load(samples, allow_pickle=False) as file:
                samples = dict(file)
        except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
            raise BuildError(
                f"cannot read the samples {str(samples)!r} ({error}); write them with "
                "numpy.savez(path, input_name=array)"
            ) from None
    return dict(samples)


def read_samples(samples: str | PathLike[str] | Mapping[str, Any], config: EngineConfig) -> Inputs:
    """The user's example inputs, checked as a run's are."""
    given = load_samples(samples)
    for info in config.inputs:
        # An .npz file cannot hold bf16.
        if info.dtype == BF16.name and getattr(given.get(info.name), "dtype", None) == FP32:
            given[info.name] = given[info.name].astype(BF16)
    rules = InputRules(config)
    try:
        tensors = {name: tensor.cpu() for name, tensor in rules.tensors(given).items()}
        ValueChecks(config.value_rules, rules.sizes(tensors)).start(tensors)
    except InputError as error:
        raise BuildError(f"the samples are not valid inputs: {error}") from None
    return {name: array_from_tensor(tensor) for name, tensor in tensors.items()}
