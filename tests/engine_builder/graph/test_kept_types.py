"""An engine's precision leaves alone the operands of ops that read bits."""

import numpy as np
import pytest
from support.graphs.small import write_model

from serrate.engine_builder import BuildError, build_engine, load_engine

BITS = """g (float[n, 4] x, float16[n, 4] h) => (int16[] bits, int16[] fixed, float[] y) {
    third = Constant<value = float[1] {0.333333}>()
    packed = tensorrt_llm.pack<format = "interleaved", preferred_element_type = "float16">(x, x)
    a, b = tensorrt_llm.unpack<format = "interleaved">(packed)
    y = Add(a, b)
    bits = tensorrt_llm.bitcast<dtype = "int16">(h)
    fixed = tensorrt_llm.bitcast<dtype = "int16">(third)
}"""


@pytest.mark.parametrize(
    ("backend", "precision"), [("onnxruntime", "fp32"), ("torch", "bf16"), ("torch", "fp16")]
)
def test_bits_survive_any_precision(backend, precision, tmp_path):
    path = build_engine(write_model(tmp_path, BITS), backend=backend, precision=precision)
    x = np.random.default_rng(0).standard_normal((5, 4), np.float32)
    with load_engine(path) as engine:
        found = engine.run({"x": x, "h": x.astype(np.float16)})
    np.testing.assert_array_equal(found["bits"], x.astype(np.float16).view(np.int16))
    np.testing.assert_array_equal(found["fixed"], np.float32([0.333333]).view(np.int16))
    np.testing.assert_array_equal(found["y"], 2 * x.astype(np.float16).astype(np.float32))


def test_an_unknown_type_is_refused(tmp_path):
    text = 'g (float[4] x) => (float[] y) { y = tensorrt_llm.bitcast<dtype = "load">(x) }'
    with pytest.raises(BuildError, match="dtype is 'load' but must be one of uint8"):
        build_engine(write_model(tmp_path, text))
