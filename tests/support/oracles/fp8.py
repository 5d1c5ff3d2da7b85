"""FP8's rounding by ml_dtypes, and a PyTorch model whose linear layers round so."""

import copy

import ml_dtypes
import numpy as np
import torch


def in_fp8(x, scale=None):
    """`x` at FP8's values. Without a scale, each row takes the least power of two that fits."""
    values = x.detach().cpu().double().numpy()
    if scale is None:
        peaks = np.abs(values).max(-1, keepdims=True, initial=1e-20)
        scale = 2 ** np.ceil(np.log2(peaks / 448))
    codes = (values / scale).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    return torch.from_numpy(codes.astype(np.float64) * scale).to(x)


def with_fp8_layers(model, scale_of=lambda layer: None):
    """`scale_of` takes a layer's name."""
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(in_fp8(layer.weight))
            scale = scale_of(name)
            layer.register_forward_pre_hook(lambda _, x, scale=scale: in_fp8(x[0], scale))
    return model
