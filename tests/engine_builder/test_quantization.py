"""--quantization: what is chosen, stored, computed and reported."""

import re
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support.generation import prompts_of
from support.graphs.small import hugging_face, padded_batch, unmasked_error
from support.models.decoders import decoder_onnx
from support.models.text import tiny_model, tiny_onnx
from support.oracles.fp8 import in_fp8, with_fp8_layers
from support.tensorrt import needs_rtx, notes_of, steps_of

from serrate.engine_builder import (
    BuildError,
    CheckError,
    SamplingParams,
    build_engine,
    cli,
    load_engine,
)
from serrate.engine_builder.backends import machine, onnxruntime_int8
from serrate.engine_builder.backends.pytorch.linear import fp8_matmuls
from serrate.engine_builder.backends.tensorrt.qdq import add_qdq_nodes
from serrate.engine_builder.format.folder import GRAPH, read_config
from serrate.engine_builder.graph.files import model_from_graph, read_graph
from serrate.engine_builder.inspection.summary import summary_of
from serrate.engine_builder.quantization import stage

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
LIMITS = {"max_batch_size": 4, "max_seq_len": 40}
OUTPUT = "last_hidden_state"
FP8 = {"quantization": "fp8", "backend": "torch"}
INT8 = {"quantization": "int8", "backend": "onnxruntime"}
fp8_here = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9),
    reason="the GPU has no FP8",
)


def drawn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def write_layers(folder, body, outputs="y", **weights):
    """A model of the input x, which has 64 columns."""
    declared = ", ".join(f"float[] {name}" for name in outputs)
    text = f'<ir_version: 10, opset_import: ["": 21]> g (float[n, 64] x) => ({declared}) {{{body}}}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, k) for k, w in weights.items())
    onnx.save(model, folder / "layers.onnx")
    return folder / "layers.onnx"


def report(path):
    return "\n".join(note for note in read_config(path).notes if note.startswith("quantization"))


def run(path, x, device="cpu"):
    with load_engine(path, device) as engine:
        return engine.run({"x": x})["y"]


def row_errors(found, wanted):
    return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


def fp8_product(x, weight, scale=None):
    """`weight` is [outputs, inputs]."""
    return (in_fp8(torch.tensor(x), scale) @ in_fp8(torch.tensor(weight)).T).numpy()


@pytest.fixture(scope="module")
def int8_bert(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "e"
    flags = ["--quantization", "INT8", "--backend", "onnxruntime", "--max-seq-len", "40"]
    assert cli.main([str(tiny_onnx("bert")), "-o", str(path), *flags]) == 0
    return path


def test_int8_is_near_hugging_face_and_the_report_says_how_near(int8_bert):
    batch = padded_batch([40, 7, 22])
    with load_engine(int8_bert) as engine:
        found = engine.run(batch)[OUTPUT]
    moved = unmasked_error(found, hugging_face(tiny_model("bert"), batch), batch)
    reported = float(re.search(rf"moves {OUTPUT} by ([\d.]+)%", report(int8_bert))[1]) / 100
    assert reported / 2 < moved < min(reported * 2, 0.03)
    summary = "\n".join(summary_of(int8_bert))
    assert "fp32 with int8" in summary and "padding: removed" in summary
    assert "int8 in 12 of 12 linear layers, with a scale for each token" in summary
    stored = onnx.load(int8_bert / GRAPH).graph.initializer
    matrices = [tensor for tensor in stored if sorted(tensor.dims) in ([32, 32], [32, 48])]
    assert [tensor.data_type for tensor in matrices] == [onnx.TensorProto.INT8] * 12


def test_int8_engines_merge(int8_bert):
    config = read_config(int8_bert)
    assert config.quantization == "int8" and config.check.batchable_across_lengths


@fp8_here
@pytest.mark.parametrize("options", [INT8, FP8 | {"precision": "fp32"}], ids=["int8", "fp8"])
def test_a_row_does_not_feel_its_batch_mates(tmp_path, options):
    model = write_layers(tmp_path, "y = Gemm(x, w, b)", w=drawn(64, 32), b=drawn(32))
    path = build_engine(model, quantized_layers="all", **options)
    x = drawn(5, 64) * np.float32([[1], [1e6], [1e-6], [0], [1]])
    x[4, 3] = np.nan
    together = run(path, x)
    np.testing.assert_allclose(together[:1], run(path, x[:1]), 1e-5, 1e-5)
    assert row_errors(together[:4], x[:4] @ drawn(64, 32) + drawn(32)).max() < 0.06
    assert np.isnan(together[4]).all()


def test_int8_takes_finer_steps_for_inputs_that_are_seldom_negative(tmp_path):
    weight, x = np.eye(64, 16, dtype=np.float32), np.maximum(drawn(200, 64), -0.1)
    model = write_layers(tmp_path, "y = MatMul(x, w)", w=weight)
    paths = [
        build_engine(model, tmp_path / name, samples={"x": rows}, max_batch_size=200, **INT8)
        for name, rows in (("low", x), ("middle", drawn(20, 64)))
    ]
    low, middle = (np.linalg.norm(run(path, x) - x @ weight) for path in paths)
    assert low < 0.7 * middle
    x[0, 3], x[1] = np.nan, -x[1]
    found = run(paths[0], x)
    assert np.isnan(found[0]).all() and row_errors(found[1:], x[1:] @ weight).max() < 0.1


def test_int8_sums_do_not_saturate(tmp_path):
    weight, x = (
        np.ones((64, 16), np.float32),
        np.ones((2, 64), np.float32) * np.float32([[1], [-1]]),
    )
    path = build_engine(write_layers(tmp_path, "y = MatMul(x, w)", w=weight), **INT8)
    np.testing.assert_allclose(run(path, x), x @ weight, 0.01)


def test_int8_smooths_a_column_that_is_always_large(tmp_path):
    weight, x = drawn(64, 64), drawn(50, 64, seed=1)
    weight[7], x[:, 7] = weight[7] / 100, 100
    model = write_layers(tmp_path, "y = MatMul(x, w)", w=weight)
    seen, unseen = (
        row_errors(run(build_engine(model, samples={"x": rows}, **INT8), x), x @ weight).mean()
        for rows in (x[:20], drawn(20, 64, seed=2))
    )
    assert seen < 0.04 and unseen > 0.15


@fp8_here
@pytest.mark.parametrize("options", [INT8, FP8 | {"precision": "fp32"}], ids=["int8", "fp8"])
def test_a_layer_that_the_source_computes_twice(tmp_path, options):
    body = "r = Relu(x)  s = Relu(x)  a = MatMul(r, w)  b = MatMul(s, w)  y = Add(a, b)"
    weight, x = drawn(64, 32), drawn(5, 64, seed=1)
    path = build_engine(write_layers(tmp_path, body, w=weight), quantized_layers="all", **options)
    assert "in 1 of 1" in report(path)
    assert row_errors(run(path, x), 2 * x.clip(0) @ weight).max() < 0.06


def test_int8_takes_an_fp16_layer_of_an_fp32_model(tmp_path):
    body = "a = MatMul(x, w)  h = Cast<to=10>(a)  b = MatMul(h, v)  y = Cast<to=1>(b)"
    first, second, x = drawn(64, 64), drawn(64, 16, seed=1).astype(np.float16), drawn(5, 64, seed=2)
    path = build_engine(write_layers(tmp_path, body, w=first, v=second), **INT8)
    assert "in 2 of 2" in report(path)
    assert row_errors(run(path, x), x @ first @ second).max() < 0.03


@fp8_here
def test_fp8_takes_whole_numbers_that_near_ties_flip(tmp_path):
    body = "k = Constant<value_ints=[10]>()  a = MatMul(x, w)  y, z = TopK(a, k)"
    model = onnx.load(write_layers(tmp_path, body, "yz", w=(weight := drawn(64, 32, seed=7))))
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.INT64
    onnx.save(model, tmp_path / "top.onnx")
    path, x = build_engine(tmp_path / "top.onnx", quantized_layers="all", **FP8), drawn(5, 64)
    assert row_errors(run(path, x), -np.sort(-x @ weight)[:, :10]).max() < 0.06


def test_int8_stores_a_shared_weight_once(tmp_path):
    body = "a = MatMul(x, w)  r = Relu(a)  b = MatMul(r, w)  y = MatMul(b, w)"
    weight, x = drawn(64, 64), drawn(5, 64, seed=1)
    path = build_engine(write_layers(tmp_path, body, w=weight), **INT8)
    stored = onnx.load(path / GRAPH).graph.initializer
    assert "in 3 of 3" in report(path) and [list(t.dims) for t in stored].count([64, 64]) == 1
    assert row_errors(run(path, x), (x @ weight).clip(0) @ weight @ weight).max() < 0.03


def test_int8_is_not_fitted_to_a_single_sample(tmp_path):
    weight, x = drawn(64, 64), drawn(20, 64, seed=1) * 3 - 4
    model = write_layers(tmp_path, "g = Gelu(x)  y = MatMul(g, w)", w=weight)
    wanted = torch.nn.functional.gelu(torch.from_numpy(x)).numpy() @ weight
    found = run(build_engine(model, samples={"x": x[:1]}, **INT8), x)
    assert row_errors(found, wanted).max() < 0.04


def test_smoothing_is_bounded_where_the_samples_hardly_use_most_columns(tmp_path):
    weight, x, samples = drawn(64, 64), drawn(20, 64, seed=1), drawn(20, 64, seed=2)
    samples[:, 8:] *= 1e-6
    model = write_layers(tmp_path, "y = MatMul(x, w)", w=weight)
    found = run(build_engine(model, samples={"x": samples}, **INT8), x)
    assert row_errors(found, x @ weight).mean() < 0.08


def test_a_wrong_scale_fails_the_check(tmp_path):
    model, own = (
        write_layers(tmp_path, "y = MatMul(x, w)", w=drawn(64, 32)),
        onnxruntime_int8._quantized,
    )

    def off_by_a_tenth(editor, x, zero_point):
        codes, scales, zero = own(editor, x, zero_point)
        return codes, onnxruntime_int8.applied(editor, "Mul", scales, 1.1), zero

    with (
        patch.object(onnxruntime_int8, "_quantized", off_by_a_tenth),
        pytest.raises(CheckError, match=r"by 0\.1 but.*--quantization none"),
    ):
        build_engine(model, **INT8)


@fp8_here
def test_fp8_equals_hugging_face_with_rounded_layers(tmp_path):
    options = {"precision": "fp32", "quantized_layers": "all", **FP8, **LIMITS}
    path, batch = build_engine(tiny_onnx("flan"), tmp_path / "e", **options), padded_batch([9, 4])
    with load_engine(path, "cpu") as engine:
        found = engine.run(batch)[OUTPUT]
        assert engine.config.check.batchable_across_lengths
    model = tiny_model("flan")
    rounded, exact = (hugging_face(each, batch) for each in (with_fp8_layers(model), model))
    assert unmasked_error(found, rounded, batch) < unmasked_error(exact, rounded, batch) / 10
    assert "fp8 in 14 of 14" in report(path)


@fp8_here
@pytest.mark.parametrize(("precision", "size"), [("fp32", 1), ("fp16", 2**14)])
def test_fixed_scales_come_from_the_samples_and_saturate(tmp_path, precision, size):
    weight, samples = drawn(32, 64), drawn(6, 64).clip(-3, 3) * size
    samples[0, 0] = 3 * size
    model = write_layers(tmp_path, "y = Gemm<transB=1>(x, w)", w=weight)
    options = {"samples": {"x": samples}, "precision": precision, "quantized_layers": "all", **FP8}
    x, path = (
        samples * np.float32([[1], [1], [1], [1], [1e-3], [8]]),
        build_engine(model, **options),
    )
    assert "with fixed scales" in report(path)
    # The least power of two that holds twice the peak of 3. fp16 rounds first, and so differs.
    errors = row_errors(run(path, x), fp8_product(x, weight, size / 64))
    assert errors.max() < (1e-5 if precision == "fp32" else 0.02)
    path = build_engine(model, activation_scales="token", **options)
    assert "a scale for each token" in report(path)


@fp8_here
def test_layers_that_lose_much_or_do_not_fit_stay_wide(tmp_path):
    # The second layer takes the difference of two columns that are nearly the same.
    first = np.repeat(drawn(64, 16), 2, 1) + drawn(64, 32, seed=1) / 50
    second = np.repeat(drawn(16, 16), 2, 0) * np.tile(np.float32([[1], [-1]]), (16, 1))
    body = "[fine] a = MatMul(x, w0)  [lossy] b = MatMul(a, w1)  [odd] y = MatMul(b, w2)"
    model = write_layers(tmp_path, body, w0=first, w1=second, w2=drawn(16, 3))
    with patch.object(stage, "faster_layers", lambda layers, *_: layers):
        notes = report(build_engine(model, no_check=True, **FP8))
    assert "fp8 in 1 of 3 linear layers, with a scale for each token: 'fine'" in notes
    assert "left 'lossy' wide, because rounding changes the result by more than 6%" in notes
    assert "left 'odd' wide, because the inputs and outputs must be multiples of 16" in notes
    forced = build_engine(model, no_check=True, quantized_layers="all", **FP8)
    assert "fp8 in 2 of 3" in report(forced) and read_config(forced).precision == "bf16"


@fp8_here
def test_a_layer_that_is_no_faster_stays_wide(tmp_path):
    timed, own = [], stage.quantize

    def speed(rows, depth, width, casts_alone, *_):
        timed.append((rows, depth, width, casts_alone))
        return 1.5 if depth == 96 else 0.9

    def as_on_a_gpu(graph, answers, options, rows_of, precision, device, repeats):
        def both(layers, seen, device, left):
            return stage.faster_layers(layers, rows_of, precision, device, left)

        with patch.object(stage, "accurate_layers", both):
            return own(graph, answers, options, rows_of, precision, torch.device("cpu"), repeats)

    body = "[q] a = MatMul(x, w0)  [k] b = MatMul(x, w1)  c = Mul(a, b)  [out] y = MatMul(c, w2)"
    model = write_layers(
        tmp_path, body, w0=drawn(64, 96), w1=drawn(64, 96, seed=1), w2=drawn(96, 16)
    )
    with (
        patch.object(fp8_matmuls, "speed_over_dense", speed),
        patch("serrate.engine_builder.build.quantize", as_on_a_gpu),
    ):
        notes = report(build_engine(model, max_batch_size=300, no_check=True, **FP8))
    assert timed == [(300, 64, 192, True), (300, 96, 16, False)]
    assert "left 'q', 'k' wide, because FP8 runs at 0.90 times the speed at 300 rows" in notes
    assert "fp8 in 1 of 3" in notes


@fp8_here
@pytest.mark.parametrize("options", [INT8, FP8], ids=["int8", "fp8"])
def test_a_generator_is_quantized_and_its_cache_is_not(tmp_path, options):
    options = {"task": "generate", "max_seq_len": 32, "quantized_layers": "all", **options}
    path = build_engine(decoder_onnx("qwen3"), tmp_path / "e", **options)
    assert "in 15 of 15" in report(path) and read_config(path).check.status == "passed"
    caches = {t.dtype.name for t in read_graph(path / GRAPH).inputs if t.name.startswith("cache")}
    assert caches == {"float32" if options["quantization"] == "int8" else "bfloat16"}
    with load_engine(path) as engine:
        results = engine.generate(prompts_of(3, 9), SamplingParams(max_tokens=4, ignore_eos=True))
    assert [len(result.outputs[0].token_ids) for result in results] == [4, 4]


@fp8_here
@pytest.mark.parametrize("fixed", [False, True])
def test_tensorrts_nodes_give_the_same_answer_in_onnx_runtime(tmp_path, fixed):
    weight, x = drawn(32, 64), drawn(6, 64, seed=1).clip(-3, 3)
    model = write_layers(tmp_path, "y = Gemm<transB=1>(x, w, b)", w=weight, b=drawn(32))
    x[0, 0], samples = 3, {"samples": {"x": x}} if fixed else {}
    options = {"precision": "fp32", "quantized_layers": "all", "no_check": True, **FP8, **samples}
    add_qdq_nodes(graph := read_graph(build_engine(model, **options) / GRAPH))
    assert [node.op for node in graph.nodes].count("DequantizeLinear") == 2
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    written = model_from_graph(graph, None).SerializeToString()
    (found,) = onnxruntime.InferenceSession(written, settings).run(None, {"x": x})
    wanted = fp8_product(x, weight, 1 / 64 if fixed else None) + drawn(32)
    assert row_errors(found, wanted).max() < 1e-5


@fp8_here
@needs_rtx
def test_tensorrt_rtx_builds_plans_with_fp8_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    model, sizes = write_layers(tmp_path, "y = MatMul(x, w)", w=drawn(64, 4096)), {}
    for name, options in (
        ("bf16", {}),
        ("fp8", {"quantization": "fp8", "quantized_layers": "all"}),
    ):
        path = build_engine(model, backend="tensorrt", precision="bf16", no_check=True, **options)
        (step,) = (step for step in steps_of(path) if step["kind"] == "plan")
        assert "torch backend" not in notes_of(path)
        sizes[name] = step["size"]
    assert sizes["bf16"] - sizes["fp8"] > 0.8 * 64 * 4096


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantization": "int4"}, "must be one of none, fp8, int8"),
        (FP8 | {"backend": "onnxruntime"}, "needs an Ada, Hopper or later GPU.*int8"),
        (INT8 | {"backend": "torch"}, "is for the CPU.*--backend onnxruntime"),
        ({"quantized_layers": "all"}, "--quantized-layers needs --quantization"),
        (FP8 | {"activation_scales": "fixed"}, "--samples to take the scales from"),
        (INT8, "no layer to quantize .*multiples of 16"),
    ],
)
def test_refusals(tmp_path, options, words):
    with pytest.raises(BuildError, match=words):
        build_engine(write_layers(tmp_path, "y = MatMul(x, w)", w=drawn(64, 3)), **options)


def test_a_gpu_without_fp8_is_named():
    with (
        patch.object(torch.cuda, "get_device_capability", return_value=(8, 6)),
        patch.object(torch.cuda, "get_device_name", return_value="NVIDIA A10G"),
        pytest.raises(BuildError, match=r"A10G, of compute capability 8\.6, but FP8 needs 8\.9"),
    ):
        machine.require_fp8(torch.device("cuda"))


@pytest.mark.gpu
@fp8_here
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {"quantized_layers": "all"}),
        ("flan", {"quantized_layers": "all", "samples": padded_batch([40, 40, 22])}),
        ("flan", {"quantized_layers": "all", "precision": "fp16"}),
        ("bert", {}),
    ],
)
def test_fp8_on_a_gpu(tmp_path, kind, options):
    path = build_engine(tiny_onnx(kind), tmp_path / "e", **FP8, **LIMITS, **options)
    # So small a layer may lose its timing.
    assert "FP8 at 128 rows" in report(path) or (not options and "times the speed" in report(path))
    assert fp8_matmuls.WIDENED not in report(path)
    model, batch = tiny_model(kind), padded_batch([40, 7, 22])
    with load_engine(path) as engine:
        found = [engine.run(batch)[OUTPUT] for _ in range(2)]
        assert engine.graph_count > 0 and engine.config.check.batchable
    rounded, exact = (hugging_face(each, batch) for each in (with_fp8_layers(model), model))
    for result in found:
        assert unmasked_error(result, exact, batch) < 2 * unmasked_error(rounded, exact, batch)
