"""Runs a gated feed-forward block with its sparse matmuls forced on, whatever the timing says."""

import itertools
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import onnx
import torch

from serrate.engine_builder.backends.program import choice_notes
from serrate.engine_builder.backends.pytorch.backend import program_for_target
from serrate.engine_builder.backends.pytorch.fusion import row_kernels as rows
from serrate.engine_builder.backends.pytorch.linear import sparse as sparse_linears
from serrate.engine_builder.backends.pytorch.linear import sparse_matmuls
from serrate.engine_builder.exact_arithmetic import exact_arithmetic
from serrate.engine_builder.format.dims import symbol
from serrate.engine_builder.graph.files import graph_from_model
from serrate.engine_builder.graph.packed_weights import SparseConstant
from serrate.engine_builder.graph.shape_inference import annotate_shapes

WIDTH, HIDDEN = 64, 96
_TEXT = f"""<ir_version: 10, opset_import: ["" : 18]>
g (float16[1, n, {WIDTH}] x) => (float16[] y) {{
    a = MatMul(x, gate)  b = MatMul(x, up)  biased = Add(b, bias)
    r = Relu(a)  h = Mul(r, biased)
    d = MatMul(h, down)  s = Add(d, x)
    o = MatMul(s, out)  y = Identity(o)
}}"""


def _block():
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    weights = {}
    for name, shape in {**shapes, "out": (WIDTH, WIDTH)}.items():
        weight = (torch.randn(shape, generator=generator) / 6).half()
        weights[name] = torch.ops.tensorrt_llm.sparse_prune(weight).T
    weights["bias"] = torch.randn(HIDDEN, generator=generator).half()
    model = onnx.parser.parse_model(_TEXT)
    for name, weight in weights.items():
        values = np.ascontiguousarray(weight.numpy())
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    graph = graph_from_model(model, None)
    graph.inputs[0].shape[1] = symbol("n")
    for node in (node for node in graph.nodes if node.op == "MatMul"):
        weight = node.inputs[1]
        node.inputs[1] = SparseConstant(weight.name, weight.values, weight.name)
    annotate_shapes(graph)

    def plain(x):
        gate, up, down, out, bias = (weight.to(x.dtype) for weight in weights.values())
        return (((x @ gate).relu() * (x @ up + bias)) @ down + x) @ out

    return graph, plain


def _always_faster(plan, weight, dense):
    every_case = frozenset(itertools.product((False, True), repeat=2))
    for first, last, algorithm in ((1, 16, None), (17, 64, None), (65, 256, 0)):
        yield sparse_matmuls.Span(first, last, algorithm, every_case, 2.0)


def _matmul_in_pytorch(weight, x, bias, *_):
    return weight @ x if bias is None else torch.addmm(bias[:, None], weight, x)


def forced_sparse(device, row_counts):
    """The notes; the calls of cuSPARSELt and the copies of a column-major operand; and for each
    count (result, PyTorch's, exact).

    In the interpreter a dense matmul with cuSPARSELt's layout stands in for it. That tests the
    kernels around it; only a GPU tests the library.
    """
    (graph, plain), results = _block(), []
    library = torch._cslt_sparse_mm if device == "cuda" else _matmul_in_pytorch
    with ExitStack() as stack, exact_arithmetic():
        stack.enter_context(patch.object(sparse_matmuls, "timed_spans", _always_faster))
        calls = stack.enter_context(patch.object(torch, "_cslt_sparse_mm", side_effect=library))
        if device == "cpu":
            stack.enter_context(patch.object(torch, "_cslt_compress", torch.clone))
            stack.enter_context(patch.object(sparse_linears, "_can_time", lambda weight: True))
        views = stack.enter_context(patch.object(rows, "_as_rows", wraps=rows._as_rows))
        program = program_for_target(graph, torch.device(device), "triton")
        for count in row_counts:
            x = torch.randn(1, count, WIDTH, generator=torch.Generator().manual_seed(count)).half()
            results.append((program(x.to(device))[0].cpu(), plain(x), plain(x.double())))
    copies = sum(call.args[0].stride(-1) != 1 for call in views.call_args_list)
    return choice_notes([program]), (calls.call_count, copies), results
