"""Recognises a ScatterND that replaces all of its data, in order.

The older exporter writes `mask[:, :, :, :length] = ...` so, and version 4 of transformers makes
every causal mask that way. Its indices take four times the mask's places, and hide its meaning.
"""

import numpy as np

from ..graph.ir import Node, Tensor
from ..graph.walk import RESHAPES, is_constant, present, producer, scalar_of


def overwrites_all(node: Node) -> bool:
    """Whether the node's result is its updates."""
    if node.op != "ScatterND" or node.domain or node.attrs.get("reduction", "none") != "none":
        return False
    data, indices, updates = node.inputs
    joined = producer(indices, "Concat")
    if joined is None or data.shape is None or list(data.shape) != list(updates.shape or ()):
        return False
    lead = list(data.shape[: len(joined.inputs)])
    return list(indices.shape or ()) == [*lead, len(lead)] and all(
        list(part.shape or ()) == [*lead, 1] and (lead[axis] == 1 or _counts_along(part, axis))
        for axis, part in enumerate(joined.inputs)
    )


def _counts_along(tensor: Tensor, axis: int) -> bool:
    """Whether each value is its own index along this axis."""
    shape, node = list(tensor.shape), producer(tensor)
    if is_constant(tensor):
        return bool((np.moveaxis(tensor.values, axis, -1) == np.arange(shape[axis])).all())
    if node is None or node.domain or (source := node.inputs[0]).shape is None:
        return False
    own = list(source.shape)
    if node.op == "Range":
        return scalar_of(source) == 0 and scalar_of(node.inputs[2]) == 1
    if node.op == "Slice":
        forwards = all(scalar_of(step) == 1 for step in present(node.inputs[4:]))
        return forwards and own == shape and _counts_along(source, axis)
    if node.op == "Expand":
        place = axis - len(shape) + len(own)
        return place >= 0 and own[place] == shape[axis] and _counts_along(source, place)
    before, after = ([at for at, size in enumerate(sizes) if size != 1] for sizes in (own, shape))
    if node.op not in RESHAPES or [own[at] for at in before] != [shape[at] for at in after]:
        return False
    return _counts_along(source, before[after.index(axis)])
