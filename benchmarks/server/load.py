"""A model under load: its rate beside the engine's own and another commit's, and its latency."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Row, SkippedError
from ..harness.measure import agreement, in_turns, relative_error, timed
from .process import Arrays, Server, build, serrate_server
from .traffic import Traffic
from .wrk import load, require_wrk, write_requests

# This may name a folder of `pip install --target` with an earlier commit, to serve in turns.
EARLIER_VARIABLE = "SERRATE_EARLIER"
_CHECKED_SEQUENCES = 32
_HALF_LOAD_CONNECTIONS = 256


def _sites() -> dict[str, str | None]:
    earlier = os.environ.get(EARLIER_VARIABLE)
    return {"serrate": None} | ({"earlier": earlier} if earlier else {})


def _engine(bench: Bench, traffic: Traffic, contender: str) -> Path:
    return _folder(bench, traffic) / contender / f"{traffic.name}.engine"


def _folder(bench: Bench, traffic: Traffic) -> Path:
    folder = bench.folder / f"served {traffic.name}"
    folder.mkdir(exist_ok=True)
    return folder


def _tensors(bench: Bench, inputs: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array, device=bench.device) for name, array in inputs.items()}


def build_served(bench: Bench, traffic: Traffic) -> None:
    require_wrk()
    source, options = traffic.source(bench, _folder(bench, traffic))

    def build_for(contender: str, site: str | None) -> None:
        (engine := _engine(bench, traffic, contender)).parent.mkdir()
        build(source, engine, options, site)

    with ThreadPoolExecutor() as pool:
        list(pool.map(build_for, _sites(), _sites().values()))


def _own_runs(bench: Bench, traffic: Traffic, engine: Any) -> dict[int, Any]:
    """Tokens -> a warm call, for the largest batch that fits and for a half and a quarter of it."""
    limits = engine.config.limits
    sequences = min(limits.dims[info.shape[0]].max for info in engine.config.inputs)
    rows = max(limits.dims[info.shape[0]].max for info in engine.config.inputs)
    fitting = int(traffic.tokens.cumsum().searchsorted(limits.max_num_tokens or rows, "right"))
    calls = {}
    for count in (max(1, min(fitting, sequences) // share) for share in (1, 2, 4)):
        inputs = _tensors(bench, traffic.request(0, count))
        call = partial(engine.run, {info.name: inputs[info.name] for info in engine.config.inputs})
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


def _answers_under_load(
    server: Server, traffic: Traffic, files: dict[str, Path]
) -> dict[str, torch.Tensor]:
    """This is the warm-up too, so the checked sequences share their runs with others."""
    answers = {}
    with ThreadPoolExecutor(_CHECKED_SEQUENCES) as pool:
        for connections in (96, 4):
            warming = [pool.submit(load, server, file, connections, 1) for file in files.values()]
            for kind in files.keys() - answers.keys():
                size = traffic.kinds[kind][0]
                starts = np.arange(0, _CHECKED_SEQUENCES, size)
                found = pool.map(partial(traffic.ask, server, kind), starts, starts + size)
                answers[kind] = torch.tensor(np.concatenate(list(found)))
            for warm_up in warming:
                warm_up.result()
    return answers


def under_load(bench: Bench, traffic: Traffic, rounds: int, seconds: int) -> None:
    require_wrk()
    name, files = traffic.name, {}
    for kind, (size, _) in traffic.kinds.items():
        requests = (traffic.http(kind, at, at + size) for at in range(0, traffic.count, size))
        files[kind] = write_requests(_folder(bench, traffic) / f"{kind}.requests", requests)
    exact, own = traffic.answers(bench, _tensors(bench, traffic.request(0, _CHECKED_SEQUENCES)))
    bench.need(f"served {name} build")
    with ExitStack() as stack:
        servers = {
            who: stack.enter_context(serrate_server(_engine(bench, traffic, who), site=site))
            for who, site in _sites().items()
        }
        engine = engine_builder.load_engine(_engine(bench, traffic, "serrate"), bench.device)
        calls, checks = _own_runs(bench, traffic, engine), {}
        for who, server in servers.items():
            server.wait_until_ready()
            for kind, found in _answers_under_load(server, traffic, files).items():
                checks[who, kind] = agreement(found, exact, relative_error(own, exact))

        def take(who: str, kind: str, connections: int = 0, rate: float | None = None) -> Row:
            connections = connections or traffic.kinds[kind][1]
            return _measured(servers[who], name, files[kind], connections, seconds, rate)

        def record(who: str, kind: str, stage: str, row: Row) -> None:
            labels = {"model": name, "workload": kind, "contender": who, "stage": stage}
            bench.record(**labels, **row, **checks[who, kind])

        mean, ours = float(traffic.tokens.mean()), servers["serrate"]
        # Suspended for this long, the soak would take its requests to have hung.
        with suppress(SkippedError):
            bench.need("served soak")
        with bench.alone():
            for tokens, call in calls.items():
                rate = round(tokens / timed(call, bench.device)["median_us"] * 1e6 / mean)
                bench.record(model=name, stage="engine", tokens=tokens, sequences_per_second=rate)
            full = in_turns({key: partial(take, *key) for key in checks}, rounds, "per_second")
            for (who, kind), row in full.items():
                rate = round(row["per_second"] * traffic.kinds[kind][0])
                record(who, kind, "full", row | {"sequences_per_second": rate})
            for kind in files:
                rate = full["serrate", kind]["per_second"] / 2
                record("serrate", kind, "half", take("serrate", kind, _HALF_LOAD_CONNECTIONS, rate))
            for who in servers:
                record(who, "1", "alone", take(who, "1", 1))
        sizes = [ours.resident_bytes(of=each) for each in (None, *ours.front_ends())]
        bench.record(model=name, stage="memory", mean_tokens=round(mean, 1), resident_bytes=sizes)
