"""A plan as a step. Outputs and activations come from PyTorch's allocator on every run, so all
the plans and CUDA graphs of an engine share that memory."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ....plugins.adapters.tensorrt import take_plugin_error
from ....plugins.adapters.tensorrt_call import ALIGNMENT
from ....plugins.adapters.tensorrt_flavours import is_rtx
from ....plugins.adapters.tensorrt_values import TensorRT, torch_types
from ...errors import EngineError
from ..program import Run, Step
from .cache_file import CacheFile
from .library import complaint, forget_complaints
from .manifest import StepRecord

Shapes = tuple[tuple[int, ...], ...]
# TensorRT-RTX keeps about 1.6 MB for each shape that it compiles for, and never frees it.
_MOST_SPECIALISED = 64
# Its cache of kernels also grows with each shape that it runs (90 MB after 1536), until replaced.
_MOST_MET = 512
# A context gains 0.9 kB at each change of shape. Replacing it loses 0.7 MB, so that must be rare.
_MOST_RUNS = 2**16
# On an H200, a context of TensorRT-RTX 1.4 holds this much of the GPU, however small its plan.
_CONTEXT_BYTES = 72 * 2**20

# A larger file is from a server that met ever new shapes, and is not worth loading.
_MOST_SAVED_BYTES = 2**28


class ContextFactory:
    """Makes an engine's execution contexts, and keeps the kernels that TensorRT-RTX compiles."""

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


class Plan:
    def __init__(
        self,
        trt: TensorRT,
        engine: Any,
        record: StepRecord,
        factory: ContextFactory,
        device: torch.device,
    ) -> None:
        self.engine, self.factory, self.device = engine, factory, device
        self.label, self.inputs, self._given = record.file, record.inputs, record.outputs
        # Each output of the step, as an index into one of the plan's.
        stacked = {n: (s, i) for s, parts in record.stacks.items() for i, n in enumerate(parts)}
        sources = [stacked.get(name, (name, ...)) for name in record.outputs]
        self.outputs = list(dict.fromkeys(name for name, _ in sources))
        self.places = [(self.outputs.index(name), i) for name, i in sources] if stacked else None
        held = {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)}
        if held != {*self.inputs, *self.outputs}:
            raise EngineError(
                f"{record.file!r} has the tensors {sorted(held)} but the engine needs "
                f"{sorted({*self.inputs, *self.outputs})}; build the engine again"
            )
        self.types = [torch_types(trt)[engine.get_tensor_dtype(name)] for name in self.outputs]
        count = engine.num_optimization_profiles
        self._profiles = [
            [[*map(tuple, engine.get_tensor_profile_shape(name, index))] for name in self.inputs]
            for index in range(count if count > 1 else 0)
        ]
        self._specialised: set[Shapes] = set()
        # TensorRT refuses the null address of an empty tensor.
        self.spare = torch.empty(ALIGNMENT, dtype=torch.uint8, device=device)

    def profile_for(self, shapes: Shapes) -> int:
        """One for these shapes alone, or the first that fits. TensorRT says if none does."""
        fitting = [
            (any(smallest != largest for smallest, _, largest in corners), index)
            for index, corners in enumerate(self._profiles)
            if all(
                least <= size <= most
                for shape, (smallest, _, largest) in zip(shapes, corners, strict=True)
                for least, size, most in zip(smallest, shape, largest, strict=True)
            )
        ]
        return min(fitting)[1] if fitting else 0

    def may_specialise(self, shapes: Shapes) -> bool:
        if len(self._specialised) < _MOST_SPECIALISED:
            self._specialised.add(shapes)
        return shapes in self._specialised

    def step(self) -> Step:
        def fork() -> Run:
            return _Runner(self, for_graph=True)

        run, held = _Runner(self, False), _CONTEXT_BYTES * self.factory.remembers_shapes
        return Step(self.label, self.inputs, self._given, run, fork=fork, fork_bytes=held)


@dataclass
class _Ready:
    """A context that has been told its input shapes."""

    shapes: Shapes
    context: Any
    output_shapes: list[tuple[int, ...]]
    activation_bytes: int


class _Runner:
    """A captured graph refers to its context's state, so each graph has a runner of its own."""

    def __init__(self, plan: Plan, for_graph: bool) -> None:
        self._plan, self._for_graph = plan, for_graph
        self._contexts: dict[int, Any] = {}
        self._ready: _Ready | None = None
        self._factory = plan.factory
        self._met: set[Shapes] = set()
        self._runs = 0

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        plan, current = self._plan, torch.cuda.current_stream()
        stream = current if current.cuda_stream else _side_stream(plan.device)
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        if plan.factory.remembers_shapes:
            self._meet(shapes)
        if (ready := self._ready) is None or ready.shapes != shapes:
            self._ready = ready = None
            ready = self._ready = self._reshape(shapes, stream.cuda_stream)
        context, device = ready.context, plan.device
        inputs = [_bindable(tensor, device) for tensor in tensors]
        pairs = zip(ready.output_shapes, plan.types, strict=True)
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in pairs]
        memory = torch.empty(ready.activation_bytes, dtype=torch.uint8, device=device)
        context.set_device_memory(memory.data_ptr(), ready.activation_bytes)
        bound = [
            context.set_tensor_address(name, tensor.data_ptr() or plan.spare.data_ptr())
            for name, tensor in zip((*plan.inputs, *plan.outputs), (*inputs, *outputs), strict=True)
        ]
        take_plugin_error()
        succeeded = all(bound) and _execute(context, stream, current)
        if (error := take_plugin_error()) is not None or not succeeded:
            # A context that has failed is in no known state.
            self._contexts, self._ready, said = {}, None, complaint()
            raise error or EngineError(f"TensorRT failed in {plan.label}: {said}")
        return outputs if plan.places is None else [outputs[i][part] for i, part in plan.places]

    def _meet(self, shapes: Shapes) -> None:
        if self._runs >= _MOST_RUNS or (len(self._met) >= _MOST_MET and shapes not in self._met):
            # A context must outlive its work, on whichever stream that is.
            torch.cuda.synchronize(self._plan.device)
            self._contexts, self._ready, self._met, self._runs = {}, None, set(), 0
            self._factory = self._factory.afresh()
        self._met.add(shapes)
        self._runs += 1

    def _reshape(self, shapes: Shapes, stream: int) -> _Ready:
        plan = self._plan
        profile = plan.profile_for(shapes)
        if profile not in self._contexts:
            specialised = self._for_graph and plan.may_specialise(shapes)
            made = self._factory.context(plan.engine, profile, stream, specialised)
            self._contexts[profile] = made
        context = self._contexts[profile]
        if all(map(context.set_input_shape, plan.inputs, shapes)):
            sizes = [context.get_tensor_shape(name) for name in plan.outputs]
            # Inconsistent inputs give a shape of rank -1.
            if all(size.__len__() >= 0 and -1 not in tuple(size) for size in sizes):
                needed = max(context.update_device_memory_size_for_shapes(), ALIGNMENT)
                return _Ready(shapes, context, [tuple(size) for size in sizes], needed)
        given = dict(zip(plan.inputs, map(list, shapes), strict=True))
        raise ValueError(f"{plan.label} does not take the shapes {given}: {complaint()}")


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Stands in for stream 0, on which TensorRT waits for the whole device, and so spoils any
    capture in progress. Its priority takes it from another ring than the streams that capture.
    """
    return torch.cuda.Stream(device, priority=-1)


def _execute(context: Any, stream: torch.cuda.Stream, current: torch.cuda.Stream) -> bool:
    if stream is current:
        return context.execute_async_v3(stream.cuda_stream)
    stream.wait_stream(current)
    try:
        return context.execute_async_v3(stream.cuda_stream)
    finally:
        current.wait_stream(stream)


def _bindable(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
