"""Converts one tensor's values between NumPy and the protocol's JSON."""

from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np

from ..core.errors import RequestError, quoted
from ..core.tensors import DTYPES, check_count, refuse_integers, refuse_value, reshaped
from .json_body import as_integer

# JSON has no such numbers. These are Protocol Buffers' spellings, and `float` reads them.
_NON_FINITE = ("NaN", "Infinity", "-Infinity")


def array_from_json(name: str, datatype: str, shape: list[int], data: object) -> np.ndarray:
    """Reads a flat or nested list. Floats are rounded to the type; no other value changes."""
    return reshaped(name, array_from_values(name, datatype, _flattened(name, shape, data)), shape)


def array_from_values(name: str, datatype: str, values: list[Any]) -> np.ndarray:
    kind = DTYPES[datatype].kind
    read = _booleans if kind == "b" else _integers if kind in "iu" else _floats
    return read(name, datatype, values)


def json_from_array(array: np.ndarray) -> np.ndarray | list[Any]:
    """The flat values, ready for orjson."""
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.dtype.kind in "biu":
        return flat
    if flat.itemsize < 4:
        flat = flat.astype(np.float32)
    at = np.flatnonzero(~np.isfinite(flat))
    if not at.size:
        return flat
    # orjson would write null for NaN and infinity.
    values = flat.astype(object)
    values[at] = np.select([np.isnan(flat[at]), flat[at] > 0], _NON_FINITE[:2], _NON_FINITE[2])
    return values.tolist()


def _flattened(name: str, shape: list[int], data: object) -> list[Any]:
    if not isinstance(data, list):
        raise RequestError(f"input {name!r} has the data {quoted(data)} but needs a list")
    if len(shape) > 1 and data and isinstance(data[0], list):
        rows = [data]
        for axis, size in enumerate(shape):
            if any(type(row) is not list or len(row) != size for row in rows):
                raise wrong_nesting(name, shape, axis)
            rows = list(chain.from_iterable(rows))
        return rows
    check_count(name, shape, len(data))
    return data


def wrong_nesting(name: str, shape: list[int], axis: int) -> RequestError:
    return RequestError(
        f"input {name!r} has nested data that does not follow its shape {quoted(shape)}: "
        f"every list along axis {axis} needs {shape[axis]} items"
    )


def _booleans(name: str, datatype: str, values: list[Any]) -> np.ndarray:
    if not set(map(type, values)) <= {bool}:
        refuse_value(
            name, datatype, next(v for v in values if type(v) is not bool), "true or false"
        )
    return np.array(values, np.bool_)


def _integers(name: str, datatype: str, values: list[Any]) -> np.ndarray:
    # NumPy would quietly convert 1.5, true and "1", but does refuse an integer out of range.
    if float in (types := set(map(type, values))):
        values = list(map(as_integer, values))
        types = set(map(type, values))
    if types <= {int}:
        try:
            return np.array(values, DTYPES[datatype])
        except OverflowError:
            pass
    refuse_integers(name, datatype, values)


def _floats(name: str, datatype: str, values: list[Any]) -> np.ndarray:
    if not set(map(type, values)) <= {float, int}:
        for value in values:
            if type(value) not in (float, int) and value not in _NON_FINITE:
                refuse_value(name, datatype, value, 'numbers, "NaN", "Infinity" and "-Infinity"')
        values = list(map(float, values))
    wide = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        array = wide.astype(DTYPES[datatype])
    overflowed = np.isinf(array) & np.isfinite(wide)
    if overflowed.any():
        largest = float(ml_dtypes.finfo(array.dtype).max)
        refuse_value(name, datatype, values[overflowed.argmax()], f"magnitudes up to {largest:g}")
    return array
