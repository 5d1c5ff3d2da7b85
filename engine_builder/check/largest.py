"""Runs an engine at its limits, where the source model would be too slow to compare with."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..batching.draw import draw_inputs
from ..errors import CheckError
from ..format.cases import Case
from ..format.dtypes import is_float
from ..graph.conversions import tensor_from_array
from ..runtime.engine import Engine
from ..runtime.verify import checked_run, describe_sizes
from .sizes import largest_sizes, tied_sizes


def verify_largest(engine: Engine, cases: Sequence[Case]) -> list[dict[str, int]]:
    """Run each dimension's limit, and refuse outputs that are no longer finite."""
    checked = largest_sizes(engine.config, engine.device.type == "cuda")
    finite = [
        info.name
        for info in engine.config.outputs
        if is_float(np.dtype(info.dtype))
        and all(np.isfinite(case.expected[info.name]).all() for case in cases)
    ]
    for index, sizes in enumerate(checked):
        try:
            outputs = _run_drawn(engine, sizes)
        except CheckError:
            if (tied := tied_sizes(engine.config, sizes)) == sizes:
                raise
            checked[index] = sizes = tied
            outputs = _run_drawn(engine, sizes)
        for name in finite:
            if not torch.isfinite(outputs[name]).all():
                raise CheckError(
                    f"output {name!r} is not finite at {describe_sizes(sizes)}; build with smaller "
                    "limits or a wider --precision"
                )
    return checked


def _run_drawn(engine: Engine, sizes: Mapping[str, int]) -> dict:
    inputs = draw_inputs(engine.config, sizes, padded=False)
    tensors = {name: tensor_from_array(a).to(engine.device) for name, a in inputs.items()}
    return checked_run(engine, tensors, sizes)
