"""Gathers waiting requests into batches behind a bounded queue, and runs them on threads.

There is no timer. A request joins the newest batch of its kind if that has room, and a batch goes
as soon as the engine is free. The queue is touched only by the event loop's thread.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ...engine_builder.batching.plan import Load, Piece
from .executor import BatchExecutor, Job
from .gauges import Gauges
from .statistics import Run, Statistics

# One batch runs while the next is prepared.
_MAX_IN_FLIGHT = 2
# Merging and launching a full batch fits in this. One that takes longer is waiting for the GPU.
_LAUNCH_SECONDS = 0.003
# A run should end within this, as nothing can interrupt it.
_RUN_SECONDS = 0.25
# Fewer tokens would make a slow device's matmuls inefficient.
_LEAST_RUN_TOKENS = 512


class _Kind(NamedTuple):
    """Only pieces of one kind share a batch."""

    priority: int
    # Whether a piece takes most of a run's time by itself.
    is_long: bool
    key: Hashable


@dataclass(slots=True, eq=False)
class _Batch:
    kind: _Kind
    load: Load
    # Whether its first piece took most of a run's time, or of its room.
    is_bulk: bool
    jobs: list[Job] = field(default_factory=list)


class Batcher:
    def __init__(
        self,
        executor: BatchExecutor,
        together: Callable[[Load, Load], Load | None],
        gauges: Gauges,
        statistics: Statistics,
        launched: threading.Event | None,
    ) -> None:
        """On a GPU, the executor's thread sets `launched` when a batch's kernels are queued."""
        self._executor, self._together, self._launched = executor, together, launched
        self._gauges, self._statistics = gauges, statistics
        self._queue: dict[_Batch, None] = {}
        self._waiting: dict[Job, _Batch] = {}
        # This holds, for each kind, the batch that can still be joined.
        self._open: dict[_Kind, _Batch] = {}
        self._in_flight, self._dispatching, self._last_was_bulk = 0, False, False
        self._threads = ThreadPoolExecutor(_MAX_IN_FLIGHT, "serrate-engine")
        gauges.run_tokens = _LEAST_RUN_TOKENS

    def enqueue(self, piece: Piece, priority: int, is_admitted: bool) -> Job:
        """A lower priority goes first. Whoever gives up on the job must `withdraw` it."""
        if not is_admitted:
            self._gauges.require_room()
        loop, most, load = asyncio.get_running_loop(), self._gauges.run_tokens, piece.load
        kind = _Kind(priority, 2 * load.tokens > most, piece.key)
        batch = self._open.get(kind)
        if batch is not None and (joined := self._joined(batch, load, most)):
            batch.load = joined
        else:
            is_large = piece.key is not None and self._together(load, load) is None
            batch = _Batch(kind, load, kind.is_long or is_large)
            self._queue[batch] = None
            if piece.key is not None:
                self._open[kind] = batch
        batch.jobs.append(job := Job(piece, loop.create_future(), time.perf_counter()))
        self._waiting[job] = batch
        self._gauges.waiting += 1
        if not self._dispatching:
            # Dispatching waits one turn of the loop, to read requests that came with this one.
            self._dispatching = True
            loop.call_soon(self._dispatch, loop)
        return job

    def withdraw(self, job: Job) -> None:
        job.future.cancel()
        if (batch := self._waiting.pop(job, None)) is not None:
            batch.jobs.remove(job)
            self._gauges.waiting -= 1
            if not batch.jobs:
                self._take(batch)

    def close(self) -> None:
        """Wait for the batches in flight."""
        self._threads.shutdown()

    def _joined(self, batch: _Batch, load: Load, most_tokens: int) -> Load | None:
        # In a bulk batch, a query would wait for all the bulk ones that are ahead of it.
        if (
            batch.is_bulk and len(self._queue) > 1
        ) or batch.load.tokens + load.tokens > most_tokens:
            return None
        return self._together(batch.load, load)

    def _take(self, batch: _Batch) -> list[Job]:
        del self._queue[batch]
        if self._open.get(batch.kind) is batch:
            del self._open[batch.kind]
        for job in batch.jobs:
            del self._waiting[job]
        self._gauges.waiting -= len(batch.jobs)
        return batch.jobs

    def _turn(self, batch: _Batch) -> tuple[int, bool]:
        """Within a priority, bulk and other batches take turns, each in order of arrival."""
        return batch.kind.priority, batch.is_bulk == self._last_was_bulk

    def _dispatch(self, loop: asyncio.AbstractEventLoop) -> None:
        self._dispatching = False
        while self._queue and self._in_flight < _MAX_IN_FLIGHT:
            batch = min(self._queue, key=self._turn)
            # While the engine is busy, a batch that can still grow gains by waiting. A long one
            # gains little from being prepared early, and would shut out a query that comes next.
            if self._in_flight and (batch.kind.is_long or self._open.get(batch.kind) is batch):
                return
            self._in_flight += 1
            self._last_was_bulk = batch.is_bulk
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
            self._pace(run)
        for job in jobs:
            if job.future.cancelled():
                continue
            if isinstance(job.outcome, Exception):
                job.future.set_exception(job.outcome)
            elif job.outcome and job.run:
                self._statistics.record_stages(job.queued, job.run)
                job.future.set_result(job.outcome)

    def _pace(self, run: Run) -> None:
        """A quick run understates the engine's rate, so only a slow one may lower the limit."""
        tokens = int(run.tokens * _RUN_SECONDS / max(run.computing, 1e-6))
        least = _LEAST_RUN_TOKENS if run.computing > _RUN_SECONDS else self._gauges.run_tokens
        self._gauges.run_tokens = max(tokens, least)
