"""Takes the source's answer for one long sequence, as small inputs cannot show a threshold."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..errors import InvalidInputs
from ..format.cases import Case, LongCase, thinned
from ..format.config import AT_LIMIT, EngineConfig, LongCheck, OutputError
from ..format.layout import BatchLayout
from ..graph.ir import Graph
from ..graph.watch import Overrun
from ..runtime.verify import describe_sizes
from .cost import BUDGET, cost_of, with_all_shapes
from .drawn import Drawer
from .reference import CEILING, FP32_CEILING, NotRepeatable
from .sizes import long_sizes

logger = logging.getLogger("serrate")


def long_answer(
    drawer: Drawer, source: Graph, config: EngineConfig, cases: Sequence[Case]
) -> tuple[Case | None, LongCheck | None]:
    """The case, unless a small one is as long, and what the report says of it."""
    layout = BatchLayout.of(config)
    if not (dims := _sequence_dims(layout)):
        return None, None
    checked = [layout.sizes(case.inputs) for case in cases]
    reached, longest = max(
        (_longest_sequence(layout, case, dims), n) for n, case in enumerate(cases)
    )
    limit = max(config.limits.dims[dim].max for dim in dims)
    shaped, reason = with_all_shapes(source, layout.dims), AT_LIMIT
    for length in _lengths(limit, reached):
        sizes = long_sizes(config, dims, length, checked)
        cost = cost_of(shaped, sizes)
        if cost.work > BUDGET.work or cost.memory > BUDGET.memory:
            short_of = "memory" if cost.memory > BUDGET.memory else "time"
            reason = f"the source would take too much {short_of} at {length}"
            continue
        logger.info("running the source model at %s", describe_sizes(sizes))
        try:
            return drawer.case(sizes, long=True), LongCheck(sizes, reason)
        except NotRepeatable as error:
            return None, LongCheck(checked[longest], f"on drawn inputs {error}")
        except Overrun as error:
            return None, LongCheck(checked[longest], f"the source {error} at {length}")
        except InvalidInputs as error:
            reason = f"the source fails on inputs drawn at {length} ({error})"
    return None, LongCheck(checked[longest], reason)


def stored_long_case(
    case: Case, record: LongCheck, errors: Mapping[str, OutputError]
) -> tuple[LongCase, LongCheck]:
    """The case in the few values that are kept, and the record with what each output may be off."""
    return thinned(case), replace(record, errors=long_allowances(errors))


def long_allowances(errors: Mapping[str, OutputError]) -> dict[str, OutputError]:
    """PyTorch's own error at this length would be no measure: in bf16 it rounds the positions."""

    def doubled(allowed: float) -> float:
        # A quantized model's may be past the ceiling already.
        return max(allowed, min(CEILING, 2 * allowed), FP32_CEILING)

    return {name: replace(error, allowed=doubled(error.allowed)) for name, error in errors.items()}


def _sequence_dims(layout: BatchLayout) -> list[str]:
    """Without a length or rows, the other axes stand in, as the frames of a spectrogram."""
    roles = layout.roles
    along = [dim for dim in roles if roles[dim] in ("length", "rows")]
    return along or [dim for dim in roles if roles[dim] == "other"]


def _longest_sequence(layout: BatchLayout, case: Case, dims: Sequence[str]) -> int:
    sizes = layout.sizes(case.inputs)
    for dim, starts in layout.row_starts(case.inputs).items():
        sizes[dim] = int(np.diff(starts).max(initial=0))
    return max(sizes[dim] for dim in dims)


def _lengths(limit: int, reached: int) -> list[int]:
    """The limit, then each power of two below it, while they are longer than the small cases."""
    powers = (2**n for n in reversed(range((limit - 1).bit_length())))
    return [length for length in (limit, *powers) if length > reached]
