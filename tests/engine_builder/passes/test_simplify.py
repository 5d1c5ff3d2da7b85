"""Inferred shapes and folded graphs, against ONNX Runtime on the source."""

import itertools

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from serrate.engine_builder.format.dims import is_known, shape_at
from serrate.engine_builder.graph.files import model_from_graph
from serrate.engine_builder.passes.reshapes import collapse_layouts
from serrate.engine_builder.passes.simplify import simplify
from serrate.engine_builder.sources.onnx_file import read_source

END = 2**63 - 1


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [session.run(None, feed) for feed in feeds]


def simplified(text, folder, sizes):
    """The rewritten graph, once its values and inferred shapes have matched at every size."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    onnx.save(model, folder / "model.onnx")
    graph = read_source(folder / "model.onnx")
    simplify(graph)
    collapse_layouts(graph)
    random = np.random.default_rng(0)
    feeds = [
        {t.name: random.standard_normal(shape_at(t.shape, s)).astype(t.dtype) for t in graph.inputs}
        for s in sizes
    ]
    results = zip(sizes, run(model, feeds), run(model_from_graph(graph, None), feeds), strict=True)
    for size, expected, found in results:
        for tensor, wanted, values in zip(graph.outputs, expected, found, strict=True):
            np.testing.assert_array_equal(values, wanted, strict=True, err_msg=f"{text} {size}")
            if is_known(tensor.shape, size):
                assert shape_at(tensor.shape, size) == wanted.shape, (text, size)
    return graph


def ops_of(graph):
    return [node.op for node in graph.nodes if node.op != "Identity"]


@pytest.mark.parametrize("step", [1, 2, -1])
def test_the_size_of_a_slice(step, tmp_path):
    bounds = [0, 1, 3, -1, -3, END, -END]
    for start, end in itertools.product(bounds, bounds):
        if step < 0 and end == END:
            continue  # ONNX Runtime reads this as the far end, unlike the specification.
        text = f"""g (float[n] x) => (float[?] y, int64[1] size)
        <int64[1] a = {{{start}}}, int64[1] b = {{{end}}}, int64[1] axis = {{0}},
         int64[1] step = {{{step}}}>
        {{ y = Slice(x, a, b, axis, step)  size = Shape(y) }}"""
        graph = simplified(text, tmp_path, [{"n": n} for n in (1, 2, 3, 4, 9)])
        assert step < 0 or is_known(graph.outputs[0].shape, ["n"])


def test_either_of_two_dimensions_may_be_broadcast(tmp_path):
    text = """g (float[n] x, float[m] y) => (int64[1] size, float[?] spread) {
        sum = Add(x, y)  size = Shape(sum)  target = Shape(y)  spread = Expand(x, target) }"""
    graph = simplified(text, tmp_path, [{"n": 1, "m": 4}, {"n": 4, "m": 1}, {"n": 3, "m": 3}])
    assert "Expand" in ops_of(graph)


@pytest.mark.parametrize(
    "node", ["Mean(x, y)", "BitwiseXor(i, j)", 'Einsum<equation = "a,...a->...a">(x, y)']
)
def test_rarer_operators_broadcast_too(node, tmp_path):
    text = f"""g (float[n] x, float[m] y) => (int64[1] size) {{
        i = Cast<to = 7>(x)  j = Cast<to = 7>(y)  z = {node}  size = Shape(z) }}"""
    simplified(text, tmp_path, [{"n": 1, "m": 4}, {"n": 4, "m": 1}])


def test_a_split_by_computed_sizes_is_not_even(tmp_path):
    text = """g (float[n] x, float[m] y) => (float[?] head, float[?] tail) {
        n = Shape(x)  m = Shape(y)  rest = Sub(n, m)  sizes = Concat<axis = 0>(m, rest)
        head, tail = Split(x, sizes) }"""
    graph = simplified(text, tmp_path, [{"n": 5, "m": 1}, {"n": 4, "m": 4}])
    assert all(is_known(tensor.shape, "nm") for tensor in graph.outputs)


@pytest.mark.parametrize(("kernel", "pad"), [(1, 0), (2, 0), (2, 1), (3, 1)])
def test_no_window_of_a_pool_starts_past_the_end(kernel, pad, tmp_path):
    text = f"""g (float[1, 1, n] x) => (float[?, ?, ?] y) {{ y = MaxPool<ceil_mode = 1,
        kernel_shape = [{kernel}], strides = [2], pads = [{pad}, {pad}]>(x) }}"""
    graph = simplified(text, tmp_path, [{"n": n} for n in (2, 3, 4, 5)])
    assert is_known(graph.outputs[0].shape, "n") == (kernel - pad > 1)


def test_a_squeeze_with_no_axes_has_no_fixed_rank(tmp_path):
    text = "g (float[n, 1, 3] x) => (int64[?] size) { y = Squeeze(x)  size = Shape(y) }"
    assert "Squeeze" in ops_of(simplified(text, tmp_path, [{"n": 1}, {"n": 2}]))


def test_a_count_of_values_may_be_zero(tmp_path):
    text = """g (float[n] x) => (bool[2] empty) <float big = {99}, int64 zero = {0}> {
        large = Greater(x, big)  where = NonZero(large)  size = Shape(where)
        empty = Equal(size, zero) }"""
    assert "Equal" in ops_of(simplified(text, tmp_path, [{"n": 3}]))


def test_sizes_come_from_the_inputs(tmp_path):
    text = """g (float[n, 6] x) => (float[?, ?] y, int64[2] halves) <int64 two = {2}> {
        h = Relu(x)  size = Shape(h)  y = ConstantOfShape(size)  halves = Div(size, two) }"""
    graph = simplified(text, tmp_path, [{"n": 1}, {"n": 5}])
    assert "Relu" not in ops_of(graph)
    assert is_known(graph.outputs[0].shape, ["n"])


def test_only_equal_nodes_are_merged(tmp_path):
    text = """g (float[n, 2] x) => (float[?, ?] y)
    <float one = {1}, float also_one = {1}, float two = {2}> {
        a = Add(x, one)  b = Add(x, also_one)  c = Add(x, two)
        d = Sub(x, one)  e = Sub(one, x)
        f = Clip(x, one)  g = Clip(x, "", one)
        h = LeakyRelu<alpha = 0.1>(x)  i = LeakyRelu<alpha = 0.2>(x)
        size = Shape(x)
        j = ConstantOfShape<value = float[1] {3}>(size)
        k = ConstantOfShape<value = float[1] {4}>(size)
        y = Concat<axis = 1>(a, b, c, d, e, f, g, h, i, j, k) }"""
    assert ops_of(simplified(text, tmp_path, [{"n": 4}])).count("Add") == 2


def test_random_nodes_are_neither_merged_nor_folded(tmp_path):
    text = """g (float[n] x) => (float[?] y) {
        a = RandomUniform<shape = [1], seed = 1.0>()  b = RandomUniform<shape = [1], seed = 1.0>()
        y = Sum(x, a, b) }"""
    assert ops_of(simplified(text, tmp_path, [{"n": 2}])).count("RandomUniform") == 2


def test_a_chain_of_layouts_collapses_only_if_it_moves_nothing(tmp_path):
    orders, collapsed = list(itertools.permutations(range(3))), 0
    for first, second in itertools.product(orders, orders):
        text = f"""g (float[n, 4] x) => (float[?] y)
        <int64[3] cube = {{-1, 2, 2}}, int64[1] flat = {{-1}}> {{
            a = Reshape(x, cube)  b = Transpose<perm = {list(first)}>(a)
            size = Shape(b)  c = Reshape(b, flat)  d = Reshape(c, size)
            e = Transpose<perm = {list(second)}>(d)  y = Reshape(e, flat) }}"""
        graph = simplified(text, tmp_path, [{"n": 2}, {"n": 3}])
        collapsed += ops_of(graph) == ["Reshape"]
    assert collapsed == len(orders)
