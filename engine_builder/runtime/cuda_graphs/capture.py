"""Captures a program as CUDA graphs that share their memory."""

import gc
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import torch

from ...backends.program import Program, Tensors
from ...format.dims import Sizes

# PyTorch hands out its streams in a ring of this many.
_STREAMS = 32


@dataclass
class Captured:
    graph: torch.cuda.CUDAGraph
    # Kept because the graph uses its weights and state.
    program: Program
    bucket: Sizes
    inputs: Tensors
    outputs: Tensors

    def replay(self) -> Tensors:
        """The outputs hold until any graph of the same pool is replayed."""
        self.graph.replay()
        return self.outputs


class GraphPool:
    """Graphs that run one at a time, so their activations and outputs can overlap."""

    _living: ClassVar["weakref.WeakSet[GraphPool]"] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        # cuBLAS keeps a workspace for each stream, which two engines must not share.
        taken = {pool._stream for pool in self._living}
        streams = (torch.cuda.Stream(device) for _ in range(_STREAMS))
        self._stream = next((s for s in streams if s not in taken), None) or torch.cuda.Stream()
        self._handle = torch.cuda.graph_pool_handle()
        self._living.add(self)

    def capture(self, program: Program, bucket: Sizes, inputs: Tensors) -> Captured:
        """Keep one capture alive for as long as the pool is used."""
        program = program.fork()
        # On the caller's stream, so that the capture's cuBLAS workspace is made inside the pool,
        # where torch.compile's clearing of workspaces cannot unmap it.
        program(*inputs)
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # Freeing another graph would spoil the capture.
        gc.disable()
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
                try:
                    outputs = [output.contiguous() for output in program(*inputs)]
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return Captured(graph, program, bucket, inputs, [_unowned(output) for output in outputs])


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that lets the pool give the same memory to the next capture."""
    if not tensor.is_cuda or tensor.numel() == 0:
        return tensor
    described = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False)}
    memory = SimpleNamespace(__cuda_array_interface__={**described, "version": 2})
    return torch.as_tensor(memory, device=tensor.device).view(tensor.dtype).view(tensor.shape)
