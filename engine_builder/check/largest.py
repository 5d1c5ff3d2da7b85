"""Runs an engine at its limits. Where it fails, the source model is asked before it is blamed."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
import torch

from ..batching.draw import Inputs, draw_inputs
from ..errors import CheckError, EngineError, InputError, InvalidInputs
from ..format.cases import Case
from ..format.config import CheckRecord, LongCheck
from ..format.dtypes import is_float
from ..format.layout import BatchLayout
from ..graph.conversions import tensor_from_array
from ..graph.ir import Graph
from ..graph.shape_inference import annotate_shapes
from ..runtime.engine import Engine
from ..runtime.verify import describe_sizes, remedies
from .cost import BUDGET, cost_of, with_all_shapes
from .reference import NotFinite, Reference
from .sizes import largest_sizes, tied_sizes

_LOWER = "lower the limits with --max-seq-len, --max-batch-size or --max-shapes"

logger = logging.getLogger("serrate")


class _SourceFailsToo(Exception):
    """Its argument is the source's error."""


def verify_largest(
    engine: Engine, cases: Sequence[Case], long: LongCheck | None, read_source: Callable[[], Graph]
) -> tuple[list[dict[str, int]], list[str]]:
    """Run each dimension's limit. Returns the sizes that ran, and notes on those that cannot."""
    config, ran, notes = engine.config, [], []
    trial = _Trial(engine, cases, cache(read_source))
    for sizes in largest_sizes(config, engine.device.type == "cuda"):
        if long is not None and long.errors and sizes == long.sizes:
            # It has just been compared there.
            ran.append(sizes)
            continue
        try:
            ran.append(trial.first_that_runs(sizes, config.check))
        except _SourceFailsToo as error:
            notes.append(
                f"limits: the source model itself fails at {describe_sizes(sizes)} ({error}), and "
                f"so does the engine; if it cannot go that far, {_LOWER}"
            )
            logger.warning("%s", notes[-1])
    return ran, notes


class _Trial:
    def __init__(self, engine: Engine, cases: Sequence[Case], source: Callable[[], Graph]) -> None:
        self._engine, self._config, self._source = engine, engine.config, source
        self._finite = [
            info.name
            for info in engine.config.outputs
            if is_float(np.dtype(info.dtype))
            and all(np.isfinite(case.expected[info.name]).all() for case in cases)
        ]

    def first_that_runs(self, sizes: dict[str, int], record: CheckRecord) -> dict[str, int]:
        """`sizes`, or failing those the same with the dimensions that may have to agree equal."""
        inputs = self._draw(sizes, record.positive_floats)
        fault = self._fault(inputs)
        if fault is not None and (tied := tied_sizes(self._config, sizes)) != sizes:
            sizes, inputs = tied, self._draw(tied, record.positive_floats)
            fault = self._fault(inputs)
        if fault is None:
            return sizes
        where = f"at {describe_sizes(sizes)}"
        try:
            asked = self._ask_source(inputs, sizes)
        except NotFinite as error:
            if self._fault(self._draw(sizes, positive=True)) is None:
                return sizes
            raise CheckError(
                f"the source model itself is not finite {where} ({error}); {_LOWER}, or give "
                "inputs that suit it with --samples FILE.npz"
            ) from None
        except InvalidInputs as error:
            raise _SourceFailsToo(error) from None
        source = "where the source model runs" if asked else "too large to try on the source model"
        raise CheckError(
            f"the engine fails {where}, {source}: {fault}; {_LOWER}, or try "
            f"{remedies(self._config)}"
        )

    def _draw(self, sizes: Mapping[str, int], positive: bool) -> Inputs:
        return draw_inputs(self._config, sizes, padded=False, positive=positive)

    def _fault(self, inputs: Inputs) -> str | None:
        device = self._engine.device
        try:
            found = self._engine.run(
                {n: tensor_from_array(a).to(device) for n, a in inputs.items()}
            )
        except (EngineError, InputError) as error:
            return str(error)
        wrong = [name for name in self._finite if not torch.isfinite(found[name]).all()]
        return f"output {wrong[0]!r} is not finite" if wrong else None

    def _ask_source(self, inputs: Inputs, sizes: Mapping[str, int]) -> bool:
        """Raises `InvalidInputs` if the source fails. False if it would cost too much to tell."""
        annotate_shapes(source := self._source())
        cost = cost_of(with_all_shapes(source, BatchLayout.of(self._config).dims), sizes)
        # The build would otherwise end here, so it is worth more than a long sequence is.
        if cost.work > 10 * BUDGET.work or cost.memory > 2 * BUDGET.memory:
            return False
        answers = Reference(source, measure_peaks=False)(inputs)
        for name in self._finite:
            if not np.isfinite(answers[name]).all():
                raise NotFinite(f"its output {name!r} overflows")
        return True
