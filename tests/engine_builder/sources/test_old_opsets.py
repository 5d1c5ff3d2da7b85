"""Models from before opset 11, against ONNX Runtime on the untouched file."""

import numpy as np
import onnx
import onnx.version_converter
import pytest
from onnx import numpy_helper
from support.graphs.small import assert_as_onnxruntime, write_model

from serrate.engine_builder import BuildError, build_engine, load_engine

# Each of these attributes later became an input.
MOVED = """g (float[n, 4] x) => (float[n, 3] y, int64[n, 2] places) {
    low = Clip <min = -0.5, max = 0.75> (x)
    wide = Pad <pads = [0, 1, 0, 0], value = 2.0> (low)
    y = Slice <starts = [0], ends = [3], axes = [1]> (wide)
    top, places = TopK <k = 2> (x)
}"""
X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


@pytest.mark.parametrize("opset", [7, 9])
def test_attributes_that_became_inputs(tmp_path, opset):
    engine = assert_as_onnxruntime(write_model(tmp_path, MOVED, opset=opset), {"x": X})
    assert (
        f"opset: raised from {opset} to 11, with the same answers in the check"
        in engine.config.notes
    )


def test_a_missing_bound_still_clips_infinity(tmp_path):
    text = "g (float[n] x) => (float[n] y) { y = Clip<min = 0.0>(x) }"
    feed = {"x": np.array([-np.inf, 1, np.inf], np.float32)}
    assert_as_onnxruntime(write_model(tmp_path, text, opset=9), feed)


@pytest.mark.parametrize("scales", ["grow", "shrink", "given"])
def test_a_nearest_resize_that_may_shrink_is_refused(tmp_path, scales):
    text = f"""g (float[1, 1, 10] x, float[3] given) => (float[1, 1, m] y)
        <float[3] grow = {{1, 1, 1.5}}, float[3] shrink = {{1, 1, 0.6}}> {{
        y = Resize(x, {scales}) }}"""
    path = write_model(tmp_path, text, opset=10)
    if scales == "grow":
        x = np.arange(10, dtype=np.float32).reshape(1, 1, 10)
        assert_as_onnxruntime(path, {"x": x, "given": np.ones(3, np.float32)})
    else:
        with pytest.raises(BuildError, match=r"Resize .* may shrink.*export it again"):
            build_engine(path, no_check=True)


def test_external_weights_that_are_listed_as_inputs(tmp_path):
    text = "g (float[n, 4] x, float[4, 512] w) => (float[n, 512] y) { y = MatMul(x, w) }"
    model = onnx.load(path := write_model(tmp_path, text, opset=8))
    weight = np.random.default_rng(1).standard_normal((4, 512), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    model.ir_version = 3
    onnx.save(model, path, save_as_external_data=True, location="weights")
    assert_as_onnxruntime(path, {"x": X})


@pytest.mark.parametrize("options", [{}, {"sparsity": "prune"}])
def test_the_check_sees_a_wrong_conversion(tmp_path, monkeypatch, options):
    convert = onnx.version_converter.convert_version

    def without_the_upper_bound(model, opset):
        model = convert(model, opset)
        del next(node for node in model.graph.node if node.op_type == "Clip").input[2]
        return model

    monkeypatch.setattr(onnx.version_converter, "convert_version", without_the_upper_bound)
    with pytest.raises(BuildError, match="from 9 to 11 changes output 'y'"):
        build_engine(write_model(tmp_path, MOVED, opset=9), **options)


def test_a_file_that_onnx_runtime_cannot_run_builds_only_unchecked(tmp_path):
    path = write_model(tmp_path, "g (float[3, 4] x) => (float[3, 4] y) { y = Add(x, x) }", opset=6)
    with pytest.raises(BuildError, match=r"from 6 to 11 cannot be checked.*--no-check"):
        build_engine(path)
    engine = load_engine(build_engine(path, no_check=True))
    np.testing.assert_array_equal(engine.run({"x": X})["y"], 2 * X)
    assert any(note.endswith("not checked (--no-check)") for note in engine.config.notes)


def test_a_conversion_that_fails_names_its_cause(tmp_path):
    text = "g (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }"
    with pytest.raises(BuildError, match=r"opset 6, and onnx cannot convert it.*\(.+\); export"):
        build_engine(write_model(tmp_path, text, opset=6))
