"""Runs the source model for what its layers read, and for its answers once those layers round."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..batching.draw import Inputs
from ..check.answers import Answers
from ..check.long import long_allowances
from ..check.reference import Reference, with_drift
from ..errors import CheckError, InvalidInputs
from ..format.cases import worst_errors
from ..format.config import OutputError
from ..format.dtypes import FP32, INT64, is_float
from ..graph.edit import Editor, copy_graph, set_input, tidy
from ..graph.ir import Graph, Node, Tensor
from ..graph.quantized_weights import LEAST_SCALE, depth_axis
from ..graph.rounding import fake_fp8, fake_int8, row_peaks
from ..graph.walk import OPEN_END
from .layers import Layer

# Of each run, for a layer's loss.
_MOST_ROWS = 128
# About what one layer's rounding does. A few outputs may show less drift by luck.
_LEAST_ALLOWED = {"fp8": 0.05, "int8": 0.02}
# The most that rounding moves a weight, as a share of the largest for its output.
_HALF_STEPS = {"fp8": 1 / 16, "int8": 1 / 126}


class Activations(NamedTuple):
    peak: float
    # Some of them, spread over every run.
    rows: np.ndarray


def _nodes_in(graph: Graph, layers: Sequence[Layer]) -> list[tuple[Layer, Node]]:
    """Each layer with each of its matmuls in a copy of the source."""
    nodes = {node.name: node for node in graph.nodes}
    named = [(layer, name) for layer in layers for name in (layer.name, *layer.repeats)]
    # A repeat that no output needs may be gone.
    return [(layer, nodes[name]) for layer, name in named if name in nodes]


def activations(
    source: Graph, layers: Sequence[Layer], runs: Sequence[Inputs]
) -> dict[str, Activations]:
    """What each layer reads. Only so much leaves ONNX Runtime, as samples may be large."""
    graph = copy_graph(source)
    editor, shown = Editor(graph), {}
    read = [node.inputs[0] for layer, node in _nodes_in(graph, layers) if node.name == layer.name]
    for layer, x in zip(layers, read, strict=True):
        if x.name not in shown:
            shown[x.name] = _summary(editor, editor.cast(x, FP32), layer.codes.values.shape[1])
    graph.outputs = [tensor for pair in shown.values() for tensor in pair]
    tidy(graph)
    reference = Reference(graph, measure_peaks=False)
    try:
        results = [reference(inputs) for inputs in runs]
    except InvalidInputs as error:
        raise CheckError(
            f"the inputs of the model's layers cannot be measured ({error}); give --samples on "
            "which they are finite, or leave out --quantization"
        ) from None
    found = {
        name: Activations(
            max(float(result[peaks.name].max(initial=0)) for result in results),
            np.concatenate([result[rows.name] for result in results]),
        )
        for name, (peaks, rows) in shown.items()
    }
    return {layer.name: found[x.name] for layer, x in zip(layers, read, strict=True)}


def _summary(editor: Editor, x: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """The peak of every row, and some of the rows."""
    rows = editor.add("Reshape", [x, editor.sizes([-1, depth])], FP32, None)
    shape = editor.add("Shape", [rows], INT64, [2])
    count = editor.add("Gather", [shape, editor.sizes([0])], INT64, [1])
    skipped = editor.add("Div", [count, editor.sizes([_MOST_ROWS])], INT64, [1])
    step = editor.add("Add", [skipped, editor.sizes([1])], INT64, [1])
    bounds = [editor.sizes([value]) for value in (0, OPEN_END, 0)]
    return row_peaks(editor, rows), editor.add("Slice", [rows, *bounds, step], FP32, None)


def _with_rounded_weights(source: Graph, layers: Sequence[Layer]) -> Graph:
    """`Reference` will widen the rest to fp32."""
    graph = copy_graph(source)
    editor, inputs, weights = Editor(graph), {}, {}
    for layer, node in _nodes_in(graph, layers):
        if (key := (node.inputs[0].name, id(layer.smoothing))) not in inputs:
            inputs[key] = layer.smoothed(editor, editor.cast(node.inputs[0], FP32))
        if id(layer.codes) not in weights:
            matrix = _rounded_weight(layer)
            weights[id(layer.codes)] = editor.constant(matrix if depth_axis(node) else matrix.T)
        set_input(node, 0, inputs[key])
        set_input(node, 1, weights[id(layer.codes)])
    tidy(graph)
    return graph


def _rounded_weight(layer: Layer) -> np.ndarray:
    """The reference shares the engine's codes, so wrong ones would pass for drift."""
    found, wanted = layer.codes.decoded(), layer.matrix.astype(FP32, copy=False)
    allowed = np.abs(wanted).max(1) * _HALF_STEPS[layer.codes.kind] + LEAST_SCALE
    if not (np.abs(found - wanted).max(1) <= allowed).all():
        raise CheckError(
            f"the {layer.codes.kind} weight of {layer.name!r} is further from the source's than "
            "rounding explains; leave out --quantization"
        )
    return found


def _round_inputs(graph: Graph, layers: Sequence[Layer]) -> None:
    editor, rounded = Editor(graph), {}
    for layer, node in _nodes_in(graph, layers):
        x = node.inputs[0]
        if (key := (x.name, layer.input_scale, layer.zero_point)) not in rounded:
            rounded[key] = (
                fake_fp8(editor, x, layer.input_scale)
                if layer.codes.kind == "fp8"
                else fake_int8(editor, x, layer.zero_point)
            )
        set_input(node, 0, rounded[key])
    tidy(graph)


def _answers_of(graph: Graph, answers: Answers, kind: str) -> Answers:
    """For the same inputs."""
    reference, long = Reference(graph, measure_peaks=False), answers.long
    try:
        cases = [replace(case, expected=reference(case.inputs)) for case in answers.cases]
        if long is not None:
            results = reference(long.inputs).items()
            long = replace(long, expected={name: long.kept_of(name, x) for name, x in results})
    except InvalidInputs as error:
        raise CheckError(f"the model fails in {kind} ({error}); leave out --quantization") from None
    return replace(answers, cases=cases, long=long)


def quantized_answers(
    source: Graph, layers: Sequence[Layer], answers: Answers
) -> tuple[Answers, Answers | None]:
    """From the source's `answers`: the fake-quantized one's, and those with only weights rounded.

    The first notes the drift, and allows for it.
    """
    kind = layers[0].codes.kind
    if not answers.cases:
        note = f"quantization: how far {kind} moves the outputs was not measured (--no-check)"
        return replace(answers, notes=[*answers.notes, note]), None
    graph = _with_rounded_weights(source, layers)
    unrounded = _answers_of(graph, answers, kind)
    _round_inputs(graph, layers)
    rounded = _answers_of(graph, answers, kind)
    found = [case.expected for case in rounded.cases]
    drifts, errors, notes = worst_errors(answers.cases, found), {}, list(answers.notes)
    for name, error in answers.record.errors.items():
        errors[name] = with_drift(error, drifts[name], _LEAST_ALLOWED[kind])
        moves = f"moves {name} by" if is_float(found[0][name].dtype) else f"changes, of {name},"
        notes.append(
            f"quantization: {kind} {moves} {drifts[name]:.1%}; the check is against the quantized "
            "model"
        )
    if kind == "fp8":
        # A whole number is not smooth: with other weights, other near ties flip in 16 bits.
        whole = {name: e for name, e in errors.items() if not is_float(found[0][name].dtype)}
        unrounded = _allowing(unrounded, answers.record.errors | whole)
    return _allowing(replace(rounded, notes=notes), errors), unrounded


def _allowing(answers: Answers, errors: dict[str, OutputError]) -> Answers:
    record = replace(answers.record, errors=errors)
    if answers.long is not None and record.long is not None:
        record = replace(record, long=replace(record.long, errors=long_allowances(errors)))
    return replace(answers, record=record)
