import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.graphs.small import write_model

from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.inspection.cli import main

# A T5 encoder, written before engines recorded their versions.
ENCODER = str(Path(__file__).parents[1] / "release" / "formats" / "1")
MIXED = """<ir_version: 10, opset_import: ["" : 18, "tensorrt_llm" : 1]>
g (int64[n] x) => (int64[m] y) {
    sizes = Abs(x)
    offsets = tensorrt_llm.lengths_to_offsets(sizes)
    y = Unique(offsets)
}"""


def test_it_shows_inputs_limits_segments_and_plugins(capsys):
    assert main([ENCODER]) == 0
    shown = capsys.readouterr().out
    assert "input: input_ids int64 [batch, length]" in shown
    assert "limits: batch 1 to 4; length 1 to 24" in shown
    assert "plugins: jagged_attention 1" in shown
    assert re.search(r"packed tokens:\n +torch: .*\n +plugin: jagged_attention\n +torch", shown)
    assert "built with: not recorded" in shown
    assert "microseconds" not in shown


@pytest.mark.parametrize(
    ("backend", "first", "last"),
    [
        ("onnxruntime", "onnxruntime", "onnxruntime"),
        ("torch", "torch", "onnxruntime, as a fallback"),
    ],
)
def test_segments_and_versions(tmp_path, capsys, backend, first, last):
    onnx.save(onnx.parser.parse_model(MIXED), tmp_path / "model.onnx")
    assert main([str(build_engine(tmp_path / "model.onnx", backend=backend)), "--bench"]) == 0
    shown = capsys.readouterr().out
    assert re.search(f"{first}: .*Abs.*\n +plugin: lengths_to_offsets\n +{last}.*Unique", shown)
    assert re.search(f"built with: .*onnx {version('onnx')}", shown)
    assert "%  lengths_to_offsets" in shown


def test_bench_has_a_row_for_each_step_and_the_whole(capsys):
    assert main([ENCODER, "--bench", "--shapes", "input_ids:2x5", "--runs=2", "--device=cpu"]) == 0
    shown = capsys.readouterr().out
    rows = re.findall(r"^ +[\d,.]+ +([\d.]+)%  (.*)$", shown, re.MULTILINE)
    steps = [step.label for p in load_engine(ENCODER, "cpu").programs for step in p.steps]
    assert [label for _, label in rows] == steps
    assert sum(float(share) for share, _ in rows) == pytest.approx(100, abs=0.05 * len(rows))
    assert "at batch 2, length 5, median of 2" in shown
    assert "the whole run" in shown


def test_bench_names_a_session_by_all_its_nodes(tmp_path, capsys):
    text = "g (float[4, 4] x) => (float[4, 4] y) { a = MatMul(x, x) b = MatMul(a, x) y = Neg(b) }"
    engine = build_engine(write_model(tmp_path, text), backend="onnxruntime")
    assert main([str(engine), "--bench", "--runs=1"]) == 0
    assert re.search(r"100.0%  \d nodes \(MatMul 2, Neg 1", capsys.readouterr().out)


def test_bench_with_samples(tmp_path, capsys):
    ids = np.full((3, 7), 5)
    np.savez(tmp_path / "in.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    assert main([ENCODER, "--bench", "--samples", str(tmp_path / "in.npz"), "--runs=1"]) == 0
    assert "at batch 3, length 7" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"{ENCODER}/missing"], "give a folder that build-engine wrote"),
        ([ENCODER, "--bench", "--shapes=ids:1x2"], "the inputs are 'input_ids'"),
        ([ENCODER, "--bench", "--shapes=input_ids:1x2,attention_mask:1x3"], "the same size"),
        ([ENCODER, "--bench", "--shapes=input_ids:1x99999999999"], "takes 1 to 24"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_names_cannot_steer_the_terminal(tmp_path, capsys):
    engine = build_engine(write_model(tmp_path, "g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    config = json.loads((engine / "config.json").read_text())
    (engine / "config.json").write_text(json.dumps(config | {"versions": {"\x1b[2J": "1"}}))
    assert main([str(engine)]) == 0
    assert r"built with: \x1b[2J 1" in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    code = "import sys, serrate.engine_builder.inspection.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
