"""Runs the source model, for the answers that an engine is held to and how closely."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from ..batching.draw import Inputs, draw_inputs
from ..batching.merge import find_merging
from ..batching.validate import InputRules
from ..errors import BuildError, CheckError, InputError, InvalidInputs
from ..format.cases import Case, LongCase
from ..format.config import CheckRecord, EngineConfig
from ..format.dims import plain
from ..format.dtypes import BF16, FP32
from ..format.layout import BatchLayout
from ..graph.conversions import array_from_tensor
from ..graph.evaluate import Probe
from ..graph.ir import Graph, Tensor
from ..graph.plugin_nodes import op_of
from ..graph.shape_inference import annotate_shapes
from ..options import BuildOptions
from ..passes.rewrite import Rewritten
from ..runtime.transfers import InputTensors
from ..sources.samples import load_samples
from ..sources.source import Source
from ..sources.torchscript.module import SavedModule
from .long import long_answer, stored_long_case
from .origins import drift_notes, take_module_answers, verify_conversion
from .reference import Reference, allowed_errors
from .sizes import small_sizes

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
    long: LongCase | None = None


def reference_answers(
    source: Source,
    unpruned: Graph | None,
    rewritten: Rewritten,
    precision: str,
    device: torch.device,
) -> Answers:
    """PyTorch's own error at `precision` is measured on `device`."""
    annotate_shapes(source.graph)
    options, config, long = source.options, rewritten.config, None
    needs_peaks = precision == "fp16" != config.precision
    answers = Answers([], {}, CheckRecord("off"), [])
    if needs_peaks or not options.no_check:
        logger.info("running the source model")
        reference = Reference(source.graph, needs_peaks)
        answers = _run_source(reference, source, rewritten)
        if answers.cases:
            long, found = long_answer(reference, source.graph, config, answers.cases)
            answers = replace(answers, record=replace(answers.record, long=found))
        # Its copy of the weights makes room for PyTorch's.
        del reference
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
    if long is not None and record.long is not None:
        for keep in rewritten.keeps:
            _leave_out_padding([long], rewritten.graph, keep, config)
        stored, found = stored_long_case(long, record.long, record.errors)
        answers, record = replace(answers, long=stored), replace(record, long=found)
    if unpruned is not None:
        notes += drift_notes(unpruned, cases)
    return replace(answers, record=record, notes=notes)


def _run_source(reference: Reference, source: Source, rewritten: Rewritten) -> Answers:
    options, config = source.options, rewritten.config
    cases = cases_from_source(reference, rewritten, options, source.module)
    if options.no_check:
        return Answers([], reference.peaks, CheckRecord("off"), [])
    allowed = {info.name: _MERGED_FP32_ERROR for info in config.outputs}
    merging = find_merging(reference, config, cases, allowed)
    return Answers(cases, reference.peaks, CheckRecord("off", source_merging=merging), [])


def cases_from_source(
    reference: Reference, rewritten: Rewritten, options: BuildOptions, module: SavedModule | None
) -> list[Case]:
    graph, config = rewritten.graph, rewritten.config
    if module is not None:
        drawn = [read_samples(module.samples, config)]
        for inputs in module.resized:
            # Those past the engine's limits are left out.
            with suppress(BuildError):
                drawn.append(read_samples(inputs, config))
    elif options.samples is not None:
        drawn = [read_samples(options.samples, config)]
    else:
        distances = [node.attrs.get("max_distance", 0) for node in graph.nodes if op_of(node)]
        sizes = small_sizes(config, max(distances, default=0))
        drawn = [draw_inputs(config, entry) for entry in sizes]
    cases, failure = [], None
    for inputs in drawn:
        try:
            cases.append(Case(inputs, reference(inputs), {}))
        except InvalidInputs as error:
            failure = error
    if module is not None and failure is not None:
        raise CheckError(
            f"PyTorch's ONNX export fails where the module runs ({failure}); if it froze a size, "
            "fix the shapes with --opt-shapes"
        )
    if not cases and options.samples is not None:
        raise CheckError(f"the source model fails on the samples: {failure}")
    if not cases:
        raise CheckError(
            f"the source model fails on drawn inputs ({failure}), so the engine cannot be "
            "checked; give valid ones with --samples FILE.npz"
        )
    for keep in rewritten.keeps:
        _leave_out_padding(cases, graph, keep, config)
    return cases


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
    given = load_samples(samples)
    for info in config.inputs:
        # An .npz file cannot hold bf16.
        if info.dtype == BF16.name and getattr(given.get(info.name), "dtype", None) == FP32:
            given[info.name] = given[info.name].astype(BF16)
    rules = InputRules(config)
    try:
        tensors = InputTensors(config.inputs)(given)
        inputs = {name: array_from_tensor(tensor.cpu()) for name, tensor in tensors.items()}
        rules.check_values(inputs, rules.sizes(inputs))
    except InputError as error:
        raise BuildError(f"the samples are not valid inputs: {error}") from None
    return inputs
