"""Which TensorRT and GPU this is, and whether they work together."""

from functools import cache

import torch

from ...errors import BackendError
from ...format.config import Platform
from .builder import Settings, probe_plan
from .library import (
    complaint,
    create,
    current_gpu,
    flavour,
    forget_complaints,
    gpu_at,
    is_rtx,
    library,
)

NO_GPU = "no GPU"


def current_platform() -> Platform:
    trt = library()
    return Platform(flavour(trt), trt.__version__, str(current_gpu() or NO_GPU))


def require_usable() -> None:
    """Raise `BackendError` unless this TensorRT can run plans on the current GPU."""
    trt = library()
    if not torch.cuda.is_available():
        raise BackendError(
            f"{flavour(trt)} needs a CUDA GPU to run, and PyTorch finds none; use a machine that "
            "has one, or --backend onnxruntime"
        )
    _probe(torch.cuda.current_device())


@cache
def _probe(index: int) -> None:
    """TensorRT-RTX 1.4 runs on GPUs that it does not list and 1.7 does not, so try a plan."""
    trt, gpu = library(), gpu_at(index)
    runtime = create(trt, "Runtime")
    if not is_rtx(trt):
        return
    forget_complaints()
    try:
        engine = runtime.deserialize_cuda_engine(probe_plan(Settings(trt, gpu)))
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        reason = None if engine and engine.create_execution_context(strategy) else complaint()
    except BackendError as error:
        reason = str(error)
    if reason:
        raise BackendError(
            f"{flavour(trt)} {trt.__version__} does not run on {gpu} with a driver for CUDA "
            f"{gpu.driver // 1000}.{gpu.driver % 1000 // 10}: {reason}; run "
            "pip install '.[tensorrt]' in Serrate's folder, or use --backend torch"
        )
