"""Inputs with the source model's answers. An engine keeps them, to be checked again elsewhere."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .config import EngineConfig
from .dtypes import BF16, FP32, is_float


@dataclass
class Case:
    inputs: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]
    # For an output with a value for each token: which tokens are not padding.
    compared: dict[str, np.ndarray]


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


def write_cases(cases: Sequence[Case], config: EngineConfig, path: Path) -> None:
    arrays = {}
    for number, case in enumerate(cases):
        for group, names in _groups(config).items():
            for index, name in enumerate(names):
                if (values := getattr(case, group).get(name)) is not None:
                    wide = values.astype(FP32) if values.dtype == BF16 else values
                    arrays[f"{number}.{group}.{index}"] = wide
    np.savez(path, allow_pickle=False, **arrays)


def read_cases(config: EngineConfig, path: Path) -> list[Case]:
    with np.load(path, allow_pickle=False) as file:
        cases = [Case({}, {}, {}) for _ in config.check.sizes]
        for key, values in file.items():
            number, group, index = key.split(".")
            if group == "inputs":
                values = values.astype(config.inputs[int(index)].dtype)
            getattr(cases[int(number)], group)[_groups(config)[group][int(index)]] = values
    return cases


def _groups(config: EngineConfig) -> Mapping[str, list[str]]:
    inputs, outputs = ([info.name for info in infos] for infos in (config.inputs, config.outputs))
    return {"inputs": inputs, "expected": outputs, "compared": outputs}
