"""Folds constants and branches, infers shapes, and drops no-ops and repeats, in one sweep.

Afterwards shape tensors are computed from the shapes of the graph's inputs, never from those of
activations, so any part of the graph can be evaluated or compiled alone.
"""

import math
from collections import deque
from collections.abc import Hashable

import numpy as np
import sympy

from ..errors import BuildError
from ..format.dims import is_static, symbol, symbols_in
from ..format.dtypes import BOOL, FP16, INT64, is_float
from ..graph.control_flow import is_control
from ..graph.edit import Editor, redirect, tidy
from ..graph.evaluate import EvaluationError, Probe, Session
from ..graph.ir import Graph, Node, Tensor
from ..graph.plugin_nodes import op_of
from ..graph.shape_inference import Inference
from ..graph.subgraphs import inline_branch
from ..graph.walk import (
    COMPARISONS,
    RANDOM,
    RESHAPES,
    describe,
    is_constant,
    is_training,
    origin,
    present,
    producer,
    scalar_of,
    variables,
)
from ..graph.watch import Overrun, watched
from ..graph.writer import Writer
from .attention.standard_node import spell_out_attention
from .last_offset import settle_total_len
from .overwrites import overwrites_all

FOLD_SECONDS, FOLD_MEMORY = 10, 2**30
# A constant of up to this many values may be made by folding, and is compared by its values.
_SMALL = 4096
_LARGEST = float(np.finfo(FP16).max)
# What exporters write for `any()`.
_ANY = RESHAPES | COMPARISONS | {"Cast", "ReduceMax", "ReduceSum"}
# These are dropped where they change neither type nor shape.
MAYBE_NO_OPS = ("Identity", "Cast", "CastLike", "Reshape", "Expand")
# A node's name -> those of the nodes that computed the same, and were dropped for it.
Repeats = dict[str, list[str]]


def simplify(graph: Graph, repeats: Repeats | None = None) -> dict[str, int]:
    """Returns the most that an input dimension can be, where it slices a constant.

    It fills `repeats`, for a caller that must find a node's doubles in the source.
    """
    write = Writer(graph)
    editor, inference = write.editor, write.inference
    outputs = {tensor.name for tensor in graph.outputs}
    seen: dict[Hashable, Node] = {}
    caps: dict[str, int] = {}
    waiting = deque(graph.nodes)
    while waiting:
        node = waiting.popleft()
        if is_control(node) and node.op == "If" and is_constant(node.inputs[0]):
            waiting.extendleft(reversed(inline_branch(node, graph)))
            continue
        if spelled := spell_out_attention(node, write):
            waiting.extendleft(reversed(spelled))
            continue
        settle_total_len(node, write)
        inference.annotate(node)
        result = node.outputs[0]
        if result.name in outputs:
            continue
        if node.op == "Slice" and is_constant(node.inputs[0]) and result.shape is not None:
            _assume_slice_fits(result, editor, caps)
            _assume_tail_fits(node, inference, editor, caps)
            inference.forget(result)
        elements = inference.elements(result) if result.dtype in (INT64, BOOL) else None
        if _is_no_op(node):
            redirect(result, node.inputs[0])
        elif (whole := _joined_with_nothing(node)) is not None:
            redirect(result, whole)
        elif is_overflow_guard(node, graph) or overwrites_all(node):
            redirect(result, node.inputs[2])
        elif elements is not None and is_static(elements):
            values = np.array(elements, result.dtype).reshape(result.shape)
            redirect(result, editor.constant(values))
        elif elements is not None and editor.can_compute(elements):
            sizes = editor.sizes(elements) if result.shape else editor.size(elements[0])
            inference.set_elements(sizes, elements)
            redirect(result, sizes)
        elif not _fold(node, graph, editor) and not node.op.startswith(RANDOM):
            twin = seen.setdefault(_identity(node), node)
            if repeats is not None and twin is not node:
                repeats.setdefault(twin.name, []).append(node.name)
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                if old is not new:
                    redirect(old, new)
    tidy(graph)
    return caps


def _assume_slice_fits(result: Tensor, editor: Editor, caps: dict[str, int]) -> None:
    """`positions[:length]` has min(512, length) entries. Cap the length, and it has `length`."""
    for axis, dim in enumerate(result.shape):
        if isinstance(dim, sympy.Min) and len(dim.args) == 2:
            most, length = sorted(dim.args, key=lambda term: not term.is_Integer)
            name = str(length)
            if isinstance(most, sympy.Integer) and name in editor.input_axes:
                caps[name] = min(int(most), caps.get(name, int(most)))
                result.shape[axis] = length


def _assume_tail_fits(
    node: Node, inference: Inference, editor: Editor, caps: dict[str, int]
) -> None:
    """The same for `table[512 - length :]`."""
    table, result = node.inputs[0], node.outputs[0]
    given = [inference.elements(tensor) for tensor in node.inputs[1:]]
    known = [values for values in given if values is not None]
    if len(known) < max(3, len(given)) or any(step != 1 for steps in known[3:] for step in steps):
        return
    for start, end, axis in zip(*known[:3], strict=True):
        if not is_static([end, axis]) or end < (most := table.shape[axis]):
            continue
        for name in symbols_in([start]) & editor.input_axes.keys():
            length = symbol(name)
            if start in (most - length, sympy.Max(0, most - length)):
                caps[name] = min(most, caps.get(name, most))
                result.shape[axis] = length


def _is_no_op(node: Node) -> bool:
    if node.op == "Dropout":
        return not is_training(node) and not any(mask.outputs for mask in node.outputs[1:])
    if node.op not in MAYBE_NO_OPS:
        return False
    source, result = node.inputs[0], node.outputs[0]
    if node.op in ("Reshape", "Expand"):
        return source.shape is not None and list(source.shape) == result.shape
    return node.op == "Identity" or (source.dtype is not None and source.dtype == result.dtype)


def _joined_with_nothing(node: Node) -> Tensor | None:
    """The one operand of a Concat that is not empty, as when keys join an empty cache."""
    if node.op != "Concat" or node.domain:
        return None
    filled = [tensor for tensor in node.inputs if 0 not in (tensor.shape or ())]
    return filled[0] if len(filled) == 1 else None


def _fold(node: Node, graph: Graph, editor: Editor) -> bool:
    inputs, outputs = present(node.inputs), present(node.outputs)
    if op_of(node) or node.op.startswith(RANDOM) or not all(map(is_constant, inputs)):
        return False
    # A lookup in a bias table must stay visible to the attention pass.
    if node.op == "Gather" and is_float(inputs[0].dtype) and len(inputs[1].shape) > 1:
        return False
    if not all(is_static(tensor.shape) and tensor.dtype is not None for tensor in outputs):
        return False
    produced = sum(math.prod(tensor.shape) for tensor in outputs)
    if produced > max(_SMALL, sum(tensor.values.size for tensor in inputs)):
        return False
    if node.op == "Transpose":
        # Exporters transpose every weight, and a view costs neither time nor memory.
        results = [inputs[0].values.transpose(node.attrs.get("perm"))]
    else:
        try:
            results = _evaluated(node, graph)
        except EvaluationError:
            return False
    for tensor, values in zip(outputs, results, strict=True):
        redirect(tensor, editor.constant(values.astype(tensor.dtype, copy=False)))
    return True


def _evaluated(node: Node, graph: Graph) -> list[np.ndarray]:
    """The sizes of its tensors bound the cost of any node but control flow."""
    session = Session([node], present(node.outputs), graph)
    if not is_control(node):
        return session()
    try:
        with watched(FOLD_SECONDS, FOLD_MEMORY):
            return session()
    except Overrun as error:
        raise BuildError(
            f"{describe(node)} reads only constants, but computing it {error}, and every run "
            "would have to; make sure that it ends, or export its result as a weight"
        ) from None


def _identity(node: Node) -> Hashable:
    """Equal for nodes that compute the same values."""

    def key(tensor: Tensor) -> Hashable:
        if is_constant(tensor) and tensor.values.size <= _SMALL:
            return (str(tensor.dtype), tensor.values.shape, tensor.values.tobytes())
        return id(tensor) if tensor.name or is_constant(tensor) else None

    attributes = frozenset(
        (name, key(value) if is_constant(value) else repr(value))
        for name, value in node.attrs.items()
    )
    wanted = tuple(bool(tensor.name) for tensor in node.outputs)
    return (node.domain, node.op, tuple(map(key, node.inputs)), attributes, wanted)


def is_overflow_guard(node: Node, graph: Graph) -> bool:
    """Whether the node is the `where` of the clamp that T5 has after each block in fp16.

        limit = where(isinf(hidden).any(), 64504, 65504);  hidden = clamp(hidden, -limit, limit)

    The test reads every token of the batch, so it would rule out removing padding. A fixed limit
    of 65504 gives the same values until one overflows, and still makes that one finite.
    """
    if node.op != "Where" or node.outputs[0].shape != list(node.inputs[2].shape or ()):
        return False
    test, lowered, usual = node.inputs
    if scalar_of(usual) != _LARGEST or not 0.98 * _LARGEST < (scalar_of(lowered) or 0) < _LARGEST:
        return False
    infinite = origin(test, _ANY)
    if producer(infinite, "IsInf") is None or infinite.shape is None:
        return False
    finite = np.zeros([1] * len(infinite.shape), bool)
    try:
        probe = Probe(graph, [test], [infinite])
        alone = not any(variables(step.inputs[1:]) for step in probe.nodes)
        return alone and not probe({}, {infinite.name: finite})[0].any()
    except EvaluationError:
        return False
