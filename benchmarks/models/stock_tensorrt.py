"""TensorRT on the stock fp16 file, with a plan for each workload, under a CUDA graph."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ..harness.job import Bench, SkippedError
from ..harness.measure import graphed, timed
from .encoders import INPUTS, OUTPUT, SIZES, Workload
from .engines import stock_file
from .reference import checked, model_for


def _tensorrt() -> Any:
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            return import_module(name)
        except ImportError:
            continue
    raise SkippedError("TensorRT is not installed")


def plan_from_file(trt: Any, logger: Any, path: Path, workload: Workload, kind: str) -> Any:
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(f"TensorRT cannot parse {path.name}: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    shape = (workload.batch, workload.length)
    usual = (workload.batch, workload.length // 8) if kind == "broad" else shape
    for name in INPUTS:
        profile.set_shape(name, shape if kind == "static" else (1, 1), usual, shape)
    config.add_optimization_profile(profile)
    if trt.__name__ == "tensorrt_rtx" and torch.cuda.is_available():
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError(f"TensorRT built no plan for {workload.name}")
    return plan


def _call_from_plan(
    trt: Any, runtime: Any, plan: Any, tensors: dict[str, torch.Tensor]
) -> Callable[[], torch.Tensor]:
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise RuntimeError(f"TensorRT {trt.__version__} cannot load its plan on this GPU")
    config = engine.create_runtime_config()
    if trt.__name__ == "tensorrt_rtx":
        # The default runs a slow fallback kernel while it compiles the real one.
        strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = strategy
    context = engine.create_execution_context(config)
    for name in INPUTS:
        context.set_input_shape(name, tuple(tensors[name].shape))
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())

    def call(keep: Any = (engine, config)) -> torch.Tensor:
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT could not run its plan")
        return tensors[OUTPUT]

    return call


def _dynamo_file(bench: Bench, name: str, workload: Workload) -> Path:
    model, path = model_for(bench, name, torch.float16), bench.folder / f"{workload.name}.onnx"
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    torch.onnx.export(
        model,
        tuple(Workload(2, 9).inputs(SIZES[name], bench.device).values()),
        path,
        input_names=list(INPUTS),
        output_names=[OUTPUT],
        dynamic_shapes=[axes] * len(INPUTS),
        verbose=False,
    )
    return path


def stock_tensorrt(bench: Bench, name: str, workload: Workload, kind: str) -> None:
    """A static profile is this one shape, and the other kinds reach up to it.

    A dynamic one is tuned for this shape, a broad one for shorter rows, and dynamo is a dynamic
    one on the other exporter's file.
    """
    trt, size = _tensorrt(), SIZES[name]
    logger = trt.Logger(trt.Logger.ERROR)
    if kind == "dynamo":
        path = _dynamo_file(bench, name, workload)
    else:
        path = stock_file(bench, name, "fp16")
    plan = plan_from_file(trt, logger, path, workload, kind)
    if bench.device == "cpu":
        raise SkippedError("a TensorRT plan needs a GPU to run")
    tensors, runtime = workload.inputs(size, bench.device), trt.Runtime(logger)
    shape = (workload.batch, workload.length, size.width)
    tensors[OUTPUT] = torch.empty(shape, dtype=torch.float16, device=bench.device)
    replay = graphed(_call_from_plan(trt, runtime, plan, tensors), bench.device)
    row = checked(bench, name, workload, replay())
    row |= {"contender": "stock tensorrt", "profile": kind}
    with bench.alone():
        bench.record(**row, **timed(replay, bench.device))
