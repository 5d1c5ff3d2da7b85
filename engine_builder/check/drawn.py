"""Finds inputs that the source model takes, and says why if there are none."""

import math
from collections.abc import Mapping

from ..batching.draw import draw_inputs
from ..errors import CheckError, InvalidInputs
from ..format.cases import Case, repeated
from ..format.config import EngineConfig
from ..format.dtypes import is_float
from ..format.layout import BatchLayout
from ..graph.watch import Overrun, watched
from .reference import NotFinite, NotRepeatable, Reference
from .sizes import small_sizes, spare_sizes

# Only a loop can run for ever, and drawn inputs may make it.
LOOP_SECONDS, _LOOP_MEMORY = 60, 2**32


class Drawer:
    def __init__(self, reference: Reference, config: EngineConfig) -> None:
        self._reference, self._config = reference, config
        # Set once the source is not finite on floats of both signs, as under a logarithm.
        self.positive = False

    def case(self, sizes: Mapping[str, int], long: bool = False) -> Case:
        """Raises `InvalidInputs` where the source fails, and `Overrun` where it does not end."""
        try:
            return self._case(sizes, long, self.positive)
        except NotFinite:
            if self.positive or not any(is_float(info.dtype) for info in self._config.inputs):
                raise
        case = self._case(sizes, long, positive=True)
        self.positive = True
        return case

    def small_cases(self, max_distance: int) -> list[Case]:
        """Sizes that the source refuses are passed over. Longer ones then make up for them."""
        layout, cases, failure = BatchLayout.of(self._config), [], None
        wanted = small_sizes(self._config, max_distance)
        for sizes in (*wanted, *(s for s in spare_sizes(self._config) if s not in wanted)):
            counts = (layout.count_sequences(layout.sizes(case.inputs)) for case in cases)
            if sizes not in wanted and (failure is None or any(count != 1 for count in counts)):
                break
            try:
                cases.append(self.case(sizes))
            except NotRepeatable as error:
                raise unrepeatable(error) from None
            except InvalidInputs as error:
                failure = error
            except Overrun as error:
                raise CheckError(
                    f"the source model {error} on drawn inputs, and {self._reference.loop} may "
                    "be endless; give inputs on which it ends with --samples FILE.npz"
                ) from None
        if not cases:
            raise CheckError(
                f"the source model fails on drawn inputs ({failure}), so the engine cannot be "
                "checked; give valid ones with --samples FILE.npz"
            )
        return cases

    def _case(self, sizes: Mapping[str, int], long: bool, positive: bool) -> Case:
        inputs = draw_inputs(self._config, sizes, padded=not long, positive=positive)
        if long:
            inputs = {name: repeated(values, values.shape) for name, values in inputs.items()}
        limits = (LOOP_SECONDS, _LOOP_MEMORY) if self._reference.loop else (math.inf, math.inf)
        with watched(*limits):
            return Case(inputs, self._reference(inputs), {})


def unrepeatable(error: NotRepeatable) -> CheckError:
    return CheckError(
        f"the source model cannot be compared with an engine: {error}; give --samples on which "
        "the noise has no effect, or build with --no-check"
    )
