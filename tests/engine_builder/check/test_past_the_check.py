"""Values and sizes that the build's check never draws, against ONNX Runtime on the source."""

import numpy as np
import onnxruntime
import pytest
from support.graphs.small import assert_as_onnxruntime, write_model

from serrate.engine_builder import InputError, SerrateError, build_engine, load_engine

BACKENDS = ["onnxruntime", "torch"]


def engine_of(model, backend="onnxruntime", **options):
    return load_engine(build_engine(model, backend=backend, **options), "cpu")


DIVISIONS = {
    "plain": "y = Div(a, b)",
    "in a branch": """y = If(always) <
        then_branch = first () => (T[?] q) { c = Identity(a)  d = Identity(b)  q = Div(c, d) },
        else_branch = second () => (T[?] r) { r = Neg(a) }>""",
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "place"), [("int8", "plain"), ("int32", "plain"), ("int64", "in a branch")]
)
def test_no_integer_division_ends_the_process(tmp_path, backend, kind, place):
    body = f"""g (T[n] a, T[n] b, bool always) => (T[n] y, T[n] negated, T[n] rest)
        <T minus = {{-1}}> {{ {DIVISIONS[place]}  negated = Div(a, minus)  rest = Mod(a, b) }}"""
    engine = engine_of(write_model(tmp_path, body.replace("T", kind)), backend)
    low = int(np.iinfo(kind).min)
    a, b = np.array([[low, low, 7, -7, 7], [-1, -2, -1, 2, -2]], kind)
    message = "divides an integer by zero" if backend == "onnxruntime" else "(?i)zero"
    with pytest.raises(SerrateError, match=message):
        engine.run({"a": a, "b": b * 0, "always": np.array(True)})
    found = engine.run({"a": a, "b": b, "always": np.array(True)})
    assert found["y"].tolist() == [low, low // -2, -7, -3, -3]
    np.testing.assert_array_equal(found["negated"], -a, strict=True)
    assert found["rest"].tolist() == [0, 0, 0, 1, -1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_a_divisor_of_zero_is_refused_where_the_kernel_cannot_raise(tmp_path, op, device):
    # With nothing to divide, a CPU does not raise either.
    body = f"""g (int64[n] a, int64 b) => (int64[?] y) <int64[1] one = {{1}}> {{
        n = Shape(a)  tail = Slice(a, one, n)  y = {op}(tail, b) }}"""
    engine = load_engine(build_engine(write_model(tmp_path, body), backend="torch"), device)
    a = np.array([7, 9] if device == "cuda" else [7])
    # The later runs replay a CUDA graph.
    for _ in range(3):
        with pytest.raises(InputError, match=f"{op} .* divides an integer by zero"):
            engine.run({"a": a, "b": np.array(0)})
        found = engine.run({"a": np.array([7, 9]), "b": np.array(2)})
        assert found["y"].tolist() == [4 if op == "Div" else 1]
    assert not engine.slow_steps()


def test_a_part_of_a_split_has_the_size_that_was_asked_for(tmp_path):
    body = """g (float[4] x, int64[1] count) => (float[1] mean) <int64[1] four = {4}> {
        others = Sub(four, count)  sizes = Concat<axis = 0>(count, others)
        head, tail = Split(x, sizes)  size = Shape(head)  real = Cast<to = 1>(size)
        total = ReduceSum(head)  mean = Div(total, real) }"""
    feeds = [{"x": np.ones(4, np.float32), "count": np.array([count])} for count in (2, 3)]
    assert_as_onnxruntime(write_model(tmp_path, body), *feeds, samples=feeds[0])


@pytest.mark.parametrize("lookup", ["Gather", "GatherElements", "GatherND"])
def test_an_index_past_a_size_that_depends_on_values_is_refused(tmp_path, lookup):
    body = f"""g (float[n] x, int64[1] at) => (float[?] y) <float low = {{-99}}> {{
        wanted = Greater(x, low)  kept = Compress(x, wanted)  y = {lookup}(kept, at) }}"""
    model, x = write_model(tmp_path, body), np.array([1, -100, 2], np.float32)
    source, engine = onnxruntime.InferenceSession(model), engine_of(model, "torch", no_check=True)
    for feed in ({"x": x, "at": np.array([at])} for at in (-2, 1)):
        assert engine.run(feed)["y"] == source.run(None, feed)[0]
    for feed in ({"x": x, "at": np.array([at])} for at in (-3, 2)):
        with pytest.raises(Exception, match=r"(?i)bounds|range|invalid"):
            source.run(None, feed)
        with pytest.raises(InputError, match="must be from -2 to 1"):
            engine.run(feed)


def test_relu_after_a_matmul_keeps_a_nan(tmp_path):
    body = """g (float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {1, 2}> {
        h = MatMul(x, w)  y = Relu(h) }"""
    x = np.array([[np.nan, 1], [1, 1], [-1, -1]], np.float32)
    assert_as_onnxruntime(write_model(tmp_path, body), {"x": x})


def test_a_mask_that_is_made_from_a_stored_vector(tmp_path):
    blocks = ", ".join(str(position // 300) for position in range(400))
    body = f"""g (float[1, 1, n, 4] x) => (float[1, 1, n, 4] y)
        <int64[400] blocks = {{{blocks}}}, int64[1] one = {{1}}, int64[2] zeros = {{0, 0}},
         float low = {{-1e30}}> {{
        column = Unsqueeze(blocks, one)  same = Equal(column, blocks)
        n = Shape<start = 2, end = 3>(x)  ends = Concat<axis = 0>(n, n)
        seen = Slice(same, zeros, ends)
        keys = Transpose<perm = [0, 1, 3, 2]>(x)  scores = MatMul(x, keys)
        masked = Where(seen, scores, low)  weights = Softmax(masked)  y = MatMul(weights, x) }}"""
    x = np.random.default_rng(0).standard_normal((1, 1, 340, 4), np.float32)
    assert_as_onnxruntime(write_model(tmp_path, body), {"x": x}, max_shapes="x:1x1x400x4")


LEAKS = {
    "the largest value": """peak = ReduceMax(x)  over = Div(peak, limit)
        scale = Max(over, one)  y = Div(x, scale)""",
    "the count of rows": """size = Shape<end = 1>(x)  rows = Cast<to = 1>(size)
        many = Greater(rows, limit)  negated = Neg(x)  y = Where(many, negated, x)""",
}


@pytest.mark.parametrize("leak", LEAKS)
def test_requests_that_affect_each_other_past_a_threshold_never_merge(tmp_path, leak):
    body = f"""g (float[n, 2] x) => (float[n, 2] y)
        <float one = {{1}}, float limit = {{30}}> {{ {LEAKS[leak]} }}"""
    model, x = write_model(tmp_path, body), np.ones((40, 2), np.float32)
    x[-1] = 60
    source = onnxruntime.InferenceSession(model)
    alone, merged = (source.run(None, {"x": rows})[0][0] for rows in (x[:1], x))
    assert (alone != merged).all()
    config = engine_of(model).config
    assert not config.check.batchable
    assert any(note.startswith("merging: off") for note in config.notes)
