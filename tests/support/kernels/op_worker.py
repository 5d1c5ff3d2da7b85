"""Runs an op's real launcher without a GPU, in a process of its own.

Triton chooses its interpreter when it is imported, and compiling offline replaces its driver, so
neither can share a process with other tests.
"""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from unittest.mock import patch

import pytest
import torch
from packaging.version import Version

GUARD = 256
FILL = 0xFF  # NaN as any float, so that an element never written shows


class Worker(ProcessPoolExecutor):
    def __init__(self, interpret):
        if interpret and _release("triton") < (3, 7) and _release("numpy") >= (2, 4):
            pytest.skip("Triton 3.6's interpreter cannot run loops with NumPy 2.4")
        context = multiprocessing.get_context("spawn")
        super().__init__(1, context, initializer=_start, initargs=(interpret,))

    def call(self, function, *arguments):
        # Plain pickles keep strides, and unlike the pool's own need no shared memory.
        return pickle.loads(self.submit(_call, pickle.dumps((function, arguments))).result())


def _release(package):
    return Version(version(package)).release


def _start(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    torch.set_num_threads(1)
    if interpret:
        from serrate.plugins.lanes import common

        # The interpreter scans one lane at a time. Small tiles also make small inputs span groups.
        common.SUMS = common.MAXIMA = common.RANKS = (64, 2, 4, None)


def _call(request):
    function, arguments = pickle.loads(request)
    return pickle.dumps(function(*arguments))


def _guarded(spec, guards):
    size = torch.Size(spec.shape).numel() * spec.dtype.itemsize
    memory = torch.full((GUARD + size + GUARD,), FILL, dtype=torch.uint8)
    guards += [memory[:GUARD], memory[GUARD + size :]]
    return memory[GUARD : GUARD + size].view(spec.dtype).view(tuple(spec.shape))


def launch(name, arguments):
    """The outputs of the launcher, which may write nothing on either side of its buffers."""
    import numpy

    from serrate.plugins import OPS

    op, guards = OPS[name], []
    arguments = op.with_defaults(arguments)
    op.validate(arguments)
    outputs = [_guarded(spec, guards) for spec in op.outputs(*arguments)]
    scratch = [_guarded(spec, guards) for spec in op.scratch(*arguments)]
    with numpy.errstate(all="ignore"):
        op.launch(outputs, scratch, *arguments)
    assert all((guard == FILL).all() for guard in guards), f"{name} wrote out of bounds"
    return [output.clone() for output in outputs]


def compile_kernels(name, arguments, capability):
    """Bytes of shared memory, by hash, of each kernel that the call would run on that GPU."""
    from support.kernels.offline_compile import compile_only

    compiled = compile_only(capability)
    # This is the default from Triton 3.10 on, so every launch must ask for fusion itself.
    with patch.dict(os.environ, TRITON_DEFAULT_FP_FUSION="0"):
        launch(name, arguments)
    assert all(kernel.asm["cubin"] for kernel in compiled)
    unfused = [kernel.name for kernel in compiled if not kernel.metadata.enable_fp_fusion]
    assert not unfused, f"{unfused} were launched without FP_FUSION"
    return {kernel.hash: kernel.metadata.shared for kernel in compiled}
