"""Reads an HTTP body within a limit, and handles gzip and deflate in both directions."""

import asyncio
import re
import zlib
from collections.abc import Mapping
from typing import Any

import orjson
from starlette.types import Receive

from ..core.admission import Admission
from ..core.errors import DisconnectedError, EncodingError, RequestError, TooLargeError, quoted

# zlib's `wbits` argument selects the format.
_WBITS = {"gzip": 31, "deflate": 15}
# By default tritonclient refuses a compressed reply that expands past this.
_MAX_COMPRESSED_REPLY = 32 * 2**20
_ACCEPTED = re.compile(r"\s*(gzip|deflate)\s*(?:;\s*q=(\d(?:\.\d*)?)\s*)?")


async def read_body(admission: Admission, receive: Receive, headers: Mapping[str, str]) -> bytes:
    """The decompressed body. Reading stops as soon as the body is known to be too long."""
    given = headers.get("content-encoding", "")
    if (encoding := given.strip().lower()) not in ("", "identity", "gzip", "deflate"):
        raise EncodingError(
            f"Content-Encoding is {quoted(given)} but must be gzip, deflate or absent"
        )
    length, limit = headers.get("content-length", ""), admission.settings.max_body_size
    if length.isdecimal() and float(length) > limit:
        raise _too_large(f"has {length.lstrip('0')} bytes", limit)
    chunks, size = [], 0
    while not admission.uploaded:
        if (message := await receive())["type"] != "http.request":
            raise DisconnectedError("the client left during its upload")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > limit:
            raise _too_large(f"has at least {size} bytes", limit)
        admission.memory.grow_to(size)
        admission.uploaded = not message.get("more_body")
    body = b"".join(chunks)
    if encoding in _WBITS:
        del chunks
        # A short body can expand a thousandfold, so its length says little about the work.
        body = await asyncio.to_thread(_decompress, body, encoding, limit)
        admission.memory.grow_to(len(body))
    return body


def json_object(body: bytes) -> dict[str, Any]:
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"the body is {quoted(body[:200])} but must be a JSON object")
    return document


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    stream = zlib.decompressobj(_WBITS[encoding])
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise RequestError(f"the body is not valid {encoding} data ({error})") from None
    if len(plain) > limit:
        raise _too_large(f"expands to at least {len(plain)} bytes", limit)
    if not stream.eof or stream.unused_data:
        raise RequestError(f"the body must be exactly one complete {encoding} stream")
    return plain


def reply_encoding(accept_encoding: str, size: int) -> str | None:
    """The encoding that the client prefers, among those that the server supports."""
    if not accept_encoding or size > _MAX_COMPRESSED_REPLY:
        return None
    offers = filter(None, map(_ACCEPTED.fullmatch, accept_encoding.lower().split(",")))
    weights = {offer[1]: float(offer[2] or 1) for offer in offers}
    return max((name for name in weights if weights[name]), key=weights.__getitem__, default=None)


def compress(body: bytes, encoding: str) -> bytes:
    # Level 1 is the fastest, which matters as many HTTP libraries ask for compression by default.
    return zlib.compress(body, 1, _WBITS[encoding])


def _too_large(what: str, limit: int) -> TooLargeError:
    return TooLargeError(
        f"the body {what} but the limit is {limit}; send less in one request, "
        "or start the server with a larger --max-body-size"
    )
