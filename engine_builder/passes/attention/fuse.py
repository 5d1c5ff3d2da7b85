"""Replaces softmax attention by `jagged_attention`.

    Softmax(MatMul(q, k) * scale + bias + mask) @ v     [batch, heads, length, ...]
 -> jagged_attention(q, k, v, offsets, table, key_mask)  [batch * length, heads, ...]

This file finds the skeleton. `terms.py` works out what is added to the scores.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....plugins.checks import MAX_HEAD_SIZE
from ....plugins.op import NAMESPACE
from ...format.config import Limits
from ...format.dims import Dim, is_static
from ...format.dtypes import BOOL, FLOATS, INT32, INT64
from ...graph.conversions import onnx_from_numpy
from ...graph.edit import Editor, copy_graph, redirect, tidy
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import (
    COMPARISONS,
    MASKED,
    RESHAPES,
    Declined,
    describe,
    is_constant,
    only_reader,
    origin,
    producer,
    scalar_of,
)
from ..packing.core import Layer
from ..packing.pack import reaches_keyless_queries
from ..reshapes import collapse_layouts
from .terms import Scores, TermReader, Terms

_SCORE_STEPS = ("Add", "Sub", "Mul", "Div", "Cast", "Where", "Max")
_PACKAGED = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_PACKAGED_REASON = "it is one node of a kind that is left whole; export it as plain operators"


class _Match(NamedTuple):
    softmax: Node
    scores: Scores
    mix: Node
    terms: Terms


@dataclass
class Fusion:
    layers: list[Layer]
    terms: list[Terms]
    # (the Softmax's name, the reason)
    declined: list[tuple[str, str]]

    def notes(self) -> list[str]:
        total = len(self.layers) + len(self.declined)
        kinds = Counter(terms.describe() for terms in self.terms)
        notes = [f"attention: fused {count} of {total} ({kind})" for kind, count in kinds.items()]
        for reason, count in Counter(reason for _, reason in self.declined).items():
            first = next(name for name, why in self.declined if why == reason)
            notes.append(f"attention: declined {count} of {total}, from {first!r}: {reason}")
        return notes


def fuse_attention(graph: Graph, limits: Limits) -> Fusion:
    hoist_mask_tests(graph)
    matches, declined = _match_layers(graph, limits)
    # Under a causal mask, padding on the left has no key. The kernel gives zeros there, while the
    # model gives whatever its way of masking leads to.
    keyless = [match for match in matches if match.terms.causal and match.terms.mask]
    if keyless and _keyless_queries_matter(copy_graph(graph), limits):
        reason = "it is causal, and padding on the left, which has no key, may reach an output"
        declined += [(match.softmax.name, reason) for match in keyless]
        matches = [match for match in matches if not (match.terms.causal and match.terms.mask)]
    return Fusion(_fuse(graph, matches), [match.terms for match in matches], declined)


def _keyless_queries_matter(trial: Graph, limits: Limits) -> bool:
    layers = _fuse(trial, _match_layers(trial, limits)[0])
    collapse_layouts(trial)
    return reaches_keyless_queries(trial, layers, limits)


def _match_layers(graph: Graph, limits: Limits) -> tuple[list[_Match], list[tuple[str, str]]]:
    editor, reader = Editor(graph), TermReader(graph, limits)
    matches, declined = [], []
    for softmax in graph.nodes:
        if softmax.op in _PACKAGED:
            declined.append((softmax.name, _PACKAGED_REASON))
        if softmax.op != "Softmax" or not _comes_from_matmul(softmax.inputs[0]):
            continue
        try:
            scores = _match_scores(softmax, graph.opset)
            mix = _match_mix(softmax)
            _check_operands(scores.matmul, mix, editor)
            matches.append(_Match(softmax, scores, mix, reader.read(scores)))
        except Declined as reason:
            declined.append((softmax.name, str(reason)))
    return matches, declined


def _fuse(graph: Graph, matches: Sequence[_Match]) -> list[Layer]:
    editor, layers = Editor(graph), []
    shared: dict[tuple, tuple[Tensor, Tensor | None, Tensor | None]] = {}
    for _, scores, mix, terms in matches:
        batch, _, length, _ = scores.logits.shape
        key = (batch, length, terms.mask and (terms.mask.source.name, terms.mask.padding))
        if key not in shared:
            shared[key] = _sequences(editor, batch, length, terms)
        offsets, keep, key_mask = shared[key]
        node = _replace(editor, scores, mix, terms, offsets, key_mask)
        layers.append(Layer(node, batch, length, terms.mask.source if terms.mask else None, keep))
    tidy(graph)
    return layers


def _comes_from_matmul(tensor: Tensor, depth: int = 12) -> bool:
    node = producer(tensor)
    if node is None or depth == 0:
        return False
    if node.op == "MatMul":
        return not any(map(is_constant, node.inputs))
    passes = node.op in (*_SCORE_STEPS, "Reshape", "Tanh")
    return passes and any(_comes_from_matmul(t, depth - 1) for t in node.inputs)


def _match_scores(softmax: Node, opset: int) -> Scores:
    logits = tensor = softmax.inputs[0]
    if logits.shape is None or len(logits.shape) != 4:
        raise Declined(f"the scores have shape {logits.shape}, not [batch, heads, length, length]")
    if softmax.attrs.get("axis", -1 if opset >= 13 else 1) % 4 != 3:
        raise Declined("the softmax is not over the keys")
    steps, scale = [], 1.0
    while True:
        node = tensor.inputs[0]
        if only_reader(tensor) is None:
            raise Declined("the scores are read elsewhere too")
        if node.op == "MatMul":
            return Scores(node, steps, logits, scale)
        main = [index for index, t in enumerate(node.inputs) if _comes_from_matmul(t)]
        if node.op not in _SCORE_STEPS or len(main) != 1:
            raise Declined(f"a {node.op} changes the scores in a way that is no bias or mask")
        # The factor, or the value that takes the scores' place. A Where's condition comes first.
        others = [t for index, t in enumerate(node.inputs) if index != main[0]]
        value = scalar_of(others[-1]) if others else None
        if node.op in ("Mul", "Div"):
            if not value or not math.isfinite(value) or (node.op, main[0]) == ("Div", 1):
                raise Declined("the scores are scaled by something that is not one constant")
            scale *= value if node.op == "Mul" else 1 / value
        elif node.op == "Sub" and main[0] == 1:
            scale = -scale
        elif node.op in ("Where", "Max"):
            if value is None or value > MASKED or len(node.inputs) > 2 + (node.op == "Where"):
                raise Declined(f"a {node.op} replaces scores by a value that does not mask them")
        elif node.op == "Cast" and node.outputs[0].dtype not in FLOATS:
            raise Declined(f"the scores are cast to {node.outputs[0].dtype}")
        steps.append(node)
        tensor = node.inputs[main[0]]


def _match_mix(softmax: Node) -> Node:
    """The matmul of the weights and the values."""
    tensor = softmax.outputs[0]
    while True:
        readers = {node.op: node for node in tensor.outputs}
        if len(tensor.outputs) == 2 and readers.keys() == {"IsNaN", "Where"}:
            # PyTorch's zeros for a query with no keys, which the kernel gives too.
            test, fill, _ = readers["Where"].inputs
            if test is readers["IsNaN"].outputs[0] and only_reader(test) and scalar_of(fill) == 0:
                tensor = readers["Where"].outputs[0]
                continue
        node = only_reader(tensor)
        if node is None:
            raise Declined("the attention weights are read elsewhere too")
        if node.op == "MatMul" and node.inputs[0] is tensor:
            return node
        if node.op != "Cast" or node.outputs[0].dtype not in FLOATS:
            raise Declined(f"the attention weights go to a {node.op}, not straight to the values")
        tensor = node.outputs[0]


def _check_operands(matmul: Node, mix: Node, editor: Editor) -> None:
    q, k, v = *matmul.inputs, mix.inputs[1]
    if any(tensor.shape is None or len(tensor.shape) != 4 for tensor in (q, k, v)):
        raise Declined("q, k and v are not all [batch, heads, length, head size]")
    batch, heads, length, size = q.shape
    if k.shape[3] != length:
        raise Declined(f"queries and keys differ in length ({length} and {k.shape[3]})")
    shapes = [list(k.shape), list(v.shape[:3]), list(mix.inputs[0].shape)]
    if shapes != [[batch, heads, *rest] for rest in ([size, length], [length], [length, length])]:
        raise Declined(f"q {q.shape}, k {k.shape} and v {v.shape} are broadcast")
    if not is_static([heads, size, v.shape[3]]) or max(size, v.shape[3]) > MAX_HEAD_SIZE:
        raise Declined(f"heads must be fixed in number and at most {MAX_HEAD_SIZE} wide")
    if any(not is_static([dim]) and str(dim) not in editor.input_axes for dim in (batch, length)):
        raise Declined(f"the batch ({batch}) or length ({length}) is not an input's dimension")
    if any(tensor.dtype not in FLOATS for tensor in (q, v)):
        raise Declined(f"{describe(matmul)} is {q.dtype}, not fp32, fp16 or bf16")


def _sequences(
    editor: Editor, batch: Dim, length: Dim, terms: Terms
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Offsets of whole padded rows, and the mask as `[batch, length]` and flat."""
    bounds = [editor.size(0), editor.size(batch * length + 1), editor.size(length)]
    offsets = editor.cast(editor.add("Range", bounds, INT64, [batch + 1]), INT32)
    if terms.mask is None:
        return offsets, None, None
    keep = editor.cast(terms.mask.source, BOOL)
    if terms.mask.padding == 1:
        keep = editor.add("Not", [keep], BOOL, keep.shape)
    return offsets, keep, editor.reshape(keep, [batch * length])


def _unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """Exporters of scaled_dot_product_attention put the root of the scale on q and on k."""
    node = producer(tensor, "Mul", "Div")
    if node is not None:
        for operand, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "Mul")]:
            if (value := scalar_of(other)) and operand.shape == tensor.shape:
                return operand, value if node.op == "Mul" else 1 / value
    return tensor, 1.0


def _replace(
    editor: Editor,
    scores: Scores,
    mix: Node,
    terms: Terms,
    offsets: Tensor,
    key_mask: Tensor | None,
) -> Node:
    (q, q_scale), (k, k_scale) = map(_unscaled, scores.matmul.inputs)
    v = mix.inputs[1]
    batch, heads, length, width = v.shape

    def rows(tensor: Tensor, order: list[int]) -> Tensor:
        tensor = editor.transpose(tensor, order)
        return editor.cast(editor.reshape(tensor, [batch * length, *tensor.shape[2:]]), v.dtype)

    operands = [rows(q, [0, 2, 1, 3]), rows(k, [0, 3, 1, 2]), rows(v, [0, 2, 1, 3])]
    bias = terms.bias
    result = editor.add(
        "jagged_attention",
        [*operands, offsets, bias and editor.constant(bias.table), key_mask],
        v.dtype,
        [batch * length, heads, width],
        domain=NAMESPACE,
        scale=scores.scale * q_scale * k_scale,
        causal=int(terms.causal),
        is_bidirectional=int(bias.is_bidirectional) if bias else 1,
        max_distance=bias.max_distance if bias else 128,
    )
    unflattened = editor.reshape(result, [batch, length, heads, width])
    redirect(mix.outputs[0], editor.transpose(unflattened, [0, 2, 1, 3]))
    return result.inputs[0]


def hoist_mask_tests(graph: Graph) -> None:
    """`ids[:, None, None] != 0` becomes `(ids != 0)[:, None, None]`, which holds a plain mask."""
    editor = Editor(graph)
    inputs = {tensor.name for tensor in graph.inputs if len(tensor.shape) == 2}
    tests: dict[tuple, Tensor] = {}
    for node in list(graph.nodes):
        to_bool = node.op == "Cast" and node.attrs["to"] == onnx_from_numpy(BOOL)
        if not (to_bool or (node.op in COMPARISONS and scalar_of(node.inputs[1]) is not None)):
            continue
        (tested, *bounds), result = node.inputs, node.outputs[0]
        source = origin(tested, RESHAPES)
        if source is tested or source.name not in inputs:
            continue
        if result.shape is None or not editor.can_compute(result.shape):
            continue
        key = (source.name, node.op, *(bound.values.item() for bound in bounds))
        if key not in tests:
            scalars = [editor.constant(bound.values.reshape(())) for bound in bounds]
            tests[key] = editor.add(node.op, [source, *scalars], BOOL, source.shape, **node.attrs)
        redirect(result, editor.reshape(tests[key], result.shape))
    tidy(graph)
