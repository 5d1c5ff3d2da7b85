"""What a plugin does between TensorRT's addresses and an op's launcher, in host memory."""

import operator
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.op_cases.registry import CASES
from support.tensorrt import Memory, assert_matches_reference, needs_any, split_arguments

from serrate.engine_builder.backends.tensorrt.library import library
from serrate.plugins import OPS
from serrate.plugins.adapters.tensorrt_call import (
    Launch,
    PluginCall,
    fields_from_arguments,
    tensor_at,
)
from serrate.plugins.adapters.tensorrt_values import Dimensions
from serrate.plugins.op import Op, Spec, dim_max, dim_min

every_op = pytest.mark.parametrize("name", sorted(OPS))


def call_of(op, arguments):
    described, tensors, sizes = split_arguments(op, arguments)
    return PluginCall(op, fields_from_arguments(op, described)), tensors, sizes


def run_on_addresses(op, arguments):
    """The op's reference stands in for its kernel, which needs a GPU. It fills all its scratch."""

    def launch(outputs, scratch, *arguments):
        for tensor in scratch:
            tensor.fill_(1)
        for output, result in zip(outputs, op.reference(*arguments), strict=True):
            assert output.dtype == result.dtype
            output.copy_(result)

    call, tensors, sizes = call_of(replace(op, launch=launch), arguments)
    memory = Memory(call, tensors, sizes)
    inputs, outputs = (
        [tensor_at(t.data_ptr(), Spec(t.shape, t.dtype), t.device) for t in side]
        for side in (memory.inputs, memory.outputs)
    )
    Launch(call, inputs, outputs, memory.workspace.data_ptr()).run({})
    assert memory.guards_are_intact()
    return memory.results()


@every_op
def test_arguments_reach_the_launcher_and_results_land_at_the_addresses(name):
    arguments = CASES[name].arguments(21, dtype=torch.bfloat16)
    assert_matches_reference(OPS[name], arguments, run_on_addresses(OPS[name], arguments))


def select(parts, unused, shift, mask, mode):
    picked = torch.cat(parts)[mask.repeat(len(parts))].sum().to(torch.uint8)
    return [picked.expand(abs(shift)), mask if mode == "kept" else ~mask]


AWKWARD = Op(
    name="awkward",
    signature="(Tensor[] parts, Tensor? unused, SymInt shift, Tensor mask, str mode) "
    "-> (Tensor, Tensor)",
    check=lambda *arguments: None,
    outputs=lambda parts, unused, shift, mask, mode: [
        Spec([dim_max(shift, 0 - shift)], torch.uint8),
        Spec(mask.shape, torch.bool),
    ],
    reference=select,
    launch=None,
    scratch=lambda *arguments: [Spec([3], torch.int8), Spec([100], torch.float32)],
)


@pytest.mark.parametrize("shift", [-3, 0, 2])
def test_lists_gaps_narrow_types_and_negative_sizes(shift):
    parts = [torch.tensor(values, dtype=torch.uint8) for values in ([200, 1, 2], [30, 4, 5])]
    mask = torch.tensor([True, False, True])
    total, flipped = run_on_addresses(AWKWARD, [parts, None, shift, mask, "flipped"])
    assert total.tolist() == [237] * abs(shift)
    assert flipped.tolist() == [False, True, False]


def test_a_null_address_is_refused_unless_the_tensor_is_empty():
    assert tensor_at(0, Spec((0, 4), torch.int32), torch.device("cpu")).shape == (0, 4)
    with pytest.raises(ValueError, match="null address"):
        tensor_at(0, Spec((1, 4), torch.int32), torch.device("cpu"))


def evaluating_dimensions():
    """Only full TensorRT's builder has an `IExprBuilder`. This one works out each value at once,
    so it tests the order of operands and nothing of TensorRT."""
    functions = {"SUM": operator.add, "SUB": operator.sub, "PROD": operator.mul}
    functions |= {"FLOOR_DIV": operator.floordiv, "MIN": min, "MAX": max}

    def expression(value):
        assert isinstance(value, int)
        return SimpleNamespace(value=value, is_constant=lambda: False)

    builder = SimpleNamespace(
        constant=expression,
        operation=lambda kind, a, b: expression(functions[kind.name](a.value, b.value)),
    )
    dims = Dimensions(library(), builder)
    return lambda value: dims.wrap(expression(value)), lambda dim: dims.unwrap(dim).value


@needs_any
def test_dimension_arithmetic_equals_that_of_integers():
    def rule(a, b):
        linear = [a + b, 1 + a, a - b, 100 - a, -a, a * b, 3 * a, a // b, 100 // a]
        return [*linear, dim_min(a, b), dim_min(40, a), dim_max(a, 5), dim_max(50, b)]

    wrap, value = evaluating_dimensions()
    assert [value(dim) for dim in rule(wrap(23), wrap(4))] == rule(23, 4)


@needs_any
@every_op
def test_every_shape_rule_works_on_wrapped_dimensions(name):
    arguments, (wrap, value) = CASES[name].arguments(21), evaluating_dimensions()
    call, tensors, sizes = call_of(OPS[name], arguments)
    specs = call.outputs([[*map(wrap, t.shape)] for t in tensors], [*map(wrap, sizes)])
    expected = [tuple(result.shape) for result in OPS[name].reference(*arguments)]
    assert [tuple(map(value, spec.shape)) for spec in specs[: len(expected)]] == expected
