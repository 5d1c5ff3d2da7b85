import json
import logging
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.graphs.small import write_model
from support.models.text import tiny_onnx

from serrate.engine_builder import BuildError, build_engine, load_engine
from serrate.engine_builder.cli import main
from serrate.engine_builder.options import parse_memory_pools, parse_shapes

DOUBLE = "g (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }"
UNKNOWN = "g (float[n, 4] x) => (float[n, 4] y) { y = acme.Frobnicate(x) }"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_command_reports_what_it_did(tmp_path, capsys):
    target = tmp_path / "my engines" / "é.engine"
    assert main([str(tiny_onnx("mpnet")), "-o", str(target)]) == 0
    report, progress = capsys.readouterr()
    for expected in ("fused 2 of 2", "padding: removed", "length 1 to 512", "check: passed"):
        assert expected in report
    assert "PyTorch's own" in report
    assert "fusing attention" in progress
    config = json.loads((target / "config.json").read_text())
    assert config["format_version"] == 2
    assert config["plugins"] == {"jagged_attention": 2}
    assert config["precision"] == "fp32"
    assert [entry["name"] for entry in config["inputs"]] == ["input_ids", "attention_mask"]


def test_default_place_is_beside_the_unchanged_model(tmp_path):
    model = write_model(tmp_path, DOUBLE)
    before = model.read_bytes()
    assert build_engine(model) == tmp_path / "model.engine"
    assert model.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.engine", "model.onnx"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "cut short"),
        (lambda path: path.write_bytes(b""), "not an ONNX model"),
        (lambda path: path.write_text("<html>not found</html>"), "not an ONNX model"),
        (lambda path: write_model(path.parent, UNKNOWN), "Frobnicate"),
    ],
    ids=["missing", "truncated", "empty", "not-onnx", "unknown-node"],
)
def test_a_bad_file_gets_one_line_and_leaves_the_old_engine(tmp_path, capsys, damage, message):
    model = write_model(tmp_path, DOUBLE)
    engine = build_engine(model)
    before = contents(engine)
    damage(model)
    assert main([str(model), "--quiet"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert contents(engine) == before


def test_a_build_that_fails_late_leaves_the_old_engine_and_no_litter(tmp_path):
    engine = build_engine(write_model(tmp_path, DOUBLE))
    before = contents(engine)
    nan = "g (float[n, 4] x) => (float[n, 4] y) { z = Sub(x, x) y = Div(z, z) }"
    with pytest.raises(BuildError):
        build_engine(write_model(tmp_path, nan))
    assert contents(engine) == before
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_old_engine_and_no_litter(tmp_path, monkeypatch, number):
    model = write_model(tmp_path, DOUBLE)
    before = contents(engine := build_engine(model))
    write_model(tmp_path, DOUBLE.replace("Add", "Mul"))
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL

    def send(record):
        if record.getMessage().startswith("checking"):
            # Without a handler the signal would end the tests.
            assert callable(signal.getsignal(number))
            signal.raise_signal(number)
        return True

    monkeypatch.setattr(logging.getLogger("serrate"), "filters", [send])
    earlier = signal.signal(number, usual)
    try:
        assert main([str(model)]) == 128 + number
    finally:
        assert signal.signal(number, earlier) is usual
    assert contents(engine) == before
    assert len(list(tmp_path.iterdir())) == 2


def test_a_model_in_memory_is_refused(tmp_path):
    with pytest.raises(BuildError, match="is a ModelProto but must be a path"):
        build_engine(onnx.load(write_model(tmp_path, DOUBLE)))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "or give a hub name whole, as OWNER/NAME"),
        (["notes.txt"], "a folder with no config.json"),
        (["config.json", "graph.onnx"], "an engine already"),
        (["model.onnx"], "as in 'given/model.onnx'"),
        (["config.json", "model.onnx", "model.engine/weights.bin"], "as in 'given/model.onnx'"),
        (["config.json", "onnx/model.onnx"], "as in 'given/onnx/model.onnx'"),
    ],
)
def test_a_wrong_path_says_what_to_give(tmp_path, monkeypatch, capsys, files, message):
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path / "given" / name for name in files):
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    assert main(["given", "--quiet"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max_seq_ln", "128", "a.onnx"], "'--max_seq_ln' is not a flag; is it --max-seq-len?"),
        (["a.onnx", "--int8"], "'--int8' is not a flag; --help lists them"),
        (["a.onnx", "a.engine"], "put -o before"),
    ],
)
def test_a_wrong_argument_says_what_to_give(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_a_rebuild_does_not_disturb_a_loaded_engine(tmp_path):
    x = {"x": np.full((1, 4), 3, np.float32)}
    old = load_engine(build_engine(write_model(tmp_path, DOUBLE)))
    new = load_engine(build_engine(write_model(tmp_path, DOUBLE.replace("Add", "Mul"))))
    assert (old.run(x)["y"][0, 0], new.run(x)["y"][0, 0]) == (6, 9)


def test_files_that_a_build_did_not_write_are_never_deleted(tmp_path):
    model = write_model(tmp_path, DOUBLE)
    engine = build_engine(model)
    (engine / "notes.txt").write_text("mine")
    for target, message in ((engine, "notes.txt"), (tmp_path, "lost"), (model, "is a file")):
        with pytest.raises(BuildError, match=message):
            build_engine(model, target)
    assert (engine / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batchsize": 4}, "'max_batchsize' is not an option"),
        ({"precision": "int8"}, "fp32, fp16, bf16"),
        ({"max_batch_size": 0}, "at least 1"),
        ({"max_shapes": "z:8x4"}, "the inputs are 'x'"),
        ({"max_shapes": "x:8x5"}, "fixed sizes"),
        ({"max_shapes": "x=8x4"}, "cannot read"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(BuildError, match=message):
        build_engine(write_model(tmp_path, DOUBLE), **options)


def test_trtexec_spellings(tmp_path):
    model, target = write_model(tmp_path, DOUBLE), tmp_path / "out.plan"
    shapes = ["--minShapes=x:2x4", "--optShapes='x':3x4", "--maxShapes=x:[5,4]"]
    others = ["--fp16", "--memPoolSize=workspace:64", "--backend=torch"]
    assert main([f"--onnx={model}", f"--saveEngine={target}", *shapes, *others]) == 0
    config = load_engine(target).config
    span = config.limits.dims["n"]
    assert (span.min, span.opt, span.max) == (2, 3, 5)
    assert (config.precision, config.workspace_bytes) == ("fp16", 64 * 2**20)


def test_shape_and_size_syntax():
    parsed = parse_shapes("in:0:1x3,'a,b':2 c:[4, 5],d:scalar")
    assert parsed == {"in:0": (1, 3), "a,b": (2,), "c": (4, 5), "d": ()}
    assert parse_memory_pools("workspace:2G") == 2**31


def test_onnxruntime_says_that_it_stays_in_fp32(tmp_path, caplog):
    path = build_engine(write_model(tmp_path, DOUBLE), backend="onnxruntime", precision="bf16")
    assert load_engine(path).config.precision == "fp32"
    assert "not bf16" in caplog.text


def test_names_cannot_steer_the_terminal(tmp_path, capsys):
    assert main([str(write_model(tmp_path, DOUBLE, "a\x1b[2Jb.onnx"))]) == 0
    assert "\x1b" not in "".join(capsys.readouterr())


def test_help_imports_nothing_heavy():
    code = "import sys, serrate.engine_builder.cli; print({'torch', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
