"""What the processes of a side do. They use only Serrate's public API, so any release will do."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Row
from ..harness.measure import relative_error, seconds_of
from ..models.encoders import OUTPUT, SIZES
from ..models.engines import Build, engine_from_stock, export_stock, stock_file
from ..models.ranker import Ranking, checked_scores, ranker_build, ranker_reference
from ..models.reference import checked, reference
from ..server.overhead import trivial

RANKER = "ranker"
_TURN_SECONDS, _LEAST_CALLS = 0.04, 3
# The workloads that this process has loaded, by name.
_calls: dict[str, Callable[[], torch.Tensor]] = {}


@dataclass(frozen=True)
class Plan:
    encoder: Build
    ranking: Ranking
    device: str
    shared: Path  # for the stock file and the right answers, which all sides read

    def bench(self, folder: Path | None = None) -> Bench:
        # The command orders the steps itself, so whatever a step needs is ready.
        return Bench(folder or self.shared, self.device, lambda kind, value: True)

    @property
    def workloads(self) -> list[str]:
        return [*(f"encoder {workload.name}" for workload in self.encoder.workloads), RANKER]


def export_encoder(plan: Plan) -> None:
    export_stock(plan.bench(), plan.encoder.model, plan.encoder.source)


def save_references(plan: Plan) -> None:
    reference(plan.bench(), plan.encoder.model, plan.encoder.workloads)
    ranker_reference(plan.bench(), plan.ranking)


def build_trivial(folder: Path) -> Path:
    folder.mkdir(parents=True)
    return trivial(folder)[0]


def build_ranker(plan: Plan, folder: Path) -> None:
    ranker_build(plan.bench(folder), plan.ranking)


def build_encoder(plan: Plan, folder: Path) -> float:
    """Returns the seconds that the build took."""
    source = stock_file(plan.bench(), plan.encoder.model, plan.encoder.source)
    return seconds_of(partial(engine_from_stock, plan.bench(folder), plan.encoder, source))


def load(plan: Plan, folder: Path) -> tuple[int, int]:
    """Returns the numbers of CUDA graphs that the encoder and the ranker then hold."""
    encoder = engine_builder.load_engine(plan.encoder.path(plan.bench(folder)), plan.device)
    ranker = engine_builder.load_engine(folder / "ranker.engine", plan.device)
    for name, workload in zip(plan.workloads[:-1], plan.encoder.workloads, strict=True):
        inputs = workload.inputs(SIZES[plan.encoder.model], plan.device)
        _calls[name] = lambda inputs=inputs: encoder.run(inputs)[OUTPUT]
    batch = plan.ranking.batch(plan.device)
    _calls[RANKER] = lambda: ranker.run(batch)["scores"]
    for call in _calls.values():
        # A shape gets its CUDA graph when it recurs.
        for _ in range(5):
            call()
    return encoder.graph_count, ranker.graph_count


def save_answers(plan: Plan) -> None:
    torch.save({name: call().cpu() for name, call in _calls.items()}, plan.shared / "answers.pt")


def check_answers(plan: Plan) -> dict[str, Row]:
    """Each workload's error against PyTorch in fp32, and its difference from the saved answer."""
    saved, bench, rows = torch.load(plan.shared / "answers.pt", mmap=True), plan.bench(), {}
    for name, workload in zip(plan.workloads, (*plan.encoder.workloads, None), strict=True):
        output = _calls[name]()
        if workload is None:
            row = checked_scores(bench, plan.ranking, output)
        else:
            row = checked(bench, plan.encoder.model, workload, output)
        difference = relative_error(output, saved[name])
        agrees = row["agrees"] and difference <= row["allowed"]
        rows[name] = {"error": row["error"], "difference": difference, "agrees": agrees}
    return rows


def run_turn(plan: Plan, name: str) -> float:
    """The median seconds of a run by the wall clock, so that the host's work counts in full."""

    def run() -> None:
        _calls[name]()
        if plan.device == "cuda":
            torch.cuda.synchronize()

    # The first run pays for switching the GPU to this process.
    run()
    times, end = [], time.perf_counter() + _TURN_SECONDS
    while len(times) < _LEAST_CALLS or time.perf_counter() < end:
        times.append(seconds_of(run))
    return median(times)
