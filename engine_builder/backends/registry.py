"""The backends by name, and which of them `--backend auto` tries."""

import logging
from importlib.util import find_spec

import torch

from ..errors import BackendError
from .base import Backend
from .onnxruntime import ONNXRUNTIME
from .pytorch.backend import TORCH
from .tensorrt.backend import TENSORRT

BACKENDS = {backend.name: backend for backend in (TENSORRT, TORCH, ONNXRUNTIME)}

logger = logging.getLogger("serrate")


def backends_to_try(asked: str) -> list[Backend]:
    """A build takes the first of these that compiles and passes the check."""
    if asked != "auto":
        BACKENDS[asked].require_available()
        return [BACKENDS[asked]]
    if not torch.cuda.is_available():
        return [ONNXRUNTIME]
    if not any(map(find_spec, ("tensorrt", "tensorrt_rtx"))):
        return [TORCH]
    try:
        TENSORRT.require_available()
    except BackendError as error:
        logger.warning("TensorRT cannot be used, so the torch backend is: %s", error)
        return [TORCH]
    return [TENSORRT, TORCH]
