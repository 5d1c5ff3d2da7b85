"""Runs an encoder whose core works on packed tokens: pack, run the core, unpack."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...backends.program import Program
from ...batching.validate import check_token_count
from ...format.config import Limits
from ...format.dims import parse_dim, size_of
from ...format.markers import OFFSETS, TOKENS
from ...graph.walk import names
from ..parts import Parts
from ..value_checks import ValueChecks
from .packers import ExactSizes


class PackedRunner:
    def __init__(
        self, parts: Parts, programs: Sequence[Program], limits: Limits, device: torch.device
    ) -> None:
        self.programs = list(programs)
        self._before, self._core, self._after = programs
        self._limits = limits
        self._packed, self._unpacked = parts.packed, parts.unpacked
        self._early, self._late = names(parts.before.outputs), names(parts.after.outputs)
        self._keep, self._from_start = parts.keep, parts.mode == "from_start"
        self._dims = (parse_dim(parts.batch), parse_dim(parts.length))
        self._last: tuple[Mapping[str, int], tuple[int, int]] = {}, (0, 0)
        ranges = parts.core_ranges(limits)
        tokens, sequences = ranges[TOKENS.name].max, ranges[OFFSETS.name].max - 1
        self._sizes: Any = ExactSizes(parts.core, self._core, device)
        if device.type == "cuda" and self._core.uncapturable is None:
            # Triton is needed on a GPU only.
            from ..cuda_graphs.token_buckets import Buckets

            self._sizes = Buckets(parts.core, self._core, tokens, sequences, device)

    @property
    def graph_count(self) -> int:
        return len(self._sizes)

    def __call__(
        self, inputs: dict[str, torch.Tensor], sizes: Mapping[str, int], checks: ValueChecks
    ) -> dict[str, torch.Tensor]:
        values = inputs | _run(self._before, inputs, self._early)
        checks.start(values)
        if sizes is not self._last[0]:
            self._last = sizes, (size_of(self._dims[0], sizes), size_of(self._dims[1], sizes))
        batch, length = self._last[1]
        rows = [values[name] for name in self._packed]
        keep = None if self._keep is None else values[self._keep]
        packed = self._sizes.pack(rows, keep, self._from_start, (batch, length))
        check_token_count(self._limits, packed.tokens, "padding at the ends of rows not counted")
        for name, result in zip(self._unpacked, self._sizes.run(packed), strict=True):
            features = result.shape[1:]
            if packed.places is not None:
                padded = result.new_zeros(batch * length, *features)
                result = padded.index_copy_(0, packed.places[: packed.tokens], result)
            elif not packed.inputs:
                # The next run overwrites the buffers.
                result = result.clone()
            values[name] = result.view(batch, length, *features)
        return values | _run(self._after, values, self._late) if self._after.steps else values


def _run(
    program: Program, values: Mapping[str, torch.Tensor], made: Sequence[str]
) -> dict[str, torch.Tensor]:
    outputs = program(*[values[name] for name in program.inputs])
    return dict(zip(made, outputs, strict=True))
