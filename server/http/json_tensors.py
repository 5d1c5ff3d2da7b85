"""Reads the tensors of a large JSON request piece by piece, straight into their arrays.

Each long `data` list is cut out of the text, so that the rest can be parsed first. The list's
shape then says how many values it must have, and which brackets are open at any of its commas.
"""

import math
import re
import secrets
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import orjson

from ..core.errors import RequestError, quoted
from ..core.memory import Reservation
from ..core.offload import in_turn
from ..core.tensors import DTYPES, check_count
from .json_body import STEP_BYTES, Text, syntax_fault
from .tensors import array_from_values, wrong_nesting

# Inside a string these quotes would be escaped, so in valid JSON a match is a real key.
_KEY, _LIST_OPENS = b'"data"', re.compile(rb"\s{0,4096}:\s{0,4096}\[")
_MIN_CUT_BYTES = 1024
# This leaves room for parameters that are also named "data".
_SPARE_KEYS = 64


@dataclass(frozen=True)
class ListText:
    """The place of a list in a body, with its brackets."""

    body: Text
    start: int
    end: int


def cut_lists(body: Text, end: int, inputs: int) -> tuple[bytes, dict[str, ListText]]:
    """The JSON before `end` with a unique string for each long `data` list, and those lists."""
    view, parts, lists = memoryview(body), [], {}
    copied = searched = 0
    for _ in range(inputs + _SPARE_KEYS):
        if (key := body.find(_KEY, searched, end)) < 0:
            break
        searched = key + len(_KEY)
        if not (opens := _LIST_OPENS.match(body, searched, end)):
            continue
        # A tensor's list ends before the next key's colon, or else before its object's brace.
        start, stop = opens.end() - 1, end
        for mark in b":}{":
            stop = found if (found := body.find(mark, start, stop)) >= 0 else stop
        holds_objects = body[stop : stop + 1] == b"{"
        searched = stop = max(body.rfind(b"]", start, stop) + 1, start)
        if (
            stop - start >= _MIN_CUT_BYTES
            and not holds_objects
            and body.find(b",", start, stop) > 0
        ):
            name = secrets.token_hex(16)
            lists[name] = ListText(body, start, stop)
            parts += view[copied:start], orjson.dumps(name)
            copied = stop
    return b"".join([*parts, view[copied:end]]), lists


async def read_list(
    name: str, datatype: str, shape: list[int], text: ListText, memory: Reservation
) -> np.ndarray:
    """The same array, or the same kind of refusal, as `array_from_json` gives."""
    body, start, count = text.body, text.start, 1
    for at in range(start, text.end, 16 * STEP_BYTES):
        count += await in_turn(_commas, memoryview(body)[at : text.end][: 16 * STEP_BYTES])
    check_count(name, shape, count)
    memory.add(count * DTYPES[datatype].itemsize)
    array, done = np.empty(count, DTYPES[datatype]), 0
    is_nested = body[start + 1 : body.find(b",", start)].lstrip().startswith(b"[")
    axes = shape if is_nested and len(shape) > 1 else [count]

    def read(start: int, stop: int, first: int) -> int:
        values = _values(name, axes, body[start:stop], first)
        array[first : first + len(values)] = array_from_values(name, datatype, values)
        return first + len(values)

    while start < text.end:
        stop = body.find(b",", start + STEP_BYTES, text.end)
        stop = text.end if stop < 0 else stop
        done, start = await in_turn(read, start, stop, done), stop + 1
    return array.reshape(shape)


def _values(name: str, axes: list[int], piece: Text, first: int) -> list[Any]:
    """The values of a piece between two commas, which begins with the value at index `first`."""
    if len(piece) > 2 * STEP_BYTES and len(piece.translate(None, b" \t\r\n")) > 2 * STEP_BYTES:
        raise RequestError(
            f"input {name!r} has more than {STEP_BYTES} bytes between two commas of its data, "
            "but must have one value there"
        )
    end = first + _commas(piece) + 1
    closed = b"".join([b"[" * _open_lists(axes, first), piece, b"]" * _open_lists(axes, end)])
    try:
        rows = [orjson.loads(closed)]
    except orjson.JSONDecodeError as error:
        raise RequestError(
            f"input {name!r} has data that is not valid JSON, or is not nested as {quoted(axes)}, "
            f"among its values {first} to {end - 1} ({syntax_fault(error)})"
        ) from None
    for axis, size in enumerate(axes):
        stride = math.prod(axes[axis + 1 :])
        # Only the first and the last list along an axis can reach outside the piece.
        lengths = [size] * len(rows)
        lengths[0] -= first // stride % size
        lengths[-1] -= size - 1 - (end - 1) // stride % size
        if set(map(type, rows)) != {list} or list(map(len, rows)) != lengths:
            raise wrong_nesting(name, axes, axis)
        rows = rows[0] if len(rows) == 1 else list(chain.from_iterable(rows))
    if len(rows) != end - first:
        raise wrong_nesting(name, axes, 0)
    return rows


def _commas(text: Text | memoryview) -> int:
    # This is several times as fast as `bytes.count`.
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(",")))


def _open_lists(axes: list[int], index: int) -> int:
    """How many lists are open at the comma before the value at this index."""
    return sum([index % math.prod(axes[axis:]) != 0 for axis in range(len(axes))])
