"""Fused programs against ONNX Runtime in fp32, within twice the unfused program's own error.

Triton's interpreter and its offline compiler each take over a process, so this file starts two.
"""

import json
import linecache
import os
import subprocess
import sys
import traceback
from collections import Counter

import numpy as np
import pytest
import torch
from support.graphs.fusion_cases import CASES, TYPES, Case, drawn, graph_from_case
from support.kernels.offline_compile import compile_only

from serrate.engine_builder.analysis.host_tensors import host_tensors
from serrate.engine_builder.backends.pytorch.backend import program_for_target
from serrate.engine_builder.backends.pytorch.fusion.fuse import fuse_graph
from serrate.engine_builder.backends.pytorch.fusion.nodes import target_of
from serrate.engine_builder.exact_arithmetic import exact_arithmetic
from serrate.engine_builder.graph.conversions import array_from_tensor, tensor_from_array
from serrate.engine_builder.graph.evaluate import Session


def check(case, kind, device, target, row_counts):
    graph, device = graph_from_case(case, kind), torch.device(device)
    plain, fused = (program_for_target(graph, device, which) for which in (None, target))
    steps = [step.label.split()[0] for step in fused.steps if not step.label.startswith("output")]
    expected = {("cpu", True): case.cpu, ("hopper", False): case.gpu}.get((target, kind == "float"))
    assert expected is None or Counter(steps) == Counter(expected.split()), steps
    assert fused.uncapturable is None
    session, random = Session(graph.nodes, graph.outputs, graph), np.random.default_rng(1)
    for rows in row_counts:
        arrays = {tensor.name: drawn(tensor, rows, random) for tensor in graph.inputs}
        inputs = [tensor_from_array(array).to(device, copy=True) for array in arrays.values()]
        with exact_arithmetic():
            own, results = plain(*inputs), fused(*inputs)
        for tensor, array in zip(inputs, arrays.values(), strict=True):
            np.testing.assert_array_equal(array_from_tensor(tensor), array, "an input changed")
        assert [(t.shape, t.dtype) for t in results] == [(t.shape, t.dtype) for t in own]
        if not rows:
            continue
        exact = session(*(arrays[tensor.name] for tensor in session.inputs))
        for result, unfused, wanted in zip(results, own, exact, strict=True):
            error, own_error = (
                np.abs(t.cpu().double().numpy() - wanted).max() for t in (result, unfused)
            )
            # One rounding at most is luck. In fp32 the order of a sum counts for a few.
            rounding = max(torch.finfo(result.dtype).eps, 5e-7) if result.is_floating_point() else 0
            assert error <= 2 * own_error + rounding * np.abs(wanted).max(), (
                rows,
                error,
                own_error,
            )


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", CASES)
def test_cpu(name, kind):
    check(CASES[name], kind, "cpu", "cpu", (0, 1, 37))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", CASES)
def test_gpu(name, kind):
    check(CASES[name], kind, "cuda", target_of(torch.device("cuda")), (0, 1, 2, 3, 100, 129, 9001))


def in_another_process(job, interpreter):
    environment = os.environ | {
        "TRITON_INTERPRET": str(int(interpreter)),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__, job.__name__]
    done = subprocess.run(command, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def interpret():
    outcomes = dict.fromkeys(CASES, "passed")
    for name, case in CASES.items():
        try:
            # The interpreter's bf16 matmuls are wrong, so bf16 is left to the GPU.
            check(
                case, "float16", "cpu", "hopper", (0, 1, 67, 900 if case.gpu == "Linear" else 130)
            )
            check(case, "float", "cpu", "triton", (5,))
        except Exception:
            outcomes[name] = traceback.format_exc()
    return outcomes


@pytest.fixture(scope="module")
def interpreted():
    return in_another_process(interpret, interpreter=True)


@pytest.mark.parametrize("name", CASES)
def test_kernels_in_the_interpreter(name, interpreted):
    assert interpreted[name] == "passed", interpreted[name]


def count_compiled_kernels():
    counts = []
    for name, capability in (
        ("rms norm", 80),
        ("lookups", 120),
        ("norm and rotary by head", 90),
        ("rotary in part of an odd head", 80),
        ("gate", 86),
        ("residual", 89),
        ("gate", 100),
        ("gate", 90),
        ("residual", 90),
    ):
        compiled, graph = compile_only(capability), graph_from_case(CASES[name], "bfloat16")
        target = "hopper" if capability == 90 else "triton"
        program = program_for_target(graph, torch.device("cpu"), target)
        seen = []
        for rows in (3, 1, 16, 129, 300, 700, 4096):
            arrays = (drawn(tensor, rows, np.random.default_rng(0)) for tensor in graph.inputs)
            program(*(tensor_from_array(array).clone() for array in arrays))
            seen.append(len({kernel.hash for kernel in compiled}))
        counts.append(seen)
    return counts


def test_no_length_after_the_first_compiles():
    for seen in in_another_process(count_compiled_kernels, interpreter=False):
        assert seen[0] > 0 and set(seen) == {seen[0]}


def test_source_holds_no_name_or_scalar_of_the_model():
    graph = graph_from_case(CASES["rms norm"], "float")
    for index, item in enumerate([*graph.tensors().values(), *graph.nodes]):
        item.name = f"marker {{0}}\n{index}"
    program_for_target(graph, torch.device("cpu"), "triton")
    source = "".join("".join(v[2]) for file, v in linecache.cache.items() if "<rows" in file)
    assert "row_sum" in source and "marker" not in source and "0.001" not in source


def test_a_new_constant_never_takes_the_name_of_a_matmuls_bias():
    """Constants reach the device by name, and a build names its own as fusion does."""
    rotary = CASES["norm and rotary by head"]
    inputs = f"{rotary.inputs}, T[n, 16] z, T[16, 16] w2, T[16] wb"
    body = f"{rotary.body} p = Gemm(z, w2, wb)  s = Add(p, z)  y2 = LayerNormalization(s, wg)"
    for number in range(8):
        graph = graph_from_case(Case(inputs, body, outputs=3), "float")
        bias = graph.tensors()["wb"]
        bias.name = f"constant_{number}"
        fuse_graph(graph, host_tensors(graph), "triton")
        named = [t for node in graph.nodes for t in node.inputs if t.name == bias.name]
        assert named and all(tensor is bias for tensor in named)


def test_a_new_value_never_takes_the_name_of_a_dropped_shape():
    """It would be computed on the host."""
    case = Case(
        "T[n, 8, 3, 3] x, T[8, 8, 3, 3] w", "s = Shape(x) a = Reshape(x, s) y0 = Conv(a, w)"
    )
    for number in range(8):
        graph = graph_from_case(case, "float16")
        graph.tensors()["s"].name = f"value_{number}"
        fuse_graph(graph, host := host_tensors(graph), "triton")
        assert host and host.isdisjoint(graph.tensors())


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
