"""Inputs with the source model's answers. An engine keeps them, to be checked again elsewhere."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .config import EngineConfig
from .dims import shape_at
from .dtypes import BF16, FP32, is_float

# A prime, so that the rows of an input that repeats at this period all differ.
_PERIOD = 32749
_KEPT_VALUES, _KEPT_LOGITS = 2**15, 512
_LONG = "long"


@dataclass
class Case:
    inputs: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]
    # For an output with a value for each token: which tokens are not padding.
    compared: dict[str, np.ndarray]


@dataclass
class LongCase(Case):
    """It is stored in little space: its floats repeat, and it has only some of each answer."""

    # Of the whole outputs.
    shapes: dict[str, np.ndarray]

    def kept_of(self, name: str, found: np.ndarray) -> np.ndarray:
        """The values that `expected` has. An output of another shape gets yet another."""
        fits = list(found.shape) == self.shapes[name].tolist()
        return _spread(found, len(self.expected[name])) if fits else found.reshape(1, -1)


def repeated(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Floats of this shape that repeat the first of `values`. Whole numbers stay as they are."""
    return np.resize(values.flat[:_PERIOD], shape) if is_float(values.dtype) else values


def thinned(case: Case) -> LongCase:
    count = max(_KEPT_VALUES // len(case.expected), _KEPT_VALUES // 8)
    long = LongCase(case.inputs, {}, {}, {})
    for name, values in case.expected.items():
        long.shapes[name] = np.array(values.shape, np.int64)
        long.expected[name] = _spread(values, count)
        if (kept := case.compared.get(name)) is not None:
            kept = np.expand_dims(kept, tuple(range(kept.ndim, values.ndim)))
            long.compared[name] = _spread(np.broadcast_to(kept, values.shape), count)
    return long


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    """One value from each of `count` equal stretches, at a place that moves over the columns."""
    if values.size <= count:
        return values.flatten()
    edges = np.arange(count + 1) * values.size // count
    return values.flat[edges[:-1] + np.arange(count) * _PERIOD % np.diff(edges)]


def checked_tokens(vocab_size: int) -> np.ndarray:
    """The tokens whose logits are stored for an engine that generates."""
    return np.linspace(0, vocab_size - 1, min(vocab_size, _KEPT_LOGITS), dtype=np.int64)


def output_scales(cases: Sequence[Case]) -> dict[str, float]:
    """The least that errors are measured against, so that a tiny case near zero is not noise."""
    scales = {}
    for name in cases[0].expected:
        values = np.concatenate([_compared(c, name, c.expected[name]).ravel() for c in cases])
        scales[name] = _rms(values[np.isfinite(values)]) / 2
    return scales


def error_of(case: Case, name: str, found: np.ndarray, scale: float) -> float:
    """Relative L2 error, or for whole numbers the share that differs. Infinite for NaN."""
    expected = case.expected[name]
    if found.shape != expected.shape:
        return math.inf
    if not is_float(expected.dtype):
        differs = _compared(case, name, found != expected)
        return float(differs.mean()) if differs.size else 0.0
    if not np.isfinite(found.astype(np.float64))[np.isfinite(expected)].all():
        return math.inf
    expected, found = _compared(case, name, expected), _compared(case, name, found)
    finite = np.isfinite(expected)
    if (expected != found)[~finite].any():
        return math.inf
    gap = _rms(found[finite] - expected[finite])
    return gap and gap / max(_rms(expected[finite]), scale, 1e-30)


def worst_errors(
    cases: Sequence[Case], found: Sequence[Mapping[str, np.ndarray]]
) -> dict[str, float]:
    """For each output, the largest error of `found`, which has the results for each case."""
    pairs = list(zip(cases, found, strict=True))
    return {
        name: max(error_of(case, name, results[name], scale) for case, results in pairs)
        for name, scale in output_scales(cases).items()
    }


def _compared(case: Case, name: str, values: np.ndarray) -> np.ndarray:
    values = values[case.compared[name]] if name in case.compared else values
    return np.atleast_1d(values).astype(np.float64)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0


def write_cases(
    cases: Sequence[Case], config: EngineConfig, path: Path, long: LongCase | None = None
) -> None:
    arrays = {}
    for label, case in (*enumerate(cases), (_LONG, long)):
        for group, names in _groups(config).items():
            for index, name in enumerate(names):
                if (values := getattr(case, group, {}).get(name)) is None:
                    continue
                if case is long and group == "inputs":
                    values = repeated(values, [min(values.size, _PERIOD)])
                wide = values.astype(FP32) if values.dtype == BF16 else values
                arrays[f"{label}.{group}.{index}"] = wide
    np.savez(path, allow_pickle=False, **arrays)


def read_cases(config: EngineConfig, path: Path) -> list[Case]:
    cases = {str(number): Case({}, {}, {}) for number in range(len(config.check.sizes))}
    _fill(cases, config, path)
    return list(cases.values())


def read_long_case(config: EngineConfig, path: Path) -> LongCase | None:
    if (record := config.check.long) is None or not record.errors:
        return None
    case = LongCase({}, {}, {}, {})
    _fill({_LONG: case}, config, path)
    for info in config.inputs:
        shape = shape_at(info.shape or (), record.sizes)
        case.inputs[info.name] = repeated(case.inputs[info.name], shape)
    return case


def _fill(cases: Mapping[str, Case], config: EngineConfig, path: Path) -> None:
    with np.load(path, allow_pickle=False) as file:
        for key in file:
            label, group, index = key.split(".")
            if label in cases:
                values = file[key]
                if group == "inputs":
                    values = values.astype(config.inputs[int(index)].dtype)
                getattr(cases[label], group)[_groups(config)[group][int(index)]] = values


def _groups(config: EngineConfig) -> Mapping[str, list[str]]:
    inputs, outputs = ([info.name for info in infos] for infos in (config.inputs, config.outputs))
    return {"inputs": inputs, "expected": outputs, "compared": outputs, "shapes": outputs}
