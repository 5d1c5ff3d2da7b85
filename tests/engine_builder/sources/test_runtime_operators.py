"""Operators that only ONNX Runtime defines, against ONNX Runtime on the file as written."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from support.graphs.small import assert_as_onnxruntime

from serrate.engine_builder import BuildError, CheckError, InputError, build_engine, load_engine
from serrate.engine_builder.format.folder import GRAPH
from serrate.engine_builder.graph.files import read_graph
from serrate.engine_builder.sources.runtime_operators import spell

SMALL = {"max_batch_size": 5, "max_seq_len": 20}
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((3, 7, 8), np.float32)
WEIGHTS = {"g": [8], "b": [8], "c": [8], "w": [8, 8], "qkv": [8, 24], "bqkv": [24]}
WEIGHTS |= {"odd": [8, 20], "bodd": [20], "words": [30, 8], "places": [16, 8]}
WEIGHTS |= {"kinds": [2, 8], "kernel": [4, 7, 3], "heads": [1, 2, 7, 7]}
WEIGHTS |= {"cos": [16, 8], "sin": [16, 8], "wq": [8, 64], "wk": [8, 32], "wv": [8, 32]}
WEIGHTS |= {"packed": [8, 128], "cos4": [16, 4], "sin4": [16, 4]}
# Full, padded on the right, and on the left with a hole.
MASK = np.array([[1] * 7, [1] * 3 + [0] * 4, [0, 0, 1, 1, 0, 1, 1]], np.int32)


def write(folder, nodes, inputs="float[n, length, 8] x", opset=14, kind="float"):
    """`ms.` stands for ONNX Runtime's domain, and the names in `WEIGHTS` for random weights."""
    imports = f'["" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 1]'
    text = f"<ir_version: 8, opset_import: {imports}> m ({inputs}) => ({kind}[] y) {{ {nodes} }}"
    model = onnx.parser.parse_model(text.replace("ms.", "com.microsoft."))
    for name in WEIGHTS.keys() & set(re.findall(r"\w+", nodes)):
        values = np.random.default_rng(list(name.encode())).normal(0, 0.5, WEIGHTS[name])
        values = values.astype(np.float16 if kind == "float16" else np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def is_spelled_out(engine):
    return any("spelled out" in note for note in engine.config.notes)


LAYERS = [
    "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, g)",
    "s = Sin(x)  y = ms.SkipLayerNormalization<epsilon = 0.1>(x, s, g, b, c)",
    "s = Sin(x)  z, m, d, t = ms.SkipLayerNormalization(x, s, g)  y = Mul(z, t)",
    "s = Sin(x)  z, m, d, t = ms.SkipSimplifiedLayerNormalization(x, s, g, c)  y = Mul(z, t)",
    "z = ms.Gelu(x)  u = ms.BiasGelu(z, b)  y = ms.FastGelu(u, c)",
    "z = ms.QuickGelu(x)  y = ms.QuickGelu<alpha = 1.0>(z)",
    "z = ms.FusedMatMul<alpha = 0.3, transB = 1>(x, w)  y = ms.FusedMatMul<transA = 1>(z, x)",
    "y = ms.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
    """f = Flatten<axis = 2>(x)
    y = ms.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>(f, w, b)""",
    "y = ms.Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 4], scale = 0.7>(x, odd, bodd)",
    "y = ms.Attention<num_heads = 2, unidirectional = 1>(x, qkv, bqkv)",
    "s = Sin(x)  y = ms.MultiHeadAttention<num_heads = 4>(x, s, x, bqkv)",
]


@pytest.mark.parametrize(
    ("nodes", "opset"), [(n, (11, 14, 18)[i % 3]) for i, n in enumerate(LAYERS)]
)
def test_a_spelled_out_node_gives_the_files_answer(tmp_path, nodes, opset):
    engine = assert_as_onnxruntime(write(tmp_path, nodes, opset=opset), {"x": X}, **SMALL)
    assert is_spelled_out(engine)
    assert not engine.slow_steps()


@pytest.mark.parametrize(
    "nodes",
    [
        'y = ms.FusedConv<activation = "Clip", activation_params = [-0.5, 1.0]>(x, kernel)',
        'z = Conv(x, kernel)  y = ms.FusedConv<activation = "Relu">(x, kernel, , z)',
        "y = ms.Attention<num_heads = 2>(x, qkv, bqkv, , , heads)",
    ],
)
def test_nodes_of_a_fixed_length(tmp_path, nodes):
    model = write(tmp_path, nodes, "float[n, 7, 8] x")
    assert is_spelled_out(assert_as_onnxruntime(model, {"x": X}))


MASKS = {
    "int32[n, length] mask": MASK,
    "int32[n] mask": np.array([7, 3, 1], np.int32),
    "int32[n, length, length] mask": np.tile(np.tri(7, dtype=np.int32), (3, 1, 1)),
}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "call", ["Attention(x, qkv, bqkv, mask)", "MultiHeadAttention(x, x, x, , mask)"]
)
def test_each_form_of_a_mask(tmp_path, call, mask, causal):
    call = call.replace("(", f"<num_heads = 2, unidirectional = {causal}>(", 1)
    model = write(tmp_path, f"y = ms.{call}", f"float[n, length, 8] x, {mask}")
    feed = {"x": X, "mask": MASKS[mask]}
    engine = load_engine(build_engine(model, backend="torch", no_fusion=True, **SMALL), "cpu")
    (expected,) = onnxruntime.InferenceSession(model).run(None, feed)
    # Under a causal mask, padding on the left has no key.
    has_key = MASK.cumsum(1) > 0
    np.testing.assert_allclose(engine.run(feed)["y"][has_key], expected[has_key], 1e-5, 1e-5)
    assert is_spelled_out(engine)


ENCODER = """i = Cast<to = 6>(ids)  m = Cast<to = 6>(attention_mask)
    e, count = ms.EmbedLayerNormalization(i, , words, places, , g, b, m)
    a = ms.Attention<num_heads = 2>(e, qkv, bqkv, count)
    h = ms.SkipLayerNormalization(a, e, g, b, c)  y = ms.FastGelu(h, b)"""
TOKENS = "int64[n, length] ids, int64[n, length] attention_mask"


@pytest.mark.parametrize(("backend", "kind"), [("onnxruntime", "float"), ("torch", "float16")])
def test_an_optimised_encoder_is_fused_packed_and_merged(tmp_path, backend, kind):
    model = write(tmp_path, ENCODER, TOKENS, opset=11, kind=kind)
    engine = load_engine(build_engine(model, backend=backend), "cpu")
    assert "padding: removed" in engine.config.notes
    assert engine.config.check.batchable_across_lengths
    assert engine.config.limits.dims["length"].max == 16
    feed = {"ids": RANDOM.integers(0, 30, (3, 7)), "attention_mask": MASK.astype(np.int64)}
    with pytest.raises(InputError, match=r"\[2, 0\] in 'attention_mask'.* pad on the right"):
        engine.run(feed)
    feed = {name: values[:2] for name, values in feed.items()}
    (expected,), real = onnxruntime.InferenceSession(model).run(None, feed), MASK[:2] == 1
    allowed = 1e-5 if kind == "float" else 1e-2
    np.testing.assert_allclose(engine.run(feed)["y"][real], expected[real], allowed, allowed)


DECODER = """e = Gather(words, ids)  q = MatMul(e, wq)  k = MatMul(e, wk)  v = MatMul(e, wv)
    p = MatMul(e, packed)  axis = Constant<value_ints = [1]>()  one = Constant<value_int = 1>()
    count = ReduceSum(attention_mask, axis)  less = Sub(count, one)  last = Cast<to = 6>(less)
    shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
    zero = Constant<value_ints = [0]>()"""
GROUPED = "y, pk, pv = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2"


@pytest.mark.parametrize(
    ("nodes", "description"),
    [
        (f"{GROUPED}, do_rotary = 1>(q, k, v, , , last, total, cos, sin)", "causal"),
        (
            f"""{GROUPED}, do_rotary = 1, rotary_interleaved = 1, local_window_size = 3,
            softcap = 2.0, scale = 0.5>(p, , , , , last, total, cos, sin)""",
            "causal, window 2 back, softcap 2",
        ),
        (
            f"""a = ms.RotaryEmbedding(q, ids, cos, sin)
            r = ms.RotaryEmbedding<interleaved = 1, num_heads = 2, rotary_embedding_dim = 8>(
                k, zero, cos4, sin4
            )
            {GROUPED}>(a, r, v, , , last, total)""",
            "causal",
        ),
    ],
)
def test_grouped_and_rotary_nodes_are_fused_packed_and_merged(tmp_path, nodes, description):
    model = write(tmp_path, f"{DECODER} {nodes}", TOKENS)
    feed = {"ids": RANDOM.integers(0, 16, (2, 7)), "attention_mask": MASK[:2].astype(np.int64)}
    engine = load_engine(build_engine(model, backend="torch"), "cpu")
    notes, real = "\n".join(engine.config.notes), MASK[:2] == 1
    assert f"fused 1 of 1 (no bias, key mask, {description}, 2 heads for each key head)" in notes
    assert "padding: removed" in notes and engine.config.check.batchable_across_lengths
    assert engine.config.limits.dims["length"].max == 16
    (expected,) = onnxruntime.InferenceSession(model).run(None, feed)
    np.testing.assert_allclose(engine.run(feed)["y"][real], expected[real], 1e-5, 1e-5)
    narrow = build_engine(model, backend="torch", precision="bf16", no_check=True)
    lookups = [node for node in read_graph(narrow / GRAPH).nodes if node.op == "Gather"]
    assert {n.inputs[0].dtype.name for n in lookups if n.inputs[0].shape[0] == 16} == {"float32"}


def test_with_padding_kept_a_counted_mask_may_be_any(tmp_path):
    feed = {"ids": RANDOM.integers(0, 30, (3, 7)), "attention_mask": MASK.astype(np.int64)}
    assert_as_onnxruntime(write(tmp_path, ENCODER, TOKENS), feed, keep_padding=True)


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("y = LayerNormalization<epsilon = 0.1>(x, g, b)", ["n", "length", 8]),
        ("z, d = SimplifiedLayerNormalization(x, g)  y = Mul(z, d)", ["n", "length", 8]),
        ("y = ms.Attention<num_heads = 2>(x, qkv, bqkv)", ["n", "length", 8]),
        ("z = ms.Trilu<upper = 0>(x)  y = Sin(z)", ["n", "length", 8]),
        ("v = ms.Inverse(w)  y = MatMul(x, v)", ["n", "length", 8]),
        (
            """s = Constant<value = float {0.1}>()  q = QuantizeLinear(w, s)
            z = ms.DynamicQuantizeMatMul(x, q, s)  y = Neg(z)""",
            ["n", "length", 8],
        ),
        (
            """f = Flatten<axis = 2>(x)
            z = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(f)  y = Sin(z)""",
            None,
        ),
    ],
)
def test_other_nodes_get_types_and_shapes(tmp_path, nodes, shape):
    engine = assert_as_onnxruntime(write(tmp_path, nodes), {"x": X}, **SMALL)
    assert shape is None or engine.config.outputs[0].shape == shape


def test_a_wrong_spelling_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setitem(spell._SPELLINGS, "Gelu", spell._SPELLINGS["QuickGelu"])
    with pytest.raises(CheckError, match=r"ONNX Runtime's operators, .* changes output"):
        build_engine(write(tmp_path, "y = ms.Gelu(x)"), backend="torch", precision="bf16", **SMALL)


def test_an_operator_of_a_later_opset_stays_unknown(tmp_path):
    with pytest.raises(BuildError, match=r"Gelu .* unknown operator"):
        build_engine(write(tmp_path, "y = Gelu(x)"))


def test_a_list_of_maps_is_refused_by_name(tmp_path):
    model = onnx.load(path := write(tmp_path, "y = ai.onnx.ml.ZipMap(x)", "float[n, 2] x"))
    score = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    row = onnx.helper.make_map_type_proto(onnx.TensorProto.INT64, score)
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(row))
    onnx.save(model, path)
    with pytest.raises(BuildError, match=r"output 'y' .* without its ZipMap"):
        build_engine(path)


@pytest.mark.parametrize(
    "call",
    [
        "ImageScaler<scale = 2.0, bias = [1.0, 2.0, 3.0]>",
        "Affine<alpha = 2.0, beta = 1.0>",
        "Scale<scale = 3.0>",
        "ScaledTanh<alpha = 2.0, beta = 0.5>",
        "ParametricSoftplus<alpha = 2.0, beta = 0.5>",
        "ThresholdedRelu<alpha = 0.5>",
        "Crop<border = [1, 2, 0, 1]>",
        "Crop<border = [1, 2, 0, 0], scale = [2, 3]>",
    ],
)
def test_an_operator_that_onnx_withdrew(tmp_path, call):
    model = write(tmp_path, f"y = {call}(x)", "float[n, 3, 7, 8] x", opset=8)
    assert_as_onnxruntime(model, {"x": X[None]})


def test_a_model_that_quantises_stays_as_written(tmp_path):
    nodes = (
        "z = ms.Gelu(x)  q, s, zero = DynamicQuantizeLinear(z)  y = DequantizeLinear(q, s, zero)"
    )
    assert not is_spelled_out(assert_as_onnxruntime(write(tmp_path, nodes), {"x": X}, **SMALL))
