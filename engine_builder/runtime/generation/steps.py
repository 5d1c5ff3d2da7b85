"""Runs a program on a batch's columns. On a GPU that is one copy and, by bucket, one CUDA graph."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
import torch

from ....plugins.launcher import cdiv
from ...backends.program import Program, Tensors
from ...format.dims import Sizes
from ..cuda_graphs.cache import BucketRule, GraphCache
from ..decoding import Variant
from ..runners.base import can_capture
from .batch import OFFSET_COLUMNS, TOKEN_COLUMNS, Columns

# The program's last input, on the host.
VARIANT = "variant"
# A step with prompts has one of these counts of tokens. More take longer to run than to launch.
_TOKENS = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_FEW_SEQUENCES = 8
# Each column starts at a multiple of this many integers, so no kernel meets a new alignment.
_ALIGNMENT = 32
_MOST_GRAPHS, _MOST_COSTLY_GRAPHS = 192, 32
_GREEDY = Variant()


class StepRunner(BucketRule):
    """The program's inputs are columns, and then `VARIANT`."""

    def __init__(
        self, program: Program, most: Sizes, spare_lane: int, device: torch.device, decodes: bool
    ) -> None:
        """`most` limits the tokens and the sequences. If it `decodes`, they are often as many."""
        self.program, self._names, self._most = program, program.inputs[:-1], most
        self._spare_lane, self._device = spare_lane, device
        sequences = most["sequences"]
        steps = sorted({1, 2, 4, 8, 16, *range(32, 128, 16), *range(128, sequences, 64), sequences})
        self._steps = [size for size in steps if size <= sequences and decodes]
        self._tokens = sorted({min(size, most["tokens"]) for size in _TOKENS})
        self._sequences = sorted({min(_FEW_SEQUENCES, sequences), sequences})
        self._buffer = torch.zeros(self._size(most), dtype=torch.int64, device=device)
        self.graphs = None
        if can_capture(program, device):
            self.most = _MOST_COSTLY_GRAPHS if program.graphs_are_costly else _MOST_GRAPHS
            sizes = [(size, size) for size in self._steps]
            if not program.graphs_are_costly:
                sizes += [(tokens, count) for tokens in self._tokens for count in self._sequences]
            self.at_load = [_sizes(*each, _GREEDY) for each in sorted({*sizes}, reverse=True)]
            self.graphs = GraphCache(program, self, device)

    def __call__(self, columns: Columns, variant: Variant = _GREEDY) -> Tensors:
        """The outputs hold until the next call."""
        sequences = max(len(columns["offsets"]) - 1, len(columns.get("picked", ())))
        sizes = _sizes(len(columns["tokens"]), sequences, variant)
        captured = None if self.graphs is None else self.graphs.find(sizes)
        if captured is None:
            self._upload(columns, sizes)
            return self.program(*self._views(sizes))
        self._upload(columns, captured.bucket)
        return captured.replay()

    def bucket(self, sizes: Sizes) -> Sizes | None:
        tokens, sequences = sizes["tokens"], sizes["sequences"]
        step = _round_up(sequences, self._steps)
        if step is not None and tokens <= step:
            return {**sizes, "tokens": step, "sequences": step}
        tokens, sequences = _round_up(tokens, self._tokens), _round_up(sequences, self._sequences)
        return {**sizes, "tokens": tokens, "sequences": sequences} if tokens and sequences else None

    def inputs(self, bucket: Sizes, tensors: Tensors) -> Tensors:
        # A capture runs the program once first, which must change no request's state.
        self._upload({}, bucket)
        return self._views(bucket)

    def _spans(self, sizes: Sizes) -> Iterator[tuple[str, int, int]]:
        """Each column's start and end in the buffer."""
        start = 0
        for name in self._names:
            count = sizes["tokens" if name in TOKEN_COLUMNS else "sequences"]
            count += name in OFFSET_COLUMNS
            yield name, start, start + count
            start += cdiv(count, _ALIGNMENT) * _ALIGNMENT

    def _size(self, sizes: Sizes) -> int:
        return [*self._spans(sizes)][-1][2]

    def _views(self, sizes: Sizes) -> Tensors:
        variant = torch.tensor([sizes[name] for name in Variant._fields], device="cpu")
        return [*(self._buffer[start:end] for _, start, end in self._spans(sizes)), variant]

    def _upload(self, columns: Columns, sizes: Sizes) -> None:
        """The rest of a bucket is empty sequences, and rows of the spare lane."""
        size, pinned = self._size(sizes), self._device.type == "cuda"
        # PyTorch does not hand this memory out again until the copy has run.
        staged = torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        host: np.ndarray = staged.numpy()
        for name, start, end in self._spans(sizes):
            values = columns.get(name, ())
            host[start : start + len(values)] = values
            if name.endswith("lanes"):
                host[start + len(values) : end] = self._spare_lane
            elif name in OFFSET_COLUMNS and values:
                host[start + len(values) : end] = values[-1]
        self._buffer[:size].copy_(staged, non_blocking=True)


def _sizes(tokens: int, sequences: int, variant: Variant) -> Sizes:
    return {"tokens": tokens, "sequences": sequences, **variant._asdict()}


def _round_up(size: int, ladder: list[int]) -> int | None:
    index = bisect_left(ladder, size)
    return ladder[index] if index < len(ladder) else None
