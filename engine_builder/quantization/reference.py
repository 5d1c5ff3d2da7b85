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
from ..format.dtypes import FP32, INT64, is_float
from ..graph.edit import Editor, copy_graph, set_input, tidy
from ..graph.ir import Graph, Tensor
from ..graph.quantized_weights import depth_axis
from ..graph.rounding import fake_fp8, fake_int8, row_peaks
from ..graph.walk import OPEN_END
from .layers import Layer

# Of each run, for a layer's loss.
_MOST_ROWS = 128
# About what one layer's rounding does. A few outputs may show less drift by luck.
_LEAST_ALLOWED = {"fp8": 0.05, "int8": 0.02}


class Activations(NamedTuple):
    peak: float
    # Some of them, spread over every run.
    rows: np.ndarray


def _inputs_in(graph: Graph, layers: Sequence[Layer]) -> list[Tensor]:
    nodes = {node.name: node for node in graph.nodes}
    return [nodes[layer.name].inputs[0] for layer in layers]


def activations(
    source: Graph, layers: Sequence[Layer], runs: Sequence[Inputs]
) -> dict[str, Activations]:
    """What each layer reads. Only so much leaves ONNX Runtime, as samples may be large."""
    graph = copy_graph(source)
    editor, shown = Editor(graph), {}
    read = _inputs_in(graph, layers)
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


def _rounding(source: Graph, layers: Sequence[Layer]) -> Graph:
    """The source, with these layers fake-quantized. `Reference` will widen the rest to fp32."""
    graph = copy_graph(source)
    editor, nodes = Editor(graph), {node.name: node for node in graph.nodes}
    rounded, weights = {}, {}
    for layer, x in zip(layers, _inputs_in(graph, layers), strict=True):
        node, codes = nodes[layer.name], layer.codes
        if (
            key := (x.name, layer.input_scale, layer.zero_point, id(layer.smoothing))
        ) not in rounded:
            wide = layer.smoothed(editor, editor.cast(x, FP32))
            rounded[key] = (
                fake_fp8(editor, wide, layer.input_scale)
                if codes.kind == "fp8"
                else fake_int8(editor, wide, layer.zero_point)
            )
        if id(codes) not in weights:
            matrix = codes.decoded()
            weights[id(codes)] = editor.constant(matrix if depth_axis(node) else matrix.T)
        set_input(node, 0, rounded[key])
        set_input(node, 1, weights[id(codes)])
    tidy(graph)
    return graph


def quantized_answers(source: Graph, layers: Sequence[Layer], answers: Answers) -> Answers:
    """`answers` are the source's. The result has the fake-quantized one's, and notes the drift."""
    kind, cases, long = layers[0].codes.kind, answers.cases, answers.long
    if not cases:
        note = f"quantization: how far {kind} moves the outputs was not measured (--no-check)"
        return replace(answers, notes=[*answers.notes, note])
    reference = Reference(_rounding(source, layers), measure_peaks=False)
    try:
        found = [reference(case.inputs) for case in cases]
        if long is not None:
            results = reference(long.inputs).items()
            long = replace(long, expected={name: long.kept_of(name, x) for name, x in results})
    except InvalidInputs as error:
        raise CheckError(f"the model fails in {kind} ({error}); leave out --quantization") from None
    drifts, errors, notes = worst_errors(cases, found), {}, list(answers.notes)
    for name, error in answers.record.errors.items():
        errors[name] = with_drift(error, drifts[name], _LEAST_ALLOWED[kind])
        moves = f"moves {name} by" if is_float(found[0][name].dtype) else f"changes, of {name},"
        notes.append(
            f"quantization: {kind} {moves} {drifts[name]:.1%}; the check is against the quantized "
            "model"
        )
    record = replace(answers.record, errors=errors)
    if long is not None and record.long is not None:
        record = replace(record, long=replace(record.long, errors=long_allowances(errors)))
    cases = [replace(case, expected=each) for case, each in zip(cases, found, strict=True)]
    return replace(answers, cases=cases, long=long, record=record, notes=notes)
