"""Serrate's encoders: the export, the build, the load, the runs and their memory."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench
from ..harness.measure import held_gpu_bytes, peak_gpu_bytes, peak_host_bytes, timed, with_peak
from .encoders import OUTPUT, SIZES, Workload, export, export_large
from .reference import checked, model_for

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_PROTOBUF_BYTES = 2**31


@dataclass(frozen=True)
class Build:
    model: str
    workloads: Sequence[Workload]
    backend: str = "torch"
    precision: str = "bf16"
    source: str = "fp32"  # the stock file's type
    check: bool = True
    tag: str = ""
    alone: bool = False  # whether the other jobs wait for the build

    @property
    def contender(self) -> str:
        return f"serrate {self.backend} {self.precision}"

    @property
    def name(self) -> str:
        return f"{self.model} {self.backend} {self.precision} {self.tag}".strip()

    def path(self, bench: Bench) -> Path:
        return bench.folder / self.name / "model.engine"


def _stock_path(bench: Bench, name: str, precision: str) -> Path:
    return bench.folder / f"{name}-{precision}.onnx"


def export_stock(bench: Bench, name: str, precision: str) -> None:
    model = model_for(bench, name, DTYPES[precision])
    large = sum(weight.nbytes for weight in model.parameters()) >= _PROTOBUF_BYTES
    (export_large if large else export)(model, _stock_path(bench, name, precision))


def stock_file(bench: Bench, name: str, precision: str) -> Path:
    bench.need(f"{name} export {precision}")
    return _stock_path(bench, name, precision)


def _use_own_cache(bench: Bench, build: Build) -> None:
    """Makes every build start cold, and lets its loads find only the kernels that it left."""
    os.environ["TRITON_CACHE_DIR"] = str(bench.folder / build.name / "kernels")


def built_engine(bench: Bench, build: Build) -> Path:
    bench.need(f"{build.name} build")
    _use_own_cache(bench, build)
    return build.path(bench)


def engine_from_stock(bench: Bench, build: Build, source: Path) -> Path:
    """Builds with the smallest limits that admit every workload."""
    build.path(bench).parent.mkdir(exist_ok=True)
    return engine_builder.build_engine(
        source,
        build.path(bench),
        backend=build.backend,
        precision=build.precision,
        max_batch_size=max(workload.batch for workload in build.workloads),
        max_seq_len=max(workload.length for workload in build.workloads),
        max_num_tokens=max(workload.batch * workload.length for workload in build.workloads),
        no_check=not build.check,
    )


def build_from_stock(bench: Bench, build: Build) -> None:
    _use_own_cache(bench, build)
    source = stock_file(bench, build.model, build.source)
    with bench.alone() if build.alone else nullcontext():
        start = bench.clock()
        path = engine_from_stock(bench, build, source)
        seconds = round(bench.clock() - start, 1)
    bench.record(
        stage="build",
        engine=build.name,
        checked=build.check,
        alone=build.alone,
        seconds=seconds,
        host_bytes=peak_host_bytes(),
        disk_bytes=sum(file.stat().st_size for file in path.iterdir()),
    )


def _warm_calls(bench: Bench, build: Build, path: Path) -> list[Callable[[], Any]]:
    start = bench.clock()
    engine = engine_builder.load_engine(path, bench.device)
    seconds, host_bytes = round(bench.clock() - start, 1), peak_host_bytes()
    inputs = [workload.inputs(SIZES[build.model], bench.device) for workload in build.workloads]
    for given in inputs:
        engine.run(given)
    bench.record(
        stage="load",
        engine=build.name,
        seconds=seconds,
        host_bytes=host_bytes,
        # TensorRT holds its weights and contexts outside PyTorch's allocator.
        gpu_bytes=(peak_gpu_bytes if build.backend == "torch" else held_gpu_bytes)(bench.device),
        graphs=engine.graph_count,
        check=engine.config.check.status,
    )
    return [partial(engine.run, given) for given in inputs]


def run_engine(bench: Bench, build: Build) -> None:
    path = built_engine(bench, build)
    bench.need(f"{build.model} reference")
    # A TensorRT load compiles for longer than the other jobs can be kept waiting.
    calls = _warm_calls(bench, build, path) if build.backend == "tensorrt" else None
    with bench.alone():
        calls = calls or _warm_calls(bench, build, path)
        for workload, call in zip(build.workloads, calls, strict=True):
            row = checked(bench, build.model, workload, call()[OUTPUT])
            bench.record(**row, contender=build.contender, **timed(call, bench.device))


def memory(bench: Bench, build: Build, known: Workload) -> None:
    """An engine for each length, because one reserves the memory of its largest CUDA graph.

    Only the shortest sequence, the first of `known`, fits in Hugging Face's model.
    """
    (workload,), source = build.workloads, stock_file(bench, build.model, build.source)
    path = engine_from_stock(bench, build, source)
    inputs = workload.inputs(SIZES[build.model], bench.device)
    output, peak = with_peak(
        lambda: engine_builder.load_engine(path, bench.device).run(inputs)[OUTPUT], bench.device
    )
    row = {"workload": workload.name, "tokens": workload.length, "peak_bytes": peak}
    if workload.length == known.length:
        row = checked(bench, build.model, known, output) | row
    bench.record(**row, finite=bool(output.isfinite().all()))
