"""ONNX files, TorchScript modules and text models, each read into one source graph."""
