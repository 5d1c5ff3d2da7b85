"""Builds engines from ONNX files, and runs them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BackendError, BuildError, CheckError, EngineError, InputError, SerrateError

if TYPE_CHECKING:
    from .batching.sampling_params import SamplingParams
    from .build import build_engine
    from .load import load_engine
    from .runtime.engine import Engine

__all__ = [
    "BackendError",
    "BuildError",
    "CheckError",
    "Engine",
    "EngineError",
    "InputError",
    "SamplingParams",
    "SerrateError",
    "build_engine",
    "load_engine",
]

# Imported on first use, so that `--help` does not wait for PyTorch.
_HOMES = {
    "build_engine": ".build",
    "load_engine": ".load",
    "Engine": ".runtime.engine",
    "SamplingParams": ".batching.sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
