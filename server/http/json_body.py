"""Parses a request's JSON within the memory budget.

Parsed JSON can take 30 times its text's size, and the parser holds the GIL until it is done. So a
large text is measured first, in short steps, and parsed only if that will be quick and will fit.
"""

from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

import orjson

from ..core.errors import RequestError, TooLargeError, quoted
from ..core.memory import FREE_BYTES, Reservation
from ..core.offload import in_turn

Text = bytes | bytearray

# A text up to this size is parsed at once.
SMALL_JSON_BYTES = FREE_BYTES
# The slowest form of this much text, a list for each value, takes a few milliseconds to read.
STEP_BYTES = 128 * 1024
# The most that a text may hold outside tensors, and what each takes in the parser and in Python.
_MAX_OBJECTS, _OBJECT_BYTES = 2**16, 256
_MAX_VALUES, _VALUE_BYTES = 2**21, 64
# This is the parser's own limit.
_MAX_DEPTH = 1024
# Floats hold every whole number below this. Past it, the text may have meant a neighbour.
_EXACT_FLOATS = 2**53


def parse_json(text: Text, advice: str = "") -> Any:
    try:
        return orjson.loads(memoryview(text)[3:] if text[:3] == BOM_UTF8 else text)
    except orjson.JSONDecodeError as error:
        # A large text has had its tensors taken out, so a position in it would mislead.
        place = f", in line {error.lineno}" if len(text) <= SMALL_JSON_BYTES else ""
        reason = syntax_fault(error) + place
    raise RequestError(f"the body is not valid JSON ({reason}){advice}")


def syntax_fault(error: orjson.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 20]
    # Python's own json module writes these.
    if rest.lstrip("-").startswith(("NaN", "Infinity")):
        return 'NaN and Infinity must be strings, as in "NaN"'
    return f"{error.msg} at {quoted(rest)}" if rest else error.msg


async def read_json(text: Text, memory: Reservation, parse: Callable[[Text], Any]) -> Any:
    """The result of `parse`, for which `memory` stays reserved."""
    if len(text) <= SMALL_JSON_BYTES:
        return parse(text)
    census = _Census()
    for start in range(0, len(text), STEP_BYTES):
        await in_turn(census.add, text[start : start + STEP_BYTES])
    # The parser copies the text, and a string may be copied again as it is widened.
    memory.add(census.parsed_bytes + 2 * len(text))
    document = await in_turn(parse, text)
    memory.add(-2 * len(text))
    return document


def json_object(text: Text) -> dict[str, Any]:
    if not isinstance(document := parse_json(text), dict):
        raise RequestError(f"the body is {quoted(bytes(text[:200]))} but must be a JSON object")
    return document


def as_integer(value: Any) -> Any:
    """Makes 1 of 1.0, which JSON does not tell apart. Any other value stays as it is."""
    is_whole = type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS
    return int(value) if is_whole else value


class _Census:
    """Counts what a text holds, given its pieces in order. The text need not be valid."""

    def __init__(self) -> None:
        self._objects = self._values = self._depth = self._string_bytes = 0
        self._in_string = self._in_escape = self._is_wide = False

    @property
    def parsed_bytes(self) -> int:
        # One emoji makes Python store every character of its string in 4 bytes.
        strings = self._string_bytes * (4 if self._is_wide else 1)
        return strings + self._objects * _OBJECT_BYTES + self._values * _VALUE_BYTES

    def add(self, piece: Text) -> None:
        plain = (b"\\" * self._in_escape + piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._in_escape = plain.endswith(b"\\")
        self._is_wide = self._is_wide or not plain.isascii() or b"\\u" in plain
        parts = plain.split(b'"')
        outside, quotes = b"".join(parts[self._in_string :: 2]), len(parts) - 1
        opened = outside.count(b"[") + outside.count(b"{")
        self._depth += opened - outside.count(b"]") - outside.count(b"}")
        self._objects += opened + (quotes + self._in_string) // 2
        self._values += outside.count(b",")
        self._string_bytes += len(piece) - len(outside)
        self._in_string ^= quotes % 2 == 1
        if self._depth > _MAX_DEPTH:
            raise RequestError(
                f"the body is not valid JSON (it is nested past {_MAX_DEPTH} levels)"
            )
        if self._objects > _MAX_OBJECTS:
            raise _too_many(_MAX_OBJECTS, "strings, lists and objects")
        if self._values > _MAX_VALUES:
            raise _too_many(_MAX_VALUES, "values")


def _too_many(limit: int, what: str) -> TooLargeError:
    return TooLargeError(
        f"the body's JSON has more than {limit} {what} that are not a tensor's data, which is the "
        "limit; send less in one request"
    )
