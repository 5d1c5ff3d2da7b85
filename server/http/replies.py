"""Encodes and sends a large reply in short steps. It counts against the budget until it is read."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.memory import FREE_BYTES, Reservation
from ..core.offload import in_turn
from .connection import DISCONNECTED, START_REPLY_TIMER

Chunk = bytes | memoryview
Headers = list[tuple[bytes, bytes]]

# This many values take a few milliseconds to write.
STEP_VALUES = 32 * 1024
# A small object takes as long as this many numbers.
OBJECT_VALUES = 16
# It stands in a document for a list that is written later. No JSON holds a zero byte.
LONG_LIST = orjson.Fragment(b"[\0]")
WRITE_BYTES = 2**20
JSON_HEADERS: Headers = [(b"content-type", b"application/json")]


def json_bytes(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def json_reply(document: Any) -> Response:
    return SmallReply(json_bytes(document), JSON_HEADERS)


async def list_reply(
    entries: Callable[[slice], Any],
    count: int,
    entry_values: int,
    memory: Reservation,
    document: Callable[[Any], Any] = lambda listed: listed,
) -> Response:
    """`document` puts the reply around a list, of which `entries` gives any part."""
    if count * entry_values <= STEP_VALUES:
        chunks = [body := json_bytes(document(entries(slice(0, count))))]
        if len(body) <= FREE_BYTES:
            return SmallReply(body, JSON_HEADERS)
    else:
        step = max(STEP_VALUES // entry_values, 1)
        groups = (entries(slice(start, start + step)) for start in range(0, count, step))
        chunks = await encode_json(document(LONG_LIST), [groups], memory)
    return LargeReply([*chunks], JSON_HEADERS, memory)


async def lists_reply(
    entries: Callable[[int, slice], Any],
    counts: Sequence[int],
    entry_values: int,
    memory: Reservation,
    alone: bool = False,
) -> Response:
    """A list of lists, or with `alone` the only one. `entries` gives any part of any of them."""
    if alone:
        return await list_reply(partial(entries, 0), counts[0], entry_values, memory)
    step = max(STEP_VALUES // entry_values, 1)
    if (longest := max(counts)) <= step:

        def whole_lists(part: slice) -> list[Any]:
            return [entries(index, slice(0, step)) for index in range(len(counts))[part]]

        return await list_reply(whole_lists, len(counts), max(longest, 1) * entry_values, memory)

    def parts(index: int, count: int) -> Iterator[Any]:
        return (entries(index, slice(start, start + step)) for start in range(0, count, step))

    lists = [parts(*each) for each in enumerate(counts)]
    chunks = await encode_json([LONG_LIST] * len(lists), lists, memory)
    return LargeReply(chunks, JSON_HEADERS, memory)


async def encode_json(
    document: Any, lists: Sequence[Iterable[Any]], memory: Reservation
) -> list[Chunk]:
    """`lists` has an entry for each `LONG_LIST`, which gives that list's items a few at a time."""
    chunks, size, steps = [], 0, _json_chunks(document, lists)
    while chunk := await in_turn(lambda: next(steps, b"")):
        chunks.append(chunk)
        memory.check_reply(size := size + len(chunk))
        memory.add(len(chunk))
    return chunks


def _json_chunks(document: Any, lists: Sequence[Iterable[Any]]) -> Iterator[bytes]:
    *openings, ending = json_bytes(document).split(b"\0")
    for opening, groups in zip(openings, lists, strict=True):
        yield opening
        for index, items in enumerate(groups):
            yield b"".join([b"," if index else b"", memoryview(json_bytes(items))[1:-1]])
    yield ending


class SmallReply(Response):
    """It takes its headers as they are sent, which `Response` would first have to make."""

    def __init__(self, body: bytes, headers: Headers) -> None:
        self.status_code, self.background, self.body = 200, None, body
        self.raw_headers = [*headers, (b"content-length", b"%d" % len(body))]


class LargeReply(Response):
    """It keeps its part of the request's reservation, so whoever makes one must send it."""

    def __init__(self, chunks: list[Chunk], headers: Headers, memory: Reservation) -> None:
        size = sum(map(len, chunks))
        self.status_code, self.background = 200, None
        self.raw_headers = [*headers, (b"content-length", b"%d" % size)]
        self._chunks, self._memory = chunks, memory.hand_over(size)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        timer, chunks = None, self._chunks
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if len(chunks) == 1 and len(chunks[0]) <= WRITE_BYTES:
                await send({"type": "http.response.body", "body": chunks[0], "more_body": True})
            else:
                # Under Ray the proxy holds the connection, and takes a reply as it is written.
                timer = scope[START_REPLY_TIMER]() if START_REPLY_TIMER in scope else None
                await _send_in_parts(chunks, scope, send)
            # Like each write, this waits until the client has taken the one before.
            await send({"type": "http.response.body"})
        finally:
            self._chunks = []
            self._memory.close()
            if timer is not None:
                timer.cancel()


async def _send_in_parts(chunks: list[Chunk], scope: Scope, send: Send) -> None:
    """Each part is a copy, so that a connection's buffer never keeps a whole tensor alive."""
    pending, size, left = [], 0, sum(map(len, chunks))
    for chunk in chunks:
        for start in range(0, len(chunk), WRITE_BYTES):
            pending.append(memoryview(chunk)[start : start + WRITE_BYTES])
            if (size := size + len(pending[-1])) < min(left, WRITE_BYTES):
                continue
            await send({"type": "http.response.body", "body": b"".join(pending), "more_body": True})
            pending, size, left = [], 0, left - size
            if left:
                await asyncio.sleep(0)
            if scope[DISCONNECTED].done():
                return
