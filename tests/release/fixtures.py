"""Reads what `write_fixtures.py` wrote."""

from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

FORMATS = Path(__file__).parent / "formats"
FIRST = FORMATS / "a33959d"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# The least that docs/building.md allows an engine.
FLOORS = {"fp32": 5e-5, "fp16": 2e-3, "bf16": 1.6e-2}


def each_release(argument, *names):
    """Runs a test on these fixtures of every release."""
    paths = [path for name in names for path in sorted(FORMATS.glob(f"*/{name}"))]
    assert {path.name for path in paths} == set(names), "a fixture is missing"
    return pytest.mark.parametrize(argument, paths, ids=lambda p: f"{p.parent.name}-{p.name}")


def cases_of(fixture):
    """Each has `inputs`, `expected` and PyTorch's `own_error`, by tensor name."""
    cases = defaultdict(lambda: defaultdict(dict))
    with np.load(fixture.with_suffix(".npz")) as file:
        for key, values in file.items():
            number, group, name = key.split("/")
            cases[number][group][name] = values
    return [SimpleNamespace(**groups) for groups in cases.values()]


def relative_error(found, expected):
    return np.linalg.norm(np.subtract(found, expected, dtype=float)) / np.linalg.norm(expected)


def assert_answers(outputs, case, precision="fp32"):
    """`outputs` are arrays, in the model's order."""
    for found, (name, expected) in zip(outputs, case.expected.items(), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
        allowed = max(3 * case.own_error[name], FLOORS[precision]) * (expected.dtype.kind == "f")
        assert relative_error(found, expected) <= allowed, name
