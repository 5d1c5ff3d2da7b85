"""A load generator on plain sockets, for hosts without wrk. It costs far less than the server."""

import selectors
import socket
import time
from contextlib import ExitStack

import httptools

_TIMEOUT_SECONDS = 30


class _Connection:
    def __init__(self, stream: socket.socket) -> None:
        self.stream, self.parser, self.answered = stream, httptools.HttpResponseParser(self), False

    def on_message_complete(self) -> None:
        self.answered = True

    def read_reply(self) -> bool:
        """Reads what has arrived, and returns whether that completed a reply."""
        self.answered = False
        if not (data := self.stream.recv(65536)):
            raise ConnectionError("the server closed a connection before its reply")
        self.parser.feed_data(data)
        if self.answered and (status := self.parser.get_status_code()) != 200:
            raise RuntimeError(f"the server answered {status}")
        return self.answered


def _send_until(selector: selectors.BaseSelector, request: bytes, end: float) -> int:
    """Each connection sends again as soon as it has its reply. Returns the number of replies."""
    for key in selector.get_map().values():
        key.data.stream.sendall(request)
    waiting, replies = len(selector.get_map()), 0
    while waiting:
        if not (events := selector.select(_TIMEOUT_SECONDS)):
            raise TimeoutError(f"the server sent nothing for {_TIMEOUT_SECONDS} s")
        for key, _ in events:
            if key.data.read_reply():
                replies += 1
                if time.perf_counter() < end:
                    key.data.stream.sendall(request)
                else:
                    waiting -= 1
    return replies


def seconds_per_request(port: int, request: bytes, connections: int, seconds: float) -> float:
    with selectors.DefaultSelector() as selector, ExitStack() as stack:
        for _ in range(connections):
            stream = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(stream, selectors.EVENT_READ, _Connection(stream))
        # One request on each connection keeps the cost of accepting it out of the time.
        _send_until(selector, request, 0)
        start = time.perf_counter()
        replies = _send_until(selector, request, start + seconds)
        return (time.perf_counter() - start) / replies
