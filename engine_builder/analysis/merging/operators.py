"""For each operator, the axes that it works along.

Along any other axis, each slice of a result comes from that slice of the inputs alone.
"""

from collections.abc import Collection

from ...graph.ir import Node
from ...graph.plugin_nodes import op_of
from ...graph.walk import DEFAULT_AXES, ELEMENTWISE, axes_of, axis_of, is_constant, present

Axes = Collection[int]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BROADCASTING = ELEMENTWISE | _names(
    """Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CastLike
    Celu Cosh Mean PRelu Shrink Sinh Softsign Tan ThresholdedRelu Expand"""
)
# These only move values, so they may part and rejoin requests without mixing them.
MOVES = _names(
    """Concat Flatten Gather GatherElements GatherND Pad Reshape ScatterElements ScatterND Slice
    Split Squeeze Tile Transpose Unsqueeze"""
)
# The inputs that only say how large the result is, which its shape tells too.
SHAPE_INPUTS = {
    "ConstantOfShape": 0,
    "Expand": 1,
    "Range": 1,
    "Reshape": 1,
    "Resize": 3,
    "Slice": 2,
    "Tile": 1,
}
# The first input is [batch, channels, ...], and the others are parameters.
_BY_IMAGE = _names(
    """AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv Resize
    SpaceToDepth STFT"""
)
_BY_ELEMENT = _names("BatchNormalization DequantizeLinear OneHot QuantizeLinear Transpose")
# The plugins whose leading axes are a batch.
_BY_LANES = _names(
    """addupdate addupdate_compressed all_reduce_ffs all_reduce_population_count bitcast cummax
    cumsum load_expanded scan_count sort_key_val store_compressed"""
)


def works_along(node: Node, index: int, opset: int) -> Axes | None:
    """The axes of one input across which the node combines or moves values. None with no rule."""
    op, rank = node.op, len(node.inputs[index].shape)
    every, last = range(rank), [rank - 1]
    if op_of(node):
        if op == "sparse_linear":
            return every if index else last
        return () if op.startswith("broadcast_") else last if op in _BY_LANES else None
    if node.domain == "ai.onnx.ml" and op != "ArrayFeatureExtractor" and rank > 1:
        return every[1:]
    if node.domain:
        return (every if index else last) if op == "MatMulNBits" else None
    if op in BROADCASTING:
        return ()
    if (axes := _with_several_operands(node, index, rank)) is not None:
        return axes
    if (axes := _with_one_operand(node, opset)) is not None:
        return None if index else axes
    return None


def _with_several_operands(node: Node, index: int, rank: int) -> Axes | None:
    every, attributes = range(rank), node.attrs
    match node.op:
        case "MatMul" | "MatMulInteger":
            return [max(rank - 1 - index, 0)] if index < 2 else every
        case "Gemm":
            flipped = bool(attributes.get("transB" if index else "transA"))
            return [index if flipped else 1 - index] if index < 2 else ()
        case "Einsum":
            return _summed(attributes["equation"], index, rank)
        case "Concat" | "ScatterElements":
            return [attributes.get("axis", 0) % rank]
        case "Gather" | "GatherElements":
            return () if index else [attributes.get("axis", 0) % rank]
        case "GatherND" | "ScatterND" if isinstance(depth := node.inputs[1].shape[-1], int):
            if index == 0:
                return every[attributes.get("batch_dims", 0) :][:depth]
            if node.op == "GatherND":
                return [rank - 1]
            return every if index == 1 else range(len(node.inputs[1].shape) - 1)
        case "GRU" | "LSTM" | "RNN":
            batch = 0 if attributes.get("layout") or index == 4 else 1
            return set(every) - {batch} if index in (0, 4, 5, 6) else every
        case "Attention" | "GridSample":
            # A mask of fewer than four axes has none for the batch.
            return every if index == 3 and rank < 4 else every[1:]
        case "RotaryEmbedding":
            # Nor has a table of two.
            return every if index in (1, 2) and rank < 3 else every[1:]
    return None


def _summed(equation: str, index: int, rank: int) -> Axes:
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(c for c in operands if operands.count(c) == 1)
    first, _, last = (term := operands.split(",")[index]).partition("...")
    letters = [*first, *["..."] * (rank - len(first) - len(last)), *last]
    return [a for a, c in enumerate(letters) if c not in result or term.count(c) > 1]


def _with_one_operand(node: Node, opset: int) -> Axes | None:
    """The axes of the first input, for an operator whose other inputs are parameters."""
    op, data, *rest = node.op, *node.inputs
    if data.shape is None:
        return None
    every = range(len(data.shape))
    fixed = [t.values.tolist() if is_constant(t) else None for t in rest]
    if op in ("MaxPool", "BatchNormalization") and len(present(node.outputs)) > 1:
        # Their other outputs count over the whole batch.
        return None
    if op in _BY_ELEMENT:
        return ()
    if op in _BY_IMAGE:
        return every[1:]
    if op.startswith("Reduce"):
        no_axes = not present(rest) or rest[0].shape == (0,)
        return axes_of(node) or (
            () if no_axes and node.attrs.get("noop_with_empty_axes") else every
        )
    if op in ("LayerNormalization", "RMSNormalization") or ("Softmax" in op and opset < 13):
        return every[axis_of(node, opset) :]
    if op in DEFAULT_AXES:
        return [axis_of(node, opset)]
    match op:
        case "CumSum":
            return [int(rest[0].values.item()) % len(every)] if is_constant(rest[0]) else every
        case "DynamicQuantizeLinear":
            return every
        case "Trilu" | "Det":
            return every[-2:]
        case "Pad" if fixed[0] is not None and not present(rest[2:]):
            return [axis for axis in every if any(fixed[0][axis :: len(every)])]
        case "Slice" | "Tile" if (shape := node.outputs[0].shape) is not None:
            forwards = not present(rest[3:]) or min(fixed[3] or [0]) > 0
            if not forwards and fixed[2] is not None:
                return [axis % len(every) for axis in fixed[2]]
            return [axis for axis in every if not forwards or shape[axis] != data.shape[axis]]
    return None
