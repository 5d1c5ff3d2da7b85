"""A real model under load: the rate against the engine's own, and latency at half that rate."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Row
from ..harness.measure import agreement, in_turns, relative_error, timed
from .overhead import doubles, trivial
from .process import Arrays, Server, serrate_server
from .traffic import Texts, Users
from .wrk import load, require_wrk, write_requests

Traffic = Texts | Users

# Sequences in a request -> enough connections to keep three full batches under way.
_CONNECTIONS = {16: 64, 1: 256}
_MANY = max(_CONNECTIONS.values())
_CHECKED_SEQUENCES = 32


def _folder(bench: Bench, traffic: Traffic) -> Path:
    folder = bench.folder / f"served {traffic.name}"
    folder.mkdir(exist_ok=True)
    return folder


def _tensors(bench: Bench, inputs: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array, device=bench.device) for name, array in inputs.items()}


def _requests(traffic: Traffic, size: int, count: int) -> list[Arrays]:
    return [traffic.request(start, start + size) for start in range(0, count, size)]


def build_served(bench: Bench, traffic: Traffic) -> None:
    require_wrk()
    traffic.build(bench, _folder(bench, traffic))


def _own_runs(bench: Bench, traffic: Traffic, engine: Any) -> dict[int, Any]:
    """Tokens -> a warm call, for the largest batch that fits and for a half and a quarter of it."""
    limits = engine.config.limits
    sequences = min(limits.dims[info.shape[0]].max for info in engine.config.inputs)
    rows = max(limits.dims[info.shape[0]].max for info in engine.config.inputs)
    fitting = int(traffic.tokens.cumsum().searchsorted(limits.max_num_tokens or rows, "right"))
    calls = {}
    for count in (max(1, min(fitting, sequences) // share) for share in (1, 2, 4)):
        call = partial(engine.run, _tensors(bench, traffic.request(0, count)))
        # A bucket gets its CUDA graph when it recurs.
        for _ in range(3):
            call()
        calls[int(traffic.tokens[:count].sum())] = call
    return calls


def _measured(server: Server, model: str, *arguments: Any) -> Row:
    before = server.counts(model)
    row = load(server, *arguments)
    if failed := row["refused"] + row["lost"]:
        raise RuntimeError(f"{failed} requests to {model!r} were refused or lost")
    requests, runs = (server.counts(model) - before).tolist()
    return row | {"requests_a_run": round(requests / max(runs, 1), 1)}


def under_load(bench: Bench, traffic: Traffic, rounds: int, seconds: int) -> None:
    require_wrk()
    name, folder = traffic.name, _folder(bench, traffic)
    trivial_engine, trivial_requests = trivial(folder)
    files = {
        size: write_requests(
            folder / f"{size}.requests", name, _requests(traffic, size, traffic.count)
        )
        for size in _CONNECTIONS
    }
    exact, own = traffic.answers(bench, _tensors(bench, traffic.request(0, _CHECKED_SEQUENCES)))
    bench.need(f"served {name} build")
    path = folder / f"{name}.engine"
    with serrate_server(path, trivial_engine) as server, ThreadPoolExecutor(32) as pool:
        calls = _own_runs(bench, traffic, engine_builder.load_engine(path, bench.device))
        server.wait_until_ready()
        # Answers are checked during the warm-up, when they share their runs with others.
        checks = {}
        for connections in (_MANY // 2, 4):
            warming = [pool.submit(load, server, file, connections, 1) for file in files.values()]
            for size in files.keys() - checks.keys():
                requests = _requests(traffic, size, _CHECKED_SEQUENCES)
                found = np.concatenate(list(pool.map(partial(server.infer, name), requests)))
                checks[size] = agreement(torch.tensor(found), exact, relative_error(own, exact))
            for warm_up in warming:
                warm_up.result()

        def record(workload: str, stage: str, row: Row, check: Row) -> None:
            row = row | check
            bench.record(model=name, workload=workload, contender="serrate", stage=stage, **row)

        with bench.alone():
            for tokens, call in calls.items():
                micros = timed(call, bench.device)["median_us"]
                rate = round(tokens / micros * 1e6)
                bench.record(model=name, stage="engine", tokens=tokens, tokens_per_second=rate)
            takes = {0: partial(_measured, server, "trivial", trivial_requests, _MANY, seconds)}
            for size, file in files.items():
                takes[size] = partial(_measured, server, name, file, _CONNECTIONS[size], seconds)
            rows = in_turns(takes, rounds, "per_second")
            record("trivial", "full", rows[0], {"agrees": doubles(server)})
            for size, file in files.items():
                full = rows[size]
                rate = round(full["per_second"] * size * float(traffic.tokens.mean()))
                record(str(size), "full", full | {"tokens_per_second": rate}, checks[size])
                half = _measured(server, name, file, _MANY, seconds, full["per_second"] / 2)
                record(str(size), "half", half, checks[size])
