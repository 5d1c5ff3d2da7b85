"""Runs feed-forward blocks of FP8 layers as a GPU would, with one kind of matmul at a time."""

import re
from contextlib import ExitStack
from unittest.mock import patch

import ml_dtypes
import numpy as np
import torch
from support.graphs.fusion_cases import Case, graph_from_case, rms_norm
from support.kernels.offline_compile import compile_only
from support.oracles.fp8 import in_fp8
from torch.nn import functional

from serrate.engine_builder.backends.program import choice_notes
from serrate.engine_builder.backends.pytorch.backend import program_for_target
from serrate.engine_builder.backends.pytorch.linear import fp8_matmuls
from serrate.engine_builder.exact_arithmetic import exact_arithmetic
from serrate.engine_builder.graph.conversions import TORCH_FROM_NUMPY, tensor_from_array
from serrate.engine_builder.graph.quantized_weights import Quantization, QuantizedConstant, encoded

# What comes between the norm `n` and the hidden values `h`: as ONNX, and as PyTorch.
BLOCKS = {
    "gelu": (
        "T[D, H] w0, T[H] wb",
        "a = MatMul(n, w0)  b = Add(a, wb)  h = Gelu(b)",
        lambda matmul, w: functional.gelu(matmul(w["w0"]) + w["wb"]),
    ),
    "gate": (
        "T[D, H] w0, T[D, H] w1",
        "a = MatMul(n, w0)  b = MatMul(n, w1)  c = Relu(a)  h = Mul(c, b)",
        lambda matmul, w: matmul(w["w0"]).relu() * matmul(w["w1"]),
    ),
    "halves": (
        "T[D, HH] w0",
        "ab = MatMul(n, w0)  a, b = Split<axis=-1, num_outputs=2>(ab)  c = Gelu(a)  h = Mul(c, b)",
        lambda matmul, w: functional.gelu((ab := matmul(w["w0"]).chunk(2, -1))[0]) * ab[1],
    ),
}


def block(name, kind, scale, width, hidden):
    """The graph, and a function of the input that gives its two results in a type."""
    weights, body, activation = BLOCKS[name]
    inputs = f"T[n, D] x, float[D] wg, T[H, D] wdown, T[D, D] wside, {weights}"
    sizes = {"D": width, "H": hidden, "HH": 2 * hidden}
    inputs = re.sub(r"\b(D|HH?)\b", lambda size: str(sizes[size[0]]), inputs)
    body += "  d = MatMul(h, wdown)  y0 = Add(d, x)  y1 = MatMul(x, wside)"
    graph = graph_from_case(Case(inputs, rms_norm("x", "n") + body, outputs=2), kind)
    constants = {t.name: t for node in graph.nodes for t in node.inputs if t.name[0] == "w"}
    # The first tile of the hidden values then needs a larger scale than the others.
    constants["w0"].values[:, 5] *= 40
    constants["wdown"].values[5] /= 40
    stored = {key: tensor_from_array(tensor.values).double() for key, tensor in constants.items()}
    for node in (node for node in graph.nodes if node.op == "MatMul"):
        weight = node.inputs[1]
        codes = encoded(weight.values.T, "fp8", torch.device("cpu"))
        quantization = Quantization(codes, scale, weight.name)
        node.inputs[1] = QuantizedConstant(weight.name, codes.decoded(weight.dtype).T, quantization)

    def plain(x, dtype):
        x, w = x.to(dtype), {key: tensor.to(dtype) for key, tensor in stored.items()}

        def matmul(rows, weight):
            return (in_fp8(rows, scale).double() @ in_fp8(weight.T).T.double()).to(dtype)

        normed = functional.rms_norm(x.double(), [width], stored["wg"], 0.001).to(dtype)
        hidden = activation(lambda weight: matmul(normed, weight), w)
        return matmul(hidden, w["wdown"]) + x, matmul(x, w["wside"])

    return graph, plain


def _converting_rightly():
    """The interpreter's own rounding to FP8 loses a carry, and does not saturate."""
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(values, source, target, rounding):
        if target.is_fp8e4nv():
            return values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        if source.is_fp8e4nv():
            wide = f"float{target.primitive_bitwidth}"
            return values.view(ml_dtypes.float8_e4m3fn).astype(wide)
        return own(values, source, target, rounding)

    return patch.object(interpreter, "_convert_float", convert)


def _only(names):
    """Leaves a layer these matmuls, and the last resort."""
    makers = fp8_matmuls.matmul_makers

    def some(target):
        kept = (*names, fp8_matmuls.WIDENED)
        return {name: make for name, make in makers(target).items() if name in kept}

    return patch.object(fp8_matmuls, "matmul_makers", some)


def _broken(*_):
    raise ValueError("it does not compile")


def run_block(device, name, kind, scale, sizes, target, matmuls, row_counts, fault=None):
    """The steps; the notes; and for each count and output (result, PyTorch's, exact)."""
    (graph, plain), results = block(name, kind, scale, *sizes), []
    with ExitStack() as stack, exact_arithmetic():
        stack.enter_context(_only(matmuls))
        if device == "cpu":
            stack.enter_context(_converting_rightly())
        if fault == "raises":
            stack.enter_context(patch.object(fp8_matmuls, "_tiled_kernel", _broken))
        elif fault == "wrong":
            stack.enter_context(patch.object(fp8_matmuls, "_BLOCK_K", 32))
            lines = ["result = total * 1.2"]
            stack.enter_context(patch.object(fp8_matmuls, "epilogue_lines", lambda *_: lines))
        program = program_for_target(graph, torch.device(device), target)
        for count in row_counts:
            x = torch.randn(count, sizes[0], generator=torch.Generator().manual_seed(count))
            x[1:2] = 0
            x = x.to(dtype := TORCH_FROM_NUMPY[graph.inputs[0].dtype])
            found = [result.cpu() for result in program(x.to(device))]
            results += zip(found, plain(x, dtype), plain(x, torch.float64), strict=True)
    steps = [step.label.split()[0] for step in program.steps if not step.label.startswith("out")]
    return steps, choice_notes([program]), results


def compile_block(name, scale, sizes, capability):
    """Each kernel that the block may run on that GPU, and whether a later length added one."""
    compiled, (graph, _) = compile_only(capability), block(name, "bfloat16", scale, *sizes)
    target = "hopper" if capability == 90 else "triton"
    with patch("serrate.engine_builder.backends.pytorch.linear.fp8._agree", return_value=True):
        program = program_for_target(graph, torch.device("cpu"), target)
    counts = []
    for rows in (3, 1, 16, 1025):
        program(torch.zeros(rows, sizes[0], dtype=torch.bfloat16))
        counts.append(len({kernel.hash for kernel in compiled}))
    kernels = {k.hash: (k.name, k.metadata.num_warps, k.metadata.shared) for k in compiled}
    return sorted(kernels.values()), len(set(counts)) > 1
