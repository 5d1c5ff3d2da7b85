"""The creators, in TensorRT's real registry and under its real ONNX parser."""

import gc
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from support.graphs.small import write_model
from support.op_cases.registry import CASES, MODELLED
from support.tensorrt import needs_any, needs_rtx, op_onnx, split_arguments

from serrate.engine_builder import BuildError
from serrate.engine_builder.backends.tensorrt import prepare_onnx
from serrate.engine_builder.backends.tensorrt.library import library, shared_logger
from serrate.plugins import OPS, register_plugins
from serrate.plugins.adapters import tensorrt_plugin
from serrate.plugins.adapters.onnx_node import node_from_arguments
from serrate.plugins.adapters.tensorrt import (
    OLDEST,
    Operand,
    create_plugin,
    import_tensorrt,
    take_plugin_error,
)
from serrate.plugins.adapters.tensorrt_values import Fields

every_op = pytest.mark.parametrize("name", sorted(OPS))
TABLE = Operand(torch.float16, 2)

LEAN = """
import sys
import serrate.plugins
assert not [name for name in sys.modules if name.startswith("tensorrt")]
import tensorrt_lean as trt
import torch
from serrate.plugins.adapters.tensorrt import Operand, create_plugin
assert serrate.plugins.register_plugins() == serrate.plugins.register_plugins(trt)
creators = trt.get_plugin_registry().all_creators
plugin = create_plugin("relative_position_bias", Operand(torch.float16, 2), ..., 7)
creator = trt.get_plugin_registry().get_creator("relative_position_bias", "1", "tensorrt_llm")
fields = plugin.get_fields_to_serialize()
again = trt.IPluginCreatorV3One.create_plugin(creator, "x", fields, trt.TensorRTPhase.RUNTIME)
assert again.call.fields == plugin.call.fields and again.num_outputs == 2
print(trt.__version__.split(".")[0])
print(*sorted(c.name for c in creators if c.plugin_namespace == "tensorrt_llm"))
"""


@pytest.fixture(scope="module")
def trt():
    return library()


def through_the_bindings(trt, name, fields):
    """Make a plugin by way of the C++ interface, as a plan being loaded does."""
    creator = trt.get_plugin_registry().get_creator(name, "1", "tensorrt_llm")
    return trt.IPluginCreatorV3One.create_plugin(creator, "x", fields, trt.TensorRTPhase.RUNTIME)


@needs_any
def test_every_creator_is_registered_once(trt):
    assert register_plugins() == register_plugins(trt)
    gc.collect()
    creators = trt.get_plugin_registry().all_creators
    assert sorted(c.name for c in creators if c.plugin_namespace == "tensorrt_llm") == sorted(OPS)


@needs_any
def test_a_tensorrt_that_is_too_old_is_refused(trt, monkeypatch):
    monkeypatch.setitem(OLDEST, trt.__name__, (99, 1))
    with pytest.raises(RuntimeError, match=rf"version {trt.__version__} but must be at least 99.1"):
        register_plugins(trt)


@needs_rtx
def test_a_folder_named_tensorrt_is_not_tensorrt(tmp_path, monkeypatch):
    (tmp_path / "tensorrt").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="is not installed"):
        import_tensorrt(["tensorrt"])


@pytest.mark.skipif(not find_spec("tensorrt_lean"), reason="needs tensorrt-lean")
def test_import_leaves_tensorrt_alone_and_tensorrt_lean_11_takes_the_creators():
    done = subprocess.run([sys.executable, "-c", LEAN], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["11", " ".join(sorted(OPS))]


@needs_any
@every_op
def test_fields_survive_serialisation_and_cloning(trt, name):
    arguments = CASES[name].arguments(9)
    described, tensors, sizes = split_arguments(OPS[name], arguments)
    plugin = create_plugin(name, *described).clone()
    gc.collect(1)
    loaded = through_the_bindings(trt, name, plugin.get_fields_to_serialize())
    attached = loaded.attach_to_context(None)
    assert attached is not loaded
    assert attached.get_fields_to_serialize() is loaded.get_fields_to_serialize()
    assert (attached.plugin_name, attached.plugin_namespace) == (name, "tensorrt_llm")
    assert attached.num_outputs == OPS[name].output_count + len(sizes)
    inputs, attributes = node_from_arguments(OPS[name], attached.call.arguments(tensors, sizes))
    expected_inputs, expected_attributes = node_from_arguments(OPS[name], arguments)
    assert attributes == expected_attributes
    assert all(a is b for a, b in zip(inputs, expected_inputs, strict=True))


@needs_any
def test_a_plan_keeps_all_the_bits_of_a_field(trt):
    plugin = create_plugin("relative_position_bias", TABLE, 3, 4, False, 128, -(2**40) - 5)
    loaded = through_the_bindings(trt, plugin.plugin_name, plugin.get_fields_to_serialize())
    assert loaded.call.arguments(["table"], []) == ["table", 3, 4, False, 128, -(2**40) - 5]


def parse(trt, path):
    builder = trt.Builder(shared_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    if trt.__version__.startswith("1.4."):
        pytest.skip("the parser of TensorRT-RTX 1.4 never looks for a plugin")
    return trt.OnnxParser(network, shared_logger(trt)).parse_from_file(str(path))


@needs_rtx
@pytest.mark.parametrize("name", MODELLED)
def test_fields_arrive_from_the_onnx_parser(trt, name, tmp_path, monkeypatch):
    """This process lacks the parser's link, so the creator must refuse before the parser aborts."""
    path, arrived = prepare_onnx(op_onnx(name), tmp_path / "model.onnx"), []
    real = tensorrt_plugin.PluginCall

    def record(op, fields):
        arrived.append((op.name, fields))
        return real(op, fields)

    monkeypatch.setattr(tensorrt_plugin, "PluginCall", record)
    assert not parse(trt, path)
    assert "LD_LIBRARY_PATH" in str(take_plugin_error())
    node = next(node for node in onnx.load(path).graph.node if node.domain == "tensorrt_llm")
    written = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    shape_inputs = written.pop("tensorrt_plugin_shape_input_indices", [])
    written = {k: v.decode() if isinstance(v, bytes) else v for k, v in written.items()}
    assert (written.pop("plugin_namespace"), written.pop("plugin_version")) == ("tensorrt_llm", "1")
    assert arrived == [(node.op_type, written)]
    call = real(OPS[node.op_type], written)
    assert all(node.input) and len(node.input) == len(call.operands) + call.size_count
    assert shape_inputs == list(range(len(call.operands), len(node.input)))
    assert len(node.output) == len(call.output_types)


@needs_any
def test_an_unprepared_file_is_refused_with_the_remedy(trt):
    assert not parse(trt, op_onnx("jagged_attention"))
    assert "prepare_onnx" in str(take_plugin_error())


def test_a_prepared_file_casts_its_mask_and_never_replaces_the_model(tmp_path):
    source = op_onnx("jagged_attention")
    graph = onnx.load(prepare_onnx(source, tmp_path / "model.onnx")).graph
    (node,) = (node for node in graph.node if node.op_type == "jagged_attention")
    (cast,) = (other for other in graph.node if node.input[-1] in other.output)
    assert (cast.op_type, cast.input) == ("Cast", ["key_mask"])
    assert cast.attribute[0].i == onnx.TensorProto.INT32
    with pytest.raises(BuildError, match="would be lost"):
        prepare_onnx(source, source)


def test_a_prepared_file_has_vectors_as_shape_inputs(tmp_path):
    graph = onnx.load(prepare_onnx(op_onnx("relative_position_bias"), tmp_path / "m.onnx")).graph
    made_by = {name: node for node in graph.node for name in node.output}
    constants = {t.name: onnx.numpy_helper.to_array(t).tolist() for t in graph.initializer}
    (node,) = (node for node in graph.node if node.domain == "tensorrt_llm")
    sizes = [made_by[name] for name in node.input[1:]]
    assert [(size.op_type, constants[size.input[1]]) for size in sizes] == [("Reshape", [1])] * 3


def test_a_prepared_file_has_no_uint8_inside_it(tmp_path):
    """The parser takes uint8 only as an input or an output of the graph."""
    text = """g (uint8[n, 4] x, int32[b] offsets) => (float[] y) {
        three = Constant<value = int64 {3}>()
        padded = tensorrt_llm.jagged_to_padded_dense(x, offsets, three)  y = Cast<to = 1>(padded)
    }"""
    graph = onnx.load(prepare_onnx(write_model(tmp_path, text), tmp_path / "m.onnx")).graph
    casts = [node.attribute[0].i for node in graph.node if node.op_type == "Cast"]
    assert casts == [onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.FLOAT]


@needs_any
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_types": "float16:2,size,size,size", "max_distanse": 9}, "no field 'max_distanse'"),
        ({"input_types": "float16:2,size"}, "must describe table, query_len, key_len"),
        ({"input_types": "half?,size,size,size"}, "the entry 'half?'"),
        ({"input_types": "float16:2,size,size,size", "max_distance": 1.5}, "must be one int"),
    ],
)
def test_bad_fields_are_an_error_and_no_plugin(trt, fields, message):
    held = Fields(trt, fields)
    assert through_the_bindings(trt, "relative_position_bias", held.collection) is None
    assert message in str(take_plugin_error())


@needs_any
def test_types_formats_and_workspace_follow_the_declaration(trt):
    rows, offsets, mask = (
        Operand(torch.bfloat16, 3),
        Operand(torch.int64, 1),
        Operand(torch.bool, 1),
    )
    plugin = create_plugin(
        "jagged_attention", *[rows] * 3, offsets, None, 1.0, False, True, 9, mask
    )
    given = [trt.bfloat16] * 3 + [trt.int64, trt.int32]
    assert plugin.get_output_data_types(given) == [trt.bfloat16]
    with pytest.raises(TypeError, match="must be cast to int32"):
        plugin.get_output_data_types([*given[:-1], trt.bool])
    take_plugin_error()
    largest = [(5000, 2, 8)] * 3 + [(9,), (5000,), (5000, 2, 8)]
    descs = [trt.DynamicPluginTensorDesc() for _ in largest]
    for desc, dtype, shape in zip(descs, [*given, trt.bfloat16], largest, strict=True):
        desc.desc.type, desc.desc.format, desc.max = dtype, trt.TensorFormat.LINEAR, shape
    assert all(plugin.supports_format_combination(pos, descs, 5) for pos in range(6))
    assert plugin.get_workspace_size(descs[:5], descs[5:]) >= np.ones(5000, bool).nbytes
    plugin.configure_plugin(descs[:5], descs[5:])
    # The bindings would turn this into a workspace of 0 bytes, and go on.
    with pytest.raises(ValueError):
        plugin.configure_plugin(descs[:4], descs[5:])
    assert take_plugin_error() is not None
    descs[0].desc.format, descs[5].desc.type = trt.TensorFormat.CHW32, trt.float32
    assert not any(plugin.supports_format_combination(pos, descs, 5) for pos in (0, 5))
