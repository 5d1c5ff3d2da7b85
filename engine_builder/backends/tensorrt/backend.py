"""The tensorrt backend. The build stores its plans, and a load makes `plans.json` a program."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ....plugins import OPS
from ...errors import EngineError
from ...format.config import EngineConfig, Platform, Ranges
from ...format.dims import parse_dim
from ...graph.edit import Editor, graph_from_nodes
from ...graph.ir import Graph, Node
from ...graph.walk import describe, names, present
from .. import pytorch
from ..base import Backend
from ..program import Program, Step
from ..pytorch.backend import TORCH
from ..pytorch.weights import Weights
from ..segments import describe_segment
from .builder import require_usable
from .cache_file import CacheFile
from .compile import compile_plans
from .enqueue_step import enqueue_step
from .library import complaint, create, current_platform, forget_complaints, library
from .manifest import MANIFEST, StepRecord, read_manifest
from .plan_step import ContextFactory, Plan

_REMEDY = "copy or build the engine again"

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
        self, graph: Graph, ranges: Ranges, folder: Path, config: EngineConfig
    ) -> list[str]:
        logger.info("compiling TensorRT plans")
        return compile_plans(graph, ranges, folder, config.workspace_bytes, config.limits)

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


def program_from_plans(graph: Graph, ranges: Ranges, folder: Path, device: torch.device) -> Program:
    """`graph` and `ranges` are those that `compile_plans` was given. `folder` is read only now."""
    records, trt = read_manifest(folder), library()
    nodes = {present(node.outputs)[0].name: node for node in graph.nodes}
    for record in records:
        _verify(record, nodes, folder)
    require_usable()
    steps, input_axes, weights = [], Editor(graph).input_axes, Weights(device)
    with torch.cuda.device(device):
        runtime = create(trt, "Runtime")
        file = CacheFile("kernels", current_platform(), records, sorted(ranges.items()))
        factory = ContextFactory(trt, runtime, file)
        for record in records:
            members = [nodes[name] for name in record.nodes]
            if record.kind == "plan":
                engine = _deserialise(runtime, folder / record.file)
                steps.append(Plan(trt, engine, record, factory, device).step())
            elif record.kind == "plugin":
                sizes = [parse_dim(size) for size in record.sizes]
                steps.append(enqueue_step(trt, members[0], sizes, input_axes, device, weights))
            else:
                steps.append(_torch_step(members, record, graph, device))
    return Program(steps, names(graph.inputs), names(graph.outputs))


def _verify(record: StepRecord, nodes: dict[str, Node], folder: Path) -> None:
    """All that can be wrong before TensorRT, which trusts a plan, reads one."""
    if missing := [name for name in record.nodes if name not in nodes]:
        raise EngineError(f"{MANIFEST} needs {missing[0]!r}, which the graph lacks; {_REMEDY}")
    plugins = [nodes[record.nodes[0]].op] if record.kind == "plugin" else record.plugins
    if unknown := [name for name in plugins if name not in OPS]:
        raise EngineError(
            f"the engine needs the plugin {unknown[0]!r}, which this release does not have; "
            "upgrade Serrate or build the engine again"
        )
    if record.kind != "plan":
        return
    path = folder / record.file
    if path.name != record.file or not path.is_file():
        raise EngineError(f"{str(folder)!r} does not hold the plan {record.file!r}; {_REMEDY}")
    if (found := path.stat().st_size) != record.size:
        raise EngineError(f"{str(path)!r} has {found} bytes but must have {record.size}; {_REMEDY}")


def _deserialise(runtime: Any, path: Path) -> Any:
    forget_complaints()
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        raise EngineError(f"TensorRT cannot load {str(path)!r}: {complaint()}; {_REMEDY}")
    return engine


def _torch_step(nodes: list[Node], record: StepRecord, like: Graph, device: torch.device) -> Step:
    tensors = {t.name: t for node in nodes for t in (*node.inputs, *node.outputs)}
    inputs, outputs = ([tensors[name] for name in side] for side in (record.inputs, record.outputs))
    part = graph_from_nodes(nodes, inputs, outputs, like)
    program = pytorch.program_from_graph(part, device, whole=False)
    slow = next((step for step in program.steps if step.uncapturable), None)
    label, reason = (slow.label, slow.uncapturable) if slow else (describe(nodes[-1]), None)
    return Step(label, record.inputs, record.outputs, program, reason, choices=program.choices)
