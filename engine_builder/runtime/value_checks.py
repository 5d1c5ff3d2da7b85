"""Applies the value rules during a run, without making the GPU wait for the host."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from ..batching.validate import ValueCheck
from ..format.dims import Sizes
from ..graph.conversions import array_from_tensor
from .transfers import HostCopy, Spare, array_to_device, copy_to_host

# Copying back and reading this many ids takes the host as long as having the GPU screen them.
_MANY_IDS = 2**17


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
        self._begun: list[Callable[[Mapping[str, np.ndarray], Sizes], None]] = []
        self._events: list[torch.Event] = []

    def start(self, tensors: Mapping[str, torch.Tensor], lasting: bool = False) -> None:
        """Begin each check that has not begun and whose tensors are among these.

        `lasting` tensors stay as they are until `finish`, so many ids need not be copied now.
        """
        waiting, self._waiting, last = self._waiting, [], {}
        for check in waiting:
            if check.tensors[0] not in tensors or check.tensors[-1] not in tensors:
                self._waiting.append(check)
                continue
            copied = {name: tensors[name] for name in check.tensors}
            ids, judge = tensors[check.tensors[0]], check
            if lasting and ids.is_cuda and ids.numel() >= _MANY_IDS:
                doubt = may_miss_tables(check.table_rows(self._sizes), *copied.values())
                if doubt is not None:
                    name = f"doubt {id(check)}"
                    judge, copied = partial(_judge_if, name, check, copied), {name: doubt}
            for name, tensor in copied.items():
                if name not in self._copies:
                    copy = self._copies[name] = copy_to_host(tensor, self._spare, name)
                    self._arrays[name], last[copy.source] = copy.array, copy.event
            self._begun.append(judge)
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


def may_miss_tables(
    rows: Sequence[int], ids: torch.Tensor, divider: torch.Tensor | None = None
) -> torch.Tensor | None:
    """False only if every id is a row of its table. None if their device cannot tell.

    `divider` holds the offsets or the lengths of each feature's bags in turn.
    """
    given = [ids] if divider is None else [ids, divider]
    if any(t.dtype not in (torch.int32, torch.int64) or t.device != ids.device for t in given):
        return None
    if not 0 < min(rows, default=0) <= max(rows) < 2**31:
        return None
    if divider is None or len(set(rows)) == 1:
        return ids.clamp(0, min(rows) - 1).ne(ids).any()
    count, has_end = divmod(len(divider), len(rows))
    if not count or has_end > 1:
        return None
    ends = divider[count::count] if has_end else divider.reshape(len(rows), -1).sum(1).cumsum(0)
    places = torch.arange(len(ids), device=ids.device)
    features = torch.bucketize(places, ends[:-1].long().contiguous(), right=True)
    return ((ids < 0) | (ids >= array_to_device(np.array(rows), ids.device)[features])).any()


def _judge_if(
    doubt: str,
    check: ValueCheck,
    tensors: Mapping[str, torch.Tensor],
    arrays: Mapping[str, np.ndarray],
    sizes: Sizes,
) -> None:
    if arrays[doubt]:
        check({name: array_from_tensor(tensor) for name, tensor in tensors.items()}, sizes)
