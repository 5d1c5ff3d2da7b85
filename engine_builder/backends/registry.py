"""The backends by name, and which of them `--backend auto` tries."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch

from .base import Backend
from .machine import require_kernels
from .onnxruntime import ONNXRUNTIME
from .pytorch.backend import TORCH
from .tensorrt.backend import TENSORRT

BACKENDS = {backend.name: backend for backend in (TENSORRT, TORCH, ONNXRUNTIME)}


def backends_to_try(asked: str) -> Sequence[Backend]:
    """A build keeps the faster of these. Raises `BackendError` if this machine cannot build."""
    if asked != "auto":
        backends = [BACKENDS[asked]]
    elif torch.cuda.is_available():
        backends = [TENSORRT] * any(map(find_spec, ("tensorrt", "tensorrt_rtx"))) + [TORCH]
    else:
        backends = [ONNXRUNTIME]
    if backends[-1].generates_kernels and torch.cuda.is_available():
        require_kernels(torch.device("cuda"))
    backends[-1].require_available()
    return backends
