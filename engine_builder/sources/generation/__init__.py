"""Reads a model that generates: from transformers, an ONNX file, or a folder of Optimum's."""
