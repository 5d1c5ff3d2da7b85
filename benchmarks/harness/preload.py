"""Imports what the jobs use, once, before they are forked. Nothing here may start CUDA."""

import gc
import os
from importlib import import_module
from unittest import mock

import torch

_MODULES = (
    "transformers.models.t5.modeling_t5",
    "transformers.models.mpnet.modeling_mpnet",
    "transformers.models.bert.modeling_bert",
    "transformers.models.modernbert.modeling_modernbert",
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.deberta_v2.modeling_deberta_v2",
    "torch._inductor.compile_fx",
    "torch.onnx",
    "triton.testing",
    "serrate.engine_builder.build",
    "serrate.engine_builder.load",
)


def has_gpu() -> bool:
    # Unlike is_available(), this asks NVML and leaves CUDA alone.
    return torch.cuda.device_count() > 0


def preload() -> None:
    # Some imports call is_available().
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for name in _MODULES:
            import_module(name)
    # A collection in a job would copy every page that holds one of these objects.
    gc.freeze()
