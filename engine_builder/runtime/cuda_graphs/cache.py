"""Decides which sizes get a CUDA graph, and keeps those graphs."""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

import torch

from ...backends.program import Program, Tensors
from ...format.dims import Sizes
from .capture import Captured, GraphPool

# How often a bucket must recur before it gets a CUDA graph: when the cache has room, and when it
# must evict.
_HITS_TO_CAPTURE, _HITS_TO_EVICT = 2, 64
_REMEMBERED = 4096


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
    def __init__(self, program: Program, rule: BucketRule, device: torch.device) -> None:
        self._program, self._rule, self._pool = program, rule, GraphPool(device)
        self._graphs: OrderedDict[tuple[int, ...], Captured] = OrderedDict()
        self._hits: Counter[tuple[int, ...]] = Counter()
        for bucket in rule.at_load:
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
        if self._hits[key] < (_HITS_TO_CAPTURE if len(self) < self._rule.most else _HITS_TO_EVICT):
            return None
        if not self._rule.fits(bucket):
            self._hits[key] = -_REMEMBERED
            return None
        return self._capture(bucket, tensors)

    def _capture(self, bucket: Sizes, tensors: Tensors) -> Captured:
        captured = self._pool.capture(self._program, bucket, self._rule.inputs(bucket, tensors))
        self._graphs[tuple(bucket.values())] = captured
        if len(self) > self._rule.most:
            self._graphs.popitem(last=False)
            self._hits.clear()
        return captured
