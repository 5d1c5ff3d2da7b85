"""In-flight batching: requests join and leave at every step, in the order that they came."""

import logging
import time
from collections import OrderedDict

from ...batching.outputs import RequestOutput
from ...errors import SerrateError
from .batch import Batch
from .model import Model, PendingReport
from .request import Request

logger = logging.getLogger("serrate")


class Scheduler:
    """For one thread."""

    def __init__(self, model: Model, max_num_tokens: int, runs_ahead: bool) -> None:
        """If it `runs_ahead`, the device starts a step before the host has read the one before.

        A sequence that ends by itself then takes one step too many, within its own pages.
        """
        self._model, self._budget, self._runs_ahead = model, max_num_tokens, runs_ahead
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}
        self._unread: tuple[Batch, PendingReport] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running or self._unread)

    def step(self) -> None:
        if admitted := self._admit():
            self._model.start(admitted)
        batch = self._plan()
        launched = (batch, self._model.step(batch)) if batch.tokens else None
        if self._runs_ahead:
            launched, self._unread = self._unread, launched
        if launched is not None:
            self._collect(*launched)

    def remove(self, request: Request) -> None:
        """Its pages are free at once: whatever next uses them runs after the steps in flight."""
        self.waiting.pop(request, None)
        if request in self.running:
            del self.running[request]
            self._model.cache.release(request)

    def fail_running(self, error: SerrateError) -> None:
        """A failed step may have written some of its keys, so it cannot be run again in parts."""
        self._unread = None
        for request in [*self.running]:
            self.remove(request)
            self._tell(request, error)

    def _admit(self) -> list[Request]:
        """An encoder cannot take a source in parts, so the first may be longer than the budget."""
        admitted, tokens = [], 0
        while self.waiting:
            request = next(iter(self.waiting))
            tokens += len(request.source)
            if (admitted and tokens > self._budget) or not self._model.cache.reserve(request):
                break
            self.running[request] = self.waiting.pop(request)
            admitted.append(request)
        return admitted

    def _plan(self) -> Batch:
        """Every growing sequence gets a token. Prompts share the budget, so none stalls them."""
        growing, prompts, budget = [], [], self._budget
        for request in self.running:
            if request.length in request.growth:
                growing.append(request)
            elif request.length < request.growth.start:
                prompts.append(request)
        batch = Batch(growing)
        for request in prompts:
            if count := min(request.growth.start - request.length, budget):
                batch.add_prompt(request, count)
                budget -= count
        return batch

    def _collect(self, batch: Batch, pending: PendingReport) -> None:
        report, now, row = pending.read(), time.monotonic(), 0
        for request, indices in batch.choices.items():
            if request in self.running:
                request.search.update(indices, report, row)
                if not request.search.running or (request.streams and now >= request.due):
                    self._answer(request, now)
            row += len(indices)

    def _answer(self, request: Request, now: float) -> None:
        search = request.search
        if finished := not search.running:
            self.remove(request)
        outputs = search.deltas() if request.streams else search.outputs()
        if search.error is not None:
            self._tell(request, search.error)
        elif outputs or finished:
            if request.interval:
                # Streams fall due together, so that whoever passes them on can do so in bulk.
                request.due = now - now % request.interval + request.interval
            self._tell(request, RequestOutput(request.prompt_token_ids, outputs, finished))

    def _tell(self, request: Request, outcome: RequestOutput | SerrateError) -> None:
        assert request.listener is not None
        try:
            request.listener(request, outcome)
        except Exception:
            logger.exception("a request's listener failed, so the request is cancelled")
            self.remove(request)
