"""Records which compiled kernel `launch_kernel` runs. Call it in the `compiler` worker."""

import os
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from support.kernels.offline_compile import compile_only

from serrate.plugins import compat

GRID = (1, 1, 1)


@triton.jit
def probe_kernel(out_ptr, x_ptr, count, scale, BLOCK: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, BLOCK), count * scale)


class _Recorder:
    """Leaves compiling and choosing to Triton, and notes each launch, which needs a GPU."""

    def __init__(self, launches, compiled=None):
        self.fn, self.launches, self.compiled = probe_kernel.fn, launches, compiled

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            compiled = self.compiled or probe_kernel.warmup(*arguments, grid=grid, **options)
            self.launches.append(("direct" if self.compiled else "public", compiled))
            return _Recorder(self.launches, compiled)

        return launch


def _arguments(dtype=torch.float32, skip=0, size=32, count=5, scale=0.5, block=16, **options):
    """The optional tensor starts `skip` elements past an aligned address."""
    x = None if dtype is None else torch.empty(size, dtype=dtype)[skip:]
    return (torch.empty(32), x), (count, scale), (block,), options


def launched(calls, version):
    """For each call in turn, as if on that Triton release: the path that it took, the hash of the
    kernel that it ran, the hash of the one that Triton chooses, and whether FP fusion was on.
    """
    compile_only(90)
    launches, results = [], []
    compat._triton_is_tested.cache_clear()
    with patch.object(triton, "__version__", version):
        # The answer is cached, so Triton itself can compile under its true version.
        compat._triton_is_tested()
    with patch.dict(compat._compiled, clear=True):
        for call in calls:
            tensors, numbers, constants, options = _arguments(**call)
            with patch.dict(os.environ, TRITON_DEFAULT_FP_FUSION="0"):
                kernel = _Recorder(launches)
                compat.launch_kernel(kernel, GRID, tensors, numbers, constants, **options)
            path, ran = launches.pop()
            options = {"enable_fp_fusion": True} | options
            chosen = probe_kernel.warmup(*tensors, *numbers, *constants, grid=GRID, **options)
            results.append((path, ran.hash, chosen.hash, ran.metadata.enable_fp_fusion))
    compat._triton_is_tested.cache_clear()
    return results
