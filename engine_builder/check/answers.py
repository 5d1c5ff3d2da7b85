"""Runs the source model, for the answers that an engine is held to and how closely."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from ..batching.draw import Inputs
from ..batching.trial import find_merging
from ..batching.validate import InputRules
from ..errors import BuildError, CheckError, InputError, InvalidInputs
from ..format.cases import Case, LongCase
from ..format.config import CheckRecord, EngineConfig
from ..format.dims import plain
from ..format.layout import BatchLayout
from ..graph.conversions import array_from_tensor
from ..graph.edit import copy_graph
from ..graph.evaluate import Probe
from ..graph.ir import Graph, Tensor
from ..graph.plugin_nodes import op_of
from ..graph.shape_inference import annotate_shapes
from ..options import BuildOptions
from ..passes.qdq import leave_out_pairs
from ..passes.rewrite import Rewritten
from ..runtime.transfers import InputTensors
from ..sources.samples import load_samples, sample_as
from ..sources.source import Source
from ..sources.torchscript.module import SavedModule
from .drawn import Drawer, unrepeatable
from .long import long_answer, stored_long_case
from .origins import (
    drift_notes,
    left_out_notes,
    pair_drifts,
    take_file_answers,
    take_module_answers,
    verify_conversion,
)
from .reference import NotRepeatable, Reference, allowed_errors, with_drift

_MERGED_FP32_ERROR = 1e-4

logger = logging.getLogger("serrate")


@dataclass(frozen=True)
class Answers:
    # The graph that gave them.
    source: Graph
    # Empty with --no-check.
    cases: list[Case]
    # The magnitudes that an fp16 engine is scaled by.
    peaks: dict[str, float]
    record: CheckRecord
    notes: list[str]
    long: LongCase | None = None
    # The short inputs that it ran, which it may have done with --no-check too.
    runs: Sequence[Inputs] = ()
    # How far the file's own Q/DQ pairs move each output.
    drifts: Mapping[str, float] = field(default_factory=dict)


def reference_answers(
    source: Source,
    unpruned: Graph | None,
    rewritten: Rewritten,
    precision: str,
    device: torch.device,
) -> Answers:
    """PyTorch's own error at `precision` is measured on `device`.

    `unpruned` is the source before it was pruned or its tables were quantized, if either happened.
    """
    annotate_shapes(whole := source.graph)
    if rewritten.pairs and rewritten.pairs.left_out:
        source = replace(source, graph=copy_graph(whole))
        left_out = rewritten.pairs.left_out
        repeats = [other for name in left_out for other in rewritten.repeats.get(name, ())]
        leave_out_pairs(source.graph, {*left_out, *repeats})
    options, config, long = source.options, rewritten.config, None
    needs_peaks = precision == "fp16" != config.precision
    answers = Answers(source.graph, [], {}, CheckRecord("off"), [])
    if needs_peaks or options.measures_activations or not options.no_check:
        logger.info("running the source model")
        reference = Reference(source.graph, needs_peaks, repeatable=not options.no_check)
        drawer = Drawer(reference, config)
        answers = _run_source(reference, drawer, source, rewritten)
        if answers.cases:
            long, found = long_answer(drawer, source.graph, config, answers.cases)
            record = replace(answers.record, long=found, positive_floats=drawer.positive)
            answers = replace(answers, record=record)
        # Its copy of the weights makes room for PyTorch's.
        del reference, drawer
    cases, record, notes = answers.cases, answers.record, list(answers.notes)
    if source.written is not None and unpruned is None:
        take_file_answers([*cases, *filter(None, [long])], source.written)
    if source.onnx_file is not None:
        written = whole if unpruned is None else unpruned
        notes += verify_conversion(source.onnx_file, written, cases)
    if cases and source.graph is not whole:
        notes += left_out_notes(whole, cases)
    if cases:
        logger.info("measuring PyTorch's own error in %s", precision)
        errors = allowed_errors(source.graph, cases, precision, device)
        for name, drift in answers.drifts.items():
            errors[name] = with_drift(errors[name], drift)
            notes.append(f"Q/DQ: rounding moves {name} by {drift:.1%}, which the check allows for")
        if source.module is not None and unpruned is None:
            gaps = take_module_answers(cases, source.module, config.precision)
            errors = {
                name: replace(e, allowed=e.allowed + gaps[name]) for name, e in errors.items()
            }
            notes.append("source: TorchScript, and the check is against the module itself")
        sizes = [BatchLayout.of(config).sizes(case.inputs) for case in cases]
        record = replace(record, status="pending", sizes=sizes, errors=errors)
    if long is not None and record.long is not None:
        for keep in rewritten.keeps:
            _leave_out_padding([long], rewritten.graph, keep, config)
        stored, found = stored_long_case(long, record.long, record.errors)
        answers, record = replace(answers, long=stored), replace(record, long=found)
    if unpruned is not None:
        notes += drift_notes(unpruned, cases, options, source.written)
    return replace(answers, record=record, notes=notes)


def _run_source(
    reference: Reference, drawer: Drawer, source: Source, rewritten: Rewritten
) -> Answers:
    options, config = source.options, rewritten.config
    cases = cases_from_source(reference, drawer, rewritten, options, source.module)
    runs = [case.inputs for case in cases]
    answers = Answers(source.graph, [], reference.peaks, CheckRecord("off"), [], runs=runs)
    if options.no_check:
        return answers
    drifts = pair_drifts(source.graph, cases) if rewritten.pairs else {}
    allowed = {out.name: _MERGED_FP32_ERROR + 2 * drifts.get(out.name, 0) for out in config.outputs}
    merging = find_merging(reference, config, cases, allowed)
    record = CheckRecord("off", source_merging=merging)
    return replace(answers, cases=cases, record=record, drifts=drifts)


def cases_from_source(
    reference: Reference,
    drawer: Drawer,
    rewritten: Rewritten,
    options: BuildOptions,
    module: SavedModule | None,
) -> list[Case]:
    graph, config = rewritten.graph, rewritten.config
    if options.samples is not None:
        samples = read_samples(module.samples if module else options.samples, config)
        cases = _given_cases(reference, samples, config, module)
    else:
        distances = [node.attrs.get("max_distance", 0) for node in graph.nodes if op_of(node)]
        cases = drawer.small_cases(max(distances, default=0))
    for keep in rewritten.keeps:
        _leave_out_padding(cases, graph, keep, config)
    return cases


def _given_cases(
    reference: Reference, samples: Inputs, config: EngineConfig, module: SavedModule | None
) -> list[Case]:
    given = [samples]
    for inputs in module.resized if module else ():
        # Those past the engine's limits are left out.
        with suppress(BuildError):
            given.append(read_samples(inputs, config))
    try:
        return [Case(inputs, reference(inputs), {}) for inputs in given]
    except NotRepeatable as error:
        raise unrepeatable(error) from None
    except InvalidInputs as error:
        if module is None:
            raise CheckError(f"the source model fails on the samples: {error}") from None
        raise CheckError(
            f"PyTorch's ONNX export fails where the module runs ({error}); if it froze a size, "
            "fix the shapes with --opt-shapes"
        ) from None


def _leave_out_padding(
    cases: Sequence[Case], graph: Graph, keep: Tensor, config: EngineConfig
) -> None:
    probe = Probe(graph, [keep], []) if keep.inputs else None
    batch, length = keep.shape
    for case in cases:
        sizes = BatchLayout.of(config).sizes(case.inputs)
        kept = np.asarray(probe(sizes, case.inputs)[0] if probe else case.inputs[keep.name])
        for output in graph.outputs[: len(config.outputs)]:
            if list((output.shape or ())[:2]) == [batch, length]:
                case.compared[output.name] = kept
            elif list((output.shape or ())[:1]) == [plain(batch * length)]:
                case.compared[output.name] = kept.reshape(-1)


def read_samples(samples: str | PathLike[str] | Mapping[str, Any], config: EngineConfig) -> Inputs:
    """The user's example inputs, checked as a run's are."""
    types = {info.name: np.dtype(info.dtype) for info in config.inputs}
    given = load_samples(samples, types)
    given |= {name: sample_as(name, given[name], types[name]) for name in types if name in given}
    rules = InputRules(config)
    try:
        tensors = InputTensors(config.inputs)(given)
        inputs = {name: array_from_tensor(tensor.cpu()) for name, tensor in tensors.items()}
        rules.check_values(inputs, rules.sizes(inputs))
    except InputError as error:
        raise BuildError(f"the samples are not valid inputs: {error}") from None
    return inputs
