"""Checks a written graph in two halves, in which no rounding of an input can tip.

The whole engine is about as far from its reference as quantization moves that, which hides a fault
in one layer. Each half is smooth, so it is held as closely as any engine is.
"""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from ..backends.base import Backend
from ..backends.registry import BACKENDS
from ..check.answers import Answers
from ..errors import CheckError, EngineError
from ..exact_arithmetic import exact_arithmetic
from ..format.config import EngineConfig
from ..format.folder import GRAPH
from ..graph.conversions import TORCH_FROM_NUMPY, view_of
from ..graph.edit import Editor, copy_graph, redirect, tidy
from ..graph.files import read_graph
from ..graph.ir import Graph, Node, Tensor
from ..graph.quantized_weights import Quantization, quantized_matmuls, rounded_rows
from ..graph.walk import is_constant_row, only_reader, present, unique
from ..runtime.assemble import engine_from_graph
from ..runtime.verify import verify_engine
from .layers import matrix_of

# For each column of a layer's result. INT8's sums are exact; FP8's have about 14 bits on a GPU.
_ALLOWED = {"int8": 1e-3, "fp8": 0.05}
# TensorRT would have to compile twice more.
_BACKENDS = {"int8": BACKENDS["onnxruntime"], "fp8": BACKENDS["torch"]}
_ROWS = 64
# Inputs are usually about this many times their fixed scale.
_USUAL_CODE = 16

logger = logging.getLogger("serrate")


def verify_halves(
    staging: Path, config: EngineConfig, unrounded: Answers | None, device: torch.device
) -> list[str]:
    """`unrounded` are the source's answers with only its weights rounded. Returns report lines."""
    if unrounded is None:
        return []
    logger.info("checking the %s layers alone, and the engine around them", config.quantization)
    graph, backend = read_graph(staging / GRAPH), _BACKENDS[config.quantization]
    worst = _verify_layers(copy_graph(graph), config.quantization, backend, staging, device)
    editor = Editor(graph)
    for weight in unique(n.inputs[1] for n, _ in quantized_matmuls(graph, config.quantization)):
        redirect(weight, editor.constant(weight.values))
    # The trial of merging is for the real engine.
    record = replace(unrounded.record, source_merging="never")
    plain = replace(config, backend=backend.name, check=record)
    try:
        with engine_from_graph(graph, plain, device, staging, staging) as engine:
            errors = verify_engine(engine, unrounded.cases, unrounded.long).errors
    except (CheckError, EngineError) as error:
        raise CheckError(f"with only the weights rounded, {error}") from None
    error = max(errors.values(), key=lambda each: (each.engine or 0) / (each.allowed or 1))
    return [
        f"quantization: error {worst:.1e} in a layer alone (allowed "
        f"{_ALLOWED[config.quantization]:.1e}), and {error.engine:.1e} with only the weights "
        f"rounded (allowed {error.allowed:.1e})"
    ]


def _verify_layers(
    graph: Graph, kind: str, backend: Backend, staging: Path, device: torch.device
) -> float:
    """Runs each layer and its bias on rows that need no rounding. `graph` is used up."""
    editor, layers = Editor(graph), quantized_matmuls(graph, kind)
    inputs: dict[tuple, tuple[Tensor, torch.Tensor]] = {}
    results, wanted = [], []
    for node, quantization in layers:
        # Layers that share an input still do, as a backend may join them.
        key = (node.inputs[0].name, quantization.input_scale, quantization.zero_point)
        if key not in inputs:
            rows = _drawn_rows(node.inputs[0], quantization).to(device)
            inputs[key] = editor.variable(node.inputs[0].dtype, rows.shape), rows
        (x, rows), added = inputs[key], _added_rows(node)
        shape = [*rows.shape[:-1], len(quantization.codes.scales)]
        result = editor.add(node.op, [x, *node.inputs[1:]], x.dtype, shape, **node.attrs)
        for bias in added:
            result = editor.add("Add", [result, bias], x.dtype, shape)
        results.append(result)
        wanted.append(_product(rows, node, [*present(node.inputs[2:]), *added]))
    graph.inputs, graph.outputs = [x for x, _ in inputs.values()], results
    tidy(graph)
    with exact_arithmetic():
        found = backend.load(graph, {}, staging, device)(*(rows for _, rows in inputs.values()))
    errors = [_worst_column(*pair) for pair in zip(found, wanted, strict=True)]
    for (_, quantization), error in zip(layers, errors, strict=True):
        if not error <= _ALLOWED[kind]:
            raise CheckError(
                f"the {backend.name} backend's {kind} layer {quantization.layer!r} differs from "
                f"its plain product by {error:.2g} but may differ by {_ALLOWED[kind]}; try "
                "--quantization none"
            )
    return max(errors)


def _drawn_rows(like: Tensor, quantization: Quantization) -> torch.Tensor:
    """Of many sizes, so that one row's scale cannot serve for another."""
    codes, scale, _, zero_point = quantization
    depth = codes.values.shape[1]
    rows = torch.randn(_ROWS, depth, generator=torch.Generator().manual_seed(0))
    rows *= torch.logspace(0, -1, _ROWS)[:, None] * (1 if scale is None else _USUAL_CODE * scale)
    rows = rounded_rows(rows.to(TORCH_FROM_NUMPY[like.dtype]), codes.kind, scale, zero_point)
    return rows.reshape(*[2] * min(len(like.shape or ()) - 2, 1), -1, depth)


def _added_rows(matmul: Node) -> list[Tensor]:
    """The bias that an Add gives it, if any."""
    add, width = only_reader(matmul.outputs[0], "Add"), len(matrix_of(matmul))
    return [
        t for t in (add.inputs if add else ()) if is_constant_row(t, width) and len(t.shape) < 3
    ]


def _product(rows: torch.Tensor, matmul: Node, biases: list[Tensor]) -> torch.Tensor:
    arrays = (matrix_of(matmul), *(bias.values for bias in biases))
    weight, *shifts = (view_of(array).to(rows.device, torch.float32) for array in arrays)
    with exact_arithmetic():
        return sum(shifts, rows.float() @ weight.T).to(rows.dtype)


def _worst_column(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """The relative error, in which a fault of one output is not spread over all of them."""
    least = torch.finfo(wanted.dtype).tiny * _ROWS
    found, wanted = (x.cpu().double().flatten(0, -2) for x in (found, wanted))
    errors, sizes = (found - wanted).norm(dim=0), wanted.norm(dim=0)
    # Drawn rows may overflow fp16 where real ones do not.
    return float(torch.where(sizes.isfinite(), errors / sizes.clamp(min=least), 0).max())
