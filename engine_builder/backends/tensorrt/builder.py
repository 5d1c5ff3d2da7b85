"""Builds one plan from one graph, and tries the smallest to learn whether TensorRT runs here."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ....plugins.adapters.tensorrt import take_plugin_error
from ....plugins.adapters.tensorrt_flavours import is_rtx
from ....plugins.adapters.tensorrt_values import TensorRT
from ...errors import BackendError, first_line
from ...format.config import Ranges
from ...format.dims import is_static
from ...graph.files import write_graph
from ...graph.ir import Graph
from ...graph.walk import describe
from .cache_file import CacheFile
from .library import (
    Gpu,
    complaint,
    create,
    flavour,
    forget_complaints,
    gpu_at,
    library,
    shared_logger,
    shortened,
)
from .profiles import corner_shapes

_PROGRESS_SECONDS = 5

logger = logging.getLogger("serrate")


class NodesRefused(Exception):
    """TensorRT does not take these nodes."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


class BuildFailed(BackendError):
    """The parser took the graph and the builder did not, which names no node."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Settings:
    trt: TensorRT
    gpu: Gpu | None
    workspace_bytes: int | None = None
    sparse_weights: bool = False
    # What to advise when a build fails and no node is to blame.
    remedy: str = "use --backend torch"
    # Set it to stop the builds that are running.
    cancelled: threading.Event = field(default_factory=threading.Event)


def write_plan(graph: Graph, profiles: Sequence[Ranges], settings: Settings, path: Path) -> None:
    trt = settings.trt
    forget_complaints()
    builder = create(trt, "Builder")
    network, config = _network(trt, builder), _config(builder, settings)
    # The parser owns the weights until the plan is built.
    parser = trt.OnnxParser(network, shared_logger(trt))
    # A protobuf holds 2 GB at most, so the weights go through a file of their own.
    with TemporaryDirectory(dir=path.parent) as scratch:
        source = Path(scratch, "segment.onnx")
        write_graph(graph, source, "weights", inner_shapes=False, opened=True)
        if not parser.parse_from_file(str(source)):
            raise _parse_error(parser, graph, settings.remedy)
        _refuse_shape_inputs(network, graph)
        for shapes in _distinct_corners(graph, profiles):
            profile = builder.create_optimization_profile()
            for name, corners in shapes.items():
                profile.set_shape(name, *corners)
            config.add_optimization_profile(profile)
        plan = _build(builder, network, config, settings)
    if plan is None:
        reason = complaint()
        raise BuildFailed(
            f"{flavour(trt)} cannot build the plan that ends with {describe(graph.nodes[-1])}: "
            f"{reason}. If a shape is at fault, set the limits with --min-shapes, --opt-shapes and "
            f"--max-shapes; otherwise {settings.remedy}",
            reason,
        )
    path.write_bytes(plan)


def _smallest_plan(settings: Settings) -> Any:
    trt = settings.trt
    builder = create(trt, "Builder")
    network = _network(trt, builder)
    value = network.add_input("x", trt.float32, (1,))
    network.mark_output(network.add_unary(value, trt.UnaryOperation.NEG).get_output(0))
    plan = builder.build_serialized_network(network, _config(builder, settings))
    if plan is None:
        raise BackendError(complaint())
    return plan


def _network(trt: TensorRT, builder: Any) -> Any:
    # The flag's number differs between versions.
    return builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


def _config(builder: Any, settings: Settings) -> Any:
    trt, config = settings.trt, builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if settings.sparse_weights:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    # Activation memory returns to PyTorch's allocator, which orders its reuse on one stream.
    config.max_aux_streams = 0
    if settings.workspace_bytes is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_bytes)
    if is_rtx(trt) and settings.gpu is not None:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    return config


def _distinct_corners(graph: Graph, profiles: Sequence[Ranges]) -> list[dict[str, Any]]:
    """A segment may read none of the dimensions in which two profiles differ."""
    dynamic = [tensor for tensor in graph.inputs if not is_static(tensor.shape)]
    found = [{t.name: corner_shapes(t.shape, ranges) for t in dynamic} for ranges in profiles]
    return [shapes for index, shapes in enumerate(found) if shapes not in found[:index]]


def _build(builder: Any, network: Any, config: Any, settings: Settings) -> Any:
    trt = settings.trt
    config.progress_monitor = _monitor(settings)
    if is_rtx(trt):
        # It times nothing. Its kernels are compiled, and cached, when a plan is loaded.
        return builder.build_serialized_network(network, config)
    file = CacheFile("timing", trt.__version__, settings.gpu)
    timings = config.create_timing_cache(file.read())
    if timings is None or not config.set_timing_cache(timings, False):
        forget_complaints()
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    plan = builder.build_serialized_network(network, config)
    if plan is not None:
        file.write(bytes(timings.serialize()))
    return plan


def _monitor(settings: Settings) -> Any:
    class Monitor(settings.trt.IProgressMonitor):
        def __init__(self) -> None:
            super().__init__()
            self.steps: dict[str, int] = {}
            self.reported = time.monotonic()

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name] = num_steps

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if time.monotonic() - self.reported >= _PROGRESS_SECONDS:
                self.reported = time.monotonic()
                total = self.steps.get(phase_name, "?")
                logger.info("TensorRT: %s, step %d of %s", phase_name, step + 1, total)
            return not settings.cancelled.is_set()

    return Monitor()


def _parse_error(parser: Any, graph: Graph, remedy: str) -> Exception:
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    known = {node.name for node in graph.nodes}
    reasons = {
        error.node_name(): _reason(error)
        for error in reversed(errors)
        if error.node_name() in known
    }
    if reasons:
        # The parser reports a creator's exception only as a missing plugin.
        if (error := take_plugin_error()) is not None:
            reasons = dict.fromkeys(reasons, first_line(error))
        forget_complaints()
        return NodesRefused(reasons)
    return BackendError(
        f"TensorRT cannot parse the nodes up to {describe(graph.nodes[-1])}: "
        f"{errors[0].desc() if errors else complaint()}; {remedy}"
    )


def _reason(error: Any) -> str:
    said = shortened(error.desc())
    # The parser gives any of these for an operator that it lacks altogether.
    if said == "false" or ("plugin" in said.lower() and "not found" in said):
        return "TensorRT has no such operator"
    return f"TensorRT says: {said[:200]}"


def _refuse_shape_inputs(network: Any, graph: Graph) -> None:
    """TensorRT wants such an input on the host, and a profile of its values."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    needed = {tensor.name for tensor in inputs if tensor.is_shape_tensor}
    readers = [node for tensor in graph.inputs if tensor.name in needed for node in tensor.outputs]
    if readers:
        raise NodesRefused({node.name: "a shape depends on its values" for node in readers})


def require_target(settings: Settings) -> None:
    if settings.gpu is None and not is_rtx(settings.trt):
        raise BackendError(
            "TensorRT builds on the GPU that will run the engine, and PyTorch finds none; build "
            "there, or use TensorRT-RTX, which builds without one: run "
            "pip install '.[tensorrt-rtx]' in Serrate's folder"
        )


def require_usable() -> None:
    """Raise `BackendError` unless this TensorRT can run plans on the current GPU."""
    trt = library()
    if not torch.cuda.is_available():
        raise BackendError(
            f"{flavour(trt)} needs a CUDA GPU to run, and PyTorch finds none; use a machine that "
            "has one, or --backend onnxruntime"
        )
    _probe(torch.cuda.current_device())


@cache
def _probe(index: int) -> None:
    """TensorRT-RTX 1.4 runs on GPUs that it does not list and 1.7 does not, so try a plan."""
    trt, gpu = library(), gpu_at(index)
    runtime = create(trt, "Runtime")
    if not is_rtx(trt):
        return
    forget_complaints()
    try:
        engine = runtime.deserialize_cuda_engine(_smallest_plan(Settings(trt, gpu)))
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        reason = None if engine and engine.create_execution_context(strategy) else complaint()
    except BackendError as error:
        reason = str(error)
    if reason:
        raise BackendError(
            f"{flavour(trt)} {trt.__version__} does not run on {gpu} with a driver for CUDA "
            f"{gpu.driver // 1000}.{gpu.driver % 1000 // 10}: {reason}; run "
            "pip install '.[tensorrt]' in Serrate's folder, or use --backend torch"
        )
