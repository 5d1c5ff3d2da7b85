"""`--plan FILE`. `test_plugins_inside.py` has the plans that hold plugins."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.graphs.small import padded_batch, write_model
from support.models.text import tiny_onnx
from support.tensorrt import needs_any, notes_of, op_onnx

from serrate.engine_builder import BuildError, build_engine, compiling, plan_file
from serrate.engine_builder.backends.tensorrt import builder
from serrate.engine_builder.cli import main

pytestmark = needs_any
EXAMPLE = Path(__file__).parents[4] / "examples" / "run_plan.py"
TANH = "g (float[n, 3, 3] x) => (float[] y) {{ a = Tanh(x)  {} }}"
WITHOUT_SERRATE = """
import runpy, sys
sys.modules["serrate"] = sys.modules["torch"] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def here(monkeypatch):
    """A plan with no plugin needs no process of its own."""
    monkeypatch.setattr(compiling, "call_in_child", lambda work, _: work())


def build(folder, model, **options):
    options = {"backend": "onnxruntime", "plan": folder / "model.plan", **options}
    return build_engine(model, folder / "e", **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 5e-5), ("fp16", 4e-3)])
def test_it_runs_without_serrate_and_matches_onnx_runtime(precision, allowed, tmp_path):
    model, limits = tiny_onnx("bert"), {"max_seq_len": 256, "max_num_tokens": 4096}
    report = notes_of(build(tmp_path, model, no_fusion=True, precision=precision, **limits))
    assert "and no Serrate" in report and "plan: checked on" in report
    session = onnxruntime.InferenceSession(model)
    files = [tmp_path / name for name in ("model.plan", "in.npz", "out.npz")]
    for lengths in ([40, 7, 22], [60, 3] * 30):
        np.savez(files[1], **(batch := padded_batch(lengths)))
        subprocess.run([sys.executable, "-c", WITHOUT_SERRATE, EXAMPLE, *files], check=True)
        found, (expected,) = np.load(files[2])["last_hidden_state"], session.run(None, batch)
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        print(f"{precision} plan against ONNX Runtime: {error:.1e}")
        assert error < allowed


def test_it_has_the_sources_own_inputs_and_outputs(here, tmp_path, monkeypatch, capsys):
    text = """g (int64[b, n] ids, float[b, 4] x, bool[1] odd) => (float[] y, float[] z, float[] w) {
        table = Constant<value = float[2, 2] {1, 2, 3, 4}>()  one = Constant<value = int64 {1}>()
        at = Min(ids, one)  y = Gather(table, at)
        p = Constant<value = float[4, 4] {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6, 7}>()
        q = Neg(p)  z = MatMul(x, p)  w = MatMul(x, q)
    }"""
    seen, real = [], builder._build

    def record(built, network, *rest):
        tensors = [network.get_input(index) for index in range(network.num_inputs)]
        tensors += [network.get_output(index) for index in range(network.num_outputs)]
        seen.append([f"{tensor.name} {tensor.dtype.name}" for tensor in tensors])
        return real(built, network, *rest)

    monkeypatch.setattr(builder, "_build", record)
    plan = tmp_path / "new folder" / "model.plan"
    flags = ["--plan", str(plan), "--backend=onnxruntime", "--fp16", "--no-check"]
    assert main([str(write_model(tmp_path, text)), *flags]) == 0
    assert seen == [["ids INT64", "x FLOAT", "odd BOOL", "y FLOAT", "z FLOAT", "w FLOAT"]]
    report = capsys.readouterr().out
    assert "model.plan, fp16, built by TensorRT" in report and "holds no plugin" in report
    assert "profile 0: b 1 to 8; n 1 to 3276" in report and "profile 4: b 1 to 64" in report
    assert "plan: not checked, because" in report
    assert list(plan.parent.iterdir()) == [plan]


@pytest.mark.parametrize(
    "nodes",
    [
        """m = ReduceMax<keepdims = 0>(a)  k = Cast<to = 7>(m)  one = Constant<value = int64 {1}>()
        r = Range(k, one, one)  y = Cast<to = 1>(r)""",
        """s = ReduceSum<keepdims = 0>(a)  c = Cast<to = 9>(s)
        y = If(c) <then_branch = t () => (float[] r) { r = Neg(a) },
                   else_branch = e () => (float[] r) { r = Abs(a) }>""",
    ],
    ids=["a shape from values", "control flow"],
)
def test_it_may_hold_what_an_engine_runs_between_plans(here, nodes, tmp_path):
    assert "no plugin" in notes_of(build(tmp_path, write_model(tmp_path, TANH.format(nodes))))
    assert (tmp_path / "model.plan").stat().st_size


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = Det(a)", "Det 'Det_1', because TensorRT has no such operator"),
        ("b = Cast<to = 11>(a)  c = Sin(b)  y = Cast<to = 1>(c)", r"Cast 'Cast_1' .* in float64"),
    ],
)
def test_a_node_that_tensorrt_lacks_is_named_and_nothing_is_lost(here, nodes, words, tmp_path):
    build(tmp_path, write_model(tmp_path, TANH.format("y = Neg(a)")))
    model = write_model(tmp_path, TANH.format(nodes))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(BuildError, match=words):
        build(tmp_path, model)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert len(list(tmp_path.iterdir())) == 3


def test_a_tensorrt_that_takes_no_plugins_advises_only_what_can_help(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_file, "parses_plugins", lambda trt: False)
    with pytest.raises(BuildError, match=r"'jagged_attention'.* no plugins.* add --no-fusion"):
        build(tmp_path, tiny_onnx("flan"))
    with pytest.raises(BuildError, match="takes no plugins in a plan; use full TensorRT"):
        build(tmp_path, op_onnx("jagged_attention"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.onnx", "is not a plan and would be lost"),
        (".", "is a folder"),
        ("e", "is in the engine's folder"),
        ("e/model.plan", "is in the engine's folder"),
        ("model.onnx/model.plan", "cannot write"),
    ],
)
def test_a_wrong_place_is_refused_before_the_model_is_read(name, words, tmp_path):
    (model := tmp_path / "model.onnx").write_text("not read")
    with pytest.raises(BuildError, match=words):
        build(tmp_path, model, plan=tmp_path / name)
    assert list(tmp_path.iterdir()) == [model] and model.read_text() == "not read"
