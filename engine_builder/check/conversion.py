"""The reference is the model after its opset was raised, so that step needs a check of its own."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import BackendError, CheckError, InvalidInputs
from ..format.cases import Case, error_of, output_scales
from ..format.dtypes import FP32
from ..graph.files import model_from_file
from ..graph.shape_inference import annotate_shapes
from ..graph.walk import Graph
from ..sources.old_opsets import OLDEST_OPSET, opset_of
from ..sources.onnx_file import read_source
from .reference import Reference
from .tolerance import FLOORS


def verify_conversion(path: Path, source: Graph, cases: Sequence[Case]) -> list[str]:
    """Compares `source` with the file as written. Returns the notes."""
    opset = opset_of(model_from_file(path)) if source.opset == OLDEST_OPSET else None
    if opset is None or opset == OLDEST_OPSET:
        return []
    step, remedy = f"from {opset} to {OLDEST_OPSET}", "export the model with a newer opset"
    if not cases:
        return [f"opset: raised {step}, which was not checked (--no-check)"]
    try:
        written = Reference(read_source(path, as_written=True), measure_peaks=False)
        before = [Case(case.inputs, written(case.inputs), {}) for case in cases]
        annotate_shapes(source)
        converted = Reference(source, measure_peaks=False)
        after = [converted(case.inputs) for case in cases]
    except (BackendError, InvalidInputs) as error:
        raise CheckError(
            f"raising the opset {step} cannot be checked, as the file does not run as it is "
            f"({error}); {remedy}, or build with --no-check"
        ) from None
    for name, scale in output_scales(before).items():
        pairs = zip(before, after, strict=True)
        error = max(error_of(case, name, found[name], scale) for case, found in pairs)
        if error > FLOORS[FP32]:
            raise CheckError(
                f"raising the opset {step} changes output {name!r} by {error:.2g} but may by "
                f"{FLOORS[FP32]:.2g}; {remedy}"
            )
    return [f"opset: raised {step}, with the same answers in the check"]
