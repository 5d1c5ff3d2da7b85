"""What TensorRT-RTX's parser is given computes what the graph did, by ONNX Runtime."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
from support.graphs.small import write_model

from serrate.engine_builder.backends.tensorrt.rtx_rewrites import (
    batch_matmuls,
    split_fp32_matmuls,
    stack_matmuls,
)
from serrate.engine_builder.graph.shape_inference import annotate_shapes
from serrate.engine_builder.sources.onnx_file import read_source

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def graph_of(folder, text, opset=18, **weights):
    path = write_model(folder, text, opset=opset)
    model = onnx.load(path)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, path)
    graph = read_source(path)
    annotate_shapes(graph)
    return graph


def run(graph, **inputs):
    graph = graph.copy()
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Variable):
            tensor.shape = None
    model = gs.export_onnx(graph, do_type_check=False, ir_version=10)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return {tensor.name: result for tensor, result in zip(graph.outputs, results, strict=True)}


def in_tf32(graph, **inputs):
    """Runs the graph with 10 bits of mantissa in each operand of a matmul."""
    graph = graph.copy()
    for node in [node for node in graph.nodes if node.op in ("MatMul", "Gemm", "Conv")]:
        for index in (0, 1):
            # Veltkamp's splitting.
            x, factor = node.inputs[index], np.float32(2**13 + 1)
            (scaled,) = graph.layer(op="Mul", inputs=[x, np.array(factor)], outputs=["s"])
            (rest,) = graph.layer(op="Sub", inputs=[scaled, x], outputs=["r"])
            (node.inputs[index],) = graph.layer(op="Sub", inputs=[scaled, rest], outputs=["h"])
    return run(graph.toposort(), **inputs)


@pytest.mark.parametrize(
    ("call", "x", "w"),
    [
        ("MatMul(x, w)", (5, 64), (64, 8)),
        ("Gemm<transB = 1, alpha = 2.0, beta = 3.0>(x, w, b)", (5, 64), (8, 64)),
        ("Conv<pads = [1, 1]>(x, w, b)", (2, 16, 9), (8, 16, 3)),
    ],
)
def test_split_matmuls_are_accurate_in_tf32(tmp_path, call, x, w):
    text = f"g (float{list(x)} x) => (float[] y) {{ y = {call} }}"
    graph, x = graph_of(tmp_path, text, w=normal(*w), b=normal(8)), normal(*x)
    exact, plain = run(graph, x=x)["y"], in_tf32(graph, x=x)["y"]
    split_fp32_matmuls(graph)
    found = in_tf32(graph, x=x)["y"]
    assert np.linalg.norm(plain - exact) > 1e-4 * np.linalg.norm(exact)
    assert np.linalg.norm(found - exact) < 2e-6 * np.linalg.norm(exact)


def test_split_matmuls_keep_infinity_and_nan(tmp_path):
    graph = graph_of(
        tmp_path, "g (float[3, 2] x) => (float[] y) { y = MatMul(x, w) }", w=normal(2, 4)
    )
    x = np.array([[np.inf, 1], [np.nan, 1], [1, 2]], np.float32)
    expected = run(graph, x=x)["y"]
    split_fp32_matmuls(graph)
    np.testing.assert_allclose(run(graph, x=x)["y"], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    "call",
    [
        "MatMul(x, w)",
        "Gemm<transB = 1, alpha = 0.5, beta = 3.0>(x, w, b)",
        "Gemm<transA = 1>(x, x)",
    ],
)
def test_a_16_bit_matmul_gets_a_batch_axis_and_keeps_its_values(tmp_path, call, opset):
    w, b, x = (normal(*shape).astype(np.float16) for shape in ((8, 8), (8,), (5, 8)))
    text = f"g (float16[n, 8] x) => (float16[] y) {{ y = {call} }}"
    graph = graph_of(tmp_path, text, opset, w=w, b=b)
    expected = run(graph, x=x)["y"]
    batch_matmuls(graph)
    (matmul,) = (node for node in graph.nodes if node.op in ("MatMul", "Gemm"))
    assert len(matmul.inputs[0].shape) == 3
    np.testing.assert_allclose(run(graph, x=x)["y"], expected, rtol=2e-3, atol=4e-3)


def test_only_like_matmuls_that_leave_the_plan_are_stacked(tmp_path):
    text = """g (float[n, 4] x) => (float[] q, float[] k, float[] a, float[] b, float[] z,
                                   float[] read, float[] odd) {
        q = MatMul(x, w1)  k = MatMul(x, w2)
        p1 = MatMul(x, w2)  a = Add(p1, b1)  p2 = MatMul(x, w1)  b = Add(b2, p2)
        read = MatMul(x, w3)  z = Relu(read)  odd = MatMul(x, w4)
    }"""
    weights = {f"w{i}": normal(4, 8) for i in (1, 2, 3)} | {"w4": normal(4, 12)}
    graph = graph_of(tmp_path, text, b1=normal(8), b2=normal(8), **weights)
    x = normal(5, 4)
    expected, stacks = run(graph, x=x), stack_matmuls(graph)
    assert list(stacks.values()) == [["q", "k"], ["a", "b"]]
    found = run(graph, x=x)
    for stack, parts in stacks.items():
        found |= dict(zip(parts, found.pop(stack), strict=True))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-6)
