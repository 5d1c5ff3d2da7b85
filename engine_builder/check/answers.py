"""Runs the source model, for the answers that an engine is held to and how closely."""

import logging
from dataclasses import dataclass, replace

import torch

from ..analysis.request_mixing import mixing_node
from ..batching.merge_trial import find_merging
from ..format.cases import Case
from ..format.config import CheckRecord, Merging
from ..format.layout import BatchLayout
from ..graph.shape_inference import annotate_shapes
from ..graph.walk import Graph, describe
from ..passes.rewrite import Rewritten
from ..sources.source import Source
from .conversion import verify_conversion
from .drift import drift_notes
from .prepare import cases_from_source
from .reference import Reference
from .saved_module import take_module_answers
from .tolerance import allowed_errors

_MERGED_FP32_ERROR = 1e-4

logger = logging.getLogger("serrate")


@dataclass(frozen=True)
class Answers:
    # Empty with --no-check.
    cases: list[Case]
    # The magnitudes that an fp16 engine is scaled by.
    peaks: dict[str, float]
    record: CheckRecord
    notes: list[str]


def reference_answers(
    source: Source,
    unpruned: Graph | None,
    rewritten: Rewritten,
    precision: str,
    device: torch.device,
) -> Answers:
    """PyTorch's own error at `precision` is measured on `device`."""
    annotate_shapes(source.graph)
    answers, config = _run_source(source, rewritten, precision), rewritten.config
    cases, record, notes = answers.cases, answers.record, list(answers.notes)
    if source.onnx_file is not None:
        written = source.graph if unpruned is None else unpruned
        notes += verify_conversion(source.onnx_file, written, cases)
    if cases:
        logger.info("measuring PyTorch's own error in %s", precision)
        errors = allowed_errors(source.graph, cases, precision, device)
        if source.module is not None and unpruned is None:
            gaps = take_module_answers(cases, source.module, config.precision)
            errors = {
                name: replace(e, allowed=e.allowed + gaps[name]) for name, e in errors.items()
            }
            notes.append("source: TorchScript, and the check is against the module itself")
        sizes = [BatchLayout.of(config).sizes(case.inputs) for case in cases]
        record = replace(record, status="pending", sizes=sizes, errors=errors)
    if unpruned is not None:
        notes += drift_notes(unpruned, cases)
    return replace(answers, record=record, notes=notes)


def _run_source(source: Source, rewritten: Rewritten, precision: str) -> Answers:
    options, config = source.options, rewritten.config
    needs_peaks = precision == "fp16" != config.precision
    if options.no_check and not needs_peaks:
        return Answers([], {}, CheckRecord("off"), [])
    logger.info("running the source model")
    reference = Reference(source.graph, needs_peaks)
    cases = cases_from_source(reference, rewritten, options, source.module)
    if options.no_check:
        return Answers([], reference.peaks, CheckRecord("off"), [])
    allowed = {info.name: _MERGED_FP32_ERROR for info in config.outputs}
    merging: Merging = find_merging(reference, config, cases, allowed)
    notes = []
    if merging != "never" and (node := mixing_node(rewritten.graph, config)) is not None:
        merging, notes = "never", [f"merging: off, because {describe(node)} spans all the requests"]
    return Answers(cases, reference.peaks, CheckRecord("off", source_merging=merging), notes)
