"""Shows that a jagged model can be padded: no tensor's first rows depend on the rows after them.

Every dynamic dimension is then a first axis, sizes only ever say how many rows there are, and
nothing sums or picks across rows but the jagged ops, which leave spare rows out.
"""

import math
from collections.abc import Sequence

import sympy
import torch

from ...plugins.adapters.onnx_node import arguments_from_node, input_parameters
from ...plugins.op import Op
from ..format.dims import Dim, is_known, is_static, shape_at
from ..format.layout import BatchLayout
from ..graph.conversions import TORCH_FROM_NUMPY
from ..graph.edit import copy_with_dims
from ..graph.ir import Graph, Node, Tensor
from ..graph.plugin_nodes import named_arguments, op_of
from ..graph.walk import (
    DEFAULT_AXES,
    ELEMENTWISE,
    OPEN_END,
    RESHAPES,
    SHAPE_READERS,
    Declined,
    ancestors,
    axes_of,
    describe,
    is_constant,
    names,
    origin,
    outputs_of,
    present,
    scalar_of,
)
from .host_tensors import host_tensors
from .jagged import closed_starts, divider_behind, features_of

# The inputs that may be computed from shapes.
_SIZE_INPUTS = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Range": 1}


def require_independent_rows(graph: Graph, layout: BatchLayout) -> None:
    """Raises `Declined` with the first node that does not allow it."""
    _require_only_bags_to_read_features(graph, layout)
    # Only runs whose inputs count the same number of sequences are padded to a bucket.
    count, same = layout.one_count()
    graph = copy_with_dims(graph, same)
    host = host_tensors(graph)
    if host & set(names(graph.outputs)):
        raise Declined("an output is computed from the sizes of the inputs")
    for tensor in (*graph.inputs, *outputs_of(graph.nodes)):
        if not is_known(tensor.shape, layout.dims) or not is_static(tensor.shape[1:]):
            raise Declined(f"{tensor.name!r} has shape {tensor.shape}, not [rows, fixed sizes]")
        if _has_rows(tensor) and not _grows(tensor.shape[0]):
            raise Declined(f"{tensor.name!r} has {tensor.shape[0]} rows")
    # Sizes with nothing in common but the number of sequences, as a bucket's are.
    sizes = {count: 8}
    sizes |= {dim: int(sympy.prime(200 + rank) or 0) for rank, dim in enumerate(layout.rows)}
    for node in graph.nodes:
        if host.issuperset(names(present(node.outputs))):
            continue
        from_shapes = [index for index, tensor in enumerate(node.inputs) if tensor.name in host]
        if (op := op_of(node)) is not None:
            fits = _plugin_fits(node, op, from_shapes, sizes)
        elif (closed := closed_starts(node.outputs[0])) and from_shapes == [1]:
            # Padding adds a sequence, and that one takes the spare rows.
            starts = origin(closed[0]).name
            fits = layout.starts.get(starts) == str(closed[1])
            fits = fits and layout.first_axes[starts] in layout.sequences
        else:
            fits = set(from_shapes) <= {_SIZE_INPUTS.get(node.op)} and _keeps_first_rows(node)
        if not fits:
            raise Declined(f"{describe(node)} may depend on the number of rows")


def _require_only_bags_to_read_features(graph: Graph, layout: BatchLayout) -> None:
    """Empty bags are added to each feature, so they are not the last entries of a keyed input."""
    for tensor in graph.inputs:
        dim = str(layout.first_axes.get(tensor.name))
        if dim not in layout.keyed or dim in layout.rows:
            continue
        steps, bags = [], set()
        for node in (node for node in graph.nodes if features_of(node) == layout.features(dim)):
            offsets = named_arguments(node)["offsets"]
            if (divider := divider_behind(offsets)) and divider[0] is tensor:
                steps += ancestors([offsets])
                bags.add(id(node))
        allowed = bags | set(map(id, steps))
        for read in (tensor, *(t for node in steps for t in node.outputs)):
            if read is not tensor and not _has_rows(read):
                continue
            for reader in read.outputs:
                if id(reader) not in allowed and reader.op not in SHAPE_READERS:
                    raise Declined(f"{describe(reader)} reads {tensor.name!r} across its features")
    for node in (node for node in graph.nodes if features_of(node) > 1):
        divider = divider_behind(named_arguments(node)["offsets"])
        dim = str(divider and layout.first_axes.get(divider[0].name))
        if layout.features(dim) != features_of(node):
            raise Declined(f"{describe(node)} has offsets that padding would move")


def _has_rows(tensor: Tensor) -> bool:
    return not is_constant(tensor) and not is_static(tensor.shape)


def _grows(dim: Dim) -> bool:
    polynomial = dim.as_poly() if dim.is_polynomial() else None
    return bool(polynomial and polynomial.is_linear) and all(
        dim.coeff(part) > 0 for part in dim.free_symbols
    )


def _plugin_fits(node: Node, op: Op, from_shapes: Sequence[int], sizes: dict[str, int]) -> bool:
    slots = input_parameters(op, node.attrs)
    if not (op.offsets or op.output_offsets or op.counts):
        return not from_shapes and not any(map(_has_rows, present(node.inputs)))
    if any(not slots[index].name.startswith("total_len") for index in from_shapes):
        return False
    inputs = []
    for index, (slot, tensor) in enumerate(zip(slots, node.inputs, strict=False)):
        if not tensor.name:
            inputs.append(None)
        elif index in from_shapes:
            inputs.append(shape_at(node.outputs[0].shape, sizes)[0])
        elif slot.kind == "size":
            if not is_constant(tensor):
                return False
            inputs.append(int(tensor.values.item()))
        else:
            shape, dtype = shape_at(tensor.shape, sizes), TORCH_FROM_NUMPY[tensor.dtype]
            inputs.append(torch.empty(shape, dtype=dtype, device="meta"))
    try:
        # Padding must not hide sizes that the op needs to be equal.
        op.check(*arguments_from_node(op, inputs, node.attrs))
    except ValueError:
        return False
    return True


def _keeps_first_rows(node: Node) -> bool:
    inputs, outputs = present(node.inputs), present(node.outputs)
    if not any(map(_has_rows, (*inputs, *outputs))):
        return True
    if node.domain or not all(map(_has_rows, outputs)):
        return False
    first, result = inputs[0], outputs[0]
    varying = [
        index for index, tensor in enumerate(node.inputs) if tensor.name and _has_rows(tensor)
    ]
    if node.op in ELEMENTWISE or node.op in ("Expand", "CastLike", "PRelu"):
        return all(_lines_up(node.inputs[index], result) for index in varying)
    if node.op == "Concat":
        if node.attrs["axis"] % len(result.shape) == 0:
            return varying == [len(inputs) - 1]
        return all(_lines_up(tensor, result) for tensor in inputs)
    if node.op == "MatMul":
        batched = len(result.shape) > 2 and all(_lines_up(inputs[i], result) for i in varying)
        return batched or (varying == [0] and len(inputs[1].shape) <= 2 <= len(first.shape))
    if node.op == "Gemm":
        aligned = all(_lines_up(node.inputs[index], result) for index in varying)
        return 1 not in varying and aligned and not node.attrs.get("transA")
    if node.op == "Gather":
        along_rows = node.attrs.get("axis", 0) % len(first.shape) == 0
        return varying == ([1] if along_rows else [0])
    if node.op in ("ConstantOfShape", "Range", "Tile"):
        return not varying
    return varying == [0] and _reads_own_rows(node)


def _lines_up(tensor: Tensor, result: Tensor) -> bool:
    return len(tensor.shape) == len(result.shape) and tensor.shape[0] == result.shape[0]


def _reads_own_rows(node: Node) -> bool:
    """For a node whose only input with rows is its first."""
    rank, rest = len(node.inputs[0].shape), present(node.inputs[1:])
    if node.op in RESHAPES:
        return (math.prod(node.inputs[0].shape) - math.prod(node.outputs[0].shape)).expand() == 0  # pyright: ignore
    if node.op == "Transpose":
        return node.attrs.get("perm", [rank - 1])[0] == 0
    if node.op in DEFAULT_AXES:
        return node.attrs.get("axis", DEFAULT_AXES[node.op]) % rank != 0
    if not all(map(is_constant, rest)):
        return False
    if node.op.startswith("Reduce"):
        return 0 not in (axes_of(node) or [0])
    if node.op == "CumSum":
        return (scalar_of(rest[0]) or 0) % rank != 0 or not node.attrs.get("reverse")
    if node.op == "Pad":
        constant = node.attrs.get("mode", "constant") == "constant" and len(node.inputs) < 4
        return constant and rest[0].values[rank] == 0
    if node.op == "Slice":
        given = [tensor.values.tolist() if tensor.name else None for tensor in node.inputs[1:]]
        starts, ends, axes, steps = (*given, None, None)[:4]
        cuts = zip(starts, ends, axes or range(rank), steps or [1] * rank, strict=False)  # pyright: ignore
        return all(
            start >= 0 and step == 1 and not 0 <= end < OPEN_END
            for start, end, axis, step in cuts
            if axis % rank == 0
        )
    return False
