"""uint16, uint32 and uint64, over their whole ranges, against NumPy and ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
from support.graphs.small import write_model

from serrate.engine_builder import InputError, build_engine, load_engine

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KINDS = ["uint16", "uint32", "uint64"]
# An output's type, its node, and NumPy's answer.
OPERATIONS = [
    ("T", "Add(a, b)", np.add),
    ("T", "Sub(a, b)", np.subtract),
    ("T", "Mul(a, b)", np.multiply),
    ("T", "BitwiseXor(a, b)", np.bitwise_xor),
    ("T", "BitwiseNot(a)", lambda a, b: ~a),
    ("T", "Max(a, b)", np.maximum),
    ("T", "Min(a, b, nine)", lambda a, b: np.minimum(a, b).clip(max=9)),
    ("T", "Clip(a, nine)", lambda a, b: a.clip(min=9)),
    ("T", "ReduceMax(a)", lambda a, b: a.max(keepdims=True)),
    ("T", "Concat<axis = 0>(a, b)", lambda a, b: np.append(a, b)),
    ("T", "Gather(a, last)", lambda a, b: a[-1:]),
    ("T", "Slice(a, last, end, first, last)", lambda a, b: a[::-1]),
    ("T", "CumSum(a, axis)", lambda a, b: a.cumsum(dtype=a.dtype)),
    ("T", "Where(less, a, b)", np.minimum),
    ("T", "CastLike(less, a)", lambda a, b: (a < b).astype(a.dtype)),
    ("bool", "GreaterOrEqual(a, b)", np.greater_equal),
    ("bool", "Equal(a, b)", np.equal),
    ("int64", "ArgMax(a)", lambda a, b: a.argmax(keepdims=True)),
    ("int64", "Pow(last, a)", lambda a, b: np.where(a % 2, -1, 1)),
    ("double", "Cast<to = 11>(a)", lambda a, b: a.astype(float)),
    ("T", "Div(a, b)", np.floor_divide),
    ("T", "Mod(a, b)", np.mod),
]


def operands(kind):
    most = int(np.iinfo(kind).max)
    edges = np.array([1, 2, 7, most // 2, most // 2 + 1, most - 1, most], kind)
    return {"a": np.repeat(np.append(edges, edges[:1] - 1), 7), "b": np.tile(edges, 8)}


def model_of(folder, kind, operations):
    outputs = ", ".join(f"{result}[?] y{at}" for at, (result, _, _) in enumerate(operations))
    nodes = "\n".join(f"y{at} = {node}" for at, (_, node, _) in enumerate(operations))
    text = f"""g (T[n] a, T[n] b) => ({outputs})
        <T nine = {{9}}, int64[1] last = {{-1}}, int64[1] end = {{-9999}}, int64[1] first = {{0}},
         int64 axis = {{0}}> {{ less = Less(a, b) {nodes} }}"""
    return write_model(folder, text.replace("T[", f"{kind}[").replace("<T ", f"<{kind} "))


def assert_as_numpy(found, feed, operations):
    for got, (_, node, function) in zip(found.values(), operations, strict=True):
        got = got.cpu().numpy() if isinstance(got, torch.Tensor) else got
        np.testing.assert_array_equal(got, function(*feed.values()), node, strict=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_torch_backend_at_the_ends_of_the_range(tmp_path, kind, device):
    # Without its divisions, a uint64 engine has no CPU step, and so gets a CUDA graph.
    operations = OPERATIONS[:-2] if kind == "uint64" else OPERATIONS
    path = model_of(tmp_path, kind, operations)
    engine = load_engine(build_engine(path, backend="torch", no_check=True), device)
    feed = operands(kind)
    tensors = {name: torch.from_numpy(array).to(device) for name, array in feed.items()}
    for inputs in (feed, tensors, feed):
        assert_as_numpy(engine.run(inputs), feed, operations)
    assert not engine.slow_steps()


@pytest.mark.parametrize("device", DEVICES)
def test_a_checked_build_names_what_runs_in_onnx_runtime(tmp_path, device):
    operations, feed = [OPERATIONS[0], *OPERATIONS[-2:]], operands("uint64")
    path = build_engine(model_of(tmp_path, "uint64", operations), backend="torch")
    engine = load_engine(path, device)
    assert_as_numpy(engine.run(feed), feed, operations)
    assert engine.config.check.status == "passed"
    assert [info.dtype for info in engine.config.outputs] == ["uint64"] * 3
    assert sorted(step.split()[0] for step in engine.slow_steps()) == ["Div", "Mod"]
    assert sum("the CPU" in note for note in engine.config.notes) == 2


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("kind", ["uint16", "uint64"])
def test_unsigned_ids_are_held_to_their_table(tmp_path, kind, backend):
    text = f"""g ({kind}[n] ids) => (float[n] y) <float[3] table = {{5, 6, 7}}> {{
        wide = Cast<to = {onnx.TensorProto.INT64}>(ids)  y = Gather(table, wide) }}"""
    engine = load_engine(build_engine(write_model(tmp_path, text), backend=backend))
    assert engine.run({"ids": np.array([2, 0], kind)})["y"].tolist() == [7, 5]
    with pytest.raises(InputError, match=f"found {np.iinfo(kind).max} .* from 0 to 2"):
        engine.run({"ids": np.array([np.iinfo(kind).max], kind)})
