"""Reads the example inputs that a user gives."""

from collections.abc import Mapping
from os import PathLike
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..errors import BuildError


def load_samples(samples: str | PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(samples, Mapping):
        try:
            with np.load(samples, allow_pickle=False) as file:
                samples = dict(file)
        except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
            raise BuildError(
                f"cannot read the samples {str(samples)!r} ({error}); write them with "
                "numpy.savez(path, input_name=array)"
            ) from None
    return dict(samples)
