"""Limits that only the connection can enforce: on headers, and on a client that stalls.

This relies on uvicorn's internals. tests/server/http/test_connection.py checks each of them.
"""

import asyncio
from collections import deque
from collections.abc import Sized
from typing import Any, cast

import orjson
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

# Under this key a request's scope has a future that is done when its connection has closed.
DISCONNECTED = "serrate.disconnected"
# Under this one it has a function that starts a timer, which closes the connection if it runs out.
# A reply in many writes needs it, as a client could take each of them just in time.
START_REPLY_TIMER = "serrate.start_reply_timer"

_MAX_HEADER_BYTES = 64 * 1024
# The connection waits this much longer, so that the application can answer a slow upload first.
_GRACE_SECONDS = 1


class Connection(HttpToolsProtocol):
    """uvicorn alone would wait for ever for a request to end, or for a reply to be read."""

    def __init__(self, *arguments: Any, timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stall_seconds = timeout + _GRACE_SECONDS
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._in_headers, self._header_bytes, self._complete = True, 0, False
        self._disconnected: asyncio.Future[None] = self.loop.create_future()
        # These are the unanswered requests that a pipelined request has followed.
        self._earlier: deque[RequestResponseCycle] = deque()

    def connection_made(self, transport: asyncio.Transport) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        self._coalescing = cast(asyncio.Transport, _CoalescingTransport(transport))
        self._read_timer = self._abort_later()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_read_timer()
        _cancel(self._write_timer)
        self._disconnected.set_result(None)
        # uvicorn tells only the last request, and the others would write to a closed socket.
        for cycle in self._earlier:
            cycle.disconnected = True
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data) if self._in_headers else 0
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self._refuse(431, f"the headers are past the limit of {_MAX_HEADER_BYTES} bytes")
        # Any data stops uvicorn's timer for idle connections, and only a reply starts it again.
        if self._complete and not self.cycle.response_complete:
            self._stop_read_timer()
        elif self._read_timer is None:
            self._read_timer = self._abort_later()

    def on_message_begin(self) -> None:
        self._complete = False
        self._stop_read_timer()
        super().on_message_begin()
        scope = cast(dict[str, Any], self.scope)
        scope[DISCONNECTED], scope[START_REPLY_TIMER] = self._disconnected, self._abort_later

    def on_headers_complete(self) -> None:
        self._in_headers, self._header_bytes = False, 0
        while self._earlier and self._earlier[0].response_complete:
            self._earlier.popleft()
        if self.cycle is not None and not self.cycle.response_complete:
            self._earlier.append(self.cycle)
        super().on_headers_complete()
        # The reply to a HEAD request has no body to wait for.
        if self.scope["method"] == "POST":
            self.cycle.transport = self._coalescing

    def on_message_complete(self) -> None:
        self._in_headers = self._complete = True
        super().on_message_complete()
        # uvicorn pauses at a large body, and would not see the client leave.
        self.flow.resume_reading()

    def pause_writing(self) -> None:
        self._write_timer = self._abort_later()
        super().pause_writing()

    def resume_writing(self) -> None:
        _cancel(self._write_timer)
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP/1.1")

    def _stop_read_timer(self) -> None:
        _cancel(self._read_timer)
        self._read_timer = None

    def _abort_later(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self._stall_seconds, self.transport.abort)

    def _refuse(self, status: int, message: str) -> None:
        body = orjson.dumps({"error": message})
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[status] + head % len(body) + body)
        self.transport.close()


class _PipelineFlowControl(FlowControl):
    """uvicorn resumes reading after every reply, which would let pipelined requests pile up."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not len(self._pipeline):
            super().resume_reading()


class _CoalescingTransport:
    """Sends a reply's headers with its body. Two writes would wake the client twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""

    def write(self, data: bytes) -> None:
        head, self._head = self._head, b""
        if head:
            self._transport.writelines([head, data])
        elif data.startswith(STATUS_LINE[200]):
            self._head = data
        else:
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
