"""Imports TensorRT, finds the GPU, and turns what TensorRT logs into the reasons for errors."""

import logging
import re
import threading
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ....plugins.adapters.tensorrt import import_tensorrt, register_plugins, take_plugin_error
from ....plugins.adapters.tensorrt_flavours import is_rtx
from ....plugins.adapters.tensorrt_values import TensorRT
from ...errors import BackendError, first_line
from ...format.config import Platform

_INTERNALS = re.compile(r"\w+::\w+: Error Code \d+: | In \S+ at \S+:\d+")

logger = logging.getLogger("serrate.tensorrt")

# (thread, message). TensorRT has one logger for the whole process.
_errors: deque[tuple[int, str]] = deque(maxlen=64)
_errors_lock = threading.Lock()


@cache
def library() -> TensorRT:
    """Full TensorRT or TensorRT-RTX, with the plugins registered."""
    try:
        trt = import_tensorrt(("tensorrt", "tensorrt_rtx"))
        register_plugins(trt)
        if not is_rtx(trt):
            # The parser makes a few standard nodes into NVIDIA's plugins, but registers none.
            trt.init_libnvinfer_plugins(shared_logger(trt), "")
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"cannot load TensorRT: {first_line(error)}") from error
    return trt


def flavour(trt: TensorRT) -> str:
    return "TensorRT-RTX" if is_rtx(trt) else "TensorRT"


@cache
def shared_logger(trt: TensorRT) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                with _errors_lock:
                    _errors.append((threading.get_ident(), message))
            if int(severity) <= int(trt.ILogger.INFO):
                logger.debug("%s", message)

    return Logger()


def complaint() -> str:
    """Why TensorRT's last call on this thread failed. It forgets the errors that it reads."""
    me = threading.get_ident()
    with _errors_lock:
        # TensorRT may log from a thread of its own.
        taken = [entry for entry in _errors if entry[0] == me] or list(_errors)
        for entry in taken:
            _errors.remove(entry)
    reasons = [shortened(message) for _, message in taken[:3]]
    if (error := take_plugin_error()) is not None:
        reasons.insert(0, first_line(error))
    return " | ".join(reasons) or "TensorRT gave no reason"


def shortened(message: str) -> str:
    """One line, without the names of TensorRT's own functions and source files."""
    return _INTERNALS.sub("", " ".join(message.split()))[:400]


def forget_complaints() -> None:
    """Call before a call whose failure will be reported, so that older errors are not blamed."""
    me = threading.get_ident()
    with _errors_lock:
        for entry in [entry for entry in _errors if entry[0] == me]:
            _errors.remove(entry)
    take_plugin_error()


def create(trt: TensorRT, name: str) -> Any:
    """A `Builder` or a `Runtime`."""
    try:
        return getattr(trt, name)(shared_logger(trt))
    except TypeError:
        # pybind11 raises this when the factory returns null.
        raise BackendError(
            f"{flavour(trt)} {trt.__version__} cannot start: {complaint()}; it needs a GPU and a "
            "driver as new as its CUDA version, or use --backend torch"
        ) from None


@dataclass(frozen=True)
class Gpu:
    name: str
    # 90 for compute capability 9.0.
    capability: int
    # The newest CUDA version that the driver supports, as in 13000 for 13.0.
    driver: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability})"


def current_gpu() -> Gpu | None:
    return gpu_at(torch.cuda.current_device()) if torch.cuda.is_available() else None


@cache
def gpu_at(index: int) -> Gpu:
    try:
        from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]
    except ImportError as error:
        raise BackendError(
            f"the TensorRT backend needs cuda-bindings ({first_line(error)}); run "
            "`pip install cuda-bindings`"
        ) from None

    def value(result: tuple[Any, ...]) -> Any:
        if result[0] != driver.CUresult.CUDA_SUCCESS:
            raise BackendError(f"the CUDA driver answers {result[0].name} about GPU {index}")
        return result[-1]

    value(driver.cuInit(0))
    device, attributes = value(driver.cuDeviceGet(index)), driver.CUdevice_attribute
    major, minor = (
        value(driver.cuDeviceGetAttribute(attribute, device))
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = value(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    return Gpu(name, 10 * major + minor, value(driver.cuDriverGetVersion()))


def current_platform() -> Platform:
    trt = library()
    return Platform(flavour(trt), trt.__version__, str(current_gpu() or "no GPU"))
