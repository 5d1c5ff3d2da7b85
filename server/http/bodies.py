"""Reads an HTTP body within a limit, and handles gzip and deflate in both directions."""

import mmap
import re
import zlib
from collections.abc import Iterable, Mapping

from starlette.requests import Request
from starlette.types import Receive, Scope

from ..core.admission import Admission
from ..core.errors import DisconnectedError, EncodingError, RequestError, TooLargeError, quoted
from ..core.memory import FREE_BYTES, Reservation
from ..core.offload import in_turn
from ..core.repository import Repository
from .connection import DISCONNECTED

# zlib's `wbits` argument selects the format.
_WBITS = {"gzip": 31, "deflate": 15}
# By default tritonclient refuses a compressed reply that expands past this.
_MAX_COMPRESSED_REPLY = 32 * 2**20
_INFLATE_BYTES, _BLOCK_BYTES = 2**19, 2**21
_ACCEPTED = re.compile(r"\s*(gzip|deflate)\s*(?:;\s*q=(\d(?:\.\d*)?)\s*)?")


def admitted(repository: Repository, request: Request) -> Admission:
    scope = request.scope
    return Admission(repository, scope[DISCONNECTED], scope["headers"])


def headers_of(scope: Scope) -> dict[str, str]:
    return {key.decode("latin-1"): value.decode("latin-1") for key, value in scope["headers"]}


async def read_body(
    admission: Admission, receive: Receive, headers: Mapping[str, str]
) -> bytes | bytearray:
    """The decompressed body. Reading stops as soon as the body is known to be too long.

    `admission.memory` then holds twice its size, as all that reads a body copies it once.
    """
    given = headers.get("content-encoding", "")
    if (encoding := given.strip().lower()) not in ("", "identity", "gzip", "deflate"):
        raise EncodingError(
            f"Content-Encoding is {quoted(given)} but must be gzip, deflate or absent"
        )
    length, limit = headers.get("content-length", ""), admission.settings.max_body_size
    if length.isdecimal() and float(length) > limit:
        raise _too_large(f"has {length.lstrip('0')} bytes", limit)
    body, size = None, 0
    inflater = _Inflater(encoding, limit) if encoding in _WBITS else None
    while True:
        if (message := await receive())["type"] != "http.request":
            raise DisconnectedError("the client left during its upload")
        chunk = message.get("body", b"")
        if (size := size + len(chunk)) > limit:
            raise _too_large(f"has at least {size} bytes", limit)
        admission.uploaded = not message.get("more_body")
        if admission.uploaded and body is None and inflater is None:
            admission.memory.resize(2 * size)
            return chunk
        body = body or _GrowingBody(admission.memory)
        if inflater is None:
            body.append(chunk)
        else:
            await inflater.extend(body, chunk, admission.uploaded)
        if admission.uploaded:
            return await body.joined()


class _GrowingBody:
    """Full blocks are mapped. Many buffers growing on the heap left it a third larger, for good."""

    def __init__(self, memory: Reservation) -> None:
        self._memory, self.size = memory, 0
        self._blocks: list[mmap.mmap] = []
        self._last = bytearray()

    def append(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._memory.resize(2 * self.size)
        self._last += chunk
        if len(self._last) >= _BLOCK_BYTES:
            self._blocks.append(mmap.mmap(-1, len(self._last), access=mmap.ACCESS_COPY))
            self._blocks[-1].write(self._last)
            self._last = bytearray()

    async def joined(self) -> bytes | bytearray:
        return await in_turn(self._join) if self._blocks else self._last

    def _join(self) -> bytes:
        whole = b"".join([*self._blocks, self._last])
        self._blocks.clear()
        return whole


class _Inflater:
    """A short body can expand a thousandfold, so it is counted step by step as it does."""

    def __init__(self, encoding: str, limit: int) -> None:
        self._encoding, self._limit = encoding, limit
        self._stream = zlib.decompressobj(_WBITS[encoding])

    async def extend(self, body: _GrowingBody, packed: bytes, is_last: bool) -> None:
        stream = self._stream
        # A small body need not wait for its turn.
        filled = self._step(body, packed, FREE_BYTES)
        while filled and not stream.eof:
            filled = await in_turn(self._step, body, stream.unconsumed_tail, _INFLATE_BYTES)
        if stream.unused_data or (is_last and not stream.eof):
            raise RequestError(f"the body must be exactly one complete {self._encoding} stream")

    def _step(self, body: _GrowingBody, packed: bytes, most: int) -> bool:
        """Returns whether there may be more."""
        try:
            plain = self._stream.decompress(packed, most)
        except zlib.error as error:
            raise RequestError(f"the body is not valid {self._encoding} data ({error})") from None
        if (size := body.size + len(plain)) > self._limit:
            raise _too_large(f"expands to at least {size} bytes", self._limit)
        body.append(plain)
        return len(plain) == most


def reply_encoding(accept_encoding: str, size: int) -> str | None:
    """The encoding that the client prefers, among those that the server supports."""
    if not accept_encoding or size > _MAX_COMPRESSED_REPLY:
        return None
    offers = filter(None, map(_ACCEPTED.fullmatch, accept_encoding.lower().split(",")))
    weights = {offer[1]: float(offer[2] or 1) for offer in offers}
    return max((name for name in weights if weights[name]), key=weights.__getitem__, default=None)


def compress(chunks: Iterable[bytes | memoryview], encoding: str) -> list[bytes | memoryview]:
    # Level 1 is the fastest, which matters as many HTTP libraries ask for compression by default.
    stream = zlib.compressobj(1, wbits=_WBITS[encoding])
    return [*map(stream.compress, chunks), stream.flush()]


def _too_large(what: str, limit: int) -> TooLargeError:
    return TooLargeError(
        f"the body {what} but the limit is {limit}; send less in one request, "
        "or start the server with a larger --max-body-size"
    )
