"""Estimates what a run of a graph costs, from its symbolic shapes.

A clock would make the check's sizes differ from build to build.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..format.dims import Dim, is_known, size_of
from ..graph.control_flow import is_control
from ..graph.edit import copy_graph
from ..graph.ir import Graph, Node, Tensor
from ..graph.walk import RESHAPES, SHAPE_READERS, is_constant, outputs_of, present, variables
from ..passes.simplify import simplify

# A CPU does about this many multiply-adds of a matmul in the time that it writes one value.
_WORK_PER_VALUE = 40
_WEIGHTED = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN", "linear", "bmm")
# What attention in one node may hold inside: tensors of scores, and heads if it does not say.
_SCORE_TENSORS, _HEADS = 4, 16


class Cost(NamedTuple):
    # In multiply-adds.
    work: int
    # The most bytes that one node reads and writes, weights aside.
    memory: int


# For one long sequence. An encoder of BERT-base's size reaches about 1,000 tokens.
BUDGET = Cost(work=2 * 10**11, memory=2**30)


def with_all_shapes(source: Graph, dims: Sequence[str]) -> Graph:
    """Some shapes are known only after constants are folded."""
    made = outputs_of(source.nodes)
    if not all(is_known(tensor.shape, dims) for tensor in made):
        simplify(source := copy_graph(source))
    return source


def cost_of(graph: Graph, sizes: Mapping[str, int]) -> Cost:
    """A size that no formula gives is taken for the largest of `sizes`."""
    longest = max(sizes.values(), default=1)
    known: dict[Dim, int] = {}

    def size(dim: Dim) -> int:
        if dim not in known:
            known[dim] = max(0, size_of(dim, sizes)) if is_known([dim], sizes) else longest
        return known[dim]

    shapes: dict[str, list[int]] = {}

    def shape(tensor: Tensor) -> list[int]:
        return shapes.get(tensor.name) or [size(dim) for dim in tensor.shape or ()]

    work = memory = 0
    for node in graph.nodes:
        read = [shape(tensor) for tensor in variables(node.inputs)]
        like = max(read, key=math.prod, default=[])
        for tensor in present(node.outputs):
            unknown = (
                tensor.shape is None or sum(not is_known([d], sizes) for d in tensor.shape) > 1
            )
            shapes[tensor.name] = like if unknown else shape(tensor)
        if node.op in SHAPE_READERS | RESHAPES:
            continue
        written = sum(math.prod(shape(tensor)) for tensor in present(node.outputs))
        scores = _heads(node, like) * longest**2
        operands = [shape(tensor) for tensor in present(node.inputs)]
        work += _WORK_PER_VALUE * (written + _SCORE_TENSORS * scores)
        work += _multiply_adds(node, operands, like, written)
        held = variables([*node.inputs, *node.outputs])
        held_bytes = sum(
            math.prod(shape(t)) * max(4, getattr(t.dtype, "itemsize", 4)) for t in held
        )
        memory = max(memory, held_bytes + 4 * _SCORE_TENSORS * scores)
    return Cost(work, memory)


def _heads(node: Node, largest_input: list[int]) -> int:
    """How many squares of scores the node may make out of sight."""
    if node.op in ("jagged_attention", "disentangled_attention", "hstu_mha", "delta_hstu_mha"):
        return largest_input[1] if len(largest_input) == 3 else _HEADS
    if node.op.endswith("Attention"):
        return node.attrs.get("num_heads") or node.attrs.get("q_num_heads") or _HEADS
    return int(is_control(node))


def _multiply_adds(node: Node, operands: list[list[int]], largest: list[int], written: int) -> int:
    if not any(kind in node.op for kind in _WEIGHTED) or not largest:
        return 0
    if node.op == "Conv":
        return written * math.prod(operands[1][1:])
    if node.op == "ConvTranspose":
        return math.prod(operands[0]) * math.prod(operands[1][1:])
    if node.op == "MatMul":
        return written * math.prod(operands[0][-1:])
    weights = sum(tensor.values.size for tensor in node.inputs if is_constant(tensor))
    return max(math.prod(largest[:-1]) * weights, written * min(largest[-1], 1024))
