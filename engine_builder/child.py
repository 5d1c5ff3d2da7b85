"""Calls a function in a new process, so that a library that aborts ends only that process.

`multiprocessing` would run the user's script again, and cannot set the child's environment.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from logging.handlers import QueueHandler
from tempfile import TemporaryFile
from types import SimpleNamespace
from typing import IO, Any, TypeVar

from .errors import BackendError, CheckError, SerrateError, first_line

Result = TypeVar("Result")

logger = logging.getLogger("serrate")


def call_in_child(
    function: Callable[[], Result], environment: Mapping[str, str] | None = None
) -> Result:
    """The child's log joins ours. Whatever goes wrong there raises a `BuildError` here."""
    ours, theirs = os.pipe()
    command = [sys.executable, "-P", "-c", f"from {__name__} import main; main({theirs})"]
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with open(ours, "rb") as messages, TemporaryFile() as job, TemporaryFile() as output:
        with open(theirs, "wb"):
            pickle.dump((logger.getEffectiveLevel(), function), job)
            job.seek(0)
            child = subprocess.Popen(
                command,
                stdin=job,
                stdout=output,
                stderr=output,
                pass_fds=[theirs],
                env={**os.environ, **paths, **(environment or {})},
            )
        try:
            outcome = _follow(messages)
            child.wait()
        finally:
            child.kill()
            child.wait()
        output.seek(0)
        said = output.read().decode(errors="replace").strip()
    logger.debug("%s", said)
    if outcome is None:
        status = child.returncode
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        last = f": {said.splitlines()[-1].strip()[:400]}" if said else ""
        raise BackendError(f"its process ended ({ending}){last}")
    result, error = outcome
    if error is not None:
        raise error
    return result


def _follow(messages: IO[bytes]) -> tuple[Any, Exception | None] | None:
    """Passes on the log, and returns the result and the error. None if the child died first."""
    try:
        while isinstance(message := pickle.load(messages), logging.LogRecord):
            logging.getLogger(message.name).handle(message)
    except (EOFError, pickle.UnpicklingError):
        return None
    return message


def main(descriptor: int) -> None:
    with open(descriptor, "wb") as messages:

        def send(message: object) -> None:
            messages.write(pickle.dumps(message))
            messages.flush()

        level, function = pickle.load(sys.stdin.buffer)
        handler = QueueHandler(SimpleNamespace(put_nowait=send))  # pyright: ignore
        logger.setLevel(level)
        logger.addHandler(handler)
        try:
            send((function(), None))
        except Exception as error:
            logger.debug("the child process failed", exc_info=True)
            is_ours = isinstance(error, SerrateError)
            text = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
            send((None, (CheckError if isinstance(error, CheckError) else BackendError)(text)))
        finally:
            logger.removeHandler(handler)
