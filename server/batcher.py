"""Gathers waiting requests into batches, behind a bounded queue. It knows no HTTP and no backend.

There is no timer. A request joins the newest batch of its kind if that has room, and the oldest
batch goes as soon as the engine is free. The queue is touched only by the event loop's thread.
"""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field

from ..engine_builder.batching.plan import Load, Piece
from .errors import OverloadedError
from .runner import Job, Runner
from .statistics import Statistics
from .work import Answer, Run

# One that runs, and one that is being prepared.
_BATCHES_UNDER_WAY = 2


@dataclass(slots=True, eq=False)
class _Batch:
    key: Hashable
    load: Load
    jobs: dict[Job, None] = field(default_factory=dict)


class Batcher:
    def __init__(
        self,
        runner: Runner,
        together: Callable[[Load, Load], Load | None],
        max_queue_size: int,
        statistics: Statistics,
        starting: AbstractContextManager[None] | None = None,
    ) -> None:
        """Each batch is handed to its thread inside `starting`."""
        self._starting = starting or nullcontext()
        self._runner, self._together = runner, together
        self._max_queue_size, self._statistics = max_queue_size, statistics
        self._queue: dict[_Batch, None] = {}
        # For each key, the batch that can still be joined.
        self._open: dict[Hashable, _Batch] = {}
        self._under_way, self._dispatching = 0, False
        self._threads = ThreadPoolExecutor(_BATCHES_UNDER_WAY, "serrate-engine")
        self.waiting = 0

    def require_room(self) -> None:
        if self.waiting >= self._max_queue_size:
            raise OverloadedError(
                f"the model's queue is full at {self._max_queue_size} waiting requests; "
                "try again later, or start the server with a larger --max-queue-size"
            )

    async def submit(self, pieces: Iterable[Piece]) -> list[Answer]:
        """Each piece queues when the one before is answered, so a large request takes turns."""
        self.require_room()
        loop, answers = asyncio.get_running_loop(), []
        for piece in pieces:
            job = Job(piece, loop.create_future(), time.perf_counter())
            batch = self._enqueue(job)
            if not self._dispatching:
                # Not at once: the requests that arrived with this one are read first.
                self._dispatching = True
                loop.call_soon(self._dispatch, loop)
            try:
                answers.append(await job.future)
            finally:
                self._withdraw(job, batch)
                # The future holds the error, whose traceback holds this frame.
                del job, batch
        return answers

    def close(self) -> None:
        """Wait for the batches under way."""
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
        self.waiting += 1
        return batch

    def _withdraw(self, job: Job, batch: _Batch) -> None:
        if job in batch.jobs:
            del batch.jobs[job]
            self.waiting -= 1
            if not batch.jobs:
                self._take(batch)

    def _take(self, batch: _Batch) -> list[Job]:
        del self._queue[batch]
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]
        jobs, batch.jobs = list(batch.jobs), {}
        self.waiting -= len(jobs)
        return jobs

    def _dispatch(self, loop: asyncio.AbstractEventLoop) -> None:
        self._dispatching = False
        while self._queue and self._under_way < _BATCHES_UNDER_WAY:
            batch = next(iter(self._queue))
            # While the engine is busy, a batch that can still grow gains by waiting.
            if self._under_way and self._open.get(batch.key) is batch:
                return
            self._under_way += 1
            with self._starting:
                self._threads.submit(self._work, self._take(batch), loop)

    def _work(self, jobs: list[Job], loop: asyncio.AbstractEventLoop) -> None:
        runs = self._runner(jobs)
        # The loop may have closed during the run, and then no one waits.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(self._finish, jobs, runs, loop)

    def _finish(self, jobs: list[Job], runs: list[Run], loop: asyncio.AbstractEventLoop) -> None:
        self._under_way -= 1
        self._dispatch(loop)
        for run in runs:
            self._statistics.ran(run)
        for job in jobs:
            if job.future.cancelled():
                continue
            if isinstance(job.outcome, Exception):
                job.future.set_exception(job.outcome)
            elif job.outcome and job.run:
                self._statistics.served(job.queued, job.run)
                job.future.set_result(job.outcome)
