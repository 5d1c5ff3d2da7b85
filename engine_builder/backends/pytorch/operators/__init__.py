"""ONNX's operators as PyTorch functions."""
