"""A job is a function that runs in a process of its own and talks to the runner through `Bench`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]


class SkippedError(Exception):
    """The job cannot run here, or what it needs has failed."""


@dataclass(frozen=True)
class Job:
    name: str
    function: Callable[..., None]
    arguments: tuple[Any, ...] = ()


@dataclass
class Bench:
    folder: Path  # for files that jobs pass to each other
    device: str
    # Sends the runner a message and waits for its reply.
    ask: Callable[[str, Any], Any]
    _ended: set[str] = field(default_factory=set)

    def record(self, **row: Any) -> None:
        self.ask("record", row)

    def need(self, job: str) -> None:
        """Wait until another job has ended. The first call for a job must be outside `alone`."""
        if job not in self._ended and not self.ask("need", job):
            raise SkippedError(f"needs {job!r}, which gave no result")
        self._ended.add(job)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Every other job is idle or suspended inside this block."""
        self.ask("alone", None)
        yield
        self.ask("share", None)

    def clock(self) -> float:
        """Seconds, less those for which this job was suspended."""
        return time.monotonic() - self.ask("suspended", None)
