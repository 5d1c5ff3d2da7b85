"""ONNX lowered to PyTorch, on the CPU or a CUDA device."""

from .backend import program_from_graph

__all__ = ["program_from_graph"]
