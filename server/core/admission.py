"""The one step that every request goes through: queue room, memory, time limit and metrics."""

import asyncio
import time
from typing import Any, Self

from . import tracing
from .errors import DeadlineError, DisconnectedError, SlowUploadError
from .memory import Reservation
from .repository import Repository
from .service import ModelService
from .statuses import SUCCESS, status_of


class Admission:
    """Wraps one request in `async with`, from before its body is read until its reply is encoded.

    Inside, the transport sets `uploaded` when it has the body, calls `select` as soon as it knows
    the model, and `acquire` to get that model's service.
    """

    def __init__(
        self,
        repository: Repository,
        disconnected: asyncio.Future[None],
        headers: tracing.Headers = (),
    ) -> None:
        """`disconnected` is done when the client leaves. `headers` may name its trace."""
        self._repository, self._disconnected = repository, disconnected
        self.settings, self.memory = repository.settings, Reservation(repository.budget)
        self.uploaded = False
        self._name = ""
        self._service: ModelService | None = None
        # uvloop's clock, which the deadline must use, is too coarse for the metrics.
        self._started, self._loop_time = time.perf_counter(), disconnected.get_loop().time()
        self._seconds, self._set_by_client = self.settings.timeout, False
        self._timeout = asyncio.timeout_at(self._loop_time + self._seconds)
        self._has_deadline = True
        self._tracing = tracing.request_span(headers)

    async def __aenter__(self) -> Self:
        self._span = self._tracing.__enter__()
        await self._timeout.__aenter__()
        self._disconnected.add_done_callback(self._on_disconnect)
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._has_deadline = False
        self._disconnected.remove_done_callback(self._on_disconnect)
        status = SUCCESS if error is None else status_of(error)
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            status = status_of(self._timeout_error())
            # An error kept in a variable would form a cycle with this frame, and delay freeing.
            raise self._timeout_error() from None
        finally:
            self.memory.close()
            if self._service is not None:
                self._service.in_flight -= 1
                # A client that is slow to read its reply must not keep a replaced engine alive.
                self._service = None
            if self._name:
                seconds = time.perf_counter() - self._started
                self._repository.recorders[self._name].record_request(status, seconds)
            if self._span is not None:
                tracing.end_request(self._span, self._name, status)
                self._tracing.__exit__(None, None, None)

    def select(self, name: str) -> None:
        """Count the request in this model's metrics, and refuse it if the model's queue is full."""
        self._name = name
        self._repository.service(name).require_room()

    def acquire(self) -> ModelService:
        """The selected model as it is loaded now. A reload keeps it open until the request ends."""
        self._service = self._repository.service(self._name)
        self._service.in_flight += 1
        return self._service

    def shorten_deadline(self, seconds: float) -> None:
        """Apply the client's own time limit, if it is shorter than the server's."""
        if seconds < self._seconds and not self._disconnected.done():
            self._seconds, self._set_by_client = seconds, True
            self._expire_at(self._loop_time + seconds)

    def lift_deadline(self) -> None:
        """Call this once the outputs exist, so that slow encoding does not throw them away."""
        self._timeout.reschedule(None)
        self._has_deadline = False

    def _on_disconnect(self, disconnected: asyncio.Future[None]) -> None:
        self._expire_at(self._loop_time)

    def _expire_at(self, when: float) -> None:
        if self._has_deadline and not self._timeout.expired():
            self._timeout.reschedule(when)

    def _timeout_error(self) -> Exception:
        if self._disconnected.done():
            return DisconnectedError("the client left before its answer")
        remedy = "start the server with a larger --timeout"
        if not self.uploaded:
            return SlowUploadError(
                f"the body did not arrive within {self._seconds:g} s; send less in one request, "
                f"or {remedy}"
            )
        return DeadlineError(
            f"the request was not answered within {self._seconds:g} s; try again later, or "
            + ("raise its parameters.timeout" if self._set_by_client else remedy)
        )
