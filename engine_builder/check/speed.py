"""Times an engine's runs."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch

from ..batching.draw import Inputs, draw_inputs
from ..errors import SerrateError
from ..format.cases import Case
from ..graph.conversions import tensor_from_array
from ..runtime.engine import Engine
from ..runtime.verify import describe_sizes
from .sizes import smallest_sizes, usual_sizes

# Kernels compile in the first run, and a shape gets its CUDA graph in the second.
WARM_UPS = 3
_LEAST_RUNS, _MOST_RUNS, _ENOUGH_MICROSECONDS = 5, 1000, 250_000

# Microseconds of a run, by its sizes in words.
Times = dict[str, float]


def usual_and_smallest_times(engine: Engine, cases: Sequence[Case]) -> Times:
    """Where the model refuses drawn inputs, the check's first case stands in."""
    config, times = engine.config, {}
    for sizes in (usual_sizes(config), smallest_sizes(config)):
        drawn = draw_inputs(config, sizes, padded=False, positive=config.check.positive_floats)
        for inputs in (drawn, *(case.inputs for case in cases[:1])):
            try:
                times[describe_sizes(engine.validate(inputs))] = _median_time(engine, inputs)
                break
            except SerrateError:
                continue
    return times


def _median_time(engine: Engine, inputs: Inputs) -> float:
    tensors, times = on_device(inputs, engine.device), []
    run = timed(engine.run, engine.device, times)
    while len(times) < WARM_UPS + _LEAST_RUNS or (
        len(times) < _MOST_RUNS and sum(times[WARM_UPS:]) < _ENOUGH_MICROSECONDS
    ):
        run(tensors)
    return median(times[WARM_UPS:])


def on_device(inputs: Inputs, device: torch.device) -> dict[str, torch.Tensor]:
    return {name: tensor_from_array(array).to(device) for name, array in inputs.items()}


def timed(function: Callable[..., Any], device: torch.device, times: list[float]) -> Any:
    """`function`, which now waits for the device and adds its microseconds to `times`."""

    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def run(*arguments: Any) -> Any:
        wait()
        start = time.perf_counter()
        result = function(*arguments)
        wait()
        times.append(1e6 * (time.perf_counter() - start))
        return result

    return run
