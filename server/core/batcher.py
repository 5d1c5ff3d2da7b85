"""Gathers waiting requests into batches behind a bounded queue, and runs them on threads.

There is no timer. A request joins the newest batch of its kind if that has room, and the oldest
batch goes as soon as the engine is free. The queue is touched only by the event loop's thread.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...engine_builder.batching.plan import Arrays, Load, Piece, Planner
from ...engine_builder.errors import EngineError, SerrateError
from .errors import DeviceLostError, OverloadedError
from .statistics import Run, Statistics

# One batch runs while the next is prepared.
_MAX_IN_FLIGHT = 2
# Merging and launching a full batch fits in this. One that takes longer is waiting for the GPU.
_LAUNCH_SECONDS = 0.003
# A larger array is searched in parts, as the search takes a byte for each value.
_SEARCHED_VALUES = 2**22


class Result(NamedTuple):
    outputs: Arrays
    # This counts the NaNs and infinities in each output that has any.
    non_finite: dict[str, int]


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
            job.outcome = Result(share, own)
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


@dataclass(slots=True, eq=False)
class _Batch:
    key: Hashable
    load: Load
    jobs: dict[Job, None] = field(default_factory=dict)


class Batcher:
    def __init__(
        self,
        executor: BatchExecutor,
        together: Callable[[Load, Load], Load | None],
        max_queue_size: int,
        statistics: Statistics,
        launched: threading.Event | None,
    ) -> None:
        """On a GPU, the executor's thread sets `launched` when a batch's kernels are queued."""
        self._executor, self._together, self._launched = executor, together, launched
        self._max_queue_size, self._statistics = max_queue_size, statistics
        self._queue: dict[_Batch, None] = {}
        # This holds, for each key, the batch that can still be joined.
        self._open: dict[Hashable, _Batch] = {}
        self._in_flight, self._dispatching = 0, False
        self._threads = ThreadPoolExecutor(_MAX_IN_FLIGHT, "serrate-engine")
        self._waiting = 0
        # After a reload the gauge follows the newest batcher.
        statistics.waiting.set_function(lambda: self._waiting)

    def require_room(self) -> None:
        if self._waiting >= self._max_queue_size:
            raise OverloadedError(
                f"the model's queue is full at {self._max_queue_size} waiting requests; "
                "try again later, or start the server with a larger --max-queue-size"
            )

    async def submit(self, pieces: Iterable[Piece]) -> list[Result]:
        """Queue one piece at a time, so that a large request takes turns with the others."""
        self.require_room()
        loop, results = asyncio.get_running_loop(), []
        for piece in pieces:
            job = Job(piece, loop.create_future(), time.perf_counter())
            batch = self._enqueue(job)
            if not self._dispatching:
                # Dispatching waits one turn of the loop, to read requests that came with this one.
                self._dispatching = True
                loop.call_soon(self._dispatch, loop)
            try:
                results.append(await job.future)
            finally:
                self._withdraw(job, batch)
                # This breaks a cycle: the future holds the error, whose traceback holds this frame.
                del job, batch
        return results

    def close(self) -> None:
        """Wait for the batches in flight."""
        self._threads.shutdown()

    def _enqueue(self, job: Job) -> _Batch:
        key, load = job.piece.key, job.piece.load
        batch = self._open.get(key)
        if batch is not None and (joined := self._together(batch.load, load)):
            batch.load = joined
        else:
            batch = _Batch(key, load)
            self._queue[batch] = None
            if key is not None:
                self._open[key] = batch
        batch.jobs[job] = None
        self._waiting += 1
        return batch

    def _withdraw(self, job: Job, batch: _Batch) -> None:
        if job in batch.jobs:
            del batch.jobs[job]
            self._waiting -= 1
            if not batch.jobs:
                self._take(batch)

    def _take(self, batch: _Batch) -> list[Job]:
        del self._queue[batch]
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]
        jobs, batch.jobs = list(batch.jobs), {}
        self._waiting -= len(jobs)
        return jobs

    def _dispatch(self, loop: asyncio.AbstractEventLoop) -> None:
        self._dispatching = False
        while self._queue and self._in_flight < _MAX_IN_FLIGHT:
            batch = next(iter(self._queue))
            # While the engine is busy, a batch that can still grow gains by waiting.
            if self._in_flight and self._open.get(batch.key) is batch:
                return
            self._in_flight += 1
            if self._launched:
                self._launched.clear()
            self._threads.submit(self._work, self._take(batch), loop)
            # The loop pauses until the batch is on the GPU. A launch releases the GIL at each of
            # its many steps, and a busy loop would keep it for milliseconds while the GPU idles.
            if self._launched:
                self._launched.wait(_LAUNCH_SECONDS)

    def _work(self, jobs: list[Job], loop: asyncio.AbstractEventLoop) -> None:
        runs = self._executor(jobs)
        # The loop may have closed during the run, and then no request is waiting.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(self._finish, jobs, runs, loop)

    def _finish(self, jobs: list[Job], runs: list[Run], loop: asyncio.AbstractEventLoop) -> None:
        self._in_flight -= 1
        self._dispatch(loop)
        for run in runs:
            self._statistics.record_run(run)
        for job in jobs:
            if job.future.cancelled():
                continue
            if isinstance(job.outcome, Exception):
                job.future.set_exception(job.outcome)
            elif job.outcome and job.run:
                self._statistics.record_stages(job.queued, job.run)
                job.future.set_result(job.outcome)
