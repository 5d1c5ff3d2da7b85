"""Runs an encoder whose core works on packed tokens: pack, run the core, unpack."""

from collections.abc import Sequence

import torch

from ...backends.program import Program
from ...format.dims import Sizes, parse_dim, size_of
from ...format.layout import BatchLayout
from ...format.markers import OFFSETS, TOKENS
from ...graph.walk import names
from ..parts import MAIN, Parts
from ..value_checks import ValueChecks
from .base import Runner, Values, can_capture
from .packers import BufferPacker, HostPacker


class PackedRunner(Runner):
    def __init__(
        self, parts: Parts, programs: dict[str, Program], layout: BatchLayout, device: torch.device
    ) -> None:
        self.programs, self._layout = programs, layout
        self._before, core, self._after = programs["before"], programs[MAIN], programs["after"]
        self._packed, self._unpacked = parts.packed, parts.unpacked
        self._early, self._late = names(parts.before.outputs), names(parts.after.outputs)
        self._keep, self._from_start = parts.keep, parts.mode == "from_start"
        self._dims = (parse_dim(parts.batch), parse_dim(parts.length))
        self._last: tuple[Sizes, tuple[int, int]] = {}, (0, 0)
        ranges = parts.core_ranges(layout.limits)
        tokens, sequences = ranges[TOKENS.name].max, ranges[OFFSETS.name].max - 1
        if can_capture(core, device):
            self._packer = BufferPacker(parts.core, core, tokens, sequences, device)
        else:
            self._packer = HostPacker(parts.core, core, device)
        self.graphs = self._packer.graphs

    def __call__(self, inputs: Values, sizes: Sizes, checks: ValueChecks) -> Values:
        values = inputs | _run(self._before, inputs, self._early)
        checks.start(values)
        if sizes is not self._last[0]:
            self._last = sizes, (size_of(self._dims[0], sizes), size_of(self._dims[1], sizes))
        batch, length = self._last[1]
        rows = [values[name] for name in self._packed]
        keep = None if self._keep is None else values[self._keep]
        packed = self._packer.pack(rows, keep, self._from_start, (batch, length))
        self._layout.check_tokens(packed.tokens, "padding at the ends of rows not counted")
        for name, result in zip(self._unpacked, self._packer.run(packed), strict=True):
            features = result.shape[1:]
            if packed.places is not None:
                padded = result.new_zeros(batch * length, *features)
                result = padded.index_copy_(0, packed.places[: packed.tokens], result)
            elif not packed.inputs:
                # The next run overwrites the buffers.
                result = result.clone()
            values[name] = result.view(batch, length, *features)
        return values | _run(self._after, values, self._late) if self._after.steps else values


def _run(program: Program, values: Values, made: Sequence[str]) -> Values:
    outputs = program(*[values[name] for name in program.inputs])
    return dict(zip(made, outputs, strict=True))
