"""Converts one tensor between NumPy and raw bytes, and refuses values that do not fit it."""

import math
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from .errors import RequestError, quoted
from .metadata import DATATYPES

DTYPES: dict[str, np.dtype] = {
    datatype: np.dtype(ml_dtypes.bfloat16 if datatype == "BF16" else name)
    for name, datatype in DATATYPES.items()
}


def array_from_bytes(name: str, datatype: str, shape: list[int], data: memoryview) -> np.ndarray:
    dtype = DTYPES[datatype]
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        raise RequestError(
            f"input {name!r} has {len(data)} bytes but shape {quoted(shape)} of {datatype} "
            f"needs {needed}"
        )
    # The copy is aligned and writable, which kernels need, and does not keep the body alive.
    copy = bytearray(data)
    if datatype == "BOOL" and (byte := np.frombuffer(copy, np.uint8).max(initial=0)) > 1:
        raise RequestError(f"input {name!r} holds the byte {byte} but a BOOL is 0 or 1")
    if not needed:
        return reshaped(name, np.empty(0, dtype), shape)
    return np.ndarray(shape, dtype, copy)


def bytes_from_array(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def check_count(name: str, shape: list[int], count: int) -> None:
    if count != math.prod(shape):
        raise RequestError(
            f"input {name!r} has {count} values but shape {quoted(shape)} needs {math.prod(shape)}"
        )


def refuse_integers(name: str, datatype: str, values: list[Any]) -> NoReturn:
    """Names the first value that is not an integer within the type's range."""
    span = np.iinfo(DTYPES[datatype])
    low, high = span.min, span.max
    wrong = next(v for v in values if type(v) is not int or not low <= v <= high)
    refuse_value(name, datatype, wrong, f"integers from {low} to {high}")


def refuse_value(name: str, datatype: str, value: object, allowed: str) -> NoReturn:
    raise RequestError(f"input {name!r} holds {quoted(value)} but {datatype} takes {allowed}")


def reshaped(name: str, array: np.ndarray, shape: list[int]) -> np.ndarray:
    try:
        return array.reshape(shape)
    except ValueError:
        # With one size of 0 the count of values matches, whatever the other sizes are.
        raise RequestError(f"input {name!r} has the impossible shape {quoted(shape)}") from None
