"""Cuts a graph into segments and builds a plan for each that TensorRT takes."""

import itertools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch

from ....plugins.adapters.tensorrt_plugin import has_plugin_layers
from ...analysis.host_tensors import host_tensors
from ...errors import BackendError
from ...format.config import Ranges
from ...format.dims import dim_text
from ...format.dtypes import BOOL
from ...graph.edit import copy_graph, graph_from_nodes
from ...graph.ir import Graph
from ...graph.packed_weights import has_sparse_weights
from ...graph.plugin_nodes import op_of
from ...graph.walk import (
    ELEMENTWISE,
    RESHAPES,
    SHAPE_READERS,
    ancestors,
    describe,
    free_inputs,
    names,
    present,
)
from ..segments import Segment, segments_from_graph, with_shape_arithmetic
from .builder import BuildFailed, NodesRefused, Settings, write_plan
from .layers import make_plugin_layers, plugin_inputs
from .library import current_gpu, flavour, is_rtx, library
from .manifest import StepRecord, write_manifest
from .placement import BYTES, COMPUTED, Placement, place_nodes
from .profiles import fits_profile, profiles_from_ranges
from .rtx_rewrites import split_fp32_matmuls, stack_matmuls

_MOST_THREADS = 8
# When a plan of these fails, the limits or the machine are at fault, and the user should hear it.
_USUAL = ELEMENTWISE | RESHAPES | {"MatMul", "Gemm", "Transpose", "Concat", "Gather", "Slice"}

logger = logging.getLogger("serrate")


class BuiltPlan(NamedTuple):
    path: Path
    stacks: dict[str, list[str]]


class PlanSet:
    """The plans built so far. A segment that a later pass leaves as it was is not built again."""

    def __init__(self, folder: Path, settings: Settings, profiles: Sequence[Ranges]) -> None:
        self._folder, self._settings, self._profiles = folder, settings, profiles
        self._built: dict[tuple, BuiltPlan] = {}
        self._numbers = itertools.count()

    def build(self, parts: Sequence[Graph]) -> dict[str, str]:
        """Returns the nodes that TensorRT refused, with its reasons."""
        settings, refused = self._settings, {}
        device = torch.cuda.current_device() if settings.gpu else -1
        # Full TensorRT times kernels as it builds, so it needs the GPU to itself.
        threads = min(os.cpu_count() or 1, _MOST_THREADS) if is_rtx(settings.trt) else 1

        def build_one(part: Graph, path: Path) -> float:
            start = time.perf_counter()
            graph, stacks = self._for_parser(part)
            with torch.cuda.device(device):
                try:
                    write_plan(graph, self._profiles, settings, path)
                except BuildFailed:
                    if culprits := self._failing_alone(part, path):
                        raise NodesRefused(culprits) from None
                    raise
            self._built[_key(part)] = BuiltPlan(path, stacks)
            return time.perf_counter() - start

        with ThreadPoolExecutor(threads) as pool:
            jobs = {
                pool.submit(build_one, part, self._folder / f"{next(self._numbers)}.partial"): index
                for index, part in enumerate(parts, 1)
                if _key(part) not in self._built
            }
            try:
                for job in as_completed(jobs):
                    try:
                        seconds = job.result()
                        logger.info("built plan %d of %d in %.1f s", jobs[job], len(parts), seconds)
                    except NodesRefused as error:
                        refused |= error.reasons
            except BaseException:
                settings.cancelled.set()
                pool.shutdown(cancel_futures=True)
                raise
        return refused

    def _failing_alone(self, part: Graph, path: Path) -> dict[str, str]:
        """Build one node of each unusual kind by itself, and refuse the kinds that fail."""
        host, kinds, refused = host_tensors(part), defaultdict(list), {}
        for node in part.nodes:
            # RTX 1.4 takes an int8 input for a quantised one, and then fails on a plain Cast.
            on_bytes = any(t.dtype is not None and t.dtype in BYTES for t in node.inputs)
            if (on_bytes or node.op not in _USUAL) and not host.issuperset(names(node.outputs)):
                types = [str(tensor.dtype) for tensor in node.inputs]
                kinds[node.op, *types].append(node)
        for alike in kinds.values():
            if self._settings.cancelled.is_set():
                break
            nodes = with_shape_arithmetic(alike[:1], host)
            alone = graph_from_nodes(nodes, free_inputs(nodes), present(alike[0].outputs), part)
            try:
                write_plan(self._for_parser(alone)[0], self._profiles, self._settings, path)
            except BuildFailed as error:
                refused |= {node.name: f"TensorRT says: {error.reason[:200]}" for node in alike}
            except (NodesRefused, BackendError):
                # It parsed among the others, so being alone is what is wrong.
                continue
        path.unlink(missing_ok=True)
        return refused

    def keep(self, parts: Sequence[Graph]) -> list[BuiltPlan]:
        """Name these plans in running order, and delete the others."""
        kept = []
        for index, part in enumerate(parts):
            path, stacks = self._built.pop(_key(part))
            kept.append(BuiltPlan(path.replace(self._folder / f"segment-{index}.plan"), stacks))
        for unused in self._built.values():
            unused.path.unlink()
        return kept

    def _for_parser(self, part: Graph) -> tuple[Graph, dict[str, list[str]]]:
        part, stacks = copy_graph(part), {}
        for tensor in part.inputs:
            # Its memory is never read, so any type that TensorRT has will do.
            if tensor.dtype not in COMPUTED and all(n.op in SHAPE_READERS for n in tensor.outputs):
                tensor.dtype = BOOL
        if is_rtx(self._settings.trt):
            stacks = stack_matmuls(part)
            split_fp32_matmuls(part)
        make_plugin_layers(part)
        return part, stacks


def _key(part: Graph) -> tuple:
    return tuple(node.name for node in part.nodes), tuple(names(part.outputs))


def compile_plans(
    graph: Graph, ranges: Ranges, folder: Path, workspace_bytes: int | None = None
) -> list[str]:
    """Write the plans and `plans.json` into `folder`, and return notes for the build's report."""
    trt = library()
    settings = Settings(trt, current_gpu(), workspace_bytes, has_sparse_weights(graph))
    if settings.gpu is None and not is_rtx(trt):
        raise BackendError(
            "TensorRT builds on the GPU that will run the engine, and PyTorch finds none; build "
            "there, or use TensorRT-RTX, which builds without one: run "
            "pip install '.[tensorrt-rtx]' in Serrate's folder"
        )
    placement = place_nodes(graph, ranges, has_plugin_layers(trt))
    plans = PlanSet(folder, settings, profiles_from_ranges(ranges, is_rtx(trt)))
    # Only TensorRT knows all that it lacks. Each pass moves more nodes out of the plans.
    while True:
        segments = segments_from_graph(graph, placement.kind_of)
        parts = [segment.graph for segment in segments if segment.kind == "plan"]
        if not (refused := _unfit(parts, ranges) or plans.build(parts)):
            break
        refused = _placeable(graph, refused)
        if refused.keys() <= placement.refused.keys():
            raise BackendError(f"{next(iter(refused.values()))}; use --backend torch")
        placement.refused = refused | placement.refused
    files = iter(plans.keep(parts))
    write_manifest(
        folder, [_record(s, placement, next(files) if s.kind == "plan" else None) for s in segments]
    )
    return _notes(graph, segments, placement, flavour(trt))


def _unfit(parts: Sequence[Graph], ranges: Ranges) -> dict[str, str]:
    """Nodes that read the shape of an input that no profile can describe."""
    return {
        node.name: "a shape does not follow from the shapes of the inputs"
        for part in parts
        for tensor in part.inputs
        if not fits_profile(tensor.shape, ranges)
        for node in tensor.outputs
    }


def _placeable(graph: Graph, refused: dict[str, str]) -> dict[str, str]:
    """Shape arithmetic is copied into each segment that needs it, so its readers move instead."""
    host, moved = host_tensors(graph), dict(refused)
    for node in graph.nodes:
        for needed in ancestors(node.inputs, lambda tensor: tensor.name not in host):
            if needed.name in refused:
                moved.setdefault(node.name, refused[needed.name])
    return moved


def _record(segment: Segment, placement: Placement, plan: BuiltPlan | None) -> StepRecord:
    part = segment.graph
    inputs, outputs = names(part.inputs), names(part.outputs)
    if plan is not None:
        plugins = sorted({node.op for node in part.nodes if op_of(node)})
        file, size = plan.path.name, plan.path.stat().st_size
        return StepRecord(
            "plan", inputs, outputs, file=file, size=size, plugins=plugins, stacks=plan.stacks
        )
    nodes = [present(node.outputs)[0].name for node in part.nodes]
    if segment.kind == "torch":
        return StepRecord("torch", inputs, outputs, nodes)
    sizes = [dim_text(placement.sizes[t.name]) for t in plugin_inputs(part.nodes[-1])[1]]
    return StepRecord("plugin", inputs, outputs, nodes[-1:], sizes)


def _notes(graph: Graph, segments: Sequence[Segment], placement: Placement, name: str) -> list[str]:
    plans = sum(segment.kind == "plan" for segment in segments)
    plugins = sum(bool(op_of(n)) and n.name not in placement.refused for n in graph.nodes)
    note = f"tensorrt: {name} built {plans} plan{'s' * (plans != 1)}"
    if plugins:
        where = "inside" if placement.inside else "between plans"
        note += f", with {plugins} plugin call{'s' * (plugins != 1)} {where}"
    host, by_reason = host_tensors(graph), defaultdict(list)
    for node in graph.nodes:
        if node.name in placement.refused and not host.issuperset(names(node.outputs)):
            by_reason[placement.refused[node.name]].append(describe(node))
    notes = [note]
    if has_sparse_weights(graph):
        notes.append("sparsity: the sparse-weights flag is set, and TensorRT chooses the layers")
    for reason, nodes in by_reason.items():
        listed = ", ".join(nodes[:3]) + (f" and {len(nodes) - 3} more" if len(nodes) > 3 else "")
        notes.append(f"tensorrt: the torch backend runs {listed}, because {reason}")
    return notes
