"""ONNX's published node cases, each built into an engine and run.

`PYTHONPATH=tests python -m support.graphs.node_cases` runs them all on the torch backend and prints
the table of docs/models.md. It fails if an answer is wrong, or a case of a claimed operator does
not pass. Arguments choose cases by the beginnings of their names.
"""

import sys
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.backend.test.case.node import collect_testcases
from packaging.version import Version

from serrate.engine_builder import SerrateError, build_engine, load_engine
from serrate.engine_builder.backends.pytorch.operators.table import OPERATORS
from serrate.engine_builder.format.dtypes import NARROW
from serrate.engine_builder.graph.conversions import TORCH_FROM_NUMPY

# Each has published cases that are refused, or that cannot be compared.
PARTLY_SUPPORTED = {"Cast", "CastLike", "Dropout", "Equal", "Identity"}
CLAIMED = OPERATORS.keys() - PARTLY_SUPPORTED
ROWS = {
    "passed": "Right",
    "passed with a fallback": "Right, with a node in ONNX Runtime",
    "random": "Random, so only run",
    "type": "Refused: the type of an input or output",
    "opset": "Refused: an old opset that onnx cannot convert",
    "refused": "Refused: an operator that nothing here runs in that form, or no inputs",
    "FAILED": "Wrong, or an unexpected error",
}
# onnx 1.24 changed its published answer, and the backend gives the new one.
CHANGED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Their published answers come from NumPy's generator.
RANDOM = ("test_bernoulli", "test_training_dropout")
# Their answers are zero, or nearly, where the sum of larger terms is rounded.
NOISE = {"test_dft": 5e-4, "test_stft": 5e-4, "test_logsoftmax_small_log_probability_float16": 1e-4}


@cache
def published():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    older = Version(onnx.__version__) < Version("1.24")
    return [case for case in cases if not (older and case.name == CHANGED)]


def operator_of(case):
    """None for a case of several nodes, such as an operator's definition spelled out."""
    first, *rest = case.model.graph.node
    return None if rest or first.domain else first.op_type


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def assert_published(got, wanted, case):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(got, wanted, case.name)
        return
    # The published tolerance is below one rounding of a narrow type.
    step = 2 * torch.finfo(TORCH_FROM_NUMPY[wanted.dtype]).eps if wanted.dtype in NARROW else 0
    noise = next((size for start, size in NOISE.items() if case.name.startswith(start)), 1e-6)
    np.testing.assert_allclose(
        got.astype(float), wanted.astype(float), max(case.rtol, step), noise, True, case.name
    )


def engine_outcome(case, folder):
    """With no check, which would turn a wrong answer into a refusal. Raises if one is wrong."""
    onnx.save(case.model, folder / "case.onnx")
    names = [value.name for value in case.model.graph.input]
    try:
        engine = load_engine(build_engine(folder / "case.onnx", backend="torch", no_check=True))
        results = [
            engine.run(dict(zip(names, map(as_array, inputs), strict=True)))
            for inputs, _ in case.data_sets
        ]
    except SerrateError as error:
        return "refused", str(error)
    if case.name.startswith(RANDOM) and "zero_ratio" not in case.name:
        return "random", ""
    for found, (_, expected) in zip(results, case.data_sets, strict=True):
        for got, wanted in zip(found.values(), expected, strict=True):
            assert_published(got, as_array(wanted), case)
    fell_back = any(note.startswith("fallback") for note in engine.config.notes)
    return "passed with a fallback" if fell_back else "passed", ""


def row_of(outcome, cause):
    if "must be a tensor" in cause and outcome == "refused":
        return "type"
    return "opset" if "onnx cannot convert it" in cause and outcome == "refused" else outcome


def main(prefixes):
    every, claimed, partly, broken = Counter(), Counter(), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        for case in published():
            if not case.name.startswith(prefixes or ""):
                continue
            try:
                outcome, cause = engine_outcome(case, Path(folder))
            except Exception as error:
                outcome, cause = "FAILED", " ".join(repr(error).split())[:400]
            print(case.name, outcome, cause, sep="\t", flush=True)
            row, name = row_of(outcome, cause), operator_of(case)
            every[row] += 1
            claimed[row] += name in CLAIMED
            if name in PARTLY_SUPPORTED:
                partly[name] += 1
                partly[name, "passed"] += outcome.startswith("passed")
            if outcome == "FAILED" or (name in CLAIMED and not outcome.startswith("passed")):
                broken.append(case.name)
    print(f"\nonnx {onnx.__version__}, ONNX Runtime {onnxruntime.__version__}")
    print(f"| Outcome | All {every.total():,} cases ", end="")
    print(f"| The {claimed.total():,} cases of the {len(CLAIMED)} claimed operators |")
    for row, label in ROWS.items():
        print(f"| {label} | {every[row]:,} | {claimed[row]:,} |")
    for name in sorted(PARTLY_SUPPORTED):
        print(f"| `{name}` | {partly[name, 'passed']} of {partly[name]} |")
    return f"these must pass: {', '.join(broken)}" if broken else 0


if __name__ == "__main__":
    sys.exit(main(tuple(sys.argv[1:])))
