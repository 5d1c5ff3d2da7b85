"""What every backend makes of a graph: steps that run in order, on the current stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...plugins.compat import kernel_too_large, out_of_resources
from ..report import listed

Tensors = Sequence[torch.Tensor]
Run = Callable[..., Tensors]


class Choice(NamedTuple):
    """What a backend chose for some layers as it loaded them."""

    topic: str
    layers: Sequence[str]
    text: str


@dataclass(frozen=True)
class Step:
    label: str
    # Tensor names. Constants are bound inside `run`, so they are not listed.
    inputs: Sequence[str]
    outputs: Sequence[str]
    run: Run
    # Why a CUDA graph cannot hold this step. None if it can.
    uncapturable: str | None = None
    # For a step with state that a captured graph must own: makes a `run` with fresh state.
    fork: Callable[[], Run] | None = None
    # The operators of a step that runs several nodes, of which its label names only one.
    summary: str | None = None
    # It costs the host so much that even a large run gains from a CUDA graph.
    slow_to_launch: bool = False
    choices: Sequence[Choice] = ()
    # The same as `run`, on NumPy arrays. None if it needs PyTorch.
    run_arrays: Callable[..., Any] | None = None
    # The GPU memory that each fork holds.
    fork_bytes: int = 0


class Program:
    """Writes to no input but a cache. An output may be a view of an input or of a constant."""

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self.steps, self.inputs, self.outputs = list(steps), list(inputs), list(outputs)
        last_use = {
            name: i for i, step in enumerate(steps) for name in (*step.outputs, *step.inputs)
        }
        self._finished: list[list[str]] = [[] for _ in steps]
        for name in last_use.keys() - set(outputs):
            self._finished[last_use[name]].append(name)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """Call it under `exact_arithmetic`, with contiguous tensors on the program's device."""
        values = dict(zip(self.inputs, tensors, strict=True))
        for step, finished in zip(self.steps, self._finished, strict=True):
            try:
                read = map(values.__getitem__, step.inputs)
                values.update(zip(step.outputs, step.run(*read), strict=True))
            except out_of_resources() as error:
                raise kernel_too_large(error) from error
            for name in finished:
                del values[name]
        return [values[name] for name in self.outputs]

    @property
    def uncapturable(self) -> str | None:
        return next((f"{s.label} {s.uncapturable}" for s in self.steps if s.uncapturable), None)

    @property
    def choices(self) -> list[Choice]:
        return [choice for step in self.steps for choice in step.choices]

    @property
    def graphs_are_costly(self) -> bool:
        """Whether each CUDA graph needs state of its own, as a TensorRT context is."""
        return any(step.fork for step in self.steps)

    def on_arrays(self) -> Callable[..., Any] | None:
        """The same program for NumPy arrays, if every step can take them."""
        steps = [replace(step, run=step.run_arrays) for step in self.steps if step.run_arrays]
        return Program(steps, self.inputs, self.outputs) if len(steps) == len(self.steps) else None

    @property
    def fork_bytes(self) -> int:
        return sum(step.fork_bytes for step in self.steps)

    def fork(self) -> "Program":
        """A program for one CUDA graph. Run it once at the graph's shapes, then capture it."""
        if not self.graphs_are_costly:
            return self
        steps = [replace(step, run=step.fork()) if step.fork else step for step in self.steps]
        return Program(steps, self.inputs, self.outputs)


def choice_notes(programs: Sequence[Program]) -> list[str]:
    """A line of the report for each choice, with all the layers that got it."""
    layers: dict[tuple[str, str], list[str]] = {}
    for choice in (choice for program in programs for choice in program.choices):
        layers.setdefault((choice.topic, choice.text), []).extend(choice.layers)
    return [f"{topic}: {listed(names)}: {text}" for (topic, text), names in layers.items()]
