"""Which stretch of each padded row is worth computing, and a packed core that has no graphs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...backends.program import Program
from ...graph.walk import Graph
from ..transfers import to_device

# On a GPU, computing this many padded tokens is quicker than reading their count back.
NOT_WORTH_TRIMMING = 256


class Packed(NamedTuple):
    sequences: int
    tokens: int
    # Begins with each packed token's place among the padded ones. None if none is left out.
    places: torch.Tensor | None
    # The core's inputs, unless they are in buffers that it knows.
    inputs: Sequence[torch.Tensor]


def spans_from_mask(keep: np.ndarray, from_start: bool) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and places, from a row's first kept token, or its start, to its last kept one.

    Holes stay in: squeezing them out would change relative distances.
    """
    batch, length = keep.shape
    rows, first = np.arange(batch), keep.argmax(1)
    # A row with nothing kept gets its first token, so no batch is empty.
    end = np.where(keep[rows, first], length - keep[:, ::-1].argmax(1), 1)
    first = np.zeros_like(first) if from_start else first
    offsets = np.zeros(batch + 1, np.int32)
    np.cumsum(end - first, out=offsets[1:])
    places = np.repeat(rows * length + first - offsets[:-1], end - first)
    return offsets, places + np.arange(len(places))


class ExactSizes:
    """Stands in for `Buckets` on the CPU, or where a CUDA graph cannot hold the core."""

    def __init__(self, core: Graph, program: Program, device: torch.device) -> None:
        self._features = [tensor.shape[1:] for tensor in core.inputs[1:]]
        self._program, self._device = program, device

    def __len__(self) -> int:
        return 0

    def pack(
        self,
        rows: Sequence[torch.Tensor],
        keep: torch.Tensor | None,
        from_start: bool,
        shape: tuple[int, int],
    ) -> Packed:
        (batch, length), places = shape, None
        offsets = np.arange(batch + 1, dtype=np.int32) * length
        if keep is not None:
            offsets, found = spans_from_mask(keep.cpu().numpy(), from_start)
            if len(found) < batch * length:
                places = to_device(torch.from_numpy(found), self._device)
        rows = [r.reshape(batch * length, *f) for r, f in zip(rows, self._features, strict=True)]
        packed = [r.contiguous() if places is None else r.index_select(0, places) for r in rows]
        inputs = [to_device(torch.from_numpy(offsets), self._device), *packed]
        return Packed(batch, int(offsets[-1]), places, inputs)

    def run(self, packed: Packed) -> list[torch.Tensor]:
        return self._program(*packed.inputs)
