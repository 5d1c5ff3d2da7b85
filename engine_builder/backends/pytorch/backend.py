"""The torch backend. It compiles as it loads, so an engine holds nothing of its own."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ...format.config import Ranges
from ...graph.plugin_nodes import op_of
from ...graph.walk import Graph, Node
from ..base import Backend
from ..onnxruntime import CPU
from ..program import Program
from ..segments import describe_segment, segments_from_graph
from .lowering import program_from_graph
from .operators.table import function_from_node


class TorchBackend(Backend):
    name, devices = "torch", ("cpu", "cuda")

    def load(self, graph: Graph, ranges: Ranges, folder: Path, device: torch.device) -> Program:
        return program_from_graph(graph, device)

    def describe(self, graph: Graph, folder: Path) -> Iterator[str]:
        def kind_of(node: Node) -> str:
            if op_of(node):
                return "plugin"
            known = function_from_node(node, graph.opset, CPU) is not None
            return "torch" if known else "onnxruntime, as a fallback on the CPU"

        return (
            describe_segment(s.kind, s.graph.nodes) for s in segments_from_graph(graph, kind_of)
        )


TORCH = TorchBackend()
