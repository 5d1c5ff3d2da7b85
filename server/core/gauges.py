"""The few numbers that every process of a server reads, in memory that they can share."""

import ctypes
from collections.abc import Callable, Collection
from typing import Any

from .errors import OverloadedError


class Gauges(ctypes.Structure):
    """One model's. They outlive reloads, and only the engine's process writes them."""

    _fields_ = [(name, ctypes.c_int64) for name in ("is_ready", "waiting", "room", "run_tokens")]

    # Whether every process has the model.
    is_ready: int
    # The requests in its queue, and how many that takes.
    waiting: int
    room: int
    # How many tokens the engine has shown that it can take in a short run.
    run_tokens: int

    def require_room(self) -> None:
        if self.waiting >= self.room:
            raise OverloadedError(
                f"the model's queue is full at {self.room} waiting requests; "
                "try again later, or start the server with a larger --max-queue-size"
            )


class Board:
    """Each model's gauges, and the bytes that the requests of each front end hold."""

    def __init__(
        self, names: Collection[str], front_ends: int = 1, zeros: Callable[[int], Any] = bytearray
    ) -> None:
        """`zeros` gives a writable buffer of so many bytes."""
        each, word = ctypes.sizeof(Gauges), ctypes.sizeof(ctypes.c_int64)
        memory = zeros(len(names) * each + front_ends * word)
        self.models = {name: Gauges.from_buffer(memory, i * each) for i, name in enumerate(names)}
        self.held_bytes = memoryview(memory)[len(names) * each :].cast("q")
