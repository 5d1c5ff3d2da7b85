"""Puts an engine together from its graph: a backend's programs, inside the right runner."""

from contextlib import nullcontext
from pathlib import Path

import torch

from ..backends import onnxruntime, pytorch
from ..backends.program import Program
from ..errors import BackendError, first_line
from ..exact_arithmetic import exact_arithmetic
from ..format.config import EngineConfig, Limits, Range
from ..graph.walk import Graph, value_sources
from .engine import Engine
from .parts import parts_from_graph
from .runners.packed import PackedRunner
from .runners.whole import WholeRunner


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def main_part(graph: Graph, limits: Limits) -> tuple[Graph, dict[str, Range]]:
    """What TensorRT compiles, with the ranges of its dimensions: the core, if there is one."""
    parts = parts_from_graph(graph)
    return (graph, limits.dims) if parts is None else (parts.core, parts.core_ranges(limits))


def engine_from_graph(
    graph: Graph, config: EngineConfig, device: torch.device, path: Path, plans: Path
) -> Engine:
    """`plans` is the folder with TensorRT's plans, for an engine that has them."""

    def program(part: Graph, ranges: dict[str, Range] | None = None) -> Program:
        if config.backend == "onnxruntime":
            return onnxruntime.program_from_graph(part)
        if config.backend == "tensorrt" and ranges is not None:
            from ..backends import tensorrt

            return tensorrt.program_from_plans(part, ranges, plans, device)
        return pytorch.program_from_graph(part, device)

    sources = value_sources(graph)
    constant_outputs = {tensor.name for tensor in graph.outputs if not sources[tensor.name]}
    parts, on_gpu = parts_from_graph(graph), device.type == "cuda"
    try:
        with torch.cuda.device(device) if on_gpu else nullcontext(), exact_arithmetic():
            if parts is None:
                runner = WholeRunner(graph, program(graph, config.limits.dims), config, device)
            else:
                core = program(parts.core, parts.core_ranges(config.limits))
                programs = [program(parts.before), core, program(parts.after)]
                runner = PackedRunner(parts, programs, config.limits, device)
            if on_gpu:
                torch.cuda.current_stream().synchronize()
    except torch.OutOfMemoryError as error:
        raise BackendError(
            f"the engine does not fit in the GPU's memory ({first_line(error)}); build it with a "
            "smaller --max-num-tokens or a narrower --precision"
        ) from None
    return Engine(path, config, device, runner, constant_outputs)
