"""What the host code of any Triton kernel needs to launch it."""

from .compat import FP_FUSION, launch_kernel

__all__ = ["FP_FUSION", "cdiv", "launch_kernel"]


def cdiv(count: int, size: int) -> int:
    """`triton.cdiv` is wrapped for use in kernels, and takes microseconds on the host."""
    return -(-count // size)
