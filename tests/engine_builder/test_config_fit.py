"""An edited config is refused by name, and a rebuild replaces whatever is left of an engine."""

import json
import shutil
from codecs import BOM_UTF8
from pathlib import Path

import numpy as np
import pytest
from support.servers.serving import engine_from_text

from serrate.engine_builder import BuildError, EngineError, build_engine, load_engine

RELEASED = Path(__file__).parents[1] / "release/formats/a33959d"
GONE = object()


def edit(engine, place, value):
    config = node = json.loads((engine / "config.json").read_text())
    *parents, last = (int(key) if key.isdecimal() else key for key in place.split("/"))
    for key in parents:
        node = node[key]
    if value is GONE:
        del node[last]
    else:
        node[last] = value
    (engine / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "place", "value", "words"),
    [
        ("bf16", "inputs/0/name", "ids", "inputs are .'ids'"),
        ("bf16", "inputs/1", GONE, "inputs are"),
        ("bf16", "inputs/0/dtype", "int32", "'int32' but is int64"),
        ("bf16", "inputs/0/shape", ["length", "batch"], "'input_ids' has the shape"),
        ("bf16", "outputs/0/name", "embedding", "outputs are .'embedding'"),
        ("bf16", "outputs/0/dtype", "no type", "'no type' but is float32"),
        ("bf16", "outputs/0/shape", ["batch", "length", 31], "has the shape"),
        ("bf16", "outputs/0/shape", ["length", "batch", 32], "has the shape"),
        ("bf16", "outputs/0/shape", ["batch", "other", 32], "has the shape"),
        ("bf16", "outputs/0/shape", ["batch", "?", 32], "not a dimension"),
        ("jagged", "outputs/1", GONE, "outputs are"),
        ("bf16", "limits/dims/length", GONE, "limits the dimensions"),
        ("bf16", "limits/dims/length/min", 17, "must rise"),
        ("bf16", "limits/dims/length/max", 4096, "built for 16"),
        ("bf16", "limits/token_dims", [["batch", "rows"]], "counts tokens along"),
        ("bf16", "limits/max_num_tokens", 0, "max_num_tokens is 0"),
        ("bf16", "limits/max_num_tokens", None, "or neither"),
        ("control_flow", "limits/counts_packed_tokens", True, "keeps the padding"),
        ("bf16", "value_rules/0/tensor", "ids", "reads 'ids'"),
        ("bf16", "value_rules/0/sizes", [], "has no size"),
        ("bf16", "value_rules/0/sizes", ["words"], "no such dimension"),
        ("bf16", "value_rules/0/sizes", [9600], "no index rule for 'input_ids'"),
        ("bf16", "value_rules/0", GONE, "no index rule for 'input_ids'"),
        ("bf16", "value_rules/1", GONE, "no mask rule for 'attention_mask'"),
        ("jagged", "value_rules/2", GONE, "no offsets rule for 'history_offsets'"),
        ("bf16", "padding/input", "mask", "no input with two axes"),
        ("bf16", "padding/input", "input_ids", "graph reads .'attention_mask'"),
        ("bf16", "padding/value", 1, "which the graph keeps"),
        ("bf16", "padding/value", 7, "only 0 and 1"),
        ("bf16", "precision", "fp8", "'fp8'"),
        ("bf16", "precision", "fp32", "matmuls are bfloat16"),
        ("bf16", "backend", "onnxruntime", "its backend has fp32"),
        ("bf16", "plugins", {}, "jagged_attention"),
        ("bf16", "rows_are_independent", True, "no rule for offsets"),
        ("bf16", "check/sizes/0", GONE, "lists 3 cases"),
        ("bf16", "check/sizes/0", {"n": 1}, "check ran at"),
        ("bf16", "check/errors", {}, "has errors for"),
        ("bf16", "check/errors/last_hidden_state/allowed", -1, "at least 0"),
        ("bf16", "text", {"task": "embed", "max_length": 8}, "does not list 'tokenizer.json'"),
        ("embedder", "text/task", "rerank", "text task is 'rerank'"),
        ("embedder", "text/max_length", 33, "takes 1 to 32"),
        ("embedder", "text/pad_id", 96, "from 0 to 95"),
        ("embedder", "text/default_prompt", "other", "prompt 'other'"),
        ("embedder", "text/unpooled_tokens", {}, "pooling_mask"),
        ("bf16", "files", {}, "does not list"),
        ("bf16", "files/weights.bin", GONE, "does not list 'weights.bin'"),
        ("bf16", "files/check.npz", GONE, "does not list 'check.npz'"),
    ],
)
def test_an_edited_config_of_a_released_engine_is_refused(tmp_path, name, place, value, words):
    engine = shutil.copytree(RELEASED / name, tmp_path / name)
    edit(engine, place, value)
    with pytest.raises(EngineError, match=words):
        load_engine(engine, "cpu")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    text = "g (float[batch, 2] x) => (float[batch, 2] y) { y = Neg(x) }"
    return engine_from_text(tmp_path_factory.mktemp("fit"), "m", text, backend="torch")


@pytest.fixture
def engine(built, tmp_path):
    return shutil.copytree(built, tmp_path / "m.engine")


def assert_negates(engine):
    assert load_engine(engine, "cpu").run({"x": np.ones((1, 2), "f")})["y"].tolist() == [[-1, -1]]


@pytest.mark.parametrize(
    ("place", "value"),
    [("precision", "fp16"), ("padding", {"input": "x", "value": 0}), ("outputs/0/shape", None)],
)
def test_an_edit_that_the_graph_cannot_show_is_refused(engine, place, value):
    edit(engine, place, value)
    with pytest.raises(EngineError, match=f"'{place.split('/')[0]}' is not what the build wrote"):
        load_engine(engine, "cpu")


def test_a_config_saved_again_by_an_editor_loads(engine):
    config = json.loads((engine / "config.json").read_text()) | {"notes": ["mine"]}
    text = json.dumps(config, indent="\t", sort_keys=True).replace("\n", "\r\n")
    (engine / "config.json").write_bytes(BOM_UTF8 + text.encode())
    assert_negates(engine)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    "damage",
    [
        lambda e: cut(e / "config.json", 0),
        lambda e: (cut(e / "config.json", 300), (e / "graph.onnx").unlink()),
        lambda e: (e / "config.json").unlink(),
        lambda e: (e / "config.json").write_text("[]"),
        lambda e: edit(e, "files", {}),
        lambda e: edit(e, "files", None),
        lambda e: cut(e / "graph.onnx", 0),
        lambda e: [(e / n).write_text("x") for n in (".DS_Store", "Thumbs.db", "._graph.onnx")],
    ],
)
def test_a_rebuild_replaces_a_damaged_or_littered_engine(built, engine, damage):
    damage(engine)
    build_engine(built.with_suffix(".onnx"), engine, backend="torch", no_check=True)
    assert_negates(engine)


def test_a_rebuild_replaces_a_text_engine_with_no_config(built, tmp_path):
    engine = shutil.copytree(RELEASED / "embedder", tmp_path / "e")
    (engine / "config.json").unlink()
    assert_negates(build_engine(built.with_suffix(".onnx"), engine, backend="torch", no_check=True))


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "tokenizer.json", ".env", "._folder/mine"])
def test_a_rebuild_keeps_a_users_file(built, engine, name, damaged):
    (engine / name).parent.mkdir(exist_ok=True)
    (engine / name).write_text('{\n  "version": "1.0"}')
    if damaged:
        cut(engine / "config.json", 300)
    with pytest.raises(BuildError, match=f"holds '{name.split('/')[0]}'"):
        build_engine(built.with_suffix(".onnx"), engine)
    assert (engine / name).is_file()


def test_a_users_files_with_an_engines_names_are_no_engine(built, tmp_path):
    shutil.copy(built.with_suffix(".onnx"), tmp_path / "graph.onnx")
    (tmp_path / "weights.bin").write_bytes(b"mine")
    (tmp_path / "config.json").write_text('{"backend": "torch", "format_version": 1}')
    with pytest.raises(BuildError, match="would be lost"):
        build_engine(built.with_suffix(".onnx"), tmp_path)
    assert (tmp_path / "weights.bin").read_bytes() == b"mine"
