"""Makes a Triton kernel of generated source, and says how to launch it."""

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .....plugins.compat import triton_interprets
from . import functions_kernel

_SCOPE = vars(functions_kernel) | {
    "gdc_launch_dependents": gdc_launch_dependents,
    "gdc_wait": gdc_wait,
}


def kernel_from_lines(
    name: str, parameters: Sequence[str], sizes: Mapping[str, int], body: Sequence[str]
) -> Any:
    """Equal source gives the same kernel. It is never specialised on its parameter `rows`."""
    constants = [f"{key}: tl.constexpr = {size:d}" for key, size in sizes.items()]
    lines = [f"def {name}({', '.join(parameters)}):", *constants, *body]
    return _kernel(name, "\n    ".join(lines) + "\n")


@cache
def _kernel(name: str, source: str) -> Any:
    # Triton reads a kernel's text with `inspect`, which looks in this cache.
    file = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = dict(_SCOPE)
    exec(compile(source, file, "exec"), scope)
    return triton.jit(do_not_specialize=["rows"])(scope[name])


def on_device(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def processors(device: torch.device) -> int:
    """The interpreter gets a few, so that tiny tests reach every path."""
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 6


def can_overlap() -> bool:
    """Whether a Hopper kernel can start before the one ahead of it has finished.

    Such a kernel must call `gdc_wait` before it touches anything but constants.
    """
    return not triton_interprets()
