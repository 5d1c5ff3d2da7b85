"""Reads the example inputs that a user gives."""

from collections.abc import Container, Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch

from ..errors import BuildError, first_line
from ..format.dtypes import is_float
from ..graph.conversions import array_from_tensor


def load_samples(
    samples: str | PathLike[str] | Mapping[str, Any], wanted: Container[str] | None = None
) -> dict[str, Any]:
    """Keys that are not `wanted` are not read. If none is, all are, so an error can name them."""
    if isinstance(samples, Mapping):
        return _chosen(samples, wanted)
    try:
        with np.load(samples, allow_pickle=False) as file:
            return _chosen(file, wanted)
    except Exception as error:
        # NumPy passes on whatever zipfile, zlib and its parser of headers raise.
        raise BuildError(
            f"cannot read the samples {str(samples)!r} ({first_line(error)}); write them with "
            "numpy.savez(path, input_name=array)"
        ) from None


def _chosen(samples: Mapping[str, Any], wanted: Container[str] | None) -> dict[str, Any]:
    keys = [key for key in samples if wanted is None or key in wanted]
    return {key: samples[key] for key in keys or samples}


def sample_as(name: str, sample: Any, dtype: np.dtype) -> np.ndarray:
    """The sample in its input's type, if that only rounds floats."""
    values = array_from_tensor(sample.detach()) if torch.is_tensor(sample) else np.asarray(sample)
    if values.dtype == dtype or not (values.dtype.kind in "biuf" or is_float(values.dtype)):
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    lost = np.isfinite(cast) != np.isfinite(values) if is_float(dtype) else cast != values
    if lost.any():
        raise BuildError(
            f"the sample {name!r} holds {values[lost].flat[0]} but the input is {dtype}, which "
            "cannot; correct the sample"
        )
    return cast
