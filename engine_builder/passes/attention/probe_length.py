"""How long a sequence must be to show everything that a bias or mask does.

Terms are recognised by evaluating them, and a window of 300 looks like no window at 160 tokens.
"""

from collections.abc import Sequence

import numpy as np

from ...format.dtypes import is_float
from ...graph.walk import COMPARISONS, RESHAPES, SHAPE_READERS, Node, is_constant, present

_SHORTEST = 160
_LOOKUPS = ("Gather", "GatherElements", "GatherND")
# Only the first input of these holds values.
_MOVES = RESHAPES | {"Expand", "Slice", "Tile", "Transpose"}
_COUNTERS = SHAPE_READERS | {"Range", "CumSum", "ReduceSum", "NonZero"}
# Through these, a threshold on a position or a distance stays near a constant of the graph.
_PLAIN = _MOVES | {*_LOOKUPS, "Abs", "Add", "Cast", "Concat", "Max", "Min", "Neg", "Sub", "Where"}


def probe_length(cone: Sequence[Node], bias_lookup: Node | None, longest: int) -> int:
    """`cone` has the nodes that add the terms to the scores, in running order."""
    if not _counts_plainly(_value_nodes(cone, bias_lookup)):
        return longest
    return min(longest, max(_SHORTEST, 2 * _largest_distance(cone, bias_lookup, longest) + 3))


def _value_nodes(cone: Sequence[Node], bias_lookup: Node | None) -> list[Node]:
    """Without the nodes that only give shapes, buckets, or places in the mask."""
    wanted, kept = {tensor.name for node in cone[-1:] for tensor in node.outputs}, []
    for node in reversed(cone):
        if node is bias_lookup or not any(tensor.name in wanted for tensor in node.outputs):
            continue
        kept.append(node)
        moves = node.op in _MOVES or (node.op in _LOOKUPS and not is_constant(node.inputs[0]))
        if node.op != "ConstantOfShape":
            wanted.update(tensor.name for tensor in present(node.inputs[: 1 if moves else None]))
    return kept[::-1]


def _counts_plainly(nodes: Sequence[Node]) -> bool:
    counts: set[str] = set()
    for node in nodes:
        counted = any(tensor.name in counts for tensor in node.inputs)
        if node.op in COMPARISONS or not (counted or node.op in _COUNTERS):
            continue
        if node.op not in _PLAIN | _COUNTERS or is_float(node.outputs[0].dtype):
            return False
        counts.update(tensor.name for tensor in node.outputs)
    return True


def _largest_distance(cone: Sequence[Node], bias_lookup: Node | None, longest: int) -> int:
    """The largest constant that could be a window or a period."""
    largest = 0
    for node in cone:
        # ConstantOfShape holds its value as an attribute.
        for tensor in filter(is_constant, (*node.inputs, *node.attrs.values())):
            if tensor.dtype.kind in "iu" or node.op in (*COMPARISONS, "Mod"):
                values = np.abs(tensor.values.astype(np.float64))
                largest = max(largest, int(values[values <= longest].max(initial=0)))
            # A stored mask, or a vector that one is made from, can hold anything anywhere.
            if node is not bias_lookup:
                largest = max([largest, *(min(size, longest) // 2 for size in tensor.shape)])
    return largest
