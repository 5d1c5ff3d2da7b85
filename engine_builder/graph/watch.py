"""Keeps a build in control while ONNX Runtime works.

Python handles a signal only between its own instructions. So under `watched`, a native call runs
on another thread while this one waits. An engine's own runs are not watched, and pay nothing.
"""

import logging
import math
import resource
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")

_THREAD = "serrate-watched"
_POLL_SECONDS, _GRACE_SECONDS, _QUIET_SECONDS = 0.02, 1, 15

logger = logging.getLogger("serrate")


class Overrun(Exception):
    """The message says which budget ran out."""


class _Budget(NamedTuple):
    seconds: float
    memory: float
    start: float
    peak_before: int

    def enforce(self) -> None:
        if time.monotonic() - self.start > self.seconds:
            raise Overrun(f"did not end in {self.seconds:g} s")
        if _peak_memory() - self.peak_before > self.memory:
            raise Overrun(f"took more than {self.memory / 2**30:g} GiB")


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def watched(seconds: float = math.inf, memory: float = math.inf) -> Iterator[None]:
    """Calls in the block raise `Overrun` once it lasts longer, or raises peak memory by more."""
    token = _budget.set(_Budget(seconds, memory, time.monotonic(), _peak_memory()))
    try:
        yield
    finally:
        _budget.reset(token)


def is_watched() -> bool:
    return _budget.get() is not None


def call_watched(call: Callable[[], Result], stop: Callable[[], None], label: str) -> Result:
    """`stop` asks `call` to end early. One that does not, as in a long kernel, is left behind."""
    if (budget := _budget.get()) is None:
        return call()
    budget.enforce()
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    # An executor's thread would be waited for when Python exits.
    thread = threading.Thread(target=work, name=_THREAD, daemon=True)
    start, quiet = time.monotonic(), _QUIET_SECONDS
    try:
        thread.start()
        while not wait([future], _POLL_SECONDS).done:
            budget.enforce()
            if time.monotonic() - start > quiet:
                logger.warning("ONNX Runtime is still in %s after %d s", label, quiet)
                quiet *= 2
    except BaseException:
        stop()
        raise
    finally:
        if thread.is_alive():
            thread.join(_GRACE_SECONDS)
    return future.result()


def any_left_behind() -> bool:
    return any(thread.name == _THREAD for thread in threading.enumerate())


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
