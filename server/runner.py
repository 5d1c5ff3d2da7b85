"""Runs one batch so that no request in it can spoil another's answer."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..engine_builder.batching.plan import Arrays, Piece
from ..engine_builder.errors import EngineError, SerrateError
from .errors import DeviceLostError
from .work import Answer, Run

if TYPE_CHECKING:
    from ..engine_builder.batching.merge import Merger


@dataclass(slots=True, eq=False)
class Job:
    piece: Piece
    # Cancelled when the request is abandoned.
    future: asyncio.Future[Answer]
    queued: float
    outcome: Answer | Exception | None = None
    run: Run | None = None


class Runner:
    """Threads may share one. `at_once` of them may be inside `run` together."""

    def __init__(self, run: Callable[[Arrays], Arrays], merger: "Merger", at_once: int = 1) -> None:
        self._run, self._merger = run, merger
        self._turn = threading.Semaphore(at_once)
        self._last_end = 0.0

    def __call__(self, jobs: Sequence[Job]) -> list[Run]:
        """Give an outcome to each job that is still wanted, and return the runs that it took."""
        runs, groups = [], [jobs]
        while groups:
            group = [job for job in groups.pop() if not job.future.cancelled()]
            try:
                groups += self._attempt(group, runs) if group else ()
            except Exception as error:
                if len(group) == 1 or isinstance(error, DeviceLostError):
                    for job in group:
                        job.outcome = _detached(error)
                else:
                    # Halving finds the request at fault, and a size that fits in memory.
                    groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        return runs

    def _attempt(self, jobs: list[Job], runs: list[Run]) -> list[list[Job]]:
        """Returns the groups that are still to run."""
        begun, inputs, merged = time.perf_counter(), jobs[0].piece.inputs, len(jobs) > 1
        if merged:
            inputs = self._merger.merge([job.piece.inputs for job in jobs])
            # A kernel that hides a neighbour's rows by a weight of zero would let NaN through.
            if _non_finite(inputs):
                return _apart([job for job in jobs if _non_finite(job.piece.inputs)], jobs)
        prepared = time.perf_counter()
        with self._turn:
            if all(job.future.cancelled() for job in jobs):
                return []
            started = time.perf_counter()
            outputs = self._run(inputs)
            # Time spent behind the batch before is not this one's.
            started, ended = max(started, self._last_end), time.perf_counter()
            self._last_end = ended
        loads = [job.piece.load for job in jobs]
        found, suspects = _non_finite(outputs), []
        shares = (
            self._merger.split(outputs, [load.sizes for load in loads]) if merged else [outputs]
        )
        for job, share in zip(jobs, shares, strict=True):
            own = _non_finite(share) if found and merged else found
            job.outcome = Answer(share, own)
            if merged and own:
                suspects.append(job)
        sequences, tokens = sum(x.sequences for x in loads), sum(x.tokens for x in loads)
        times = (prepared - begun, ended - started, time.perf_counter() - ended)
        runs.append(Run(started, *times, sequences, tokens))
        for job in jobs:
            job.run = runs[-1]
        # An overflow reaches a neighbour as NaN, which a later maximum or comparison may hide.
        return _apart(suspects, jobs) if suspects else []


def _apart(suspects: list[Job], jobs: list[Job]) -> list[list[Job]]:
    """Each suspect alone, and the others together."""
    return [*([job] for job in suspects), [job for job in jobs if job not in suspects]]


def _non_finite(arrays: Arrays) -> dict[str, int]:
    counts = {}
    for name, array in arrays.items():
        if array.dtype.kind not in "biu" and not (finite := np.isfinite(array)).all():
            counts[name] = array.size - int(np.count_nonzero(finite))
    return counts


def _detached(error: Exception) -> Exception:
    """Without the traceback, whose frames hold the failed run's memory."""
    if isinstance(error, MemoryError):
        return EngineError("the run failed: the host is out of memory; send less, or try again")
    return type(error)(str(error)) if isinstance(error, SerrateError) else error
