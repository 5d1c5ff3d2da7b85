"""How far pruning has moved a model's outputs."""

from collections.abc import Sequence

from ..errors import InvalidInputs
from ..format.cases import Case, error_of, output_scales
from ..graph.shape_inference import annotate_shapes
from ..graph.walk import Graph
from .reference import Reference


def drift_notes(unpruned: Graph, cases: Sequence[Case]) -> list[str]:
    """`cases` hold the pruned model's answers."""
    if not cases:
        return ["sparsity: how far pruning moves the outputs was not measured (--no-check)"]
    annotate_shapes(unpruned)
    reference = Reference(unpruned, measure_peaks=False)
    try:
        before = [Case(case.inputs, reference(case.inputs), case.compared) for case in cases]
    except InvalidInputs as error:
        return [f"sparsity: the unpruned model fails on the check's inputs ({error})"]
    pairs = list(zip(before, cases, strict=True))
    return [
        f"sparsity: pruning moves {name} by "
        f"{max(error_of(old, name, new.expected[name], scale) for old, new in pairs):.1%}; "
        "the check is against the pruned model"
        for name, scale in output_scales(before).items()
    ]
