"""Lets a fused layer read its key heads in place, where the model repeats them.

    k [tokens, 2, d] -> Unsqueeze, Expand, Reshape -> [tokens, 8, d] -> attention
 -> k [tokens, 2, d] -> attention

The nodes only move values within a token, so running them on one token's places shows what they do.
"""

import numpy as np

from ...graph.edit import Editor, set_input
from ...graph.ir import Node, Tensor
from ...graph.walk import RESHAPES, axis_of, is_constant, producer
from ..packing.core import TokenLayout


def share_key_heads(attention: Node, layout: TokenLayout, editor: Editor) -> int:
    """Returns how many query heads now read each key head."""
    heads = attention.inputs[0].shape[1]
    keys, values = (_unrepeated(tensor, layout) for tensor in attention.inputs[1:3])
    if (count := min(keys.keys() & values.keys(), default=None)) is not None:
        for index, source in enumerate((keys[count], values[count]), 1):
            rows, _, width = attention.inputs[index].shape
            set_input(attention, index, editor.reshape(source, [rows, count, width]))
    return heads // attention.inputs[1].shape[1]


def _unrepeated(tensor: Tensor, layout: TokenLayout) -> dict[int, Tensor]:
    """By their count of heads, the tensors that give this one if each head is repeated."""
    (heads, width), found, moves = tensor.shape[1:], {}, []
    while (node := producer(tensor)) is not None and _only_moves(node, layout):
        moves.insert(0, node)
        tensor = node.inputs[0]
        places = np.arange(size := int(np.prod(layout.features(tensor))))
        count = size // width
        if size % width or not 0 < count < heads or heads % count:
            continue
        wanted = places.reshape(count, width).repeat(heads // count, 0)
        for move in moves:
            places = _moved(places.reshape(layout.features(move.inputs[0])), move, layout)
        if (places == wanted).all():
            found[count] = tensor
    return found


def _only_moves(node: Node, layout: TokenLayout) -> bool:
    moves = node.op in (*RESHAPES, "Expand", "Tile", "Gather")
    return moves and not is_constant(node.inputs[0]) and layout.token_inputs(node) == [0]


def _moved(places: np.ndarray, node: Node, layout: TokenLayout) -> np.ndarray:
    lead, features = layout.leading(node.inputs[0]), layout.features(node.outputs[0])
    if node.op == "Expand":
        return np.broadcast_to(places, features)
    if node.op == "Tile":
        return np.tile(places, node.inputs[1].values[lead:])
    if node.op == "Gather":
        return places.take(node.inputs[1].values, axis_of(node, layout.opset) - lead)
    return places.reshape(features)
