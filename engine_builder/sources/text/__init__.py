"""A Hugging Face model, loaded with sentence-transformers and exported to ONNX."""
