"""Keeps the calling program's PyTorch settings from changing an engine's results."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..plugins.compat import disable_autocast, is_autocast_enabled

# cuDNN's switch is on by default, so convolutions turn it off themselves and spare other runs that.
_SWITCHES = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # pyright: ignore
_EXACT = ("ieee", "none")


def needs_exact_arithmetic() -> bool:
    """Whether a run on detached tensors needs `exact_arithmetic`, which is slower than asking."""
    return (
        torch.is_inference_mode_enabled()
        or is_autocast_enabled()
        or _SWITCHES[0].fp32_precision not in _EXACT
        or _SWITCHES[1].fp32_precision not in _EXACT
    )


@contextmanager
def exact_arithmetic(*more: Any) -> Iterator[None]:
    """No autograd, autocast or TF32 products, whatever the calling program has turned on.

    `more` are other switches of `torch.backends`.
    """
    changed = [(s, was) for s in (*_SWITCHES, *more) if (was := s.fp32_precision) not in _EXACT]
    for switch, _ in changed:
        switch.fp32_precision = "ieee"
    # A buffer made in inference mode could not be written by a later run outside it.
    mode = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
    try:
        with mode, torch.no_grad(), disable_autocast():
            yield
    finally:
        for switch, was in changed:
            switch.fp32_precision = was
