"""TensorRT 10 and 11, with the plugins inside one plan, and TensorRT-RTX, with plans between them.

TensorRT itself is imported on first use.
"""

from .backend import program_from_plans
from .builder import require_usable
from .compile import compile_plans
from .layers import prepare_onnx
from .library import current_platform

__all__ = [
    "compile_plans",
    "current_platform",
    "prepare_onnx",
    "program_from_plans",
    "require_usable",
]
