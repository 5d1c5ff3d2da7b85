"""What an engine needs of the thing that runs its programs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ...backends.program import Program
from ...format.dims import Sizes
from ...format.layout import Arrays
from ..cuda_graphs.cache import GraphCache
from ..value_checks import ValueChecks

Values = dict[str, torch.Tensor]


class Runner(ABC):
    """Runs named programs, and owns what they keep between runs: buffers and CUDA graphs."""

    # In running order.
    programs: dict[str, Program]
    graph_caches: Sequence[GraphCache] = ()
    # A run without PyTorch: from checked inputs, in order, to outputs that the caller may keep.
    run_arrays: Callable[[Arrays, Sizes], Sequence[np.ndarray]] | None = None

    @abstractmethod
    def __call__(self, inputs: Values, sizes: Sizes, checks: ValueChecks) -> Values:
        """The inputs, on the device, with the outputs and the values that must be checked."""


def can_capture(program: Program, device: torch.device) -> bool:
    return device.type == "cuda" and program.uncapturable is None
