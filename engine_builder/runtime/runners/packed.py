"""Runs an encoder whose core works on packed tokens: pack, run the core, unpack."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...backends.program import Program, Tensors
from ...format.config import Limits
from ...format.dims import Sizes, parse_dim, size_of
from ...format.layout import BatchLayout, row_ends
from ...format.markers import OFFSETS, TOKENS
from ...graph.conversions import TORCH_FROM_NUMPY
from ...graph.walk import names
from ..cuda_graphs.buckets import TokenBuckets
from ..cuda_graphs.cache import GraphCache
from ..parts import MAIN, Parts
from ..transfers import to_device
from ..value_checks import ValueChecks
from .base import Runner, Values, can_capture

# On a GPU, computing this many padded tokens is quicker than reading their count back.
NOT_WORTH_TRIMMING = 256


class Packed(NamedTuple):
    sequences: int
    tokens: int
    # Begins with each packed token's place among the padded ones. None if none is left out.
    places: torch.Tensor | None
    # The core's inputs, unless they are in buffers that it knows.
    inputs: Tensors


class PackedRunner(Runner):
    def __init__(
        self, parts: Parts, programs: dict[str, Program], layout: BatchLayout, device: torch.device
    ) -> None:
        self.programs, self._layout = programs, layout
        self._before, core, self._after = programs["before"], programs[MAIN], programs["after"]
        self._packed, self._unpacked = parts.packed, parts.unpacked
        self._early, self._late = names(parts.before.outputs), names(parts.after.outputs)
        self._keep = parts.keep
        self._dims = (parse_dim(parts.batch), parse_dim(parts.length))
        self._last: tuple[Sizes, tuple[int, int]] = {}, (0, 0)
        if can_capture(core, device):
            self._packer = BufferPacker(parts, core, layout.limits, device)
        else:
            self._packer = HostPacker(parts, core, device)
        self.graph_caches = () if self._packer.graphs is None else (self._packer.graphs,)

    def __call__(self, inputs: Values, sizes: Sizes, checks: ValueChecks) -> Values:
        values = inputs | run_named(self._before, inputs, self._early)
        checks.start(values)
        if sizes is not self._last[0]:
            self._last = sizes, (size_of(self._dims[0], sizes), size_of(self._dims[1], sizes))
        batch, length = self._last[1]
        rows = [values[name] for name in self._packed]
        keep = None if self._keep is None else values[self._keep]
        packed = self._packer.pack(rows, keep, (batch, length))
        check_packed_tokens(self._layout, packed.tokens)
        for name, result in zip(self._unpacked, self._packer.run(packed), strict=True):
            features = result.shape[1:]
            if packed.places is not None:
                padded = result.new_zeros(batch * length, *features)
                result = padded.index_copy_(0, packed.places[: packed.tokens], result)
            elif not packed.inputs:
                # The next run overwrites the buffers.
                result = result.clone()
            values[name] = result.view(batch, length, *features)
        return values | run_named(self._after, values, self._late) if self._after.steps else values


def check_packed_tokens(layout: BatchLayout, tokens: int) -> None:
    layout.check_tokens(tokens, "padding at the ends of rows not counted")


def run_named(program: Program, values: Values, made: Sequence[str]) -> Values:
    outputs = program(*[values[name] for name in program.inputs])
    return dict(zip(made, outputs, strict=True))


def spans_from_mask(keep: np.ndarray, from_start: bool) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and places, from a row's first kept token, or its start, to its last kept one.

    Holes stay in: squeezing them out would change relative distances.
    """
    batch, length = keep.shape
    rows, first = np.arange(batch), keep.argmax(1)
    # A row with nothing kept gets its first token, so no batch is empty.
    end = np.where(keep[rows, first], row_ends(keep), 1)
    first = np.zeros_like(first) if from_start else first
    offsets = np.zeros(batch + 1, np.int32)
    np.cumsum(end - first, out=offsets[1:])
    places = np.repeat(rows * length + first - offsets[:-1], end - first)
    return offsets, places + np.arange(len(places))


class HostPacker:
    """For the CPU, or where a CUDA graph cannot hold the core."""

    graphs = None

    def __init__(self, parts: Parts, program: Program, device: torch.device) -> None:
        self._features = [tensor.shape[1:] for tensor in parts.core.inputs[1:]]
        self._program, self._device, self._from_start = program, device, parts.from_start

    def pack(self, rows: Tensors, keep: torch.Tensor | None, shape: tuple[int, int]) -> Packed:
        (batch, length), places = shape, None
        offsets = np.arange(batch + 1, dtype=np.int32) * length
        if keep is not None:
            offsets, found = spans_from_mask(keep.cpu().numpy(), self._from_start)
            if len(found) < batch * length:
                places = to_device(torch.from_numpy(found), self._device)
        rows = [r.reshape(batch * length, *f) for r, f in zip(rows, self._features, strict=True)]
        packed = [r.contiguous() if places is None else r.index_select(0, places) for r in rows]
        inputs = [to_device(torch.from_numpy(offsets), self._device), *packed]
        return Packed(batch, int(offsets[-1]), places, inputs)

    def run(self, packed: Packed) -> list[torch.Tensor]:
        return self._program(*packed.inputs)


class BufferPacker:
    """Packs on the GPU, into the buffers that all of the core's CUDA graphs read."""

    def __init__(
        self, parts: Parts, program: Program, limits: Limits, device: torch.device
    ) -> None:
        # Triton is needed on a GPU only.
        from .spans_kernel import launch_spans

        core, ranges, self._from_start = parts.core, parts.core_ranges(limits), parts.from_start
        tokens, sequences = ranges[TOKENS.name].max, ranges[OFFSETS.name].max - 1
        self._program, self._most, self._launch_spans = program, tokens, launch_spans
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
        most = {"tokens": tokens, "sequences": sequences}
        self._rule = TokenBuckets(core, program, [self._offsets, *self._rows], most)
        self.graphs = GraphCache(program, self._rule, device)
        one = torch.ones(1, 1, dtype=torch.bool, device=device)
        launch_spans(self._places[:1], self._offsets, self._ends, one, False)

    def pack(self, rows: Tensors, keep: torch.Tensor | None, shape: tuple[int, int]) -> Packed:
        """Fills the buffers, unless they have no room. The tokens are counted either way."""
        batch, padded = shape[0], shape[0] * shape[1]
        room = min(padded, self._most)
        if keep is None or padded <= min(NOT_WORTH_TRIMMING, room):
            if room == padded:
                self._copy_whole_rows(rows, shape)
            return Packed(batch, padded, None, ())
        self._whole, places = None, self._places[:room]
        self._launch_spans(places, self._offsets, self._ends, keep.contiguous(), self._from_start)
        for source, target in zip(rows, self._rows, strict=True):
            flat = source.reshape(padded, *target.shape[1:])
            torch.index_select(flat, 0, places, out=target[:room])
        # Last, because the GPU idles from this read until the core is launched.
        tokens = int(self._offsets[-1])
        return Packed(batch, tokens, None if tokens == padded else places, ())

    def run(self, packed: Packed) -> Tensors:
        """The outputs for the packed tokens. They hold until the next run."""
        tokens = packed.tokens
        sizes = {"tokens": tokens, "sequences": packed.sequences}
        if (captured := self.graphs.find(sizes)) is None:
            return self._program(*self._rule.inputs(sizes, ()))
        results = captured.replay()
        return results if tokens == captured.bucket["tokens"] else [r[:tokens] for r in results]

    def _copy_whole_rows(self, rows: Tensors, shape: tuple[int, int]) -> None:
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
