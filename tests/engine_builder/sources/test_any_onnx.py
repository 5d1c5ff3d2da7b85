"""What people bring: every opset, odd inputs, and weights in odd places."""

import json
import zlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.graphs.small import assert_as_onnxruntime, write_model

from serrate.engine_builder import BuildError, EngineError, build_engine, load_engine

NEWEST = onnx.defs.onnx_opset_version()
LAYER = """g (float[n, 2] x) => (float[n, 2] y)
<float[2, 2] w = {1, 2, 3, 4}, float[2] b = {1, -20}> {
    z = Gemm <transB = 1, alpha = 2.0> (x, w, b)
    y = Relu(z)
}"""
WEIGHT = np.random.default_rng(0).standard_normal((64, 64), np.float32)


def values(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def external_model(folder, name="model.onnx"):
    model = onnx.load(
        write_model(folder, "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", name)
    )
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(model, folder / name, save_as_external_data=True, location="poids é.bin")
    return folder / name


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(item for item in model.graph.initializer[0].external_data if item.key == key).value = value
    path.write_bytes(model.SerializeToString())


def assert_multiplies(path):
    found = load_engine(path).run({"x": values(3, 64)})["y"]
    np.testing.assert_allclose(found, values(3, 64) @ WEIGHT, atol=1e-4)


def test_every_opset(tmp_path):
    for opset in range(11, NEWEST + 1):
        backend = "torch" if (NEWEST - opset) % 2 else "onnxruntime"
        engine = load_engine(
            build_engine(write_model(tmp_path, LAYER, opset=opset), backend=backend)
        )
        assert engine.run({"x": np.ones((1, 2), np.float32)})["y"].tolist() == [[7, 0]], opset


def test_an_opset_past_the_newest(tmp_path):
    with pytest.raises(BuildError, match="upgrade onnx"):
        build_engine(write_model(tmp_path, LAYER, opset=NEWEST + 1))


def test_local_functions_that_call_each_other(tmp_path):
    header = '<domain: "acme", opset_import: ["" : 18, "acme" : 1]>'
    text = f"""g (float[n, 4] x) => (float[n, 4] y) {{ y = acme.Twice <slope = 0.5> (x) }}
    {header} Twice <slope> (a) => (c) {{ b = acme.Once <s: float = @slope> (a) c = Add(b, b) }}
    {header} Once <s> (a) => (b) {{ b = LeakyRelu <alpha: float = @s> (a) }}"""
    assert_as_onnxruntime(write_model(tmp_path, text), {"x": values(3, 4)})


def test_shapes_that_depend_on_values(tmp_path):
    text = """g (float[n] x) => (float[m] y, int64[1] count, float[k] kinds) <float zero = {0}> {
        positive = Greater(x, zero)
        places = NonZero(positive)
        rows = Transpose(places)
        y = GatherND(x, rows)
        count = Shape(y)
        rounded = Round(y)
        kinds = Unique(rounded)
    }"""
    feeds = [{"x": values(9)}, {"x": np.float32([-1, -2])}]
    config = assert_as_onnxruntime(write_model(tmp_path, text), *feeds).config
    assert config.outputs[0].shape == [None]
    assert ["Unique" in note for note in config.notes if "the CPU" in note] == [True]


@pytest.mark.parametrize(
    ("first", "second", "sizes"),
    [("?, ?", "?, ?", (3, 5)), ("3, 5", "3, 5", (3, 5)), ("-1, 5", "n, 5", (2, 5))],
    ids=["unnamed", "static", "negative"],
)
def test_kinds_of_dimension(tmp_path, first, second, sizes):
    text = f"g (float[{first}] a, float[{second}] b) => (float[?, ?] y) {{ y = Mul(a, b) }}"
    feed = {"a": values(*sizes), "b": values(*sizes) + 1}
    assert_as_onnxruntime(write_model(tmp_path, text), feed)


def test_scalar_bool_int64_and_uint8_inputs(tmp_path):
    text = """g (uint8[n, 3] pixels, bool[n, 3] keep, float gain, int64 shift, bool flip)
        => (float[n, 3] y, int64 twice, uint8[n, 3] same) {
        wide = Cast <to = 1> (pixels)
        scaled = Mul(wide, gain)
        chosen = Xor(keep, flip)
        y = Where(chosen, scaled, gain)
        twice = Add(shift, shift)
        same = Identity(pixels)
    }"""
    feed = {"pixels": np.uint8([[0, 128, 255]]), "keep": np.array([[True, False, False]])}
    feed |= {
        "gain": np.array(0.5, np.float32),
        "shift": np.array(2**61 + 1),
        "flip": np.array(True),
    }
    engine = assert_as_onnxruntime(write_model(tmp_path, text), feed)
    assert int(engine.run(feed)["twice"]) == 2**62 + 2


def test_initializers_that_are_listed_as_inputs_or_sparse(tmp_path):
    model = onnx.load(write_model(tmp_path, LAYER))
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [2, 2]))
    del model.graph.initializer[1]
    parts = numpy_helper.from_array(np.float32([5]), "b"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    onnx.save(model, tmp_path / "model.onnx")
    engine = assert_as_onnxruntime(tmp_path / "model.onnx", {"x": values(3, 2)})
    assert [info.name for info in engine.config.inputs] == ["x"]


def test_external_weights_from_another_directory_stay_unchanged(tmp_path, monkeypatch):
    (folder := tmp_path / "mes modèles").mkdir()
    (tmp_path / "elsewhere").mkdir()
    external_model(folder, "café 1.onnx")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert_multiplies(build_engine("../mes modèles/café 1.onnx"))
    build_engine("../mes modèles/café 1.onnx", backend="torch", precision="fp16", sparsity="prune")
    assert {path: path.read_bytes() for path in before} == before


def test_files_behind_the_hub_cache_s_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    external_model(snapshot)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert_multiplies(build_engine(snapshot / "model.onnx"))


def test_a_weight_that_lies_past_4_gib(tmp_path):
    model = external_model(tmp_path)
    with open(tmp_path / "poids é.bin", "wb") as file:
        file.seek(2**32 + 64)
        file.write(WEIGHT.tobytes())
    set_entry(model, "offset", str(2**32 + 64))
    assert_multiplies(build_engine(model))
    (tmp_path / "poids é.bin").unlink()


@pytest.mark.parametrize("name", ["model.onnx", "poids é.bin"])
def test_a_git_lfs_pointer(tmp_path, name):
    model = external_model(tmp_path)
    (tmp_path / name).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    )
    with pytest.raises(BuildError, match="git lfs pull"):
        build_engine(model)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_weight_path_that_leaves_the_folder(tmp_path, absolute):
    (folder := tmp_path / "inner").mkdir()
    (tmp_path / "other.bin").write_bytes(WEIGHT.tobytes())
    model, place = (
        external_model(folder),
        str(tmp_path / "other.bin") if absolute else "../other.bin",
    )
    engine = build_engine(model, tmp_path / "model.engine")
    set_entry(model, "location", place)
    with pytest.raises(BuildError, match="outside the model's folder"):
        build_engine(model)
    set_entry(engine / "graph.onnx", "location", place)
    config, graph = (
        json.loads((engine / "config.json").read_text()),
        (engine / "graph.onnx").read_bytes(),
    )
    config["files"]["graph.onnx"] = [len(graph), zlib.crc32(graph)]
    (engine / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match="outside the model's folder"):
        load_engine(engine)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }", "must be a tensor"),
        ("g (float[2] x) => (seq(float) y) { y = SequenceConstruct(x) }", "must be a tensor"),
        (
            'g (float[1, 1, 9] x) => (float[1, 1, n] y) { y = AveragePool <auto_pad = "SAME_UPPER",'
            " kernel_shape = [3], dilations = [2]> (x) }",
            "differs from onnx 1.24 on AveragePool",
        ),
    ],
    ids=["optional", "sequence", "runtime-fault"],
)
def test_refusals_name_the_cause(tmp_path, text, message):
    with pytest.raises(BuildError, match=message):
        build_engine(write_model(tmp_path, text, opset=19))
