"""Checks that indices, masks and offsets hold values that the model can take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...plugins.checks import check_offset_values
from ..errors import InputError
from ..format.config import ValueRule
from ..format.dims import parse_dim, size_of
from ..format.dtypes import INT32, INT64
from .transfers import HostCopy, Spare, copy_to_host


class ValueChecks:
    """The checks of one run.

    A tensor on the GPU is copied back while the run goes on, and judged in `finish`. That is safe
    because every kernel stays in bounds whatever it is given.
    """

    def __init__(
        self,
        rules: Sequence[ValueRule],
        sizes: Mapping[str, int],
        spare: Spare | None = None,
        before_waiting: Callable[[], None] | None = None,
    ) -> None:
        """`spare` keeps pinned memory from one run to the next. Threads may share it."""
        self._rules, self._waiting, self._sizes = rules, rules, sizes
        self._spare: Spare = {} if spare is None else spare
        self._before_waiting = before_waiting
        self._copies: dict[str, HostCopy] = {}
        self._begun: list[ValueRule] = []
        self._events: list[Any] = []

    def start(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Begin each check that has not begun and whose tensors are among these."""
        waiting, self._waiting, last = self._waiting, [], {}
        for rule in waiting:
            if rule.tensor not in tensors or (rule.within and rule.within not in tensors):
                self._waiting.append(rule)
                continue
            for name in (rule.tensor, rule.within):
                if name and name not in self._copies:
                    copy = self._copies[name] = copy_to_host(tensors[name], self._spare, name)
                    last[copy.source] = copy.event
            self._begun.append(rule)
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

    def finish(self) -> None:
        """The last call."""
        self.catch_up()
        while self._copies:
            name, copy = self._copies.popitem()
            if copy.event is not None:
                self._spare[name] = copy

    def _judge(self) -> None:
        while self._begun:
            self._check(self._begun.pop(0))

    def _check(self, rule: ValueRule) -> None:
        tensor, values = self._copies[rule.tensor][:2]
        if values.size == 0 or _is_plainly_valid(rule, values):
            return
        if rule.kind == "divisor":
            if values.any():
                raise InputError(f"{rule.reader} divides an integer by zero")
            return
        name = f"the values computed for {rule.reader}" if rule.reader else repr(rule.tensor)
        sizes = [size_of(parse_dim(size), self._sizes) for size in rule.sizes]
        if rule.kind == "offsets":
            _check_offsets(
                name, tensor.reshape(-1), min(sizes, default=2**63), spare_rows=bool(rule.reader)
            )
            return
        if rule.kind == "lengths":
            _check_lengths(name, values, sizes[0])
            return
        if rule.kind == "counts" and not rule.within:
            _refuse(name, values, values < 0, "a count is never negative")
            return
        if rule.kind == "counts":
            within = self._copies[rule.within].array
            lengths = any(r.kind == "lengths" and r.tensor == rule.within for r in self._rules)
            _check_counts(name, values, within if lengths else np.diff(within))
            return
        if rule.kind == "mask":
            _refuse(name, values, (values != 0) & (values != 1), "a mask holds only 0 and 1")
            return
        ends = np.array(sizes if len(sizes) > 1 else sizes[0])
        starts = -ends if rule.negative else np.zeros_like(ends)
        if values.min() < starts.max() or values.max() >= ends.min():
            why = f"it indexes a table, so it must be from {starts} to {ends - 1}"
            remedy = "" if rule.reader else "; check that the ids were made for this model"
            _refuse(name, values, (values < starts) | (values >= ends), why + remedy)


def _is_plainly_valid(rule: ValueRule, values: np.ndarray) -> bool:
    """Token ids and masks in one pass, as a short request is bound by the host."""
    ends = [2] if rule.kind == "mask" else rule.sizes if rule.kind == "index" else []
    if len(ends) != 1 or isinstance(ends[0], str) or values.dtype not in (INT32, INT64):
        return False
    # Read as unsigned, a negative number is past every table.
    return int(np.maximum.reduce(values.view(f"u{values.itemsize}"), None)) < min(ends[0], 2**31)


def _refuse(name: str, values: np.ndarray, wrong: np.ndarray, why: str) -> None:
    if wrong.any():
        where = np.unravel_index(wrong.argmax(), wrong.shape)
        raise InputError(f"found {values[where]} at {list(map(int, where))} in {name}, but {why}")


def _check_offsets(name: str, offsets: torch.Tensor, rows: int, spare_rows: bool) -> None:
    try:
        check_offset_values(name, offsets, rows)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not spare_rows and (end := int(offsets[-1])) != rows:
        raise InputError(f"{name} ends at {end} but must end at the number of rows, {rows}")


def _check_lengths(name: str, lengths: np.ndarray, rows: int) -> None:
    _refuse(
        name, lengths, (lengths < 0) | (lengths > rows), f"a length is from 0 to the {rows} rows"
    )
    if (total := int(lengths.sum(dtype=np.int64))) != rows:
        raise InputError(f"{name} adds up to {total} but must add up to the number of rows, {rows}")


def _check_counts(name: str, counts: np.ndarray, lengths: np.ndarray) -> None:
    if counts.shape != lengths.shape:
        raise InputError(
            f"{name} has {counts.size} entries but needs one for each of {lengths.size} sequences"
        )
    wrong = (counts < 0) | (counts > lengths)
    most = lengths[wrong.argmax()]
    _refuse(name, counts, wrong, f"it counts rows of a sequence that has {most}")
