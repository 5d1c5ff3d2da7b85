"""Exports a saved module's embedding bags as our op, for PyTorch's exporter lacks `padding_idx`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ....plugins.adapters.onnx_node import script_node
from ....plugins.compat import script_constant, script_is_none
from ....plugins.jagged.jagged_embedding_bag import JAGGED_EMBEDDING_BAG
from ..bags.loops import REDUCTIONS
from ..bags.replace import PADDING_IDX

_INT64 = 7


@contextmanager
def bags_as_nodes(opset: int) -> Iterator[None]:
    """Only for the block: the caller's own exports must stay as PyTorch writes them."""
    onnx: Any = torch.onnx
    onnx.register_custom_op_symbolic("aten::embedding_bag", _embedding_bag, opset)
    try:
        yield
    finally:
        onnx.unregister_custom_op_symbolic("aten::embedding_bag", opset)


def _embedding_bag(graph: Any, table: Any, ids: Any, offsets: Any, *rest: Any) -> tuple[Any, ...]:
    _, mode, _, weights, has_last, *padding = rest
    offsets = graph.op("Cast", offsets, to_i=_INT64)
    if not script_constant(has_last, "i", "include_last_offset"):
        offsets = graph.op("Concat", offsets, graph.op("Shape", ids), axis_i=0)
    mode = [*REDUCTIONS][script_constant(mode, "i", "mode")]
    arguments = [table, ids, offsets, mode, None if script_is_none(weights) else _checked(weights)]
    result = script_node(graph, JAGGED_EMBEDDING_BAG, arguments)
    given = [script_constant(p, "i", PADDING_IDX) for p in padding if not script_is_none(p)]
    if given and given[0] < 0:
        given[0] += table.type().sizes()[0]
    result.node().i_(PADDING_IDX, given[0] if given else -1)
    # The other results serve only the gradient.
    return result, None, None, None


def _checked(weights: Any) -> Any:
    """A scripted bag raises if its weights are not as many as its ids, and so does our op.

    The export keeps that test as a branch that gives a scalar, which would hide the weights' shape.
    """
    given = [[*block.outputs()][weights.offset()] for block in weights.node().blocks()]
    if [value.node().kind() for value in given] != ["onnx::Constant", "onnx::Identity"]:
        return weights
    # No bag takes a scalar for its weights, so that branch is the one that raised.
    source = given[1].node().input()
    is_outer = source.node().owningBlock() != given[1].node().owningBlock()
    return source if is_outer and given[0].type().dim() == 0 else weights
