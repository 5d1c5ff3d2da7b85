"""What the GPU kernels need of a machine."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from ...plugins.compat import triton_architecture
from ..errors import BackendError, first_line

_OLDEST, _OLDEST_WITH_FP8 = (8, 0), (8, 9)
_CPU = "or use the CPU: build with --backend onnxruntime, or load with the device cpu"


def require_kernels(device: torch.device) -> None:
    """Raises `BackendError` unless Triton can compile for this GPU, and use its tensor cores."""
    if (found := torch.cuda.get_device_capability(device)) < _OLDEST:
        raise BackendError(
            f"the GPU is a {torch.cuda.get_device_name(device)}, of compute capability "
            f"{found[0]}.{found[1]}, but the kernels need {_OLDEST[0]}.{_OLDEST[1]} (Ampere) or "
            f"later; use a newer GPU, {_CPU}"
        )
    try:
        # Triton builds its C helper now, unless its cache holds one.
        triton_architecture()
    except Exception as error:
        raise BackendError(f"Triton cannot start: {_what_is_missing(error)}, {_CPU}") from error


def require_fp8(device: torch.device) -> None:
    if (found := torch.cuda.get_device_capability(device)) < _OLDEST_WITH_FP8:
        raise BackendError(
            f"the GPU is a {torch.cuda.get_device_name(device)}, of compute capability "
            f"{found[0]}.{found[1]}, but FP8 needs 8.9 (Ada) or later; use a newer GPU, or build "
            "without --quantization fp8"
        )


def free_bytes(device: torch.device) -> int:
    """What PyTorch can still allocate on a GPU, within any cap on this process's share."""
    (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(min(free + torch.cuda.memory_reserved(device), cap) - used, 0)


def _what_is_missing(error: Exception) -> str:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if isinstance(error, ImportError):
        return f"it cannot be imported ({first_line(error)}); run pip install triton"
    if not any(map(shutil.which, compilers)):
        return (
            f"it needs a C compiler, and there is no {' or '.join(map(repr, compilers))}; "
            "install gcc, set CC to a compiler"
        )
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        return f"it needs {str(header)!r}; install Python's headers (python3-dev on Debian)"
    return f"{first_line(error)}; check the C compiler and the NVIDIA driver"
