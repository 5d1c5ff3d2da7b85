"""Compares the speed and the answers of this checkout with those of other commits."""

import argparse
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..harness.job import Row
from ..harness.preload import has_gpu
from ..harness.results import Results, describe_machine, is_wrong
from ..models.encoders import WORKLOADS
from ..models.engines import Build
from ..parts import RANKING, TINY_RANKING, TINY_WORKLOADS
from ..server.overhead import CONNECTIONS, INPUT, doubles
from ..server.process import SERVE, Server, binary_body, http_request, started
from . import work
from .client import seconds_per_request
from .sides import ROOT, Side, linked_side, source_in, verified_origin
from .turns import Times, compare, heading, line, take_turns

_CHECKOUT = "this checkout"
# Each workload's share of the time for turns. A server's turns vary more than a GPU's.
_RUN_SHARE, _SERVER_SHARE = 0.1, 0.25
# The turns get this share of --seconds even if the builds have used it up.
_LEAST_SHARE = 0.2
_SERVER_TURN_SECONDS = 0.08
_CORES = sorted(os.sched_getaffinity(0))
# Every side is timed on the same cores, because those of a virtual machine differ in speed.
_RUN_CORES, _SERVER_CORES, _CLIENT_CORES = (
    (_CORES[-1:], _CORES[-4:], _CORES[-6:-4]) if len(_CORES) >= 8 else [_CORES] * 3
)
_STARTED = time.monotonic()


@dataclass
class _Worker:
    """A process that runs a side's engines, and a server of the same side."""

    side: Side
    process: ProcessPoolExecutor
    server: Server

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.process.submit(function, *arguments).result()


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    folders = {"type": Path, "nargs": "+", "action": "extend", "metavar": "DIR"}
    add("--against", required=True, help="a checkout, or a `pip install --target`", **folders)
    add("--processes", type=int, default=8, help="for each side (%(default)s)")
    add("--seconds", type=float, default=190, help="how long the run should take (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, with every turn")
    add("--tiny", action="store_true", help="a dry run at toy sizes, which needs no GPU")
    options = parser.parse_args(argv)
    for folder in options.against:
        if source_in(folder) is None:
            parser.error(
                f"{str(folder)!r} lacks plugins/, engine_builder/ or server/; "
                "name a checkout of Serrate, or the folder of a `pip install --target`"
            )
    if not 0 < options.seconds < math.inf:
        parser.error(f"--seconds is {options.seconds} but must be finite and above 0")
    if options.processes < 2:
        parser.error(f"--processes is {options.processes} but a spread needs at least 2")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"the folder of --json, {str(options.json.parent)!r}, does not exist")
    if not (options.tiny or has_gpu()):
        parser.error("the comparison needs a CUDA GPU; dry-run it with --tiny")
    return options


def _log(text: str) -> None:
    print(f"[{time.monotonic() - _STARTED:5.0f} s] {text}", flush=True)


def _results(futures: Iterable[Future[Any]]) -> list[Any]:
    return [future.result() for future in list(futures)]


@contextmanager
def _pinned(cores: Sequence[int]) -> Iterator[None]:
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, _CORES)


def _start_server(side: Side, engine: Path, stack: ExitStack) -> Server:
    variables = (f"{name}={value}" for name, value in side.environment().items())
    verify = f"from {verified_origin.__module__} import verified_origin as v; v({str(side.site)!r})"
    return stack.enter_context(
        started("env", *variables, sys.executable, "-c", f"{verify}; {SERVE}", engine)
    )


def _prepare(plan: work.Plan, sides: list[Side], count: int, stack: ExitStack) -> list[_Worker]:
    """Builds and loads everything in parallel. Each side builds its own engines."""
    with ExitStack() as temporary:
        exporter = temporary.enter_context(sides[0].process())
        exported = exporter.submit(work.export_encoder, plan)
        pending = [exporter.submit(work.save_references, plan)]
        builders = {side: temporary.enter_context(side.process()) for side in sides}
        origins = {side: builders[side].submit(verified_origin, side.site) for side in sides}
        for side, builder in builders.items():
            _log(f"{side.name} imports Serrate from {origins[side].result()}")
            pending.append(builder.submit(work.build_ranker, plan, side.folder))
        places = [(side, side.folder / str(index)) for index in range(count) for side in sides]
        processes = [stack.enter_context(side.process()) for side, _ in places]
        trivial = [
            process.submit(work.build_trivial, folder)
            for process, (_, folder) in zip(processes, places, strict=True)
        ]
        exported.result()
        _log("exported the encoder")
        builds = {s: builders[s].submit(work.build_encoder, plan, s.folder) for s in sides}
        pending += [builders[side].submit(verified_origin, side.site) for side in sides]
        workers = [
            _Worker(side, process, _start_server(side, engine.result(), stack))
            for (side, _), process, engine in zip(places, processes, trivial, strict=True)
        ]
        for side, build in builds.items():
            _log(f"{side.name} built the encoder in {build.result():.1f} s, cold and under load")
        _results(pending)
        graphs = _results(w.process.submit(work.load, plan, w.side.folder) for w in workers)
    for side, (encoder, ranker) in zip(sides, graphs, strict=False):
        _log(f"{side.name} holds {encoder} CUDA graphs for the encoder and {ranker} for the ranker")
    for worker in workers:
        worker.call(os.sched_setaffinity, 0, _RUN_CORES)
        worker.server.wait_until_ready()
        for thread in os.listdir(f"/proc/{worker.server.process.pid}/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), _SERVER_CORES)
    _log(f"loaded them in {count} processes for each side")
    return workers


def _check_answers(plan: work.Plan, workers: list[_Worker]) -> dict[tuple[str, str], list[Row]]:
    """By side and workload, how each process's answer compares with the checkout's first."""
    workers[0].call(work.save_answers, plan)
    checks = _results(worker.process.submit(work.check_answers, plan) for worker in workers)
    found: dict[tuple[str, str], list[Row]] = {}
    for worker, rows in zip(workers, checks, strict=True):
        exact = {"agrees": doubles(worker.server), "difference": 0.0}
        for name, row in (rows | dict.fromkeys(map(_server_name, CONNECTIONS), exact)).items():
            found.setdefault((worker.side.name, name), []).append(row)
    return found


def _server_name(connections: int) -> str:
    return f"request, {connections} at a time"


def _measure(
    plan: work.Plan, workers: list[_Worker], seconds: float
) -> Iterator[tuple[str, Times]]:
    def by_side(turn: Callable[..., float], *arguments: Any) -> dict[str, list[Any]]:
        turns: dict[str, list[Any]] = {}
        for worker in workers:
            turns.setdefault(worker.side.name, []).append(partial(turn, worker, *arguments))
        return turns

    def request_turn(worker: _Worker, connections: int) -> float:
        return seconds_per_request(worker.server.port, request, connections, _SERVER_TURN_SECONDS)

    for name in plan.workloads:
        turns = by_side(_Worker.call, work.run_turn, plan, name)
        yield name, take_turns(turns, _RUN_SHARE * seconds)
    request = http_request("trivial", *binary_body({"x": INPUT}))
    for connections in CONNECTIONS:
        with _pinned(_CLIENT_CORES):
            times = take_turns(by_side(request_turn, connections), _SERVER_SHARE * seconds)
        yield _server_name(connections), times


def _compare(options: argparse.Namespace, folder: Path, stack: ExitStack) -> list[Row]:
    encoder, ranking = Build("t5-base", WORKLOADS), RANKING
    if options.tiny:
        encoder, ranking = Build("t5-tiny", TINY_WORKLOADS), TINY_RANKING
    plan = work.Plan(encoder, ranking, "cuda" if has_gpu() else "cpu", folder)
    sources = {_CHECKOUT: ROOT} | {str(other): source_in(other) for other in options.against}
    sides = [linked_side(*each, folder / str(n)) for n, each in enumerate(sources.items())]
    workers = _prepare(plan, sides, options.processes, stack)
    checks, results = _check_answers(plan, workers), Results(describe_machine(), [])
    left = options.seconds - (time.monotonic() - _STARTED)
    for name, times in _measure(plan, workers, max(left, _LEAST_SHARE * options.seconds)):
        for side in sides[1:]:
            row = {"workload": name, "against": side.name}
            row |= compare(times[_CHECKOUT], times[side.name])
            both = checks[_CHECKOUT, name] + checks[side.name, name]
            row["agrees"] = all(check["agrees"] for check in both)
            row["difference"] = max(check["difference"] for check in both)
            results.rows.append(row | {"times": times[_CHECKOUT], "their_times": times[side.name]})
            _log(line(row))
        # Written at every workload, so that a run cut short keeps what it measured.
        if options.json:
            results.write(options.json)
    _results(worker.process.submit(verified_origin, worker.side.site) for worker in workers)
    # All at once, because each takes a second or two to end.
    for worker in workers:
        worker.server.process.terminate()
        worker.process.shutdown(wait=False)
    return results.rows


def main(argv: Sequence[str] | None = None) -> int:
    options = _arguments(argv)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="serrate-compare-"))
        rows = _compare(options, Path(folder), stack)
    _log("done")
    for against in dict.fromkeys(row["against"] for row in rows):
        lines = (line(row) for row in rows if row["against"] == against)
        print("", heading(against), *lines, sep="\n")
    return 1 if any(map(is_wrong, rows)) else 0


if __name__ == "__main__":
    sys.exit(main())
