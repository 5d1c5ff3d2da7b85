"""Spells out the fused operators that ONNX Runtime's optimiser writes, so that passes see them."""
