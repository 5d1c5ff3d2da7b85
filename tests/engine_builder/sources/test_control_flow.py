import numpy as np
import onnx
import pytest
import torch
from support.graphs.small import assert_as_onnxruntime, write_model

from serrate.engine_builder import BuildError, build_engine, load_engine

# How the report begins its line on a node that runs on the CPU.
ON_THE_CPU = "no CUDA graph" if torch.cuda.is_available() else "fallback"
BRANCH = """g (float[n, 4] x) => (float[n, 4] y) <float zero = {0}> {
    total = ReduceSum <keepdims = 0> (x)
    positive = Greater(total, zero)
    z = If (positive) <
        then_branch = a () => (float[n, 4] r) <float[4] w = {1, 2, 3, 4}> { r = Mul(x, w) },
        else_branch = b () => (float[n, 4] r) { w = Constant <value_float = 5.0> () r = Sub(w, x) }>
    y = Relu(z)
}"""
# The carried value grows, and the inner branches read values of both graphs around them.
GROWING = """g (float[n, 4] x, int64 trips) => (float[m, 4] y, int64[2] size, float[t, n, 4] rows)
<bool yes = {1}, int64 one = {1}> {
    y, rows = Loop (trips, yes, x) <body = b (int64 i, bool go, float[n, 4] all)
            => (bool go, float[n, 4] more, float[n, 4] row) {
        late = Greater(i, one)
        factor = Cast <to = 1> (i)
        row = If (late) <then_branch = c () => (float[n, 4] r) { r = Mul(x, factor) },
                         else_branch = d () => (float[n, 4] r) { r = Neg(x) }>
        more = Concat <axis = 0> (all, row)
    }>
    size = Shape(y)
}"""
SCAN = """g (float[n, t, 4] x) => (float[n, 4] last, float[n, t, 4] y) {
    first = ReduceMax <axes = [1], keepdims = 0> (x)
    last, y = Scan (first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        body = b (float[n, 4] state, float[n, 4] step) => (float[n, 4] next, float[n, 4] out) {
            next = Add(state, step)
            out = Tanh(next)
        }>
}"""
LIST = """g (float[n, 4] x, int64 trips) => (float[m, 4] y) <bool yes = {1}> {
    none = SequenceEmpty <dtype = 1> ()
    all = Loop (trips, yes, none) <body = b (int64 i, bool go, seq(float) items)
            => (bool on, seq(float) more) { on = Identity(go) more = SequenceInsert(items, x) }>
    y = ConcatFromSequence <axis = 0> (all)
}"""
# What the TorchScript exporter writes for `squeeze(1)`.
SQUEEZE = """g (float[n, 1, 4] x) => (float[n, 4] y) <int64[1] one = {1}> {
    shape = Shape(x)
    size = Gather(shape, one)
    is_one = Equal(size, one)
    z = If (is_one) <then_branch = a () => (float[n, 4] r) { r = Squeeze(x, one) },
                     else_branch = b () => (float[n, 1, 4] r) { r = Identity(x) }>
    y = Relu(z)
}"""


def values(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_both_branches_run_and_the_report_names_the_node(tmp_path):
    model, x = write_model(tmp_path, BRANCH), values(3, 4)
    config = assert_as_onnxruntime(model, {"x": x}, {"x": -x}).config
    assert config.outputs[0].shape == ["n", 4]
    assert any(note.startswith(f"{ON_THE_CPU}: If") for note in config.notes)


def test_requests_are_not_merged_even_if_the_check_meets_one_branch(tmp_path):
    path = build_engine(write_model(tmp_path, BRANCH), samples={"x": values(3, 4)})
    assert not load_engine(path).config.check.batchable


def test_a_loop_whose_value_grows(tmp_path):
    feeds = [{"x": values(2, 4), "trips": np.array(trips)} for trips in (1, 5)]
    engine = assert_as_onnxruntime(write_model(tmp_path, GROWING), *feeds)
    assert engine.config.outputs[0].shape == [None, 4]


def test_scan(tmp_path):
    model = write_model(tmp_path, SCAN, opset=16)
    engine = assert_as_onnxruntime(model, {"x": values(2, 9, 4)}, max_seq_len=32)
    assert engine.config.outputs[1].shape == ["n", "t", 4]


def test_a_loop_that_fills_a_list(tmp_path):
    feed = {"x": values(2, 4), "trips": np.array(3)}
    note, merging = assert_as_onnxruntime(write_model(tmp_path, LIST), feed).config.notes
    assert merging.startswith("merging: off")
    assert note.startswith(f"{ON_THE_CPU}: Loop")


def test_a_branch_on_a_fixed_size_is_folded(tmp_path):
    config = assert_as_onnxruntime(write_model(tmp_path, SQUEEZE), {"x": values(3, 1, 4)}).config
    assert (config.notes, config.outputs[0].shape) == ([], ["n", 4])
    assert config.check.batchable


@pytest.mark.parametrize(("kind", "precision"), [("float", "bf16"), ("float16", None)])
def test_narrow_types(tmp_path, kind, precision):
    text = """g (T[n, 4] x, bool flag) => (T[n, 4] y) {
        y = If (flag) <then_branch = a () => (T[n, 4] r) { c = CastLike(flag, x) r = Add(x, c) },
                       else_branch = b () => (T[n, 4] r) { r = Neg(x) }>
    }""".replace("T[", f"{kind}[")
    path = build_engine(write_model(tmp_path, text), backend="torch", precision=precision)
    x = np.full((2, 4), 3, np.float32 if precision else np.float16)
    found = [load_engine(path).run({"x": x, "flag": np.array(f)})["y"] for f in (True, False)]
    np.testing.assert_array_equal(found, np.stack([x + 1, -x]), strict=True)


def test_a_body_s_weights_may_be_external_but_not_outside(tmp_path):
    model = onnx.load(write_model(tmp_path, BRANCH))
    weight = model.graph.node[2].attribute[0].g.initializer[0]
    (tmp_path / "w.bin").write_bytes(onnx.numpy_helper.to_array(weight).tobytes())
    weight.ClearField("float_data")
    weight.data_location = weight.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    engine = load_engine(build_engine(tmp_path / "model.onnx"))
    assert engine.run({"x": np.ones((1, 4), np.float32)})["y"].tolist() == [[1, 2, 3, 4]]
    weight.external_data[0].value = f"../{tmp_path.name}/w.bin"
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(BuildError, match="outside the model's folder"):
        build_engine(tmp_path / "model.onnx")


def test_an_unknown_operator_in_a_body_is_named(tmp_path):
    with pytest.raises(BuildError, match=r"Frobnicate .* unknown operator"):
        build_engine(write_model(tmp_path, BRANCH.replace("Sub(w, x)", "acme.Frobnicate(x)")))


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_an_op_of_ours_inside_a_loop_and_a_branch(tmp_path, backend):
    text = """<ir_version: 10, opset_import: ["" : 18, "tensorrt_llm" : 1]>
    g (int64[n] x, int64 trips, bool flag) => (int64[m] y, int64[t, k] rows) <bool yes = {1}> {
        y, rows = Loop (trips, yes, x) <body = b (int64 i, bool go, int64[n] old)
                => (bool go, int64[n] new, int64[k] row) {
            new = If (flag) <
                then_branch = c () => (int64[m] r) { r = tensorrt_llm.lengths_to_offsets(old) },
                else_branch = d () => (int64[m] r) { r = Add(old, i) }>
            row = tensorrt_llm.lengths_to_offsets(x)
        }>
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    engine = load_engine(build_engine(tmp_path / "model.onnx", backend=backend))

    def run(trips, flag):
        feed = {"x": torch.tensor([1, 2]), "trips": torch.tensor(trips), "flag": torch.tensor(flag)}
        return [tensor.tolist() for tensor in engine.run(feed).values()]

    assert run(2, True) == [[0, 0, 1, 4], [[0, 1, 3]] * 2]
    assert run(3, False) == [[4, 5], [[0, 1, 3]] * 3]
    assert run(0, True) == [[1, 2], []]
