"""Compares the source graph with what it was made from.

The reference is the model after its opset was raised, or it was exported, spelled out or pruned.
So each of those steps needs a comparison of its own.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..batching.draw import Inputs
from ..errors import BackendError, CheckError, InvalidInputs
from ..format.cases import Case, error_of, output_scales, worst_errors
from ..format.dtypes import FP32, NARROW, is_float
from ..graph.edit import copy_graph
from ..graph.files import model_from_file
from ..graph.ir import Graph
from ..graph.shape_inference import annotate_shapes
from ..options import BuildOptions
from ..passes.qdq import spell_out_pairs
from ..passes.simplify import simplify
from ..sources.old_opsets import OLDEST_OPSET, opset_of
from ..sources.onnx_file import read_source
from .reference import CEILING, FLOORS, Reference, quantises

# Far above rounding, and far below a lost write or a frozen size.
_FP32_GAP, _NARROW_GAP = 1e-3, 0.05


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
    for name, error in worst_errors(before, after).items():
        if error > FLOORS[FP32]:
            raise CheckError(
                f"raising the opset {step} changes output {name!r} by {error:.2g} but may by "
                f"{FLOORS[FP32]:.2g}; {remedy}"
            )
    return [f"opset: raised {step}, with the same answers in the check"]


def take_file_answers(cases: Sequence[Case], written: Graph) -> None:
    """`cases` hold the answers of the graph as it was read, and get the file's."""
    if not cases:
        return
    annotate_shapes(written)
    reference = Reference(written, measure_peaks=False)
    try:
        answers = [reference(case.inputs) for case in cases]
    except InvalidInputs as error:
        raise CheckError(
            f"the source model fails on the check's inputs ({error}); give valid ones with "
            "--samples FILE.npz"
        ) from None
    most = CEILING if quantises(written) else _FP32_GAP
    for name, gap in worst_errors(cases, answers).items():
        if gap > most and is_float(answers[0][name].dtype):
            raise CheckError(
                f"spelling out ONNX Runtime's operators, or replacing embedding bags, changes "
                f"output {name!r} by {gap:.2g} but may by {most:.2g}; build the model as it was "
                "before any optimiser changed it"
            )
    for case, found in zip(cases, answers, strict=True):
        case.expected = found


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


def pair_drifts(source: Graph, cases: Sequence[Case]) -> dict[str, float]:
    """How far the rounding in a file's Q/DQ pairs moves each output."""
    graph = copy_graph(source)
    simplify(graph)
    spell_out_pairs(graph, fuses=False, rounds=False)
    reference = Reference(graph, measure_peaks=False)
    try:
        return worst_errors(cases, [reference(case.inputs) for case in cases])
    except InvalidInputs:
        # The engine is then held to the stricter test.
        return dict.fromkeys(cases[0].expected, 0.0)


def left_out_notes(whole: Graph, cases: Sequence[Case]) -> list[str]:
    """`cases` hold the answers of `whole` without the Q/DQ pairs inside its attention."""
    reference = Reference(whole, measure_peaks=False)
    try:
        gaps = worst_errors(cases, [reference(case.inputs) for case in cases])
    except InvalidInputs as error:
        return [f"Q/DQ: the file as written fails on the check's inputs ({error})"]
    against = "the check is against the model without them"
    return [f"Q/DQ: leaving those out moves {n} by {gap:.1%}; {against}" for n, gap in gaps.items()]


def drift_notes(
    exact: Graph, cases: Sequence[Case], options: BuildOptions, written: Graph | None
) -> list[str]:
    """`cases` hold the answers of the model that pruning or quantizing made of `exact`."""
    topic, change, changed, digits = "sparsity", "pruning", "pruned", 1
    if options.table_quantization != "none":
        change = "pruning with quantizing" if options.sparsity == "prune" else "quantizing"
        topic, changed, digits = "tables", "quantized", 3
    if not cases:
        return [f"{topic}: how far {change} moves the outputs was not measured (--no-check)"]
    annotate_shapes(exact)
    reference = Reference(exact, measure_peaks=False)
    try:
        before = [Case(case.inputs, reference(case.inputs), case.compared) for case in cases]
    except InvalidInputs as error:
        return [f"{topic}: the un{changed} model fails on the check's inputs ({error})"]
    if written is not None:
        take_file_answers(before, written)
    against = f"the check is against the {changed} model"
    return [
        f"{topic}: {change} moves {name} by {error:.{digits}%}; {against}"
        for name, error in worst_errors(before, [case.expected for case in cases]).items()
    ]
