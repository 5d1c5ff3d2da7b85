"""Host arithmetic, fallbacks, bounds and whole models."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support.models.text import example_inputs, tiny_onnx

from serrate.engine_builder.backends.pytorch import program_from_graph
from serrate.engine_builder.backends.pytorch.weights import Weights
from serrate.engine_builder.errors import BackendError
from serrate.engine_builder.exact_arithmetic import exact_arithmetic
from serrate.engine_builder.format.dims import parse_dim
from serrate.engine_builder.graph.edit import Editor
from serrate.engine_builder.graph.files import graph_from_model, model_from_graph
from serrate.engine_builder.graph.shape_inference import annotate_shapes
from serrate.engine_builder.passes.simplify import simplify
from serrate.engine_builder.sources.onnx_file import read_source

CPU = torch.device("cpu")
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def parsed(text, opset=18):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> model {text}')
    graph = graph_from_model(model, Path())
    for tensor in graph.inputs:
        tensor.shape = [parse_dim(dim) for dim in tensor.shape]
    annotate_shapes(graph)
    return graph


def agrees_with_onnxruntime(graph, device, *inputs):
    model = model_from_graph(graph, None).SerializeToString()
    feeds = {tensor.name: x.numpy() for tensor, x in zip(graph.inputs, inputs, strict=True)}
    expected = onnxruntime.InferenceSession(model).run(None, feeds)
    program = program_from_graph(graph, torch.device(device))
    with exact_arithmetic():
        results = program(*(x.to(device) for x in inputs))
    for result, wanted in zip(results, expected, strict=True):
        assert result.device.type == device and result.is_contiguous()
        torch.testing.assert_close(result.cpu(), torch.from_numpy(wanted))
    assert model_from_graph(graph, None).SerializeToString() == model, "the graph changed"
    return program


SHAPES = """(float[n, 6] x) => (float y, int64 size, int64 steps, float turned)
    <int64 zero = {0}, int64 one = {1}, int64[1] rest = {-1}> {
    size = Shape(x)  n = Gather(size, zero)  steps = Range(zero, n, one)
    count = Cast<to=1>(n)  scaled = Div(x, count)  y = Reshape(scaled, rest)
    turned = Transpose(x) }"""


@on_each_device
def test_shape_arithmetic(device):
    program = agrees_with_onnxruntime(parsed(SHAPES), device, torch.arange(30.0).view(5, 6))
    assert program.uncapturable is None


@on_each_device
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Hardmax(x)", "runs on the CPU"),
        ("s = SplitToSequence(x)  y = SequenceAt(s, one)", "runs on the CPU"),
        ("s = Cast<to=8>(x)  y = Cast<to=1>(s)", "runs on the CPU"),
        ("i = NonZero(x)  y = Cast<to=1>(i)", "depends on values"),
        ("i = ArgMax(x)  k = ReduceMax<keepdims=0>(i)  y = Trilu(x, k)", "on the host"),
    ],
)
def test_says_why_a_program_cannot_be_captured(body, reason, device):
    graph = parsed(f"(float[n, 3] x) => (float y) <int64 one = {{1}}> {{ {body} }}")
    x = torch.tensor([[0.0, 2, 1], [3, 0, 0]])
    assert reason in agrees_with_onnxruntime(graph, device, x).uncapturable


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(int32[n] x) => (int32 y) { y = Hardmax(x) }", "ONNX Runtime refuses Hardmax"),
        ("(float[n] x) => (string y) { y = Cast<to=8>(x) }", "'y' is not a tensor of numbers"),
    ],
)
def test_refuses_what_nothing_can_run(text, message):
    with pytest.raises(BackendError, match=message):
        program_from_graph(parsed(text), CPU)


@on_each_device
@pytest.mark.parametrize("fuse", [False, True])
def test_indices_stay_in_bounds(device, fuse):
    graph = parsed("""(int64[n, 1] i) => (float rows, float elements, float tuples, float put)
        <float[3, 2] table = {0, 1, 2, 3, 4, 5}> {
        rows = Gather(table, i)  elements = GatherElements(table, i)  tuples = GatherND(table, i)
        put = ScatterND(table, i, tuples) }""")
    indices = torch.tensor([[-1], [1], [3], [-4], [2**63 - 1], [-(2**63)]], device=device)
    rows, elements, tuples, put = program_from_graph(graph, torch.device(device), fuse)(indices)
    table = torch.arange(6.0, device=device).view(3, 2)
    expected = table[[2, 1, 2, 0, 2, 0]]
    assert torch.equal(rows[:, 0], expected) and torch.equal(tuples, expected)
    assert torch.equal(elements, expected[:, :1]) and torch.equal(put, table)


def test_old_softmax_spans_the_trailing_axes():
    graph = parsed("(float[2, 3, 4] x) => (float y) { y = Softmax(x) }", opset=11)
    agrees_with_onnxruntime(graph, "cpu", torch.linspace(-2, 3, 24).view(2, 3, 4))


def test_a_transposed_read_only_weight_is_not_copied():
    stored = np.arange(6, dtype=np.float32).reshape(2, 3)
    stored.flags.writeable = False
    weight = Weights(CPU)(Editor(parsed(SHAPES)).constant(stored.T))
    assert weight.data_ptr() == stored.ctypes.data and weight.tolist() == stored.T.tolist()


def stock_graph(kind, dynamo):
    graph = read_source(tiny_onnx(kind, dynamo))
    simplify(graph)
    return graph


@on_each_device
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", ["flan", "mpnet", "bert"])
def test_stock_encoders_need_no_fallback(kind, dynamo, device):
    inputs = example_inputs(3, 21).values()
    assert agrees_with_onnxruntime(stock_graph(kind, dynamo), device, *inputs).uncapturable is None


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("kind", ["shapes", "flan", "mpnet", "bert"])
def test_a_captured_run_follows_new_inputs(kind, fuse):
    graph = parsed(SHAPES) if kind == "shapes" else stock_graph(kind, False)
    given = [torch.ones(5, 6)] if kind == "shapes" else example_inputs(3, 21).values()
    program = program_from_graph(graph, torch.device("cuda"), fuse)
    inputs, captured = [tensor.cuda() for tensor in given], torch.cuda.CUDAGraph()
    with exact_arithmetic():
        before = program(*inputs)
        with torch.cuda.graph(captured):
            outputs = program(*inputs)
        inputs[0] += 1
        captured.replay()
        torch.testing.assert_close(outputs, program(*inputs))
    assert not torch.equal(outputs[0], before[0])


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["", "<exclusive = 1, reverse = 1>"])
@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_large_running_sum_by_the_lane_op(kind, form):
    graph = parsed(f"""({kind}[m, n] x) => ({kind}[m, n] y) <int64 axis = {{-1}}> {{
        y = CumSum{form}(x, axis) }}""")
    # Whole numbers, so that the order of the additions changes nothing.
    x = torch.randint(-9, 10, (2**16, 77), generator=torch.Generator().manual_seed(0))
    agrees_with_onnxruntime(graph, "cuda", x.float() if kind == "float" else x)


@on_each_device
@pytest.mark.parametrize(
    ("mode", "coordinates", "target"),
    [
        ("nearest", "asymmetric", "float[4] to = {1, 1, 41, 0.7}"),
        ("nearest", "asymmetric", "int64[4] to = {2, 3, 13, 3}"),
        ("linear", "half_pixel", "float[4] to = {1, 1, 1.1, 0.6}"),
        ("linear", "half_pixel", "int64[4] to = {2, 3, 1, 20}"),
        ("linear", "pytorch_half_pixel", "int64[4] to = {2, 3, 1, 20}"),
        ("linear", "align_corners", "float[4] to = {1, 1, 2, 3}"),
        ("linear", "align_corners", "int64[4] to = {2, 3, 1, 11}"),
        ("linear", "asymmetric", "float[4] to = {1, 1, 2.5, 1}"),
    ],
)
def test_a_resize_stays_on_the_device(mode, coordinates, target, device):
    how = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}"'
    text = f"""(float[n, 3, 5, 7] x) => (float[a, b, c, d] y) <{target}> {{
        y = Resize<{how}, nearest_mode = "floor">(x, , {", " * ("int64" in target)}to) }}"""
    x = torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(0))
    assert agrees_with_onnxruntime(parsed(text), device, x).uncapturable is None
