"""The operator table against the node cases that the installed onnx package publishes."""

import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import onnx
import pytest
import torch
from support.graphs.node_cases import (
    CLAIMED,
    PARTLY_SUPPORTED,
    as_array,
    assert_published,
    engine_outcome,
    operator_of,
    published,
)

from serrate.engine_builder.backends.pytorch import program_from_graph
from serrate.engine_builder.backends.pytorch.operators.table import OPERATORS, function_from_node
from serrate.engine_builder.exact_arithmetic import exact_arithmetic
from serrate.engine_builder.graph.conversions import array_from_tensor, tensor_from_array
from serrate.engine_builder.graph.files import graph_from_model
from serrate.engine_builder.sources.old_opsets import OLDEST_OPSET, opset_of, raised

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@cache
def cases_by_operator():
    cases = defaultdict(list)
    for case in published():
        cases[operator_of(case)].append(case)
    return cases


def edge_types(case):
    values = [*case.model.graph.input, *case.model.graph.output]
    return frozenset(value.type.tensor_type.elem_type for value in values)


def outcome(case, device):
    if onnx.TensorProto.UNDEFINED in edge_types(case):
        return "not a tensor"
    graph = graph_from_model(raised(case.model), Path())
    if function_from_node(graph.nodes[0], graph.opset, device) is None:
        return "left to ONNX Runtime"
    for tensor in (*graph.inputs, *graph.outputs):
        if not all(isinstance(dim, int) for dim in tensor.shape or ()):
            tensor.shape = None
    program = program_from_graph(graph, device, fuse=False)
    for inputs, expected in case.data_sets:
        with exact_arithmetic():
            results = program(*(tensor_from_array(as_array(x)).to(device) for x in inputs))
        for result, wanted in zip(results, map(as_array, expected), strict=True):
            assert result.device.type == device.type and result.is_contiguous(), case.name
            assert_published(array_from_tensor(result), wanted, case)
    return "passed"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_published_cases(name, device, tmp_path, record_property):
    if not (cases := cases_by_operator()[name]):
        pytest.skip(f"this version of onnx publishes no case of {name}")
    outcomes = [outcome(case, torch.device(device)) for case in cases]
    record_property("counts", dict(Counter(outcomes)))
    assert "passed" in outcomes
    if name in CLAIMED and device == "cpu":
        for case in (c for c, found in zip(cases, outcomes, strict=True) if found != "passed"):
            assert engine_outcome(case, tmp_path) == ("passed with a fallback", ""), case.name


def test_an_engine_takes_each_type_and_opset_of_the_claimed_cases(tmp_path):
    cases = [case for name in sorted(CLAIMED) for case in cases_by_operator()[name]]
    kinds = {(edge_types(case), min(opset_of(case.model), OLDEST_OPSET)): case for case in cases}
    for case in kinds.values():
        found, cause = engine_outcome(case, tmp_path)
        assert found.startswith("passed"), (case.name, cause)


def test_the_manual_states_the_claim():
    manual = (Path(__file__).parents[4] / "docs" / "models.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \| \d+ of \d+ \|", manual, re.M)) == PARTLY_SUPPORTED
    if f"onnx {'.'.join(onnx.__version__.split('.')[:2])} publishes" not in manual:
        pytest.skip("the manual counts the cases of another version of onnx")
    count = sum(len(cases_by_operator()[name]) for name in CLAIMED)
    assert f"The {count:,} cases of the {len(CLAIMED)} claimed operators" in manual


@pytest.mark.parametrize("name", ["If", "Loop", "Attention", "Gemm"])
def test_operators_that_the_builder_rewrites(name, tmp_path):
    cases = cases_by_operator()[name]
    if name in ("If", "Loop"):
        cases = [case for case in published() if case.name.startswith(f"test_{name.lower()}")]
    outcomes = [engine_outcome(case, tmp_path)[0] for case in cases[:: 1 + len(cases) // 30]]
    assert any(outcome.startswith("passed") for outcome in outcomes)
