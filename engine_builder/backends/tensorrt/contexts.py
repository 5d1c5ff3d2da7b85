"""Makes the execution contexts of one engine, and keeps the kernels that TensorRT-RTX compiles."""

import weakref
from typing import Any

from ....plugins.adapters.tensorrt_values import TensorRT
from ...errors import EngineError
from .cache import CacheFile
from .library import complaint, forget_complaints, is_rtx

# A larger file is from a server that met ever new shapes, and is not worth loading.
_MOST_SAVED_BYTES = 2**28


class ContextFactory:
    def __init__(self, trt: TensorRT, runtime: Any, store: CacheFile | bytes) -> None:
        """`store` is where compiled kernels are kept, or some to start from."""
        # The runtime must outlive its engines.
        self._trt, self._runtime, self._store = trt, runtime, store
        self.remembers_shapes = is_rtx(trt)
        self._kernels: Any = None
        self._configs: dict[tuple[int, bool], Any] = {}

    def afresh(self) -> "ContextFactory":
        """A factory whose cache has met no shape, but has the kernels compiled for the first."""
        kernels = self._store
        if not isinstance(kernels, bytes):
            kernels = bytes(self._kernels.serialize() or b"")
        return ContextFactory(self._trt, self._runtime, kernels)

    def context(self, engine: Any, profile: int, stream: int, specialised: bool) -> Any:
        trt = self._trt
        forget_complaints()
        context = engine.create_execution_context(
            self._config(engine, specialised)
            if is_rtx(trt)
            else trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        try:
            if context is not None and profile:
                context.set_optimization_profile_async(profile, stream)
        except RuntimeError:
            context = None
        if context is None:
            raise EngineError(f"TensorRT cannot make an execution context: {complaint()}")
        return context

    def _config(self, engine: Any, specialised: bool) -> Any:
        trt, key = self._trt, (id(engine), specialised)
        if key not in self._configs:
            config = self._configs[key] = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(
                trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            # The default compiles in the background, so a capture would keep a general kernel.
            strategy = strategies.EAGER if specialised else strategies.NONE
            config.dynamic_shapes_kernel_specialization_strategy = strategy
            if self._kernels is None:
                self._kernels = config.create_runtime_cache()
                store = self._store
                if saved := store if isinstance(store, bytes) else store.read():
                    self._kernels.deserialize(saved)
                if isinstance(store, CacheFile):
                    # When the engine is freed or the process ends: kernels are added until then.
                    weakref.finalize(self, _save, self._kernels, store)
            config.set_runtime_cache(self._kernels)
        return self._configs[key]


def _save(kernels: Any, file: CacheFile) -> None:
    if (data := kernels.serialize()) and memoryview(data).nbytes <= _MOST_SAVED_BYTES:
        file.write(bytes(data))
