"""Finds GELU and LayerNorm that an exporter spelled out, and makes each one node.

    x -> Pow, Mul, Add, Tanh, ... -> y        becomes    x -> Gelu -> y

Exporters order the arithmetic in many ways, so a candidate is evaluated and compared with the
function. Its operators are all analytic, so none can agree at the probes and differ elsewhere.
"""

from collections.abc import Container, Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from ....format.dtypes import FP32
from ....graph.edit import Editor, tidy
from ....graph.ir import Graph, Node, Tensor
from ....graph.walk import is_constant, scalar_of
from .formulas import reduces_rows
from .nodes import last_reader, substitute

_ANALYTIC = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Pow": torch.pow,
    "Sqrt": torch.sqrt,
    "Reciprocal": torch.reciprocal,
    "Tanh": torch.tanh,
    "Erf": torch.erf,
    "ReduceMean": lambda x, *axes: x.mean(-1, keepdim=True),
}
_MOST_NODES = 16


def replace_idioms(graph: Graph, host: Container[str]) -> None:
    editor = Editor(graph)
    # Rows from far below any epsilon to far into GELU's linear tail.
    scales = torch.logspace(-8, 3, 12, dtype=torch.float64, device="cpu")[:, None]
    probe = scales * torch.linspace(-2, 3.1, 24, dtype=torch.float64, device="cpu")
    for source in [*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)]:
        if source.dtype != FP32 or source.name in host or len(source.outputs) < 2:
            continue
        nodes = _functions_of(source)
        if not any(node.op in ("Tanh", "Erf", "Sqrt") for node in nodes):
            continue
        for result, values in _evaluate(nodes, source, probe):
            if not source.shape or result.shape != source.shape:
                continue
            for approximate in ("none", "tanh"):
                if _agree(values, functional.gelu(probe, approximate=approximate)):
                    gelu = editor.add("Gelu", [source], FP32, source.shape, approximate=approximate)
                    substitute(graph, result, gelu)
            for epsilon in _addends(nodes) if isinstance(source.shape[-1], int) else ():
                if _agree(values, functional.layer_norm(probe, probe.shape[1:], eps=epsilon)):
                    _replace_layer_norm(editor, source, result, epsilon)
    tidy(graph)


def _functions_of(source: Tensor) -> list[Node]:
    """The nearest nodes that read only `source`, each other and numbers, in running order."""
    nodes, tensors = [], [source]
    for tensor in tensors:
        for node in tensor.outputs:
            known = {other.name for other in tensors}
            if node.domain or node.op not in _ANALYTIC or node.outputs[0].name in known:
                continue
            if node.op == "ReduceMean" and not reduces_rows(node):
                continue
            ready = all(
                other.name in known or scalar_of(other) is not None for other in node.inputs
            )
            if ready and len(nodes) < _MOST_NODES:
                nodes.append(node)
                tensors.append(node.outputs[0])
    return nodes


def _evaluate(
    nodes: Sequence[Node], source: Tensor, probe: torch.Tensor
) -> Iterator[tuple[Tensor, torch.Tensor]]:
    values = {source.name: probe}
    for node in nodes:
        operands = [
            probe.new_tensor(scalar_of(tensor)) if is_constant(tensor) else values[tensor.name]
            for tensor in node.inputs
        ]
        values[node.outputs[0].name] = _ANALYTIC[node.op](*operands)
    return ((node.outputs[0], values[node.outputs[0].name]) for node in nodes)


def _agree(values: torch.Tensor, expected: torch.Tensor) -> bool:
    """To within the rounding of the formula's constants to fp32, row by row."""
    allowed = 2e-7 * expected.abs().amax(1, keepdim=True)
    return values.shape == expected.shape and bool(((values - expected).abs() <= allowed).all())


def _addends(nodes: Sequence[Node]) -> set[float]:
    numbers = (scalar_of(tensor) for node in nodes if node.op == "Add" for tensor in node.inputs)
    return {number for number in numbers if number is not None and number > 0}


def _replace_layer_norm(editor: Editor, source: Tensor, result: Tensor, epsilon: float) -> None:
    width = source.shape[-1]
    affine = [editor.constant(np.ones(width), FP32), editor.constant(np.zeros(width), FP32)]
    for index, op in enumerate(("Mul", "Add")):
        node = last_reader(editor.graph, result)
        vectors = [t for t in node.inputs if is_constant(t) and t.shape == (width,)] if node else []
        if node and vectors and node.op == op:
            affine[index], result = vectors[0], node.outputs[0]
    norm = editor.add("LayerNormalization", [source, *affine], FP32, source.shape, epsilon=epsilon)
    substitute(editor.graph, result, norm)
