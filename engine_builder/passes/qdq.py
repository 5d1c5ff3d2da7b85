"""Spells out the Q/DQ pairs of a model with attention, so that the other passes see through them.

    DequantizeLinear(QuantizeLinear(x, scale), scale)  ->  Round(Clip(x / scale)) * scale

That keeps their meaning. The pairs on attention's scores and weights are left out instead, as
fused attention never stores those. Call it after `simplify`, which dequantizes the weights.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from ..format.dtypes import FLOATS, FP8, FP32
from ..graph.conversions import numpy_from_onnx
from ..graph.edit import Editor, redirect, tidy
from ..graph.ir import Graph, Node, Tensor
from ..graph.quantized_weights import LARGEST_FP8
from ..graph.rounding import applied, at_fp8_values
from ..graph.walk import is_constant, origin, present, producer, scalar_of, variables
from .simplify import MAYBE_NO_OPS

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_SCALINGS = ("Mul", "Div", "Cast", "Reshape")
_ADDITIONS = ("Add", "Sub", "Where")
# More than any exporter puts between the matmul and the softmax.
_MOST_STEPS = 24


class Pairs(NamedTuple):
    # The names of the DequantizeLinear nodes that fused attention does without.
    left_out: list[str]
    notes: list[str]
    # The names of the Softmax nodes that those were left out for.
    softmaxes: list[str]


def spell_out_pairs(
    graph: Graph, fuses: bool, rounds: bool = True, unfused: Container[str] = ()
) -> Pairs | None:
    """None if it changed nothing.

    Without `fuses` no pair is left out, and none ever is for a Softmax named in `unfused`.
    Without `rounds` the pairs only clip.
    """
    pairs = [node for node in graph.nodes if _is_pair(node)]
    softmaxes = [node for node in graph.nodes if node.op == "Softmax"] if pairs else []
    layers = [(node, steps) for node in softmaxes if (steps := _score_steps(node.inputs[0]))]
    if not layers:
        return None
    dropped, masked, bared = set(), 0, []
    paired = {id(node) for node in pairs}
    for softmax, steps in layers if fuses else ():
        added = [index for index, node in enumerate(steps) if node.op in _ADDITIONS]
        if added and any(node.op in _PAIR for node in steps[added[0] :]):
            masked += 1
        elif softmax.name not in unfused:
            around = paired.intersection(map(id, (*steps, *_after(softmax))))
            dropped |= around
            bared += [softmax.name] * bool(around)
    editor, left_out = Editor(graph), [node.name for node in pairs if id(node) in dropped]
    for node in (node for node in pairs if id(node) not in dropped):
        redirect(node.outputs[0], _spelled(editor, node, rounds))
    leave_out_pairs(graph, left_out)
    count = len(left_out)
    notes = [f"Q/DQ: {len(pairs) - count} pairs round as in the file, but no matmul is quantized"]
    if count:
        notes.append(f"Q/DQ: left out {count} pairs on attention's scores and weights, to fuse it")
    if masked:
        notes.append(
            f"Q/DQ: warning: {masked} attention layers round their scores after a mask or bias is "
            "added, so they cannot be fused; quantize only the model's matmuls"
        )
    return Pairs(left_out, notes, bared)


def leave_out_pairs(graph: Graph, names: Container[str]) -> None:
    for node in (node for node in graph.nodes if node.name in names):
        # A source is not simplified, so a no-op may still stand between the two.
        if first := producer(origin(node.inputs[0], MAYBE_NO_OPS), _PAIR[0]):
            redirect(node.outputs[0], first.inputs[0])
    tidy(graph)


def _is_pair(node: Node) -> bool:
    """Whether it is a DequantizeLinear that undoes a QuantizeLinear with one fixed scale."""
    first = producer(node.inputs[0], _PAIR[0]) if node.op == _PAIR[1] else None
    if first is None or first.inputs[0].dtype not in FLOATS or _bounds(first) is None:
        return False
    ours, theirs = ([scalar_of(t) for t in present(each.inputs[1:])] for each in (node, first))
    same_type = first.inputs[0].dtype == node.outputs[0].dtype
    return same_type and ours == theirs and None not in ours and (ours[0] or 0) > 0


def _code_type(quantize: Node) -> np.dtype:
    if zero := present(quantize.inputs[2:]):
        return zero[0].dtype
    code = quantize.attrs.get("output_dtype")
    return numpy_from_onnx(code) if code else np.dtype(np.uint8)


def _bounds(quantize: Node) -> tuple[float, float] | None:
    """The least and the greatest code, less the zero point. None for an unusual type."""
    dtype, zero = _code_type(quantize), sum(scalar_of(t) or 0 for t in quantize.inputs[2:])
    if dtype == FP8 and quantize.attrs.get("saturate", 1) and not zero:
        return -LARGEST_FP8, LARGEST_FP8
    return (np.iinfo(dtype).min - zero, np.iinfo(dtype).max - zero) if dtype.kind in "iu" else None


def _spelled(editor: Editor, pair: Node, rounds: bool) -> Tensor:
    quantize = pair.inputs[0].inputs[0]
    x, scale = quantize.inputs[0], float(quantize.inputs[1].values.item())
    codes = applied(editor, "Div", editor.cast(x, FP32), scale)
    codes = applied(editor, "Clip", codes, *_bounds(quantize) or ())
    if rounds and _code_type(quantize) == FP8:
        codes = at_fp8_values(editor, codes)
    elif rounds:
        codes = applied(editor, "Round", codes)
    return editor.cast(applied(editor, "Mul", codes, scale), x.dtype)


def _score_steps(tensor: Tensor, depth: int = _MOST_STEPS) -> list[Node]:
    """From a matmul of two computed tensors to `tensor`. Empty if it comes from none."""
    node = producer(tensor)
    if node is not None and node.op == "MatMul":
        return [] if any(map(is_constant, node.inputs)) else [node]
    if node is None or not depth or node.op not in (*_PAIR, *_SCALINGS, *_ADDITIONS, "Tanh"):
        return []
    found = (_score_steps(each, depth - 1) for each in variables(node.inputs))
    return next(([*steps, node] for steps in found if steps), [])


def _after(node: Node) -> list[Node]:
    """What a softmax's weights pass through before their matmul."""
    passing = (*_PAIR, "Cast", "Reshape", "Where")
    readers = [reader for reader in node.outputs[0].outputs if reader.op in passing]
    return [each for reader in readers for each in (reader, *_after(reader))]
