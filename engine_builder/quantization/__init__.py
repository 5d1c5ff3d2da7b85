"""The stage of a build that `--quantization` adds.

stage.py       its order, and the refusals
layers.py      which matmuls can be quantized, and how they are stored
ranges.py      fixed scales for FP8; zero points and smoothing for INT8
choice.py      which of them are: those that lose little, and that are faster so
reference.py   the source's inputs to those layers, and its answers once they round
verify.py      the close check of what was written
"""
