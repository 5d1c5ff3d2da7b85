"""Runs plans with plugins inside, which `test_plugins_inside.py` builds.

With full TensorRT installed, `test_engines.py` runs on it too.
"""

import numpy as np
import pytest
import torch
from support.graphs.small import hugging_face, padded_batch, unmasked_error, write_model
from support.models.text import tiny_model, tiny_onnx
from support.op_cases.registry import CASES
from support.tensorrt import (
    assert_matches_reference,
    needs_full,
    split_arguments,
    steps_of,
)

from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.backends.tensorrt.library import library, shared_logger
from serrate.plugins import OPS
from serrate.plugins.adapters.tensorrt import create_plugin, take_plugin_error
from serrate.plugins.adapters.tensorrt_call import carried
from serrate.plugins.adapters.tensorrt_values import torch_types, trt_type

pytestmark = [needs_full, pytest.mark.gpu]
every_op = pytest.mark.parametrize("name", sorted(OPS))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_an_encoder_is_one_plan_that_matches_hugging_face_in_both_profiles(precision, tmp_path):
    path = build_engine(tiny_onnx("flan"), tmp_path / "e", backend="tensorrt", precision=precision)
    (step,) = steps_of(path)
    assert (step["kind"], step["plugins"]) == ("plan", ["jagged_attention"])
    with load_engine(path) as engine:
        allowed = engine.config.check.errors["last_hidden_state"].allowed
        for batch in map(padded_batch, ([5], [512], [513], [300] * 9)):
            found = engine.run(batch)["last_hidden_state"]
            assert unmasked_error(found, hugging_face(tiny_model("flan"), batch), batch) < allowed


def test_a_second_build_passes_with_the_timing_cache_of_the_first(tmp_path, cache_folder):
    for name in ("first", "second"):
        path = build_engine(tiny_onnx("bert"), tmp_path / name, backend="tensorrt")
        assert len(list(cache_folder.glob("tensorrt/timing-*"))) == 1
    assert load_engine(path).config.check.status == "passed"


def test_a_node_that_becomes_one_of_nvidias_plugins_stays_in_the_plan(tmp_path):
    text = """g (float[4] x) => (float[4] y) {
        at = Constant<value = int64[4] {0, 0, 2, 2}>()
        y = ScatterElements<reduction = "add">(x, at, x)
    }"""
    path = build_engine(write_model(tmp_path, text), backend="tensorrt")
    assert [step["kind"] for step in steps_of(path)] == ["plan"]
    with load_engine(path) as engine:
        assert engine.run({"x": np.float32([1, 2, 3, 4])})["y"].tolist() == [4, 2, 10, 4]


def run_as_layer(name, arguments):
    """Build a network of the one plugin with the network API, serialise it, load it and run it."""
    trt, (described, tensors, sizes) = library(), split_arguments(OPS[name], arguments)
    builder, runtime = trt.Builder(shared_logger(trt)), trt.Runtime(shared_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    bound = {f"in{i}": t.to(carried(t.dtype)).contiguous() for i, t in enumerate(tensors)}
    inputs = [network.add_input(n, trt_type(trt, t.dtype), t.shape) for n, t in bound.items()]
    values = [np.array([size], np.int64) for size in sizes]
    shape_inputs = [network.add_constant((1,), value).get_output(0) for value in values]
    plugin = create_plugin(name, *described)
    layer = network.add_plugin_v3(inputs, shape_inputs, plugin)
    outputs = [f"out{index}" for index in range(OPS[name].output_count)]
    for index, output in enumerate(outputs):
        layer.get_output(index).name = output
        network.mark_output(layer.get_output(index))
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    assert plan is not None, take_plugin_error()
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    for output in outputs:
        dtype = torch_types(trt)[engine.get_tensor_dtype(output)]
        shape = tuple(context.get_tensor_shape(output))
        bound[output] = torch.empty(shape, dtype=dtype, device="cuda")
    assert all(context.set_tensor_address(key, t.data_ptr()) for key, t in bound.items())
    torch.cuda.synchronize()
    succeeded = context.execute_async_v3(torch.cuda.Stream().cuda_stream)
    torch.cuda.synchronize()
    assert succeeded, take_plugin_error()
    pairs = zip(outputs, plugin.call.output_types, strict=False)
    return [bound[output].to(dtype) for output, dtype in pairs]


@every_op
def test_a_plugin_added_through_the_network_api_matches_its_reference(name):
    arguments = CASES[name].arguments(70, "cuda", torch.float16)
    assert_matches_reference(OPS[name], arguments, run_as_layer(name, arguments))


def test_a_negative_size_reaches_enqueue():
    arguments = [torch.randn(2, 32, device="cuda"), 9, 12, True, 128, -5]
    name = "relative_position_bias"
    assert_matches_reference(OPS[name], arguments, run_as_layer(name, arguments))
