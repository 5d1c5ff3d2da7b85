import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.graphs.small import hugging_face, padded_batch, unmasked_error
from support.models.text import tiny_model, tiny_onnx

from serrate.engine_builder import EngineError, build_engine, load_engine


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("load")
    model = shutil.copy(tiny_onnx("t5"), folder)
    path = build_engine(model, backend="onnxruntime", max_seq_len=64)
    (folder / "model.onnx").unlink()
    return path


@pytest.fixture
def engine(built, tmp_path):
    return shutil.copytree(built, tmp_path / "moved.engine")


def edit_config(engine, **fields):
    path = engine / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_moved_engine_needs_no_source_and_is_never_written(engine):
    before = {path: path.read_bytes() for path in engine.iterdir()}
    batch = padded_batch([9, 4, 7])
    found = load_engine(str(engine)).run(batch)["last_hidden_state"]
    assert unmasked_error(found, hugging_face(tiny_model("t5"), batch), batch) < 1e-5
    assert {path: path.read_bytes() for path in engine.iterdir()} == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "No such file"),
        (lambda e: (e / "config.json").write_text("{"), "not an engine's config"),
        (lambda e: edit_config(e, inputs=3), "damaged at 'inputs'"),
        (lambda e: edit_config(e, format_version=99), "upgrade Serrate"),
        (lambda e: edit_config(e, plugins={"from_the_future": 1}), "'from_the_future'"),
        (lambda e: edit_config(e, files={"../x": [0, 0]}), "outside its folder"),
        (lambda e: (e / "weights.bin").write_bytes(b"abc"), "has 3 bytes"),
        (lambda e: flip_a_bit(e / "weights.bin"), "has changed"),
        (lambda e: (e / "graph.onnx").unlink(), "graph.onnx"),
    ],
)
def test_a_damaged_engine_is_refused(engine, damage, message):
    damage(engine)
    with pytest.raises(EngineError, match=message):
        load_engine(engine)


def test_the_model_in_place_of_its_engine():
    with pytest.raises(EngineError, match="build-engine"):
        load_engine(tiny_onnx("t5"))


@pytest.mark.parametrize(("device", "message"), [("cuda", "runs on cpu"), ("gpu", "not a device")])
def test_a_device_that_the_backend_lacks(engine, device, message):
    with pytest.raises(EngineError, match=message):
        load_engine(engine, device)


def test_a_closed_engine_says_so(engine):
    with load_engine(engine) as loaded:
        pass
    with pytest.raises(EngineError, match="closed"):
        loaded.run(padded_batch([3]))


def test_loading_imports_nothing_of_the_build():
    engine = Path(__file__).parents[1] / "release/formats/a33959d/jagged"
    code = (
        "import sys, serrate.engine_builder as e; e.load_engine(sys.argv[1]); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, engine], capture_output=True, check=True)
    folders = {
        name.split(".")[2]
        for name in done.stdout.decode().split()
        if name.startswith("serrate.engine_builder.")
    }
    assert "runtime" in folders and folders.isdisjoint({"build", "check", "passes", "sources"})
