"""One plan for a whole model, with the source's own inputs and outputs."""

import logging
from contextlib import suppress
from pathlib import Path

from ....plugins.adapters.tensorrt_flavours import is_rtx
from ...errors import BackendError
from ...format.config import EngineConfig, Limits, Platform, Ranges
from ...graph.ir import Graph
from ...graph.packed_weights import has_sparse_weights
from ...graph.walk import describe
from .backend import TensorRTBackend
from .builder import Settings, require_target, require_usable
from .library import Gpu, current_gpu, flavour, library
from .manifest import write_manifest
from .placement import whole_plan_obstacles
from .plan_set import PlanSet
from .profiles import profiles_from_ranges

_REMEDY = "leave out --plan, and the engine runs that part outside TensorRT"

logger = logging.getLogger("serrate")


class WholePlanBackend(TensorRTBackend):
    """Its folder is an engine of one step, so the plan is checked as any engine is."""

    def require_available(self) -> None:
        require_target(Settings(library(), current_gpu()))

    def platform(self) -> Platform:
        trt = library()
        return Platform(flavour(trt), trt.__version__, str(_usable_gpu() or "no GPU"))

    def why_not_here(self) -> str | None:
        if reason := super().why_not_here():
            return reason
        return None if _usable_gpu() else f"{flavour(library())} does not run on {current_gpu()}"

    def compile(
        self, graph: Graph, ranges: Ranges, folder: Path, config: EngineConfig
    ) -> list[str]:
        logger.info("compiling the plan file")
        sparse = has_sparse_weights(graph)
        settings = Settings(library(), _usable_gpu(), config.workspace_bytes, sparse, _REMEDY)
        plans = PlanSet(folder, settings, whole_profiles(config.limits), whole=True)
        if refused := whole_plan_obstacles(graph, ranges) or plans.build([graph]):
            node = next(node for node in graph.nodes if node.name in refused)
            more = f" (and {len(refused) - 1} more)" * (len(refused) > 1)
            raise BackendError(
                f"a plan cannot hold {describe(node)}{more}, because {refused[node.name]}; "
                f"{_REMEDY}"
            )
        write_manifest(folder, [plans.keep([graph])[0].record(graph)])
        return []


WHOLE_PLAN = WholePlanBackend()


def whole_profiles(limits: Limits) -> list[Ranges]:
    return profiles_from_ranges(limits.dims, is_rtx(library()), limits)


def _usable_gpu() -> Gpu | None:
    """On a GPU that it refuses, TensorRT-RTX still builds for those that it supports."""
    with suppress(BackendError):
        require_usable()
        return current_gpu()
    return None
