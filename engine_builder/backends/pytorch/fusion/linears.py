"""Rewrites around matmuls with a weight: bias, merging, activation, residual."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .....plugins.sparse.linear import SPARSE_LINEAR
from ....format.dtypes import FLOATS
from ....graph.conversions import TORCH_FROM_NUMPY
from ....graph.edit import Editor, tidy
from ....graph.ir import Graph, Node, Tensor
from ....graph.packed_weights import DEPTH_MULTIPLE, WIDTH_MULTIPLE, sparse_layer, unpacked_weight
from ....graph.plugin_nodes import named_arguments, op_of
from ....graph.quantized_weights import weight_halves
from ....graph.walk import SHAPE_READERS, is_constant, is_constant_row, present, producer, scalar_of
from .formulas import Formula
from .nodes import Linear, Projection, add_fused, last_reader, plan_of, replace_nodes, substitute

# Columns that keep a view of a 16-bit result aligned to 16 bytes.
ALIGNMENT = 8
# An epilogue saves a quarter of the time at a depth of 768 on an H200, and nothing at 4096.
_DEEPEST = 1024


def find_linears(graph: Graph, host: Container[str]) -> None:
    """MatMul or Gemm with a constant matrix, and the Add of its bias, become a Linear."""
    for node in list(graph.nodes):
        part = _projection(node)
        if part is None or node.outputs[0].name in host:
            continue
        nodes, result = [node], node.outputs[0]
        add = last_reader(graph, result)
        if part.bias is None and add is not None and add.op == "Add" and not add.domain:
            bias = _other_input(add, result)
            if is_constant_row(bias, part.width) and add.outputs[0].shape == result.shape:
                part.bias = bias
                nodes.append(add)
        replace_nodes(graph, nodes, Linear([part]), node.inputs[:1], nodes[-1].outputs)
    tidy(graph)


def _projection(node: Node) -> Projection | None:
    if node.domain or node.op not in ("MatMul", "Gemm") or not node.outputs:
        return None
    x, weight, *bias = present(node.inputs)
    if not is_constant(weight) or weight.dtype not in FLOATS or not weight.values.size:
        return None
    if len(weight.shape) != 2 or is_constant(x) or not x.shape or not node.outputs[0].shape:
        return None
    if node.attrs.get("transA") or {node.attrs.get(key, 1) for key in ("alpha", "beta")} != {1}:
        return None
    part = Projection(weight, bool(node.attrs.get("transB")), bias[0] if bias else None)
    return part if not bias or is_constant_row(bias[0], part.width) else None


def _other_input(node: Node, tensor: Tensor) -> Tensor:
    return node.inputs[node.inputs[0] is tensor]


def _plain_linears(graph: Graph) -> Iterator[tuple[Node, Linear]]:
    for node in list(graph.nodes):
        plan = plan_of(node)
        if isinstance(plan, Linear) and not (plan.activation or plan.combine or plan.epilogue):
            yield node, plan


def split_gates(graph: Graph) -> None:
    """A matmul whose result is cut in halves becomes two, so that the gate is their epilogue."""
    editor = Editor(graph)
    for node, plan in _plain_linears(graph):
        (part,), result = plan.parts, node.outputs[0]
        halves = _halves(graph, result)
        if not halves or is_sparse(plan) or part.depth > _DEEPEST or part.width % (2 * ALIGNMENT):
            continue
        weights = weight_halves(editor, part.weight, 0 if part.transposed else 1)
        biases = np.split(part.bias.values, 2, -1) if part.bias else [None, None]
        for half, weight, bias in zip(halves, weights, biases, strict=True):
            shift = None if bias is None else editor.constant(bias)
            own = Projection(weight, part.transposed, shift)
            made = editor.variable(half.dtype, half.shape)
            substitute(graph, half, made)
            add_fused(graph, editor.fresh(node.name), Linear([own]), node.inputs, [made])
    tidy(graph)


def _halves(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The two halves of the tensor's last axis, in order, if nothing else reads it."""
    width, readers = tensor.shape[-1], tensor.outputs
    parts = [part for node in readers for part in node.outputs]
    if any(output is tensor for output in graph.outputs) or len(parts) != 2:
        return []
    if any(list(part.shape or ()) != [*tensor.shape[:-1], width / 2] for part in parts):
        return []
    if [node.op for node in readers] == ["Split"]:
        return parts
    if any(n.op != "Slice" or any(scalar_of(t) != 1 for t in n.inputs[4:]) for n in readers):
        return []
    starts = [scalar_of(node.inputs[1]) for node in readers]
    return parts if starts == [0, width / 2] else parts[::-1] if starts == [width / 2, 0] else []


def merge_linears(graph: Graph) -> None:
    """Matmuls of the same input become one, whose results are views of its columns."""
    groups = defaultdict(list)
    for node, plan in _plain_linears(graph):
        if (part := plan.parts[0]).width % ALIGNMENT == 0:
            rounding = part.fp8 and ("fp8", part.fp8.input_scale)
            groups[node.inputs[0].name, rounding].append((node, part))
    for group in groups.values():
        nodes, parts = zip(*group, strict=True)
        outputs = [node.outputs[0] for node in nodes]
        replace_nodes(graph, nodes, Linear(list(parts)), nodes[0].inputs, outputs)
    tidy(graph)


def absorb_activations(graph: Graph) -> None:
    for node, plan in _plain_linears(graph):
        reader = last_reader(graph, node.outputs[0])
        if len(plan.parts) == 1 and reader and not reader.domain and reader.op in ("Gelu", "Relu"):
            variant = reader.attrs.get("approximate", "none") if reader.op == "Gelu" else ""
            plan = replace(plan, activation=(reader.op.lower(), variant))
            replace_nodes(graph, [node, reader], plan, node.inputs, reader.outputs)
    tidy(graph)


def defer_biases(graph: Graph) -> None:
    """(x W + b) + residual becomes (x W + residual) + b, where only a norm reads the sum.

    cuBLAS adds either a bias or a residual. The norm's kernel then reads one tensor, not two.
    """
    editor = Editor(graph)
    for node, plan in _plain_linears(graph):
        part, add = plan.parts[0], last_reader(graph, node.outputs[0])
        if len(plan.parts) > 1 or part.bias is None or add is None or add.op != "Add":
            continue
        if add.domain or add.inputs[0] is add.inputs[1]:
            continue
        total, reader = add.outputs[0], last_reader(graph, add.outputs[0])
        if reader is not None and reader.op == "Cast":
            reader = last_reader(graph, reader.outputs[0])
        if reader is not None and reader.op == "LayerNormalization":
            add.outputs = [unbiased := editor.variable(total.dtype, total.shape)]
            editor.node("Add", [unbiased, part.bias], [total])
            part.bias = None
    tidy(graph)


def absorb_operands(graph: Graph, ops: Container[str], with_bias: bool) -> None:
    """A matmul takes in the Add or Mul that joins it with a tensor of its own shape."""
    for node, plan in _plain_linears(graph):
        result = node.outputs[0]
        reader = last_reader(graph, result)
        if len(plan.parts) > 1 or reader is None or reader.domain or reader.op not in ops:
            continue
        other = _other_input(reader, result)
        fits = other is not result and not is_constant(other) and other.shape == result.shape
        if fits and (with_bias or plan.parts[0].bias is None) and not plan.parts[0].fp8:
            plan = replace(plan, combine="add" if reader.op == "Add" else "mul")
            replace_nodes(graph, [node, reader], plan, [node.inputs[0], other], reader.outputs)
    tidy(graph)


def absorb_epilogues(graph: Graph) -> None:
    """A row kernel that reads only one Linear's results, and alone reads them, moves into it."""
    for node, plan in _plain_linears(graph):
        reader, *others = (last_reader(graph, tensor) for tensor in node.outputs)
        formula = plan_of(reader)
        if not reader or not isinstance(formula, Formula) or any(r is not reader for r in others):
            continue
        if formula.across_row or len(formula.results) > 1 or len(plan.parts) > 2:
            continue
        parts = dict(zip((tensor.name for tensor in node.outputs), plan.parts, strict=True))
        x, (_, result) = node.inputs[0], formula.results[0]
        if any(kind != "full" or tensor.name not in parts for tensor, kind in formula.operands):
            continue
        depth, width = plan.parts[0].depth, formula.width
        aligned = depth % ALIGNMENT == width % ALIGNMENT == 0
        if aligned and depth <= _DEEPEST and x.dtype.itemsize == result.dtype.itemsize == 2:
            plan = Linear([parts[tensor.name] for tensor, _ in formula.operands], epilogue=formula)
            replace_nodes(graph, [node, reader], plan, [x], [result])
    tidy(graph)


def allow_in_place(graph: Graph) -> None:
    """Lets a matmul overwrite a residual that nothing can read afterwards, even by a view.

    Call it last: it relies on the order of the nodes.
    """
    position = {id(node): index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        plan = plan_of(node)
        if not isinstance(plan, Linear) or plan.combine != "add":
            continue
        x, residual = node.inputs
        made_by = plan_of(producer(residual))
        # Fused nodes give fresh memory and keep no view of what they read.
        fresh = isinstance(made_by, Formula) or (
            isinstance(made_by, Linear) and len(residual.inputs[0].outputs) == 1
        )
        finished = all(
            reader is node
            or reader.op in SHAPE_READERS
            or (plan_of(reader) is not None and position[id(reader)] < position[id(node)])
            for reader in residual.outputs
        )
        needed = any(tensor is residual for tensor in (x, *graph.outputs))
        plan.in_place = fresh and finished and not needed


def is_sparse(plan: Any) -> bool:
    return isinstance(plan, Linear) and all(sparse_layer(part.weight) for part in plan.parts)


def allow_column_major(graph: Graph) -> None:
    """Spares a sparse matmul its transposition where one elementwise row kernel reads it all."""
    taken: set[int] = set()
    for node in graph.nodes:
        plan = plan_of(node)
        if not isinstance(plan, Linear) or not is_sparse(plan) or plan.combine or plan.epilogue:
            continue
        reader, *others = (last_reader(graph, tensor) for tensor in node.outputs)
        formula = plan_of(reader)
        if not isinstance(formula, Formula) or formula.across_row or id(reader) in taken:
            continue
        kinds = {kind for tensor, kind in formula.operands if producer(tensor) is node}
        if kinds == {"full"} and all(other is reader for other in others):
            plan.column_major = True
            taken.add(id(reader))


def replace_sparse_calls(graph: Graph, host: Container[str]) -> None:
    """A `sparse_linear` call with constant weights becomes a Linear, to be fused and timed.

    Call `tidy` on the graph afterwards.
    """
    for node in [node for node in graph.nodes if op_of(node) is SPARSE_LINEAR]:
        x, values, meta, bias = named_arguments(node).values()
        fixed = [values, meta] if bias is None else [values, meta, bias]
        if is_constant(x) or x.name in host or not all(map(is_constant, fixed)):
            continue
        if _fits(x, values, meta, bias):
            part = Projection(unpacked_weight(values, meta, node.name), True, bias)
            replace_nodes(graph, [node], Linear([part]), [x], node.outputs)


def _fits(x: Tensor, values: Tensor, meta: Tensor, bias: Tensor | None) -> bool:
    """A call that does not stays an op, which runs it or says what is wrong."""
    depth = x.shape[-1] if x.shape else None
    if not isinstance(depth, int) or depth % DEPTH_MULTIPLE or not values.values.size:
        return False

    def like(tensor: Tensor) -> torch.Tensor:
        shape = [depth] if tensor is x else tensor.shape
        return torch.empty(shape, dtype=TORCH_FROM_NUMPY[tensor.dtype], device="meta")

    try:
        SPARSE_LINEAR.check(like(x), like(values), like(meta), None if bias is None else like(bias))
    except ValueError:
        return False
    return values.shape[0] % WIDTH_MULTIPLE == 0
