"""Faults in one quantized layer, most of them smaller than the drift, fail the build."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from support.models.decoders import decoder_onnx
from support.models.text import tiny_onnx

from serrate.engine_builder import CheckError, build, build_engine, generation
from serrate.engine_builder.backends import onnxruntime
from serrate.engine_builder.backends.pytorch import backend as torch_backend
from serrate.engine_builder.graph.edit import Editor, copy_graph, redirect, set_input
from serrate.engine_builder.graph.quantized_weights import (
    Codes,
    QuantizedConstant,
    quantized_matmuls,
)
from serrate.engine_builder.quantization import layers

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9),
        reason="the GPU has no FP8",
    ),
]
BACKENDS = {"int8": "onnxruntime", "fp8": "torch"}
# The second layer's projection of attention's result.
FAULTY = 9


def built(folder, kind, model=None, **options):
    options |= {"quantization": kind, "backend": BACKENDS[kind], "quantized_layers": "all"}
    model = model or tiny_onnx("bert")
    return build_engine(model, folder / "e", max_batch_size=3, max_seq_len=13, **options)


def larger(codes, factor=1.1):
    return Codes(codes.values, codes.scales * np.float32(factor))


def swapped(codes):
    order = [1, 0, *range(2, len(codes.scales))]
    return Codes(codes.values[order], codes.scales[order])


def drop_bias(matmul):
    redirect(matmul.outputs[0].outputs[0].outputs[0], matmul.outputs[0])


def storing(module, fault):
    """As if a pass had spoilt the graph. Without a fault of the codes, the bias goes."""

    def store(graph, chosen):
        layer = chosen[FAULTY]
        if fault is None:
            drop_bias(layer.node)
        else:
            layer.codes = fault(layer.codes)
        layers.store_layers(graph, chosen)

    return patch.object(module, "store_layers", store)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("int8", lambda codes: larger(codes, 1.01)),
        ("int8", swapped),
        ("int8", None),
        ("fp8", lambda codes: larger(codes, 1.25)),
        ("fp8", swapped),
        ("fp8", None),
    ],
)
def test_a_fault_in_the_written_graph(tmp_path, kind, fault):
    with storing(build, fault), pytest.raises(CheckError, match="with only the weights rounded"):
        built(tmp_path, kind)


def test_a_fault_in_a_generator(tmp_path):
    with (
        storing(generation, lambda codes: larger(codes, 1.01)),
        pytest.raises(CheckError, match=r"with only the weights rounded.*'logits'"),
    ):
        built(tmp_path, "int8", decoder_onnx("qwen3"), task="generate")


@pytest.mark.parametrize("fault", [larger, swapped, None])
@pytest.mark.parametrize("kind", BACKENDS)
def test_a_fault_in_the_backends_quantized_matmul(tmp_path, kind, fault):
    module = onnxruntime if kind == "int8" else torch_backend
    own = module.program_from_graph

    def spoilt(graph, *others, **named):
        if found := quantized_matmuls(graph := copy_graph(graph), kind):
            node, quantization = found[FAULTY]
            if fault is None:
                add = node.outputs[0].outputs[0]
                (index,) = (i for i, t in enumerate(add.inputs) if t is not node.outputs[0])
                set_input(add, index, Editor(graph).constant(np.zeros(32), node.inputs[0].dtype))
            else:
                codes, weight = fault(quantization.codes), node.inputs[1]
                wrong = codes.decoded(weight.dtype).T, quantization._replace(codes=codes)
                set_input(node, 1, QuantizedConstant(weight.name, *wrong))
        return own(graph, *others, **named)

    with (
        patch.object(module, "program_from_graph", spoilt),
        pytest.raises(CheckError, match=rf"{kind} layer '.*layer\.1/attention/output.*' differs"),
    ):
        built(tmp_path, kind)


def test_wrong_codes_do_not_pass_for_drift(tmp_path):
    own = layers.encoded
    with (
        patch.object(layers, "encoded", lambda *given: larger(own(*given), 2)),
        pytest.raises(CheckError, match="further from the source's than rounding explains"),
    ):
        built(tmp_path, "fp8")
