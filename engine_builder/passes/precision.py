"""Lowers an fp32 graph to fp16 or bf16. Inputs and outputs keep their types.

Matmuls, attention and embedding tables go narrow. Other arithmetic (norms, activations, softmax,
averages) stays in fp32, which is free once a backend fuses it. The residual stream is narrow in
bf16 and fp32 in fp16, whose range T5 exceeds. For the same reason an fp16 matmul whose input or
result comes near that range is scaled down by a power of two and back up in fp32. One that
is far past it, as a product of two long bags' sums is, stays in fp32.
What derives from positions stays in fp32, as bf16 cannot count past 256.
"""

import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from ..format.dtypes import BF16, BOOL, FLOATS, FP16, FP32, INT32, INT64, NARROW, PRECISIONS
from ..format.markers import RUNTIME_DOMAIN
from ..graph.conversions import numpy_from_onnx
from ..graph.edit import Editor, redirect, set_input, tidy, widen
from ..graph.ir import Graph, Node, Tensor
from ..graph.plugin_nodes import keeps_types, named_arguments, op_of, types_kept
from ..graph.walk import (
    RESHAPES,
    SHAPE_READERS,
    ancestors,
    is_constant,
    names,
    only_reader,
    origin,
    present,
    producer,
    values_by_type,
    variables,
)

# While a build runs, a quantized matmul has this attribute if the scale of its input is fixed.
INPUT_SCALE = "input_scale"
_MATMULS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
# These give their first input's type and do no arithmetic.
_MOVES = RESHAPES | SHAPE_READERS | {"Transpose", "Slice", "Split", "Gather", "Expand"}
_MOVES |= {"Relu", "MaxPool"}
_PERIODIC = ("Sin", "Cos", "Tan")
# What a sample's peak is scaled to. fp16 ends 32 times higher, for inputs unlike the samples.
_FP16_PEAK = 2048.0
# Scaled from any higher, an operand near 1 would come close to fp16's subnormals.
_MOST_SCALED = _FP16_PEAK * 2**10
# A position has at most this many coordinates.
_COORDINATES = 3
# bf16 rounds by up to an eighth of a step that is this share of the value.
_FINE_STEP = 2**-5


def own_precision(graph: Graph) -> str:
    """The type of most of the model's weights, or failing those of its float inputs."""
    counts = values_by_type(graph)
    return max(PRECISIONS, key=lambda name: counts[PRECISIONS[name]])


def widen_inside(graph: Graph) -> None:
    """Compute in fp32, with casts where an input or output is narrow."""
    declared = [(tensor, tensor.dtype) for tensor in (*graph.inputs, *graph.outputs)]
    with types_kept(graph):
        widen(graph)
    editor = Editor(graph)
    for tensor, dtype in declared:
        if tensor.dtype == dtype:
            continue
        readers, final, tensor.dtype = list(tensor.outputs), producer(tensor), dtype
        if final is None:
            redirect(tensor, editor.cast(tensor, FP32), readers)
        else:
            set_input(final, 0, editor.cast(final.inputs[0], dtype))
    _tidy_casts(graph)


def scalable_matmuls(graph: Graph) -> list[Node]:
    """The matmuls that `narrow` can scale, so the ones whose peaks are worth measuring."""
    return [
        node
        for node in graph.nodes
        if node.op in ("MatMul", "Gemm") and node.outputs[0].dtype in FLOATS
    ]


def lower_precision(graph: Graph, dtype: np.dtype, peaks: Mapping[str, float]) -> list[str]:
    """From fp32. Returns notes for the report."""
    scaled = dtype != FP32 and narrow(graph, dtype, peaks)
    return [f"precision: scaled {scaled} matmuls that come near fp16's range"] if scaled else []


def narrow(graph: Graph, dtype: np.dtype, peaks: Mapping[str, float]) -> int:
    """`peaks` has the largest magnitude into or out of each matmul. Returns how many it scaled."""
    editor = Editor(graph)
    outputs = {tensor.name for tensor in graph.outputs}
    was_wide = {t.name for n in graph.nodes for t in (*n.inputs, *n.outputs) if t.dtype == FP32}
    # Results of a matmul with a weight, with or without its bias.
    projections: set[str] = set()
    # Results that are too large for fp16, scaled back up.
    large: set[str] = set()
    scaled, counts, angles = 0, _counts(graph), _angles(graph)
    rotary = _after_projections(graph)
    for node in list(graph.nodes):
        floats = [index for index, tensor in enumerate(node.inputs) if tensor.name in was_wide]
        results = [tensor for tensor in present(node.outputs) if tensor.name in was_wide]
        if op_of(node) is not None:
            # A scale is often computed from lengths, which must not keep the whole op in fp32.
            scale = named_arguments(node).get("attn_scale")
            floats = [index for index in floats if node.inputs[index] is not scale]
        if not floats or node.op == "Cast":
            continue
        first, wanted, shrink = node.inputs[0], FP32, 1.0
        counted = node.op not in _MOVES and not counts.isdisjoint(
            names(node.inputs[i] for i in floats)
        )
        if (
            node.outputs[0].name in outputs
            or keeps_types(node)
            or node.outputs[0].name in angles
            or counted
        ):
            pass
        elif node.op in _MATMULS:
            peak = peaks.get(node.name, 0)
            wanted = dtype if _fit(node.inputs, dtype) and math.isfinite(peak) else FP32
            if wanted == FP16 and peak > _MOST_SCALED:
                wanted = FP32
                large.update(names(results))
            elif wanted == FP16 and peak > _FP16_PEAK:
                shrink = 2.0 ** -math.ceil(math.log2(peak / _FP16_PEAK))
            elif any(map(is_constant, node.inputs)):
                projections.add(results[0].name)
        elif op_of(node) is not None:
            fits = large.isdisjoint(names(node.inputs)) and _fit(node.inputs, dtype)
            wanted = dtype if fits else FP32
            # They multiply distances, which makes their rounding large.
            slopes = named_arguments(node).get("alibi_slopes")
            floats = [index for index in floats if node.inputs[index] is not slopes]
        elif node.op == "Gather" and is_constant(first):
            # A vector is no embedding table. It may hold thresholds or positions.
            is_table = first.values.size > len(first.values) > 0 and not _is_ramp(first.values)
            fits = is_table and id(node) not in rotary and _fit([first], dtype)
            wanted = dtype if fits else FP32
        elif floats == [0] and (node.op in _MOVES or node.domain == RUNTIME_DOMAIN):
            wanted = first.dtype
        elif node.op == "Concat" and all(tensor.dtype == dtype for tensor in node.inputs):
            wanted = dtype
        elif node.op == "Add" and _adds_narrow(node, projections, dtype):
            wanted = dtype
            if any(map(is_constant, node.inputs)):
                projections.add(results[0].name)
        if node.op in (*_MOVES, "Add", "Concat", "Mul") and large & {*names(node.inputs)}:
            large.update(names(results))
        if shrink != 1:
            scaled += 1
            if INPUT_SCALE in node.attrs:
                node.attrs[INPUT_SCALE] *= shrink
            # Both terms of a Gemm: its first operand and its bias.
            for index in floats[::2]:
                set_input(node, index, _times(editor, node.inputs[index], shrink))
        for index in floats:
            set_input(node, index, editor.cast(node.inputs[index], wanted))
        for tensor in results:
            tensor.dtype = wanted
        if shrink != 1:
            readers = list(results[0].outputs)
            restored = _times(editor, results[0], 1 / shrink)
            was_wide.add(restored.name)
            large.add(restored.name)
            redirect(results[0], restored, readers)
    _narrow_before_joining(graph, dtype)
    _tidy_casts(graph)
    return scaled


def _narrow_before_joining(graph: Graph, dtype: np.dtype) -> None:
    """Cast the parts of a Concat, not its result: the kernels that make them then do it."""
    editor = Editor(graph)
    for node in [node for node in graph.nodes if node.op == "Concat"]:
        joined = node.outputs[0]
        cast = only_reader(joined, "Cast")
        if cast is not None and joined.dtype == FP32 and cast.outputs[0].dtype == dtype:
            joined.dtype = dtype
            for index, part in enumerate(list(node.inputs)):
                set_input(node, index, editor.cast(part, dtype))


def _counts(graph: Graph) -> set[str]:
    """What is computed from positions, sizes and other whole numbers, with no learned layer."""
    counts = {
        tensor.name
        for tensor in graph.inputs
        if tensor.dtype in (INT32, INT64) or re.search("mask|position", tensor.name.lower())
    }
    for node in graph.nodes:
        result, read = node.outputs[0], variables(node.inputs)
        adds_up_input = node.op == "CumSum" and producer(origin(node.inputs[0])) is None
        if node.op in SHAPE_READERS or result.dtype in (INT32, INT64, BOOL) or adds_up_input:
            counts.update(names(node.outputs))
        elif node.op in _MATMULS:
            # A product of positions and frequencies sums over their coordinates at most.
            inner = (node.inputs[0].shape or [0])[-1]
            is_outer = inner in range(1, _COORDINATES + 1) or node.op == "Einsum"
            counts.update([result.name] if is_outer and counts.issuperset(names(read)) else ())
        elif counts.issuperset(names(read)) and not _is_weight(node) and node.op not in _PERIODIC:
            counts.update(names(node.outputs))
    return counts


def _is_weight(node: Node) -> bool:
    """Whether its result holds learned values: a constant matrix, or part of one."""
    if node.op in ("Mul", "Div") or node.op.startswith("broadcast_"):
        return not variables(node.inputs)
    tables = (tensor.values for tensor in node.inputs if is_constant(tensor))
    return any(table.squeeze().ndim > 1 and not _is_ramp(table) for table in tables)


def _is_ramp(table: np.ndarray) -> bool:
    """Whether it changes only a little along some axis, as positions that an exporter stored do."""
    for axis, size in enumerate(table.shape if table.dtype == FP32 else ()):
        if size > 1 / _FINE_STEP:
            some = np.linspace(0, size - 2, 16, dtype=int)
            corner = table.swapaxes(0, axis)[:, *[slice(64)] * (table.ndim - 1)]
            here, after = corner[some].astype(float), corner[some + 1]
            with np.errstate(invalid="ignore"):
                if np.linalg.norm(after - here) < _FINE_STEP * np.linalg.norm(here):
                    return True
    return False


def _angles(graph: Graph) -> set[str]:
    """What goes into a sine or cosine, back to the matmul or table that makes it.

    A large angle keeps its rounding error, whatever it was computed from.
    """
    angles = {node.inputs[0].name for node in graph.nodes if node.op in _PERIODIC}
    for node in reversed(graph.nodes):
        linear = node.op in (*_MOVES, "Add", "Cast", "Concat", "Div", "Mul", "Neg", "Pack", "Sub")
        if linear and not angles.isdisjoint(names(node.outputs)):
            angles.update(names(node.inputs))
    return angles


def _after_projections(graph: Graph) -> set[int]:
    """The nodes between fused attention's q and k and their matmuls. A table there is rotary."""
    calls = [node for node in graph.nodes if node.op == "jagged_attention"]
    operands = (tensor for node in calls for tensor in node.inputs[:2])
    return set(map(id, ancestors(operands, lambda tensor: producer(tensor, *_MATMULS) is not None)))


def _fit(tensors: Iterable[Tensor], dtype: np.dtype) -> bool:
    """Whether the constants among the tensors are within the type's range."""
    weights = (t.values for t in tensors if is_constant(t) and t.dtype == FP32)
    most = np.finfo(FP16).max
    return dtype == BF16 or all(max(w.max(initial=0), -w.min(initial=0)) <= most for w in weights)


def _adds_narrow(node: Node, projections: set[str], dtype: np.dtype) -> bool:
    """Whether this adds a bias to a projection or, in bf16, a projection to the residual."""
    for tensor, other in (node.inputs, node.inputs[::-1]):
        if tensor.name in projections and tensor.dtype == dtype and only_reader(tensor):
            if is_constant(other):
                return _fit([other], dtype)
            return dtype == BF16 and other.shape == tensor.shape
    return False


def _times(editor: Editor, tensor: Tensor, factor: float) -> Tensor:
    if is_constant(tensor):
        return editor.constant(tensor.values * np.float32(factor))
    wide = editor.cast(tensor, FP32)
    return editor.add("Mul", [wide, editor.constant(factor, FP32)], FP32, tensor.shape)


def _tidy_casts(graph: Graph) -> None:
    """Drop casts that change nothing, and move those of the core's results into the core."""
    tidy(graph)
    for node in [node for node in graph.nodes if node.op == "Cast"]:
        source, result = node.inputs[0], node.outputs[0]
        wanted = numpy_from_onnx(node.attrs["to"])
        widening = producer(source, "Cast") if source.dtype == FP32 else None
        if widening is not None and widening.inputs[0].dtype in NARROW:
            set_input(node, 0, source := widening.inputs[0])
        if source.dtype is not None and source.dtype == wanted:
            redirect(result, source)
    tidy(graph)
    editor = Editor(graph)
    for unpack in [node for node in graph.nodes if node.op == "Unpack"]:
        padded = unpack.outputs[0]
        if (cast := only_reader(padded, "Cast")) is not None and cast.outputs[0].dtype in FLOATS:
            padded.dtype = cast.outputs[0].dtype
            set_input(unpack, 0, editor.cast(unpack.inputs[0], padded.dtype))
            redirect(cast.outputs[0], padded)
    tidy(graph)
