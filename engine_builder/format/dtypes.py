"""The element types of an engine, as NumPy has them."""

from typing import Any

import ml_dtypes
import numpy as np

FP32, FP16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
INT32, INT64, BOOL = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.bool_)
PRECISIONS = {"fp32": FP32, "fp16": FP16, "bf16": BF16}
NARROW = (FP16, BF16)
FLOATS = (FP32, *NARROW)
# PyTorch stores and converts these, but has few kernels for them.
_WIDE_UNSIGNED = (np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64))


def is_float(dtype: Any) -> bool:
    return dtype is not None and (dtype in FLOATS or dtype == np.float64)


def is_wide_unsigned(dtype: Any) -> bool:
    return dtype is not None and dtype in _WIDE_UNSIGNED
