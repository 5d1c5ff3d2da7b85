"""What the host code of any Triton kernel needs to launch it."""

import torch

from .compat import FP_FUSION, launch_kernel

__all__ = ["FP_FUSION", "cdiv", "dot_precision", "launch_kernel"]


def cdiv(count: int, size: int) -> int:
    """`triton.cdiv` is wrapped for use in kernels, and takes microseconds on the host."""
    return -(-count // size)


def dot_precision(dtype: torch.dtype, exact: str) -> str:
    """`tl.dot`'s input precision: `exact` for fp32, unless PyTorch is set to allow TF32.

    "ieee" and "tf32x3" are both as accurate as fp32. The second takes three tensor-core matmuls.
    """
    is_exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return exact if is_exact else "tf32"
