"""Runs one batch: merges its requests, and parts the outputs and the failures again."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...engine_builder.batching.plan import Arrays, Piece, Planner
from ...engine_builder.errors import EngineError, SerrateError
from .errors import DeviceLostError
from .statistics import Run

# A larger array is searched in parts, as the search takes a byte for each value.
_SEARCHED_VALUES = 2**22


class Result(NamedTuple):
    outputs: Arrays
    # This counts the NaNs and infinities in each output that has any.
    non_finite: dict[str, int]
    # The seconds that it waited for its run, and that the run took.
    waited: float = 0.0
    computed: float = 0.0


@dataclass(slots=True, eq=False)
class Job:
    piece: Piece
    # The future is cancelled when the client leaves or its time is up.
    future: asyncio.Future[Result]
    queued: float
    outcome: Result | Exception | None = None
    run: Run | None = None


class BatchExecutor:
    """Runs a batch so that no request in it can corrupt another's outputs or make it fail."""

    def __init__(self, run: Callable[[Arrays], Arrays], planner: Planner, concurrency: int) -> None:
        """Threads may share it, and `concurrency` of them may be inside `run` together."""
        self._run, self._merger = run, planner.merger
        self._slots = threading.Semaphore(concurrency)
        self._last_end = 0.0

    def __call__(self, jobs: Sequence[Job]) -> list[Run]:
        """Give an outcome to each job that is not cancelled, and return the runs that it took."""
        runs, groups = [], [jobs]
        while groups:
            group = [job for job in groups.pop() if not job.future.cancelled()]
            try:
                groups += self._attempt(group, runs) if group else ()
            except Exception as error:
                if len(group) == 1 or isinstance(error, DeviceLostError):
                    for job in group:
                        job.outcome = _without_traceback(error)
                else:
                    # Halving finds the request at fault, and a size that fits in memory.
                    groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        return runs

    def _attempt(self, jobs: list[Job], runs: list[Run]) -> list[list[Job]]:
        """Returns the groups that are still to run."""
        begun, inputs, merged = time.perf_counter(), jobs[0].piece.inputs, len(jobs) > 1
        if merged:
            inputs = self._merger.merge([job.piece.inputs for job in jobs])
            # A kernel that masks another request's rows with a zero weight lets NaN through.
            if _count_non_finite(inputs):
                return _isolate([job for job in jobs if _count_non_finite(job.piece.inputs)], jobs)
        prepared = time.perf_counter()
        with self._slots:
            if all(job.future.cancelled() for job in jobs):
                return []
            started = time.perf_counter()
            outputs = self._run(inputs)
            # Time spent waiting for the previous batch does not count as this one's.
            started, ended = max(started, self._last_end), time.perf_counter()
            self._last_end = ended
        loads = [job.piece.load for job in jobs]
        found, suspects = _count_non_finite(outputs), []
        shares = (
            self._merger.split(outputs, [load.sizes for load in loads]) if merged else [outputs]
        )
        for job, share in zip(jobs, shares, strict=True):
            own = _count_non_finite(share) if found and merged else found
            job.outcome = Result(share, own, started - job.queued, ended - started)
            if merged and own:
                suspects.append(job)
        sequences, tokens = sum(x.sequences for x in loads), sum(x.tokens for x in loads)
        times = (prepared - begun, ended - started, time.perf_counter() - ended)
        runs.append(Run(started, *times, sequences, tokens))
        for job in jobs:
            job.run = runs[-1]
        # An overflow can reach other requests as NaN, which a later maximum or comparison may hide.
        return _isolate(suspects, jobs) if suspects else []


def _isolate(suspects: list[Job], jobs: list[Job]) -> list[list[Job]]:
    """Makes a group of each suspect, and one group of all the other jobs."""
    return [*([job] for job in suspects), [job for job in jobs if job not in suspects]]


def _count_non_finite(arrays: Arrays) -> dict[str, int]:
    counts = {}
    for name, array in arrays.items():
        if array.dtype.kind in "biu":
            continue
        if array.size > _SEARCHED_VALUES:
            parts = np.array_split(array.reshape(-1), array.size // _SEARCHED_VALUES + 1)
            if count := sum(part.size - np.count_nonzero(np.isfinite(part)) for part in parts):
                counts[name] = int(count)
        elif not (finite := np.isfinite(array)).all():
            counts[name] = array.size - int(np.count_nonzero(finite))
    return counts


def _without_traceback(error: Exception) -> Exception:
    """The frames of a traceback would keep the failed run's memory alive."""
    if isinstance(error, MemoryError):
        return EngineError("the run failed: the host is out of memory; send less, or try again")
    return type(error)(str(error)) if isinstance(error, SerrateError) else error
