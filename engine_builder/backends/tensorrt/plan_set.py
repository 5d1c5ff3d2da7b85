"""Builds the plans of several graphs at once, and finds the nodes that make one fail."""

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

from ....plugins.adapters.tensorrt_flavours import is_rtx
from ...analysis.host_tensors import host_tensors
from ...errors import BackendError
from ...format.config import Ranges
from ...format.dtypes import BOOL
from ...graph.edit import copy_graph, graph_from_nodes
from ...graph.ir import Graph
from ...graph.plugin_nodes import op_of
from ...graph.walk import (
    ELEMENTWISE,
    RESHAPES,
    SHAPE_READERS,
    free_inputs,
    names,
    present,
)
from ..segments import with_shape_arithmetic
from .builder import BuildFailed, NodesRefused, Settings, write_plan
from .layers import make_plugin_layers
from .manifest import StepRecord
from .placement import BYTES, COMPUTED
from .qdq import add_qdq_nodes
from .rtx_rewrites import batch_matmuls, split_fp32_matmuls, stack_matmuls

_MOST_THREADS = 8
# When a plan of these fails, the limits or the machine are at fault, and the user should hear it.
_USUAL = ELEMENTWISE | RESHAPES | {"MatMul", "Gemm", "Transpose", "Concat", "Gather", "Slice"}

logger = logging.getLogger("serrate")


class BuiltPlan(NamedTuple):
    path: Path
    stacks: dict[str, list[str]]

    def record(self, part: Graph) -> StepRecord:
        return StepRecord(
            "plan",
            names(part.inputs),
            names(part.outputs),
            file=self.path.name,
            size=self.path.stat().st_size,
            plugins=sorted({node.op for node in part.nodes if op_of(node)}),
            stacks=self.stacks,
        )


class PlanSet:
    """The plans built so far. A segment that a later pass leaves as it was is not built again."""

    def __init__(
        self, folder: Path, settings: Settings, profiles: Sequence[Ranges], whole: bool = False
    ) -> None:
        """A plan of a `whole` model keeps its inputs and outputs as they are."""
        self._folder, self._settings, self._profiles = folder, settings, profiles
        self._whole = whole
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
        for tensor in () if self._whole else part.inputs:
            # Its memory is never read, so any type that TensorRT has will do.
            if tensor.dtype not in COMPUTED and all(n.op in SHAPE_READERS for n in tensor.outputs):
                tensor.dtype = BOOL
        add_qdq_nodes(part)
        if is_rtx(self._settings.trt):
            stacks = {} if self._whole else stack_matmuls(part)
            split_fp32_matmuls(part)
            batch_matmuls(part)
        make_plugin_layers(part)
        return part, stacks


def _key(part: Graph) -> tuple:
    return tuple(node.name for node in part.nodes), tuple(names(part.outputs))
