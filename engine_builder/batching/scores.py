"""A model's logits become scores."""

import numpy as np


def activated(logits: np.ndarray, function: str) -> np.ndarray:
    """`function` is `sigmoid`, `softmax` over the last axis, or `none`."""
    logits = logits.astype(np.float64)
    if function == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if function == "softmax":
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)
    return logits
