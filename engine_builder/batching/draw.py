"""Draws valid inputs for a model, at sizes chosen to exercise its engine."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

import numpy as np

from ..format.config import EngineConfig, TensorInfo, ValueRule
from ..format.dims import shape_at, size_of
from ..format.dtypes import FP32, is_float
from ..format.layout import DIVIDERS, BatchLayout

Inputs = dict[str, np.ndarray]


def draw_inputs(
    config: EngineConfig, sizes: Mapping[str, int], padded: bool = True, positive: bool = False
) -> Inputs:
    """Floats are `positive` if asked, or if the check found that the model needs that."""
    positive = positive or config.check.positive_floats
    random = np.random.default_rng(list(sizes.values()))
    inputs = {
        info.name: _draw(info, config, sizes, random, padded, positive) for info in config.inputs
    }
    keyed = {rule.tensor for rule in config.value_rules if rule.kind == "feature_index"}
    for name in sorted(keyed & inputs.keys()):
        dtype, ends = inputs[name].dtype, _table_ends(name, config, inputs, sizes)
        inputs[name] = random.integers(0, np.minimum(ends, np.iinfo(dtype).max)).astype(dtype)
    return inputs


def _table_ends(
    name: str, config: EngineConfig, inputs: Inputs, sizes: Mapping[str, int]
) -> np.ndarray:
    """For each id of a keyed input, the rows of the smallest table that it indexes."""
    layout, ends = BatchLayout.of(config), []
    for rule in (rule for rule in config.value_rules if rule.tensor == name):
        tables = np.array(shape_at(rule.sizes, sizes))
        if rule.kind == "feature_index":
            divider = next(r for r in layout.dividers if r.tensor == rule.within)
            edges = layout.feature_edges(replace(divider, features=len(tables)), inputs)
            ends.append(tables.repeat(edges[:, -1] - edges[:, 0]))
        elif rule.kind == "index":
            ends.append(tables.min())
    return reduce(np.minimum, ends)


def _draw(
    info: TensorInfo,
    config: EngineConfig,
    sizes: Mapping[str, int],
    random: np.random.Generator,
    padded: bool,
    positive: bool,
) -> np.ndarray:
    shape = shape_at(info.shape or (), sizes)
    dtype, rules = np.dtype(info.dtype), [r for r in config.value_rules if r.tensor == info.name]
    tables = [shape_at(rule.sizes, sizes) for rule in rules if rule.kind == "index"]
    padding = config.padding if config.padding and config.padding.input == info.name else None
    right_padded = any(rule.kind == "right_padded" for rule in rules)
    if dividers := [rule for rule in rules if rule.kind in DIVIDERS]:
        # Starts may divide several inputs, and must lie within the shortest.
        divider = min(dividers, key=lambda rule: size_of(rule.sizes[0], sizes))
        values = _divider(divider, math.prod(shape), sizes, random, padded)
    elif any(rule.kind == "counts" for rule in rules):
        # Sequences of drawn offsets have at least one row, but for the third.
        fit = all(sizes[dim] >= shape[0] for dim in BatchLayout.of(config).rows)
        values = (np.arange(shape[0]) % 2 == 1) & fit
    elif tables:
        most = min(np.iinfo(dtype).max, np.iinfo(np.int64).max)
        end = np.minimum(np.min(tables, axis=0), most).squeeze()
        values = random.integers(0, end, shape)
        if padding:
            values = np.where(values == padding.value, (values + 1) % end, values)
            values = np.where(_kept(shape, padded, right_padded), values, padding.value)
    elif right_padded:
        values = _kept(shape, padded, right_padded)
        if padding and padding.value:
            values = np.where(values, padding.value + 1, padding.value)
    elif rules or (len(shape) == 2 and "mask" in info.name.lower()):
        values = _kept(shape, padded) != bool(padding and padding.value)
    elif is_float(dtype):
        # Below 1 too, which suits a probability.
        values = (
            random.uniform(0.1, 0.9, shape) if positive else random.standard_normal(shape, FP32)
        )
    else:
        low, end = {"bool": (0, 2), "uint8": (0, 256)}.get(info.dtype, (1, 4))
        values = random.integers(low, end, shape)
    if padding and not rules:
        values = np.where(_kept(shape, padded), values, padding.value)
    return np.asarray(values).astype(dtype)


def _divider(
    rule: ValueRule,
    entries: int,
    sizes: Mapping[str, int],
    random: np.random.Generator,
    uneven: bool,
) -> np.ndarray:
    sequences, rows = entries - (rule.kind == "offsets"), size_of(rule.sizes[0], sizes)
    offsets = _offsets(sequences, rows, random, uneven)
    if rule.longest is not None and np.diff(offsets).max() > rule.longest:
        offsets = np.arange(sequences + 1) * rows // sequences
    return np.diff(offsets) if rule.kind == "lengths" else offsets[:entries]


def _offsets(sequences: int, rows: int, random: np.random.Generator, uneven: bool) -> np.ndarray:
    weights = random.uniform(0.2, 1, sequences) if uneven else np.ones(sequences)
    weights[2:3] *= not uneven
    least = (weights > 0) * (rows >= sequences)
    ends = np.cumsum(least) + np.round(np.cumsum(weights) / weights.sum() * (rows - least.sum()))
    return np.append(0, ends)


def _kept(shape: tuple[int, ...], padded: bool, only_right: bool = False) -> np.ndarray:
    """Rows in turn: full, padded on the right, on the left, and with holes."""
    kept = np.ones(shape, bool)
    if padded and len(shape) == 2 and shape[1] > 1:
        length = shape[1]
        kept[1::4, length // 2 :] = False
        kept[2::4, : length // 3] = False
        kept[3::4, 1::3] = False
    return np.sort(kept)[:, ::-1] if only_right else kept


def example_inputs(config: EngineConfig, most_values: int) -> Inputs | None:
    """A small valid request, for documentation. None if it would have more than `most_values`."""
    entries, dims = BatchLayout.of(config).entries(3), config.limits.dims
    sizes = {d: min(max(span.min, entries.get(d, 3)), span.max) for d, span in dims.items()}
    shapes = (shape_at(info.shape or (), sizes) for info in config.inputs)
    fits = sum(map(math.prod, shapes)) <= most_values
    return draw_inputs(config, sizes, padded=False) if fits else None
