"""Puts an engine together from its graph: a backend's programs, inside the right runner."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from ..backends.host_tables import NOTE, keep_tables_on_host, pinned_notes
from ..backends.program import Program
from ..backends.registry import BACKENDS
from ..errors import BackendError, first_line
from ..exact_arithmetic import exact_arithmetic
from ..format.config import EngineConfig, Ranges
from ..format.layout import BatchLayout
from ..graph.ir import Graph
from ..graph.walk import value_sources
from .engine import Engine
from .generation.generator import Generator
from .parts import MAIN, generation_parts, parts_from_graph
from .runners.base import Runner
from .runners.packed import PackedRunner
from .runners.short import with_short_runs
from .runners.whole import WholeRunner

logger = logging.getLogger("serrate")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def engine_from_graph(
    graph: Graph,
    config: EngineConfig,
    device: torch.device,
    path: Path,
    compiled: Path,
    kv_cache_size: int | None = None,
) -> Engine:
    """`compiled` is the folder with what the backend compiled."""
    backend, on_gpu = BACKENDS[config.backend], device.type == "cuda"

    def load(name: str, part: Graph, ranges: Ranges) -> Program:
        return (backend if name == MAIN else backend.around).load(part, ranges, compiled, device)

    sources = value_sources(graph)
    constant_outputs = {tensor.name for tensor in graph.outputs if not sources[tensor.name]}
    try:
        with torch.cuda.device(device) if on_gpu else nullcontext(), exact_arithmetic():
            pinned = keep_tables_on_host(graph, device)
            if (generation := config.generation) is None:
                runner = runner_from_graph(graph, config, device, load)
            else:
                parts = generation_parts(graph, generation)
                programs = {name: load(name, *part) for name, part in parts.items()}
                runner = Generator(programs, graph, generation, device, path, kv_cache_size)
            if on_gpu:
                torch.cuda.current_stream().synchronize()
    except torch.OutOfMemoryError as error:
        more = "" if config.generation is None else ", or lower --kv-cache-size"
        raise BackendError(
            f"the engine does not fit in the GPU's memory ({first_line(error)}); build it with a "
            f"smaller --max-num-tokens or a narrower --precision{more}"
        ) from None
    except RuntimeError as error:
        raise BackendError(
            f"the {backend.name} engine fails to start: {first_line(error)}"
        ) from error
    # Where the tables lie is decided at each load, so a note from the build may be out of date.
    notes = [note for note in config.notes if not note.startswith(NOTE)]
    for note in pinned_notes(pinned):
        logger.warning("%s", note)
        notes.append(note)
    return Engine(path, replace(config, notes=notes), device, runner, constant_outputs)


def runner_from_graph(
    graph: Graph,
    config: EngineConfig,
    device: torch.device,
    load: Callable[[str, Graph, Ranges], Program],
) -> Runner:
    """`load` makes the programs in running order, each from its name, graph and ranges."""
    dims = config.limits.dims
    if (parts := parts_from_graph(graph)) is None:
        return WholeRunner(graph, load(MAIN, graph, dims), config, device)
    programs = {
        "before": load("before", parts.before, dims),
        MAIN: load(MAIN, parts.core, parts.core_ranges(config.limits)),
        "after": load("after", parts.after, dims),
    }
    runner = PackedRunner(parts, programs, BatchLayout.of(config), device)
    return with_short_runs(runner, graph, parts, config, device)
