"""A shape that is inferred replaces the model's own `Shape`, so it must hold at every size."""

import numpy as np
import onnxruntime
import pytest
import torch
from support.graphs.small import assert_as_onnxruntime, write_model
from support.models.text import export

from serrate.engine_builder import build_engine, load_engine

SIZES = """n = Shape<end = 1>(x)  half = Div(n, two)  less = Sub(n, one)  fewer = Sub(n, two)"""
CONSTANTS = "int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}, int64[1] rest = {-1}"


def reshaping(folder, target, data="x", allowzero=0):
    text = f"""g (float[n, 4] x) => (float[?, ?] y, int64[2] shape) <{CONSTANTS}> {{
        {SIZES}  tail = Slice(x, one, n)  target = Concat<axis = 0>({target})
        y = Reshape<allowzero = {allowzero}>({data}, target)  shape = Shape(y) }}"""
    return write_model(folder, text)


def feeds(*lengths):
    return [{"x": np.arange(4 * n, dtype=np.float32).reshape(n, 4)} for n in lengths]


@pytest.mark.parametrize(
    ("target", "allowzero", "lengths"),
    [
        ("half, rest", 0, (4, 1)),
        ("less, rest", 0, (3, 1)),
        ("fewer, four", 0, (2, 1)),
        ("fewer, four", 1, (1,)),
    ],
)
def test_a_computed_size_that_turns_out_0_or_minus_1(tmp_path, target, allowzero, lengths):
    model = reshaping(tmp_path, target, allowzero=allowzero)
    engine = assert_as_onnxruntime(model, *feeds(*lengths), no_check=True)
    assert engine.config.outputs[0].shape[0] is None


@pytest.mark.parametrize(
    ("target", "data"), [("n, rest", "x"), ("less, four", "tail"), ("four, less", "tail")]
)
def test_a_size_that_cannot_mislead_stays_known(tmp_path, target, data):
    engine = assert_as_onnxruntime(reshaping(tmp_path, target, data), *feeds(2, 5), no_check=True)
    assert None not in engine.config.outputs[0].shape


class Patches(torch.nn.Module):
    def __init__(self, then):
        super().__init__()
        self.embed, self.then = torch.nn.Conv2d(3, 6, 4, 4), then

    def forward(self, x):
        patches = self.embed(x)
        return self.then(patches, *patches.shape)


@pytest.mark.parametrize(
    "then",
    [
        lambda y, b, c, h, w: y.permute(0, 2, 3, 1).reshape(b, h * w, -1),
        lambda y, b, c, h, w: y.flatten(2).transpose(1, 2).reshape(b, h, w, -1),
    ],
)
def test_a_size_that_is_0_only_with_no_elements_keeps_a_model_batchable(tmp_path, then):
    axes, inputs = {"x": {0: "b", 2: "h", 3: "w"}}, {"x": torch.ones(2, 3, 8, 12)}
    path = export(Patches(then), tmp_path / "m.onnx", inputs=inputs, dynamic_axes=axes)
    feed = {"x": np.random.default_rng(0).standard_normal((3, 3, 17, 9), np.float32)}
    engine = assert_as_onnxruntime(path, feed, min_shapes="x:1x3x4x4", max_shapes="x:4x3x20x20")
    assert engine.config.check.batchable


@pytest.mark.parametrize(
    ("length", "scale", "known"),
    [("n", 0.7, False), ("10", 0.7, False), ("10", 0.3, True), ("n", 1.5, True)],
)
def test_a_resize_by_a_scale(tmp_path, length, scale, known):
    text = f"""g (float[1, 1, {length}] x) => (float[1, 1, ?] y, int64[3] shape)
        <float[3] scales = {{1, 1, {scale}}}> {{ y = Resize(x, , scales)  shape = Shape(y) }}"""
    feed = {"x": np.arange(10, dtype=np.float32).reshape(1, 1, 10)}
    model = write_model(tmp_path, text)
    engine = load_engine(build_engine(model, backend="torch", no_check=True))
    # ONNX Runtime's optimiser folds a fixed `shape` to one that `y` does not have.
    found, (y,) = engine.run(feed), onnxruntime.InferenceSession(model).run(["y"], feed)
    np.testing.assert_array_equal(found["y"], y, strict=True)
    assert tuple(found["shape"]) == y.shape
    assert (engine.config.outputs[0].shape[2] is not None) == known


@pytest.mark.parametrize("height", ["n", "3"])
def test_a_resize_that_keeps_its_aspect_ratio(tmp_path, height):
    text = f"""g (float[1, 1, {height}, 4] x) => (float[1, 1, ?, ?] y, int64[4] shape)
        <int64[2] sizes = {{5, 5}}> {{
        y = Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(x, , , sizes)
        shape = Shape(y) }}"""
    feed = {"x": np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)}
    assert_as_onnxruntime(write_model(tmp_path, text), feed, no_check=True)
