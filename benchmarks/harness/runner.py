"""Runs jobs side by side while they prepare, and one at a time while they time.

Jobs are forked, as importing PyTorch and Transformers takes longer than most of them. So the
runner's own process must not have used CUDA.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal

from .job import Bench, Job, Row, SkippedError

# A suspended job's queued kernels still run, and would halve the speed of the job that is timed.
_LEAST_DRAIN_SECONDS, _MOST_DRAIN_SECONDS = 0.3, 30
_UTILISATION = ("nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits")

State = Literal["queued", "working", "needing", "asking", "alone", "done", "failed"]


def _work(job: Job, folder: Path, device: str, pipe: Connection) -> None:
    # A group of its own, so that its compilers and servers stop and end with it.
    os.setpgid(0, 0)

    def end_with_runner() -> None:
        if runner := multiprocessing.parent_process():
            runner.join()
            os.killpg(0, signal.SIGKILL)

    def ask(kind: str, value: Any) -> Any:
        pipe.send((kind, value))
        return pipe.recv()

    threading.Thread(target=end_with_runner, daemon=True).start()
    reason = None
    try:
        job.function(Bench(folder, device, ask), *job.arguments)
    except SkippedError as error:
        reason = str(error)
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
    sys.stdout.flush()
    ask("end", reason)


@dataclass
class _Worker:
    job: Job
    state: State = "queued"
    process: Any = None
    pipe: Any = None
    needs: str = ""
    suspended: float = 0.0

    def send_signal(self, number: int) -> None:
        try:
            os.killpg(self.process.pid, number)
        except ProcessLookupError:
            # It may not have made its group yet.
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def reply(self, value: Any = None) -> None:
        # A dead worker is noticed at the next read.
        with suppress(OSError):
            self.pipe.send(value)


class Runner:
    """Earlier jobs go first. `report` gets each row, and a row with `failed` for each lost job."""

    def __init__(
        self,
        jobs: Sequence[Job],
        folder: Path,
        device: str,
        processes: int,
        report: Callable[[Row], None],
    ) -> None:
        self.workers = {job.name: _Worker(job) for job in jobs}
        self.folder, self.device, self.processes, self.report = folder, device, processes, report
        self.started = time.monotonic()

    def run(self, seconds: float, seconds_alone: float) -> bool:
        """Returns whether every job finished."""
        deadline = time.monotonic() + seconds
        reason = "interrupted"
        try:
            while self._unfinished() and time.monotonic() < deadline:
                if self._asking():
                    self._give_turns(deadline, seconds_alone)
                self._fill_slots()
                self._listen(self._in("working"))
            reason = f"not finished within {seconds:g} s"
        finally:
            for worker in self._unfinished():
                self._end(worker, reason)
        return not self._in("failed")

    def _in(self, *states: State) -> list[_Worker]:
        return [worker for worker in self.workers.values() if worker.state in states]

    def _unfinished(self) -> list[_Worker]:
        return self._in("queued", "working", "needing", "asking", "alone")

    def _asking(self) -> list[_Worker]:
        return self._in("asking")

    def _log(self, worker: _Worker, event: str) -> None:
        print(f"[{time.monotonic() - self.started:5.0f} s] {worker.job.name}: {event}", flush=True)

    def _fill_slots(self) -> None:
        for worker in self._in("queued", "needing"):
            if len(self._in("working")) >= self.processes:
                return
            if worker.state == "queued":
                context = multiprocessing.get_context("fork")
                worker.pipe, theirs = context.Pipe()
                arguments = (worker.job, self.folder, self.device, theirs)
                worker.process = context.Process(target=_work, args=arguments)
                worker.process.start()
                theirs.close()
                worker.state = "working"
                self._log(worker, "started")
            elif (needed := self.workers.get(worker.needs)) not in self._unfinished():
                worker.state = "working"
                worker.reply(needed is not None and needed.state == "done")

    def _give_turns(self, deadline: float, seconds_alone: float) -> None:
        others, since = self._in("working"), time.monotonic()
        for other in others:
            other.send_signal(signal.SIGSTOP)
        if others:
            self._drain()
        for worker in self._asking():
            if time.monotonic() >= deadline:
                break
            self._log(worker, "timing")
            limit = min(seconds_alone, deadline - time.monotonic())
            ends, worker.state = time.monotonic() + limit, "alone"
            worker.reply()
            while worker.state == "alone" and time.monotonic() < ends:
                self._listen([worker])
            if worker.state == "alone":
                self._end(worker, f"still timing after {limit:.0f} s")
            elif worker.state == "working":
                # It goes on when the remaining turns are over.
                worker.send_signal(signal.SIGSTOP)
                worker.suspended -= time.monotonic() - since
                others.append(worker)
        for other in others:
            other.suspended += time.monotonic() - since
            other.send_signal(signal.SIGCONT)

    def _drain(self) -> None:
        time.sleep(_LEAST_DRAIN_SECONDS)
        ends = time.monotonic() + _MOST_DRAIN_SECONDS
        while self.device == "cuda" and int(subprocess.check_output(_UTILISATION).split()[0]):
            if time.monotonic() > ends:
                raise RuntimeError("the GPU stays busy with every job suspended; free it")

    def _listen(self, workers: Sequence[_Worker]) -> None:
        ready = wait([worker.pipe for worker in workers], timeout=0.1)
        for worker in workers:
            if worker.pipe not in ready and worker.process.is_alive():
                continue
            try:
                # A dead worker's children may hold its pipe open.
                if not worker.pipe.poll():
                    raise EOFError
                kind, value = worker.pipe.recv()
            except (EOFError, OSError):
                worker.process.join(1)
                kind, value = "end", f"its process ended with code {worker.process.exitcode}"
            self._answer(worker, kind, value)

    def _answer(self, worker: _Worker, kind: str, value: Any) -> None:
        match kind:
            case "record":
                self._log(worker, ", ".join(f"{key} {item}" for key, item in value.items()))
                self.report({"job": worker.job.name, **value})
                worker.reply()
            case "need":
                worker.state, worker.needs = "needing", value
            case "alone":
                self._log(worker, "ready")
                worker.state = "asking"
            case "share":
                worker.state = "working"
                worker.reply()
            case "suspended":
                worker.reply(worker.suspended)
            case "end":
                self._end(worker, value)

    def _end(self, worker: _Worker, reason: str | None) -> None:
        if worker.process is not None:
            worker.send_signal(signal.SIGKILL)
            worker.process.join()
        worker.state = "done" if reason is None else "failed"
        self._log(worker, "done" if reason is None else f"FAILED: {reason}")
        if reason is not None:
            self.report({"job": worker.job.name, "failed": reason})
