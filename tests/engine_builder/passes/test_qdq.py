"""Files that ONNX Runtime's own quantizer gave Q/DQ nodes, against ONNX Runtime on those files."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static
from support.graphs.small import hugging_face, padded_batch, unmasked_error, write_model
from support.models.text import tiny_model, tiny_onnx

from serrate.engine_builder import build_engine, load_engine

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
BATCH = padded_batch([24, 7, 15, 1])
MATMULS = {"op_types_to_quantize": ["MatMul"]}
IN_FP8 = dict.fromkeys(("activation_type", "weight_type"), QuantType.QFLOAT8E4M3FN)
IN_FP8 |= {"calibrate_method": CalibrationMethod.Distribution}


class Calibration:
    def __init__(self):
        self._batches = iter([BATCH])

    def get_next(self):
        return next(self._batches, None)


def built(folder, kind, quantizer, **options):
    """The report, the engine's distance from the file, and the file's from the float model."""
    quantize_static(tiny_onnx(kind), path := folder / "qdq.onnx", Calibration(), **quantizer)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (wanted,) = onnxruntime.InferenceSession(path, settings).run(None, BATCH)
    with load_engine(build_engine(path, max_seq_len=24, **options)) as engine:
        (found,), notes = engine.run(BATCH).values(), "\n".join(engine.config.notes)
        assert engine.config.check.batchable
    own = unmasked_error(wanted, hugging_face(tiny_model(kind), BATCH), BATCH)
    return notes, unmasked_error(found, wanted, BATCH), own


@pytest.mark.parametrize(
    ("kind", "quantizer", "backend"),
    [
        ("bert", {"per_channel": True}, "onnxruntime"),
        ("flan", {"activation_type": QuantType.QUInt8}, "torch"),
        ("bert", IN_FP8, "onnxruntime"),
    ],
)
def test_attention_is_fused_and_padding_removed(tmp_path, kind, quantizer, backend):
    notes, error, own = built(tmp_path, kind, MATMULS | quantizer, backend=backend)
    assert "attention: fused 2 of 2" in notes and "padding: removed" in notes
    assert "left out 4 pairs" in notes and "leaving those out moves" in notes
    assert "fallback" not in notes and error < 1.5 * own


def test_without_fusion_every_pair_rounds_as_in_the_file(tmp_path):
    notes, error, own = built(tmp_path, "bert", MATMULS, backend="onnxruntime", no_fusion=True)
    assert "32 pairs round as in the file" in notes and error < own / 4


def test_scores_that_are_rounded_after_their_mask_are_left_so(tmp_path):
    notes, error, own = built(tmp_path, "bert", {}, backend="onnxruntime")
    assert "round their scores after a mask" in notes and "attention: fused" not in notes
    assert error < own / 4


def small_file(folder, body, shape):
    """The report, and the engine's distance from a file in which `s` scores `x` against itself."""
    path = write_model(
        folder,
        f"""g (float[{shape}] x) => (float[] y) <float step = {{0.05}}, int8 zero = {{0}}> {{
          t = Transpose<perm = {[0, 1, 3, 2] if shape.count(",") == 3 else [1, 0]}>(x)
          s = MatMul(x, t)  {body}
        }}""",
    )
    sizes = [int(size) if size.isdigit() else 5 for size in shape.split(", ")]
    feed = {"x": np.random.default_rng(0).standard_normal(sizes, np.float32) / 3}
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (wanted,) = onnxruntime.InferenceSession(path, settings).run(None, feed)
    with load_engine(build_engine(path, backend="onnxruntime", samples=feed)) as engine:
        error = np.linalg.norm(engine.run(feed)["y"] - wanted) / np.linalg.norm(wanted)
        return "\n".join(engine.config.notes), error


def test_a_softmax_that_is_not_fused_keeps_its_pairs(tmp_path):
    body = """c = QuantizeLinear(s, step, zero)  r = DequantizeLinear(c, step, zero)  p = Softmax(r)
              d = QuantizeLinear(p, step, zero)  y = DequantizeLinear(d, step, zero)"""
    notes, error = small_file(tmp_path, body, "n, 8")
    assert "2 pairs round as in the file" in notes and "left out" not in notes
    assert "attention: declined 1 of 1" in notes and error < 1e-6


@pytest.mark.parametrize(
    "rest",
    [
        "j = Cast<to = 3>(c)  w = DequantizeLinear(j, step, zero)  y = MatMul(w, x)",
        "v = DequantizeLinear(c, step, zero)  w = DequantizeLinear(c, step, zero)  "
        "a = MatMul(v, x)  b = MatMul(w, x)  y = Add(a, b)",
    ],
    ids=["no-op", "repeated"],
)
def test_the_report_has_the_whole_effect_of_a_pair_that_is_left_out(tmp_path, rest):
    body = f"p = Softmax(s)  c = QuantizeLinear(p, step, zero)  {rest}"
    notes, error = small_file(tmp_path, body, "n, 2, m, 8")
    assert "attention: fused 1 of 1" in notes
    assert error > 0.01 and f"leaving those out moves y by {error:.1%}" in notes
