"""Requests to a real `serve-engine` on loopback, compared with `engine.run`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench
from ..harness.measure import quantiles, relative_error, seconds_of
from ..models.encoders import OUTPUT, SIZES
from ..models.engines import Build, built_engine
from ..models.reference import checked
from .process import Server, serrate_server

_REQUESTS = 3


def _infer(server: Server, inputs: dict[str, torch.Tensor]) -> np.ndarray:
    return server.infer("model", {name: value.numpy() for name, value in inputs.items()})


def serve(bench: Bench, build: Build, after: Sequence[str] = ()) -> None:
    """It loads the engine twice, so `after` may name jobs that must first free the GPU."""
    for job in after:
        bench.need(job)
    path, requests = built_engine(bench, build), []
    with serrate_server(path) as server:
        engine = engine_builder.load_engine(path, bench.device)
        server.wait_until_ready()
        for workload in build.workloads:
            inputs = workload.inputs(SIZES[build.model])
            request = partial(_infer, server, inputs)
            answer = torch.tensor(request())
            row = checked(bench, build.model, workload, answer)
            row |= {"contender": build.contender, "stage": "serve", "reply_bytes": answer.nbytes}
            row["error_from_run"] = relative_error(answer, engine.run(inputs)[OUTPUT])
            requests.append((row, request))
        with bench.alone():
            for row, request in requests:
                bench.record(**row, **quantiles([seconds_of(request) for _ in range(_REQUESTS)]))
