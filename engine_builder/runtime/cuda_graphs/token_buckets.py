"""A packed core on a GPU, with a CUDA graph for each of a ladder of token counts.

All are captured at load, and all read the same buffers.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch

from ...backends.program import Program
from ...graph.conversions import TORCH_FROM_NUMPY
from ...graph.walk import Graph, is_constant
from ..runners.packers import NOT_WORTH_TRIMMING, Packed
from ..runners.spans_kernel import launch_spans
from .capture import GraphPool

# About 100 us of an H200, several times what launching a step from Python takes.
_FLOPS_A_STEP = 6e10


def ladder(most: int, coarse: bool) -> list[int]:
    """Token counts up to `most`. Past 2048, a fine ladder rounds up by at most a sixteenth."""
    rungs, tokens = [], 128 if coarse else 32
    while tokens < most:
        rungs.append(tokens)
        octave = 1 << (tokens.bit_length() - 1)
        if coarse:
            tokens += octave if tokens < 2048 else octave // 2
        else:
            tokens += max(min(octave, 128), octave // 16)
    return [*rungs, most]


class Buckets:
    def __init__(
        self, core: Graph, program: Program, tokens: int, sequences: int, device: torch.device
    ) -> None:
        self._program, self._most = program, tokens
        # Rows past a batch's end keep older values, which no real row ever reads.
        self._rows = [
            torch.zeros(tokens, *t.shape[1:], dtype=TORCH_FROM_NUMPY[t.dtype], device=device)
            for t in core.inputs[1:]
        ]
        self._offsets = torch.zeros(sequences + 1, dtype=torch.int32, device=device)
        self._places = torch.zeros(tokens, dtype=torch.int64, device=device)
        self._ends = torch.zeros(2 * sequences, dtype=torch.int32, device=device)
        # The batch and length of whole rows, while `_offsets` describes those.
        self._whole: tuple[int, int] | None = None
        # The buffers in the padded tensors' shapes, at that size.
        self._views: list[torch.Tensor] = []
        coarse = program.graphs_are_costly
        self._tokens = ladder(tokens, coarse)
        # Every possible sequence costs attention a few idle blocks, which a small bucket feels.
        self._sequences = [min(max(8, rung // 8), sequences) for rung in self._tokens[:-1]]
        self._sequences.append(sequences)
        if not coarse and not any(step.slow_to_launch for step in program.steps):
            # Sizes that get no graph must be warm too.
            program(*self._inputs(tokens, sequences))
            del self._tokens[bisect_left(self._tokens, _busy_from(core, program)) + 1 :]
        # Largest first, so that the others fit in its memory.
        self._pool = GraphPool(device)
        sizes = [*zip(self._tokens, self._sequences, strict=False)][::-1]
        self._graphs = [self._pool.capture(program, self._inputs(*size)) for size in sizes][::-1]
        one = torch.ones(1, 1, dtype=torch.bool, device=device)
        launch_spans(self._places[:1], self._offsets, self._ends, one, False)

    def __len__(self) -> int:
        return len(self._graphs)

    def pack(
        self,
        rows: Sequence[torch.Tensor],
        keep: torch.Tensor | None,
        from_start: bool,
        shape: tuple[int, int],
    ) -> Packed:
        """Fills the buffers, unless they have no room. The tokens are counted either way."""
        batch, padded = shape[0], shape[0] * shape[1]
        room = min(padded, self._most)
        if keep is None or padded <= min(NOT_WORTH_TRIMMING, room):
            if room == padded:
                self._copy_whole_rows(rows, shape)
            return Packed(batch, padded, None, ())
        self._whole, places = None, self._places[:room]
        launch_spans(places, self._offsets, self._ends, keep.contiguous(), from_start)
        for source, target in zip(rows, self._rows, strict=True):
            flat = source.reshape(padded, *target.shape[1:])
            torch.index_select(flat, 0, places, out=target[:room])
        # Last, because the GPU idles from this read until the core is launched.
        tokens = int(self._offsets[-1])
        return Packed(batch, tokens, None if tokens == padded else places, ())

    def run(self, packed: Packed) -> list[torch.Tensor]:
        """The outputs for the packed tokens. They hold until the next run."""
        tokens, sequences = packed.tokens, packed.sequences
        rung = max(bisect_left(self._tokens, tokens), bisect_left(self._sequences, sequences))
        if rung < len(self._graphs):
            results = self._graphs[rung].replay()
            return [r if tokens == self._tokens[rung] else r[:tokens] for r in results]
        return self._program(*self._inputs(tokens, sequences))

    def _copy_whole_rows(self, rows: Sequence[torch.Tensor], shape: tuple[int, int]) -> None:
        if self._whole != shape:
            batch, length = shape
            ends = np.minimum(np.arange(len(self._offsets), dtype=np.int32), batch) * length
            # CUDA has read pageable memory by the time the call returns.
            self._offsets.copy_(torch.from_numpy(ends), non_blocking=True)
            pairs = zip(rows, self._rows, strict=True)
            self._views = [target[: batch * length].view(source.shape) for source, target in pairs]
            self._whole = shape
        for source, target in zip(rows, self._views, strict=True):
            target.copy_(source)

    def _inputs(self, tokens: int, sequences: int) -> list[torch.Tensor]:
        return [self._offsets[: sequences + 1], *(rows[:tokens] for rows in self._rows)]


def _busy_from(core: Graph, program: Program) -> float:
    """The number of tokens from which the products alone keep the GPU well behind the launches."""
    products = (node for node in core.nodes if node.op in ("MatMul", "Gemm"))
    weights = sum(t.values.size for node in products for t in node.inputs if is_constant(t))
    return len(program.steps) * _FLOPS_A_STEP / max(1, 2 * weights)
