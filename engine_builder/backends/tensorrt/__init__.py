"""TensorRT 10 and 11, with the plugins inside one plan, and TensorRT-RTX, with plans between them.

TensorRT itself is imported on first use.
"""

from .compile import compile_plans
from .layers import prepare_onnx
from .load import program_from_plans
from .platform import current_platform, require_usable

__all__ = [
    "compile_plans",
    "current_platform",
    "prepare_onnx",
    "program_from_plans",
    "require_usable",
]
