"""Runs a short batch of an encoder as one CUDA graph: positions, the core and pooling together.

Launching the few nodes around the core takes the host longer than such a run takes the GPU. Rows
are padded up to a few lengths where the proof of merging shows that this changes no answer.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from ...analysis.merging.proof import prove_merging
from ...backends.program import Program, Step, Tensors
from ...batching.plan import meets
from ...format.config import EngineConfig
from ...format.dims import Dim, Sizes, dim_text
from ...format.layout import BatchLayout
from ...graph.conversions import TORCH_FROM_NUMPY
from ...graph.ir import Graph, Tensor
from ...graph.walk import names
from ..cuda_graphs.cache import BucketRule, Captured, GraphCache
from ..parts import MAIN, Parts
from ..value_checks import ValueChecks
from .base import Runner, Values, can_capture
from .packed import NOT_WORTH_TRIMMING, run_named

_LENGTHS = (32, 64, 128, 256)
# Where each graph needs contexts and kernels of its own, only one row of this length gets one.
_COSTLY_LENGTH = 128

logger = logging.getLogger("serrate")


def with_short_runs(
    runner: Runner, graph: Graph, parts: Parts, config: EngineConfig, device: torch.device
) -> Runner:
    """`runner` as it is, unless one CUDA graph can hold all its programs."""
    layout = BatchLayout.of(config)
    if set(layout.dims) != {parts.batch, parts.length} or parts.batch == parts.length:
        return runner
    if not all(can_capture(program, device) for program in runner.programs.values()):
        return runner
    try:
        return ShortRunner(runner, graph, parts, config, device)
    except (ValueError, RuntimeError) as error:
        # The model may refuse one of these shapes.
        logger.debug("short runs get no CUDA graph of their own: %s", error)
        return runner


class ShortBuckets(BucketRule):
    """Each batch size, at the few lengths that keep a run short. All are captured at load."""

    def __init__(
        self, graph: Graph, parts: Parts, config: EngineConfig, device: torch.device, costly: bool
    ) -> None:
        self._inputs, self._padding, self._device = graph.inputs, config.padding, device
        self.batch, self.length = parts.batch, parts.length
        batches, lengths = config.limits.dims[self.batch], config.limits.dims[self.length]
        tokens = min(NOT_WORTH_TRIMMING, config.limits.max_num_tokens or NOT_WORTH_TRIMMING)
        most = 1 if costly else batches.max
        rungs = {min(rung, lengths.max) for rung in ([_COSTLY_LENGTH] if costly else _LENGTHS)}
        self.at_load = [
            {self.batch: batch, self.length: length}
            for length in sorted(rungs, reverse=True)
            for batch in range(min(most, tokens // length), batches.min - 1, -1)
            if length >= lengths.min
        ]
        self.most = len(self.at_load)
        self._holding = {
            (bucket[self.batch], length): bucket
            for bucket in self.at_load
            for length in range(1, bucket[self.length] + 1)
        }

    def bucket(self, sizes: Sizes) -> Sizes | None:
        return self._holding.get((sizes[self.batch], sizes[self.length]))

    def inputs(self, bucket: Sizes, tensors: Tensors) -> Tensors:
        return [
            torch.full(
                [bucket.get(str(dim), dim) for dim in tensor.shape],
                self.fill(tensor.name),
                dtype=TORCH_FROM_NUMPY[tensor.dtype],
                device=self._device,
            )
            for tensor in self._inputs
        ]

    def fill(self, name: str) -> int:
        """What merging would put at an added position."""
        return self._padding.value if self._padding and self._padding.input == name else 0


@dataclass
class _Views:
    """A graph's buffers, cut to the length of the last run, and padding beyond it."""

    length: int = 0
    inputs: Tensors = field(default_factory=list)
    outputs: Tensors = field(default_factory=list)


class ShortRunner(Runner):
    def __init__(
        self, longer: Runner, graph: Graph, parts: Parts, config: EngineConfig, device: torch.device
    ) -> None:
        self.programs, self._longer = longer.programs, longer
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._public = len(config.outputs)
        self._rule = ShortBuckets(
            graph, parts, config, device, self.programs[MAIN].graphs_are_costly
        )
        program = _on_whole_rows(self.programs, graph, parts, device)
        self._graphs = GraphCache(program, self._rule, device)
        self.graph_caches = (*longer.graph_caches, self._graphs)
        self._views: dict[int, _Views] = {}
        self._pads = config.check.source_merging == "any_length" and all(
            _can_cut(tensor.shape, config) for tensor in graph.outputs
        )
        proof = prove_merging(graph, config) if self._pads else None
        self._pads = proof is not None and proof.merging == "any_length"
        self._condition = proof.condition if proof else None

    def __call__(self, inputs: Values, sizes: Sizes, checks: ValueChecks) -> Values:
        length, captured = sizes[self._rule.length], self._graphs.find(sizes)
        pads = captured is not None and captured.bucket[self._rule.length] != length
        if captured is None or (pads and not self._pads):
            return self._longer(inputs, sizes, checks)
        views = self._cut(captured, length)
        for view, tensor in zip(views.inputs, self._inputs, strict=True):
            view.copy_(inputs[tensor.name])
        captured.replay()
        # The next run overwrites the graph's outputs. The checks copy theirs before it does.
        public = [output.clone() for output in views.outputs[: self._public]]
        if pads and self._condition and not self._meets_condition(sizes, checks):
            return self._longer(inputs, sizes, checks)
        outputs = (*public, *views.outputs[self._public :])
        return inputs | dict(zip(names(self._outputs), outputs, strict=True))

    def _meets_condition(self, sizes: Sizes, checks: ValueChecks) -> bool:
        assert self._condition is not None
        arrays = checks.on_host()
        return self._condition.tensor in arrays and meets(self._condition, arrays, sizes)

    def _cut(self, captured: Captured, length: int) -> _Views:
        views = self._views.setdefault(id(captured), _Views())
        if views.length == length:
            return views
        if views.length > length:
            for view, tensor in zip(views.inputs, self._inputs, strict=True):
                view.fill_(self._rule.fill(tensor.name))

        def cut(buffers: Tensors, tensors: Sequence[Tensor]) -> Tensors:
            if length == captured.bucket[self._rule.length]:
                return buffers
            return [
                buffer[*(slice(length if str(d) == self._rule.length else None) for d in t.shape)]
                for buffer, t in zip(buffers, tensors, strict=True)
            ]

        views.inputs = cut(captured.inputs, self._inputs)
        views.outputs, views.length = cut(captured.outputs, self._outputs), length
        return views


def _can_cut(shape: Sequence[Dim] | None, config: EngineConfig) -> bool:
    """Whether each axis is fixed, the batch or the length, and no expression in them."""
    return shape is not None and all(
        isinstance(dim, int) or dim_text(dim) in config.limits.dims for dim in shape
    )


def _on_whole_rows(
    programs: Mapping[str, Program], graph: Graph, parts: Parts, device: torch.device
) -> Program:
    """The three programs as one, with each padded row a sequence of the core."""
    inputs, outputs = names(graph.inputs), names(graph.outputs)
    early, late = names(parts.before.outputs), names(parts.after.outputs)
    features = [tensor.shape[1:] for tensor in parts.core.inputs[1:]]
    axes = {str(d): (t.name, axis) for t in graph.inputs for axis, d in enumerate(t.shape)}
    (batch_of, batch_axis), (length_of, length_axis) = axes[parts.batch], axes[parts.length]

    @cache
    def offsets(batch: int, length: int) -> torch.Tensor:
        return length * torch.arange(batch + 1, dtype=torch.int32, device=device)

    def run(core: Program, *tensors: torch.Tensor) -> Tensors:
        values = dict(zip(inputs, tensors, strict=True))
        batch, length = values[batch_of].shape[batch_axis], values[length_of].shape[length_axis]
        values |= run_named(programs["before"], values, early)
        rows = [
            values[name].reshape(batch * length, *shape).contiguous()
            for name, shape in zip(parts.packed, features, strict=True)
        ]
        # Attention may read its mask before earlier kernels end. It cannot overtake a memory copy.
        results = core(offsets(batch, length).clone(), *rows)
        for name, result in zip(parts.unpacked, results, strict=True):
            values[name] = result.view(batch, length, *result.shape[1:])
        values |= run_named(programs["after"], values, late)
        return [values[name] for name in outputs]

    core = programs[MAIN]
    step = Step(
        "short run", inputs, outputs, partial(run, core), fork=lambda: partial(run, core.fork())
    )
    return Program([step], inputs, outputs)
