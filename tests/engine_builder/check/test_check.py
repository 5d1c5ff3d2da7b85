import json
import logging

import numpy as np
import pytest
from support.graphs.small import write_model
from support.models.text import tiny_onnx

from serrate.engine_builder import BuildError, CheckError, EngineError, build_engine, load_engine
from serrate.engine_builder.backends.pytorch.operators.table import OPERATORS, Operator
from serrate.engine_builder.passes import rewrite

SMALL = {"max_batch_size": 8, "max_seq_len": 300}
# No drawn input is above 1 throughout.
LOGARITHM = "g (float[n, 64] x) => (float[n, 64] y) { z = Log(x)  y = Log(z) }"


def break_attention(monkeypatch, change):
    real = rewrite.fuse_attention

    def broken(*arguments):
        fusion = real(*arguments)
        change(fusion.layers[-1].node)
        return fusion

    monkeypatch.setattr(rewrite, "fuse_attention", broken)


def fill_table_with_nan(node):
    node.inputs[4].values = node.inputs[4].values * np.nan


@pytest.mark.parametrize(
    ("change", "precision", "message"),
    [
        (lambda node: node.attrs.update(max_distance=140), "fp32", "differs"),
        (lambda node: node.attrs.update(scale=1.001), "fp32", "differs"),
        (lambda node: node.attrs.update(causal=1), "bf16", "differs"),
        (fill_table_with_nan, "fp32", "not finite|differs"),
    ],
    ids=["far-buckets", "faint-scale", "causal-bf16", "nan"],
)
def test_a_wrong_rewrite_fails_the_build(tmp_path, monkeypatch, change, precision, message):
    break_attention(monkeypatch, change)
    with pytest.raises(CheckError, match=message):
        build_engine(tiny_onnx("t5"), tmp_path / "e", backend="torch", precision=precision, **SMALL)
    assert not list(tmp_path.iterdir())


def test_a_wrong_operator_does_not_set_its_own_allowance(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Sin", Operator(lambda x: 1.01 * x.sin()))
    source = write_model(tmp_path, "g (float[n, 64] x) => (float[n, 64] y) { y = Sin(x) }")
    with pytest.raises(CheckError, match=r"by 0\.01 but may differ by 0\.001"):
        build_engine(source, backend="torch")


def test_a_flipped_near_tie_is_named_and_its_remedies_work(tmp_path):
    def model(output):
        text = f"""g (float[n, 2] x, float[2, 2] w) => ({output}) {{
            scores = MatMul(x, w)  label = ArgMax<axis = 1, keepdims = 0>(scores) }}"""
        return write_model(tmp_path, text)

    def build(source, x):
        samples = {"x": np.float32(x), "w": np.eye(2, dtype=np.float32)}
        path = build_engine(source, backend="torch", precision="bf16", samples=samples)
        return load_engine(path).config.check.status

    # bf16 rounds both to 1.
    tie = [[1, 1.001]]
    with pytest.raises(CheckError, match=r"in 100% of its values .* near tie; try .* the scores"):
        build(model("int64[n] label"), tie)
    assert build(model("int64[n] label"), tie + [[1, 2]] * 31) == "passed"
    assert build(model("float[n, 2] scores"), tie) == "passed"


def test_no_near_tie_is_blamed_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Neg", Operator(lambda x: x))
    text = "g (float[n, 8] x) => (int64[n, 1] y) { z = Neg(x)  y = ArgMax<axis = 1>(z) }"
    with pytest.raises(CheckError, match=r"in 100% of .* in 25%; try another --backend$"):
        build_engine(write_model(tmp_path, text), backend="torch")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_record_gives_the_error_beside_pytorchs_own(tmp_path, precision):
    options = {"backend": "torch", "precision": precision, **SMALL}
    record = load_engine(build_engine(tiny_onnx("flan"), tmp_path / "e", **options)).config.check
    error = record.errors["last_hidden_state"]
    assert (record.status, record.batchable) == ("passed", True)
    assert 0 < error.engine <= error.allowed <= max(3 * error.own, 5e-5)
    assert max(sizes["length"] for sizes in record.sizes) > 256
    assert max(sizes["length"] for sizes in record.largest) == 300


def test_undrawable_inputs_need_samples(tmp_path):
    model = write_model(tmp_path, LOGARITHM)
    with pytest.raises(CheckError, match="--samples"):
        build_engine(model)
    np.savez(tmp_path / "samples.npz", x=np.full((3, 64), 2, np.float32))
    record = load_engine(build_engine(model, samples=tmp_path / "samples.npz")).config.check
    assert (record.status, record.sizes) == ("passed", [{"n": 3}])


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ("absent.npz", "cannot read"),
        ({"y": np.ones((1, 64), np.float32)}, "'y' is not an input"),
        ({"x": np.full((1, 64), 1e300)}, r"holds 1e\+300 but the input is float32"),
        ({"x": -np.ones((1, 64), np.float32)}, "fails on the samples"),
    ],
)
def test_bad_samples(tmp_path, samples, message):
    with pytest.raises(BuildError, match=message):
        build_engine(write_model(tmp_path, LOGARITHM), samples=samples)


def test_an_unchecked_engine_says_so_and_merges_nothing(tmp_path):
    record = load_engine(build_engine(write_model(tmp_path, LOGARITHM), no_check=True)).config.check
    assert (record.status, record.batchable) == ("off", False)


def test_rows_that_affect_each_other_are_not_batchable(tmp_path):
    model = write_model(tmp_path, "g (float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis=0>(x) }")
    record = load_engine(build_engine(model)).config.check
    assert (record.status, record.batchable) == ("passed", False)


def test_overflow_at_the_largest_size_fails_the_build(tmp_path):
    body = """g (float[n, 4] x) => (float[1, 1] y) {
        size = Abs(x)  total = ReduceSum(size)  y = Exp(total) }"""
    with pytest.raises(CheckError, match="not finite at n 64"):
        build_engine(write_model(tmp_path, body))


def test_an_engine_from_another_device_is_checked_on_load(tmp_path, caplog):
    path = build_engine(tiny_onnx("t5"), tmp_path / "e", **SMALL)
    config = json.loads((path / "config.json").read_text())
    config["check"].update(device="another GPU", batchable=False)
    (path / "config.json").write_text(json.dumps(config))
    with caplog.at_level(logging.INFO, "serrate"):
        assert load_engine(path).config.check.batchable
    assert "checking" in caplog.text
    config["check"]["errors"]["last_hidden_state"]["allowed"] = 1e-12
    (path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match="differs"):
        load_engine(path)
