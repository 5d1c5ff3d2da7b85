"""Time, error and memory, each as the fields of a result row."""

import os
import resource
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .job import Row
from .spells import median_valid_run

_QUANTILES = {"p20_us": 0.2, "median_us": 0.5, "p80_us": 0.8}
_LEAST_CALLS = 3
# ONNX Runtime's threads spin for a while after a run, which would slow the next contender.
_REST_SECONDS = 0.1
# A short run is repeated for this long in each turn.
_TURN_SECONDS = 0.1


def seconds_of(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def quantiles(seconds: Sequence[float]) -> Row:
    return {key: round(float(np.quantile(seconds, q)) * 1e6, 1) for key, q in _QUANTILES.items()}


def timed(function: Callable[[], Any], device: str, runs: int = 3) -> Row:
    """The median of so many valid runs. `function` must have run once already."""
    if device == "cpu":
        return quantiles([seconds_of(function)])
    from triton.testing import do_bench

    torch.cuda.synchronize()
    once = seconds_of(lambda: (function(), torch.cuda.synchronize()))
    # do_bench's 100 ms would give a slow peer a single call.
    milliseconds = max(100, int(1e3 * once * _LEAST_CALLS))

    def run() -> Row:
        times: Any = do_bench(function, rep=milliseconds, return_mode="all")
        return quantiles([value / 1e3 for value in times])

    return median_valid_run(run, runs)


def cpu_turn(run: Callable[[], Any]) -> list[tuple[float, float]]:
    """The seconds of each run in a contender's turn, on the clock and of the process's threads."""
    time.sleep(_REST_SECONDS)
    taken, end = [], time.perf_counter() + _TURN_SECONDS
    while not taken or time.perf_counter() < end:
        start = time.process_time()
        taken.append((seconds_of(run), time.process_time() - start))
    return taken


def in_turns(takes: Mapping[Any, Callable[[], Row]], rounds: int, by: str) -> dict[Any, Row]:
    """Each contender's median round. They take turns, so that a slow period affects all."""
    taken = [{key: take() for key, take in takes.items()} for _ in range(rounds)]
    ranked = {key: sorted((rows[key] for rows in taken), key=lambda r: r[by]) for key in takes}
    return {key: rows[rounds // 2] for key, rows in ranked.items()}


def graphed(function: Callable[[], torch.Tensor], device: str) -> Callable[[], torch.Tensor]:
    """`function` as the replay of a CUDA graph, which takes Python out of its time."""
    if device == "cpu":
        return function
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    # What the warm-up left behind must not pass for the graph's work.
    result.fill_(torch.nan)

    # `keep` holds the tensors that the graph reads.
    def replay(keep: Any = function) -> torch.Tensor:
        graph.replay()
        return result

    return replay


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    reference = reference.to(result.device).float()
    return float((result.float() - reference).norm() / reference.norm())


def agreement(result: torch.Tensor, reference: torch.Tensor, own_error: float) -> Row:
    """Allows twice PyTorch's own error, and a little for fp32's order of summation."""
    error, allowed = relative_error(result, reference), 2 * own_error + 1e-5
    return {"error": float(f"{error:.3g}"), "allowed": float(f"{allowed:.3g}")} | {
        "agrees": error <= allowed
    }


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def peak_gpu_bytes(device: str) -> int | None:
    """The most that PyTorch's allocator has held in this process, CUDA graph pools included."""
    return None if device == "cpu" else torch.cuda.max_memory_reserved()


def held_gpu_bytes(device: str) -> int | None:
    """All that this process holds on the GPU now, by the driver's count."""
    if device == "cpu":
        return None
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(query, text=True).splitlines()
    mebibytes = dict(line.split(", ") for line in lines).get(str(os.getpid()))
    return None if mebibytes is None else int(mebibytes) * 2**20


def with_peak(function: Callable[[], Any], device: str) -> tuple[Any, int | None]:
    """The result, and the most GPU memory that the call had allocated at once, result included."""
    if device == "cpu":
        return function(), None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(), torch.cuda.max_memory_allocated() - before
