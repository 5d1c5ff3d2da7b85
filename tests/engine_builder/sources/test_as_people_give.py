"""Names of dimensions, flags and samples in the forms that exporters and people give them."""

import numpy as np
import onnx
import pytest
from support.graphs.small import assert_as_onnxruntime, write_model

from serrate.engine_builder import BuildError, InputError, build_engine, load_engine
from serrate.engine_builder.cli import main
from serrate.engine_builder.inspection.cli import main as inspect_main

POOL = "g (float[n, 3, side, side] x) => (float[n, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
WIDE = {"x": np.random.default_rng(0).standard_normal((2, 3, 4, 9), np.float32)}
MIXED = """g (float[n, 2] x, int64[n, 2] k, bool[n, 2] on) => (float[n, 2] y) {
    real = Cast<to = 1>(k)  y = Where(on, x, real) }"""


@pytest.mark.parametrize("name", ["?", "None", "NULL", "-1", "*", "unknown", "dynamic_axis"])
def test_a_placeholder_says_nothing_of_equal_sizes(tmp_path, name):
    model = onnx.load(path := write_model(tmp_path, POOL))
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    onnx.save(model, path)
    with load_engine(build_engine(path, max_shapes={"x": (4, 3, 16, 16)})) as engine:
        np.testing.assert_allclose(engine.run(WIDE)["y"][..., 0, 0], WIDE["x"].mean((2, 3)), 1e-5)


@pytest.mark.parametrize("options", [{"samples": WIDE}, {"max_shapes": "x:2x3x8x16"}])
def test_sizes_that_disagree_split_a_name(tmp_path, options):
    engine = assert_as_onnxruntime(write_model(tmp_path, POOL), WIDE, **options)
    assert engine.config.inputs[0].shape == ["n", 3, "side", "x_3"]


def test_a_name_that_nothing_contradicts_stays_one_dimension(tmp_path):
    engine = load_engine(build_engine(write_model(tmp_path, POOL), max_shapes="x:2x3x16x16"))
    with pytest.raises(InputError, match="same size"):
        engine.run(WIDE)


def test_an_input_that_no_flag_names_follows_by_axis(tmp_path):
    body = "g (float[n, n] a, float[n, n] b) => (float[n, n] y) { y = Add(a, b) }"
    config = load_engine(build_engine(write_model(tmp_path, body), max_shapes="a:4x9")).config
    assert [info.shape for info in config.inputs] == [["n", "a_1"]] * 2


def test_flags_in_any_case_and_with_underscores(tmp_path, capsys):
    model = write_model(tmp_path, POOL)
    flags = ["--Backend=TORCH", "--precision", "BF16", "--max_batch_size", "4", "--keep_padding"]
    assert main([str(model), *flags, "--max_shapes=x:4X3X8X8", "--sparsity", "Off"]) == 0
    config = load_engine(path := tmp_path / "model.engine").config
    assert (config.backend, config.precision) == ("torch", "bf16")
    assert [span.max for span in config.limits.dims.values()] == [4, 8]
    assert inspect_main([str(path), "--BENCH", "--device", "CPU", "--shapes", "x:2X3X5X5"]) == 0
    assert "side 5" in capsys.readouterr().out
    assert (
        load_engine(build_engine(model, backend="Torch", precision="FP16")).config.precision
        == "fp16"
    )


def test_samples_in_other_types_and_with_other_keys(tmp_path):
    x, k = np.array([[0.1, 2]]), np.array([[3, 4]], np.int32)
    texts = np.array(["a", None], object)
    np.savez(tmp_path / "samples.npz", x=x, k=k, on=np.array([[1, 0]]), texts=texts)
    path = build_engine(write_model(tmp_path, MIXED), samples=tmp_path / "samples.npz")
    with np.load(path / "check.npz") as stored:
        np.testing.assert_array_equal(stored["0.expected.0"], np.float32([[0.1, 4]]), strict=True)


@pytest.mark.parametrize(("name", "value"), [("k", 1.5), ("k", np.nan), ("on", 2), ("x", 1e60)])
def test_a_sample_that_its_input_cannot_hold_is_refused(tmp_path, name, value):
    samples = {key: np.ones((1, 2)) for key in ("x", "k", "on")} | {name: np.full((1, 2), value)}
    with pytest.raises(BuildError, match=f"the sample '{name}' holds"):
        build_engine(write_model(tmp_path, MIXED), samples=samples)


def test_damaged_samples_are_named(tmp_path):
    np.savez_compressed(path := tmp_path / "samples.npz", **WIDE)
    data = path.read_bytes()
    path.write_bytes(data[:60] + b"\xff" * 40 + data[100:])
    with pytest.raises(BuildError, match=r"cannot read the samples .*samples\.npz"):
        build_engine(write_model(tmp_path, POOL), samples=path)
