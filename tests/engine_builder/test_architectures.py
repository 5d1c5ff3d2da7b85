"""Models that are not text encoders, and ONNX's own Attention node, against ONNX Runtime."""

import re

import numpy as np
import onnxruntime
import pytest
from support.graphs.small import assert_as_onnxruntime, write_model
from support.models.zoo import ARCHITECTURES, export_model, inputs_for, tiny

from serrate.engine_builder import build_engine, load_engine


def assert_matches(model, kind, path, backend):
    feed = {name: values for name, (values, _) in inputs_for(kind, model.config, 3, 21).items()}
    sizes = {"max_batch_size": 4} | ({"max_seq_len": 32} if "input_ids" in feed else {})
    engine = load_engine(build_engine(path, backend=backend, **sizes), "cpu")
    (found,), (expected,) = (
        engine.run(feed).values(),
        onnxruntime.InferenceSession(path).run(None, feed),
    )
    kept = feed["attention_mask"] == 1 if "attention_mask" in feed else ...
    (error,) = engine.config.check.errors.values()
    assert np.linalg.norm((found - expected)[kept]) <= error.allowed * np.linalg.norm(
        expected[kept]
    )
    assert not any(note.startswith("fallback") for note in engine.config.notes)
    return engine.config


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_it_builds_with_only_its_sizes(tmp_path, kind):
    model = tiny(kind)
    path = export_model(kind, model, tmp_path / "model.onnx")
    for backend in ("onnxruntime", "torch"):
        assert_matches(model, kind, path, backend)


def test_the_attention_node_is_fused_and_its_padding_removed(tmp_path):
    text = """g (float[b, t, 8] x, bool[b, t] mask) => (float[b, t, 8] y)
    <int64[2] middle = {1, 2}, int64[1] one = {1}> {
        row = Unsqueeze(mask, middle)
        length = Shape <start = 1> (mask)
        square = Concat <axis = 0> (one, one, length, one)
        keys = Tile(row, square)
        k = Tanh(x)
        y = Attention <q_num_heads = 2, kv_num_heads = 2> (x, k, x, keys)
    }"""
    path = write_model(tmp_path, text, opset=23)
    engine = load_engine(build_engine(path, max_seq_len=32))
    assert engine.config.plugins == {"jagged_attention": 1}
    assert "padding: removed" in engine.config.notes
    mask = np.arange(9) < np.array([[9], [4]])
    feed = {"x": np.random.default_rng(0).standard_normal((2, 9, 8), np.float32), "mask": mask}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(engine.run(feed)["y"][mask], expected[mask], atol=1e-5)


def test_the_attention_node_where_a_query_has_no_key(tmp_path):
    text = """g (float[1, 1, 4, 2] q, float[4, 4] bias) => (float[1, 1, 4, 2] y) {
        y = Attention(q, q, q, bias)
    }"""
    random = np.random.default_rng(0)
    feed = {"q": random.random((1, 1, 4, 2), np.float32), "bias": random.random((4, 4), np.float32)}
    feed["bias"][1], feed["bias"][2] = -np.inf, np.finfo(np.float32).min
    assert_as_onnxruntime(write_model(tmp_path, text, opset=23), feed)


@pytest.mark.parametrize(
    ("options", "description"),
    [
        ("is_causal = 1", "causal"),
        ("is_causal = 1, softcap = 2.0", "causal, softcap 2"),
        ("left_window_size = 3, right_window_size = 1", "window 3 back and 1 ahead"),
    ],
)
def test_the_attention_node_with_shared_heads(tmp_path, options, description):
    text = f"""g (float[b, t, 16] q, float[b, t, 8] k) => (float[b, t, 16] y) {{
        y = Attention <q_num_heads = 4, kv_num_heads = 2, {options}> (q, k, k)
    }}"""
    q = np.random.default_rng(0).standard_normal((2, 9, 16), np.float32)
    feed = {"q": q, "k": q[..., 3:11].copy()}
    path = write_model(tmp_path, text, opset=25 if "window" in options else 23)
    notes = assert_as_onnxruntime(path, feed, max_seq_len=32).config.notes
    assert (
        f"attention: fused 1 of 1 (no bias, no mask, {description}, 2 heads for each key head)"
        in notes
    )
    assert not any(note.startswith("fallback") for note in notes)


@pytest.mark.parametrize(
    ("shape", "options", "tables"),
    [
        ("b, t, 16", "num_heads = 2", "float[20, 4] cos, float[20, 4] sin, int64[b, t] positions"),
        ("b, 2, t, 8", "interleaved = 1", "float[b, t, 4] cos, float[b, t, 4] sin"),
        ("b, 2, t, 8", "rotary_embedding_dim = 4", "float[b, t, 2] cos, float[b, t, 2] sin"),
    ],
)
def test_the_rotary_node(tmp_path, shape, options, tables):
    declared = re.findall(r"(\w+)\[(.*?)\] (\w+)", inputs := f"float[{shape}] x, {tables}")
    random, feed = np.random.default_rng(0), {}
    for kind, dims, name in declared:
        sizes = [int({"b": 2, "t": 9}.get(dim, dim)) for dim in dims.split(", ")]
        feed[name] = (
            random.random(sizes, np.float32) if kind == "float" else random.integers(0, 20, sizes)
        )
    call = f"RotaryEmbedding <{options}> ({', '.join(feed)})"
    text = f"g ({inputs}) => (float[{shape}] y) {{ y = {call} }}"
    engine = assert_as_onnxruntime(write_model(tmp_path, text, opset=23), feed, samples=feed)
    assert not engine.slow_steps()
