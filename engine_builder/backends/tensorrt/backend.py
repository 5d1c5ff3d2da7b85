"""The tensorrt backend: plans that are compiled at the build, and stored in the engine."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from ...format.config import Platform, Ranges
from ...graph.walk import Graph, present
from ..base import Backend
from ..program import Program
from ..pytorch.backend import TORCH
from ..segments import describe_segment
from .compile import compile_plans
from .load import program_from_plans
from .manifest import read_manifest
from .platform import current_platform, require_usable

logger = logging.getLogger("serrate")


class TensorRTBackend(Backend):
    name, devices = "tensorrt", ("cuda",)

    @property
    def around(self) -> Backend:
        return TORCH

    def require_available(self) -> None:
        current_platform()
        # TensorRT-RTX compiles without a GPU.
        if torch.cuda.is_available():
            require_usable()

    def platform(self) -> Platform:
        return current_platform()

    def compile(
        self, graph: Graph, ranges: Ranges, folder: Path, workspace_bytes: int | None
    ) -> list[str]:
        logger.info("compiling TensorRT plans")
        return compile_plans(graph, ranges, folder, workspace_bytes)

    def load(self, graph: Graph, ranges: Ranges, folder: Path, device: torch.device) -> Program:
        return program_from_plans(graph, ranges, folder, device)

    def describe(self, graph: Graph, folder: Path) -> Iterator[str]:
        by_output = {present(node.outputs)[0].name: node for node in graph.nodes}
        for step in read_manifest(folder):
            if step.kind == "plan":
                inside = f", with {', '.join(step.plugins)} inside" if step.plugins else ""
                yield f"tensorrt: {step.file}, {step.size:,} bytes{inside}"
            else:
                yield describe_segment(step.kind, [by_output[name] for name in step.nodes])


TENSORRT = TensorRTBackend()
