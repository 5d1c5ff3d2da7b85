"""Hugging Face's encoders in bf16: eager, and under `torch.compile` with a CUDA graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..harness.job import Bench
from ..harness.measure import graphed, timed
from .encoders import SIZES, Workload
from .reference import checked, model_for


def eager(bench: Bench, name: str, workloads: Sequence[Workload]) -> None:
    model = model_for(bench, name, torch.bfloat16)
    calls = [partial(model, **w.inputs(SIZES[name], bench.device)) for w in workloads]
    with torch.inference_mode():
        rows = [checked(bench, name, w, call()) for w, call in zip(workloads, calls, strict=True)]
        torch.cuda.empty_cache()
        with bench.alone():
            for row, call in zip(rows, calls, strict=True):
                call()
                bench.record(**row, contender="eager", **timed(call, bench.device))


def compiled(bench: Bench, name: str, workload: Workload) -> None:
    # An encoder has few distinct kernels, which compile sooner than a pool of workers starts.
    options: dict[str, Any] = {"compile_threads": 1}
    model = torch.compile(model_for(bench, name, torch.bfloat16), dynamic=False, options=options)
    inputs = workload.inputs(SIZES[name], bench.device)
    with torch.no_grad():
        # Captured by hand: mode="reduce-overhead" checks its guards in Python on every call.
        replay = graphed(partial(model, **inputs), bench.device)
        row = checked(bench, name, workload, replay())
        with bench.alone():
            bench.record(**row, contender="torch.compile", **timed(replay, bench.device))
