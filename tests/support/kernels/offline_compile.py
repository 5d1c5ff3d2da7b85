"""Makes Triton compile every launch for a named GPU, with no GPU, and run nothing.

Only for a process of its own: it replaces Triton's driver.
"""

import triton
from triton.backends.compiler import GPUTarget


def compile_only(capability):
    """Returns the list that compiled kernels are appended to."""
    from serrate.plugins.attention import attention_kernel, disentangled_kernel
    from serrate.plugins.jagged import blocks_kernel

    # They remember the architecture of each device, and here that is always the CPU.
    attention_kernel._configure.cache_clear()
    disentangled_kernel._configure.cache_clear()
    blocks_kernel.architecture.cache_clear()
    compiled = []

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return capability

        def get_current_stream(self, device=None):
            return 0

    def launcher(kernel, grid):
        return lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = launcher
    return compiled
