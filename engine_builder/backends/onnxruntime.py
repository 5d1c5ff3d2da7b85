"""ONNX Runtime on the CPU, in fp32, between the plugins. Also the other backends' fallback."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..errors import BackendError, EngineError, InputError
from ..format.config import Ranges
from ..format.dtypes import NARROW
from ..graph.control_flow import holds_plugins, is_control
from ..graph.conversions import TORCH_FROM_NUMPY, array_from_tensor, tensor_from_array
from ..graph.evaluate import EvaluationError, Session
from ..graph.ir import Graph, Node, Tensor
from ..graph.plugin_nodes import op_of
from ..graph.walk import contents, describe, names, unique
from .attention_loop import with_attention_loops
from .base import Backend
from .control_step import control_step
from .onnxruntime_int8 import with_integer_matmuls
from .plugin_step import plugin_step
from .program import Program, Step
from .segments import describe_segments, segments_from_graph

CPU = torch.device("cpu")


def session_step(
    nodes: Sequence[Node],
    outputs: Sequence[Tensor],
    like: Graph,
    device: torch.device,
    optimise: bool = True,
    alone: bool = False,
) -> Step:
    """A step that runs `nodes` on the CPU and moves their results to `device`.

    `alone` says that no other step needs the cores.
    """
    if holds_plugins(nodes[-1]):
        return control_step(
            nodes[-1], like, device, partial(program_from_graph, reference=not optimise)
        )
    named = max(reversed(nodes), key=lambda node: (is_control(node), node.op != "Identity"))
    label = describe(named) + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
    try:
        session = Session(nodes, outputs, like, optimise, spin=alone)
    except EvaluationError as error:
        raise BackendError(f"ONNX Runtime refuses {label}: {error}") from None
    narrow = [
        TORCH_FROM_NUMPY[t.dtype] if t.dtype is not None and t.dtype in NARROW else None
        for t in outputs
    ]

    def run_arrays(*arrays: np.ndarray) -> list[np.ndarray]:
        try:
            return session(*arrays)
        except EvaluationError as error:
            kind = InputError if "INVALID_ARGUMENT" in str(error) else EngineError
            raise kind(f"ONNX Runtime failed: {error}") from None

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        arrays = run_arrays(*(array_from_tensor(tensor.contiguous()) for tensor in tensors))
        return [tensor_from_array(a).to(device, t) for a, t in zip(arrays, narrow, strict=True)]

    read, summary = names(session.inputs), contents(nodes) if len(nodes) > 1 else None
    step = Step(label, read, names(outputs), run, "runs on the CPU", summary=summary)
    return step if any(narrow) else replace(step, run_arrays=run_arrays)


def kind_of(node: Node) -> str:
    return "plugin" if op_of(node) or holds_plugins(node) else "onnxruntime"


def program_from_graph(graph: Graph, reference: bool = False) -> Program:
    """As a `reference` nothing is optimised, and plugins run as their plain PyTorch."""
    graph = with_integer_matmuls(graph)
    steps, optimise = [], not reference
    segments = segments_from_graph(graph, kind_of)
    alone = optimise and len(segments) == 1
    for segment in segments:
        part = segment.graph
        if segment.kind != "plugin":
            steps.append(session_step(part.nodes, part.outputs, part, CPU, optimise, alone))
            continue
        *sizing, node = part.nodes
        if sizing:
            made = {id(tensor) for other in sizing for tensor in other.outputs}
            sizes = unique(tensor for tensor in node.inputs if id(tensor) in made)
            steps.append(session_step(sizing, sizes, part, CPU, optimise))
        if op_of(node):
            steps.append(plugin_step(node, CPU, reference=reference))
        else:
            steps.append(session_step([node], part.outputs, part, CPU, optimise))
    return Program(steps, names(graph.inputs), names(graph.outputs))


class OnnxRuntimeBackend(Backend):
    name, devices, precisions = "onnxruntime", ("cpu",), ("fp32",)
    joins_parts = True

    def load(self, graph: Graph, ranges: Ranges, folder: Path, device: torch.device) -> Program:
        looped, listing = with_attention_loops(graph)
        steps = [*listing, *program_from_graph(looped).steps]
        return Program(steps, names(graph.inputs), names(graph.outputs))

    def describe(self, graph: Graph, folder: Path) -> list[str]:
        return describe_segments(with_attention_loops(graph)[0], kind_of)


ONNXRUNTIME = OnnxRuntimeBackend()
