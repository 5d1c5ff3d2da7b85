"""Applies the value rules during a run, without making the GPU wait for the host."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from ..batching.validate import ValueCheck
from ..format.dims import Sizes
from .transfers import HostCopy, Spare, copy_to_host


class ValueChecks:
    """The checks of one run.

    A tensor on the GPU is copied back while the run goes on, and judged in `finish`. That is safe
    because every kernel stays in bounds whatever it is given.
    """

    def __init__(
        self,
        checks: Sequence[ValueCheck],
        sizes: Sizes,
        spare: Spare,
        before_waiting: Callable[[], None] | None = None,
    ) -> None:
        """`spare` keeps pinned memory from one run to the next. Threads may share it."""
        self._waiting, self._sizes, self._spare = checks, sizes, spare
        self._before_waiting = before_waiting
        self._copies: dict[str, HostCopy] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._begun: list[ValueCheck] = []
        self._events: list[torch.Event] = []

    def start(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Begin each check that has not begun and whose tensors are among these."""
        waiting, self._waiting, last = self._waiting, [], {}
        for check in waiting:
            if check.tensors[0] not in tensors or check.tensors[-1] not in tensors:
                self._waiting.append(check)
                continue
            for name in check.tensors:
                if name not in self._copies:
                    copy = self._copies[name] = copy_to_host(tensors[name], self._spare, name)
                    self._arrays[name], last[copy.source] = copy.array, copy.event
            self._begun.append(check)
        for device, event in last.items():
            if event is not None:
                event.record(torch.accelerator.current_stream(device))
                self._events.append(event)
        if not self._events:
            self._judge()

    def catch_up(self) -> None:
        """Judge the checks that have begun. It costs nothing while the GPU has other work."""
        if self._before_waiting is not None:
            self._before_waiting()
        while self._events:
            self._events.pop().synchronize()
        self._judge()

    def on_host(self) -> Mapping[str, np.ndarray]:
        """The tensors of the checks that have begun. They hold until `finish`."""
        self.catch_up()
        return self._arrays

    def finish(self) -> None:
        """The last call."""
        self.catch_up()
        while self._copies:
            name, copy = self._copies.popitem()
            if copy.event is not None:
                self._spare[name] = copy

    def _judge(self) -> None:
        while self._begun:
            self._begun.pop(0)(self._arrays, self._sizes)
