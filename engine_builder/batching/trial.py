"""Tries whether requests keep their answers when merged. It is a second guard behind the proof."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..errors import InvalidInputs, SerrateError
from ..format.cases import Case, error_of, output_scales
from ..format.config import EngineConfig, Merging
from ..format.layout import BatchLayout
from .draw import Inputs
from .merge import Merger

Run = Callable[[Inputs], Mapping[str, np.ndarray]]


def find_merging(
    run: Run, config: EngineConfig, cases: Sequence[Case], allowed: Mapping[str, float]
) -> Merging:
    merger = Merger(config, pad=False)
    if merger.obstacle:
        return "never"
    layout = merger.layout
    counts = [layout.count_sequences(layout.sizes(case.inputs)) or 0 for case in cases]
    case, count = next(((c, n) for c, n in zip(cases, counts, strict=True) if n > 1), (None, 0))
    if case is None:
        return "never"
    requests = [merger.cut(case.inputs, 0, 1), merger.cut(case.inputs, 1, count)]
    if not _agree(run, merger, requests, cases, allowed):
        return "never"
    merger = Merger(config, pad=True)
    shortened = _shortened(requests[0], layout)
    if shortened is None or merger.obstacle:
        return "same_length"
    agree = _agree(run, merger, [shortened, requests[1]], cases, allowed)
    return "any_length" if agree else "same_length"


def _agree(
    run: Run,
    merger: Merger,
    requests: Sequence[Inputs],
    cases: Sequence[Case],
    allowed: Mapping[str, float],
) -> bool:
    scales = output_scales(cases)
    try:
        sizes = [merger.layout.sizes(request) for request in requests]
        shares = merger.split(run(merger.merge(requests)), sizes)
        alone = [Case(request, dict(run(request)), {}) for request in requests]
    except (SerrateError, InvalidInputs):
        return False
    return all(
        error_of(case, name, found, scales[name]) <= allowed[name]
        for case, share in zip(alone, shares, strict=True)
        for name, found in share.items()
    )


def _shortened(request: Inputs, layout: BatchLayout) -> Inputs | None:
    """The request at half its length, if the engine knows how to pad it."""
    if (length := layout.padded_dim) is None:
        return None
    size, shapes = layout.sizes(request)[length], layout.shapes
    if (half := max(size // 2, layout.limits.dims[length].min)) == size:
        return None
    return {
        name: values[tuple(slice(half if dim == length else None) for dim in shapes[name])]
        for name, values in request.items()
    }
