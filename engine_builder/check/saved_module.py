"""Makes a saved module's answers the check's, in place of those of its export."""

from collections.abc import Callable, Sequence

from ..batching.draw import Inputs
from ..errors import CheckError, InvalidInputs
from ..format.cases import Case, error_of, output_scales
from ..format.dtypes import FP32, NARROW, is_float

# Far above rounding, and far below a lost write or a frozen size.
_FP32_GAP, _NARROW_GAP = 1e-3, 0.05


def take_module_answers(
    cases: Sequence[Case], module: Callable[[Inputs], Inputs], precision: str
) -> dict[str, float]:
    """Returns the gap between the two in each output, which is the module's own rounding."""
    scales = output_scales(cases)
    gaps = dict.fromkeys(scales, 0.0)
    for case in cases:
        try:
            answers = module(case.inputs)
        except InvalidInputs as error:
            raise CheckError(f"the module fails on inputs that it took before: {error}") from None
        narrow = precision != "fp32" or any(a.dtype in NARROW for a in answers.values())
        for name, values in answers.items():
            most = _NARROW_GAP if narrow else _FP32_GAP * is_float(values.dtype)
            if (gap := error_of(case, name, values, scales[name])) > most:
                shapes = {key: list(given.shape) for key, given in case.inputs.items()}
                raise CheckError(
                    f"at {shapes}, output {name!r} of PyTorch's ONNX export differs from the "
                    f"module's by {gap:.2g} but may differ by {most:.2g}; the exporter loses "
                    "writes through views and state kept between calls, so avoid those"
                )
            gaps[name] = max(gaps[name], gap)
            case.expected[name] = values.astype(FP32) if values.dtype in NARROW else values
    return gaps
