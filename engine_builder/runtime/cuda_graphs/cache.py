"""Decides which sizes get a CUDA graph, captures those graphs in shared memory, and keeps them."""

import gc
import weakref
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import torch

from ...backends.program import Program, Tensors
from ...format.dims import Sizes

# How often a bucket must recur before it gets a CUDA graph: when the cache has room, and when it
# must evict.
_HITS_TO_CAPTURE, _HITS_TO_EVICT = 2, 64
_REMEMBERED = 4096
# PyTorch hands out its streams in a ring of this many.
_STREAMS = 32
# The most of the GPU's memory that the forks of one program may hold.
_FORK_SHARE = 1 / 8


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


class BucketRule(ABC):
    """Says which sizes share a CUDA graph. A bucket is the sizes at which that graph runs."""

    # How many graphs the cache may hold.
    most: int
    # The buckets to capture at load, largest first, so that the others fit in its memory.
    at_load: Sequence[Sizes] = ()

    @abstractmethod
    def bucket(self, sizes: Sizes) -> Sizes | None:
        """None for sizes that get no graph."""

    @abstractmethod
    def inputs(self, bucket: Sizes, tensors: Tensors) -> Tensors:
        """The buffers that a new graph will read. `tensors` are the inputs of the run, if any."""

    def stand_in(self, bucket: Sizes, others: Iterable[Sizes]) -> Sizes | None:
        """The one of `others` whose graph can run this bucket until it has its own."""
        return None

    def fits(self, bucket: Sizes) -> bool:
        """Whether a graph may hold the memory of such a run for good."""
        return True


class GraphCache:
    """Its graphs run one at a time, so their activations and outputs share one pool of memory."""

    _living: ClassVar["weakref.WeakSet[GraphCache]"] = weakref.WeakSet()

    def __init__(self, program: Program, rule: BucketRule, device: torch.device) -> None:
        # cuBLAS keeps a workspace for each stream, which two engines must not share.
        taken = {cache._stream for cache in self._living}
        streams = (torch.cuda.Stream(device) for _ in range(_STREAMS))
        self._stream = next((s for s in streams if s not in taken), None) or torch.cuda.Stream()
        self._living.add(self)
        self._program, self._rule, self._pool = program, rule, torch.cuda.graph_pool_handle()
        self._graphs: OrderedDict[tuple[int, ...], Captured] = OrderedDict()
        self._hits: Counter[tuple[int, ...]] = Counter()
        self._most = rule.most
        if program.fork_bytes:
            room = _FORK_SHARE * torch.cuda.get_device_properties(device).total_memory
            self._most = min(rule.most, max(1, int(room / program.fork_bytes)))
        if len(rule.at_load) > self._most:
            # The largest buckets gain least from a graph, but must be warm.
            program(*rule.inputs(rule.at_load[0], ()))
        for bucket in rule.at_load[-self._most :]:
            self._capture(bucket, ())

    def __len__(self) -> int:
        return len(self._graphs)

    def find(self, sizes: Sizes, tensors: Tensors = ()) -> Captured | None:
        """The graph to replay for these sizes, if they have one or now earn one."""
        if (bucket := self._rule.bucket(sizes)) is None:
            return None
        if (key := tuple(bucket.values())) in self._graphs:
            self._graphs.move_to_end(key)
            return self._graphs[key]
        if len(self._hits) >= _REMEMBERED:
            self._hits.clear()
        # Traffic meets several times as many buckets as there are graphs.
        rare = self._hits[key] < _HITS_TO_EVICT
        self._hits[key] += 1
        others = (captured.bucket for captured in self._graphs.values())
        if rare and (other := self._rule.stand_in(bucket, others)):
            self._graphs.move_to_end(key := tuple(other.values()))
            return self._graphs[key]
        if self._hits[key] < (_HITS_TO_CAPTURE if len(self) < self._most else _HITS_TO_EVICT):
            return None
        if not self._rule.fits(bucket):
            self._hits[key] = -_REMEMBERED
            return None
        return self._capture(bucket, tensors)

    def _capture(self, bucket: Sizes, tensors: Tensors) -> Captured:
        inputs, program = self._rule.inputs(bucket, tensors), self._program.fork()
        # On the caller's stream, so that the capture's cuBLAS workspace is made inside the pool,
        # where torch.compile's clearing of workspaces cannot unmap it.
        program(*inputs)
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # Freeing another graph would spoil the capture.
        gc.disable()
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = [output.contiguous() for output in program(*inputs)]
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        captured = Captured(graph, program, bucket, inputs, [*map(_unowned, outputs)])
        self._graphs[tuple(bucket.values())] = captured
        # Only now, as the pool must always hold a graph.
        if len(self) > self._most:
            self._graphs.popitem(last=False)
            self._hits.clear()
        return captured


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that lets the pool give the same memory to the next capture."""
    if not tensor.is_cuda or tensor.numel() == 0:
        return tensor
    described = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False)}
    memory = SimpleNamespace(__cuda_array_interface__={**described, "version": 2})
    return torch.as_tensor(memory, device=tensor.device).view(tensor.dtype).view(tensor.shape)
