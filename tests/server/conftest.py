import ml_dtypes
import numpy as np
import pytest
from support.models.text import tiny_onnx
from support.servers.serving import engine_from_text, serving

INTEGERS = (np.uint8, np.uint16, np.uint32, np.uint64, np.int8, np.int16, np.int32, np.int64)
FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
DTYPES = [np.dtype(kind) for kind in (bool, *INTEGERS, *FLOATS)]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture(scope="session")
def pair_engine(folder):
    text = """g (float[batch, 4] x) => (float[batch, 4] double_x, float[batch, 4] inverse) {
        double_x = Add(x, x)
        inverse = Reciprocal(x)
    }"""
    options = dict(backend="onnxruntime", max_batch_size=100_000, no_check=True)
    return engine_from_text(folder, "pair", text, **options)


@pytest.fixture(scope="session")
def types_engine(folder):
    """Gives back one input of each type, transposed, so that nothing is batched."""
    spelled = {"float32": "float", "float64": "double"}
    kinds = {dtype.name: spelled.get(dtype.name, dtype.name) for dtype in DTYPES}
    inputs = ", ".join(f"{kind}[rows, 2] in_{name}" for name, kind in kinds.items())
    outputs = ", ".join(f"{kind}[2, rows] out_{name}" for name, kind in kinds.items())
    nodes = "\n".join(f"out_{name} = Transpose(in_{name})" for name in kinds)
    text = f"g ({inputs}) => ({outputs}) {{ {nodes} }}"
    return engine_from_text(folder, "types", text, backend="torch", no_check=True)


@pytest.fixture(scope="session")
def scalar_engine(folder):
    text = "g (float x) => (float y) { y = Neg(x) }"
    return engine_from_text(folder, "a scalar é", text)


@pytest.fixture(scope="session")
def text_engine(folder):
    from serrate.engine_builder import build_engine

    limits = dict(max_batch_size=8, max_num_tokens=600)
    return build_engine(tiny_onnx("mpnet"), folder / "text.engine", **limits)


@pytest.fixture(scope="session")
def slow_engine(folder):
    """At 1,024 rows, a small request keeps the CPU busy for most of a second."""
    matmuls = "\n".join(f"m{i + 1} = MatMul(m{i}, m0)" for i in range(40))
    text = f"""g (float[rows, 1] x) => (float y) {{
        t = Transpose(x)
        m0 = MatMul(x, t)
        {matmuls}
        y = ReduceSum<keepdims = 0>(m40)
    }}"""
    options = dict(backend="onnxruntime", max_batch_size=1024, no_check=True)
    return engine_from_text(folder, "slow", text, **options)


@pytest.fixture(scope="session")
def dense_engine(folder):
    text = "g (float[batch, n] x) => (float[batch, n] y) { y = Add(x, x) }"
    return engine_from_text(folder, "dense", text, backend="onnxruntime", max_batch_size=8)


@pytest.fixture(scope="session")
def mixing_engine(folder):
    """A softmax over the batch, so merging would change every answer."""
    text = "g (float[batch, 2] x) => (float[batch, 2] y) { y = Softmax<axis = 0>(x) }"
    return engine_from_text(folder, "mixing", text, backend="onnxruntime")


@pytest.fixture(scope="session")
def leaky_engine(folder):
    """exp(x). Other rows have a weight of 0, so their infinity gives NaN, which then becomes 0."""
    text = """g (float[batch, 2] x) => (float[batch, 2] y) {
        zero = Constant<value = float {0}>()
        t = Transpose(x)
        square = MatMul(x, t)
        eye = EyeLike(square)
        e = Exp(x)
        mixed = MatMul(eye, e)
        positive = Greater(mixed, zero)
        y = Where(positive, mixed, zero)
    }"""
    return engine_from_text(folder, "leaky", text, backend="onnxruntime")


@pytest.fixture(scope="session")
def hungry_engine(folder):
    """Gives x back, after allocating a tensor with one axis per row, as long as that row says."""
    text = """g (float[batch, 1] x) => (float[batch, 1] y) {
        one = Constant<value = int64[1] {1}>()
        counts = Cast<to = 7>(x)
        column = Max(counts, one)
        shape = Squeeze(column, one)
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        found = Shape(ones)
        ratios = Div(found, shape)
        units = Cast<to = 1>(ratios)
        like = Shape(x)
        unit = Reshape(units, like)
        y = Mul(x, unit)
    }"""
    return engine_from_text(folder, "hungry", text, backend="onnxruntime")


@pytest.fixture(scope="session")
def jagged_engine(folder):
    from support.models.jagged import export_two_sides

    from serrate.engine_builder import build_engine

    limits = dict(max_batch_size=6, max_num_tokens=40)
    return build_engine(export_two_sides(folder), folder / "jagged.engine", **limits)


@pytest.fixture(scope="session")
def chat_engine(folder):
    from support.servers.generating import chat_engine

    return chat_engine(folder)


@pytest.fixture(scope="session")
def server(request):
    names = ("pair", "types", "scalar", "text", "slow", "dense", "mixing", "leaky", "jagged")
    engines = [request.getfixturevalue(f"{name}_engine") for name in names]
    with serving(*engines) as running:
        yield running


@pytest.fixture
def extremes():
    """Inputs for the model `types`, with the ends of each type's range."""

    def values(dtype):
        if dtype.kind == "b":
            return [True, False, False, False, True, True]
        if dtype.kind in "iu":
            span = np.iinfo(dtype)
            return [span.min, span.max, span.max - 1, 0, 1, 2]
        span = ml_dtypes.finfo(dtype)
        return [span.min, span.max, span.smallest_normal, -0.0, 0.1, 1 / 3]

    return {f"in_{dtype.name}": np.array(values(dtype), dtype).reshape(3, 2) for dtype in DTYPES}
