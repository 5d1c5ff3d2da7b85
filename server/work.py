"""What the planner, the batcher and the runner hand to each other."""

from typing import NamedTuple

from ..engine_builder.batching.plan import Arrays


class Answer(NamedTuple):
    outputs: Arrays
    # For each output that has any, the count of NaNs and infinities.
    non_finite: dict[str, int]


class Run(NamedTuple):
    """One call of the engine. Times are seconds, on `time.perf_counter`'s clock."""

    started: float
    merging: float
    computing: float
    splitting: float
    sequences: int
    tokens: int
