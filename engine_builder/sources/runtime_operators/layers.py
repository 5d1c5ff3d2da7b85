"""Norms, activations and matmuls. Each gives the node's outputs, or raises `Declined`."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ...format.dtypes import INT32
from ...graph.ir import Node, Tensor
from ...graph.walk import Declined
from ...graph.writer import Writer, operands

# None for an output that is not spelled out.
Results = Sequence[Tensor | None]

# For each activation that a matmul or convolution may hold, the names of its attributes.
_ACTIVATIONS = {"Relu": (), "Tanh": (), "Sigmoid": (), "Softplus": (), "Softsign": ()}
_ACTIVATIONS |= {"LeakyRelu": ("alpha",), "Elu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _rms_norm(write: Writer, x: Tensor, scale: Tensor, epsilon: float, axis: int = -1) -> Tensor:
    axes = range(axis - len(x.shape) if axis >= 0 else axis, 0)
    wide = write.wide(x)
    mean = write.along("ReduceMean", write("Pow", wide, 2.0), axes)
    normed = write("Div", wide, write("Sqrt", write("Add", mean, epsilon)))
    return write("Mul", write.cast(normed, scale.dtype), scale)


def simplified_norm(node: Node, write: Writer) -> Results:
    epsilon, axis = node.attrs.get("epsilon", 1e-5), node.attrs.get("axis", -1)
    x, scale = operands(node, 2)
    return [_rms_norm(write, x, scale, epsilon, axis)]


def _layer_norm(node: Node, write: Writer, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    # ONNX Runtime has this operator at every opset, and so does each backend.
    given = [tensor for tensor in (x, scale, shift) if tensor is not None]
    return write("LayerNormalization", *given, axis=-1, epsilon=node.attrs.get("epsilon", 1e-12))


def skip_norm(node: Node, write: Writer) -> Results:
    x, skip, scale, shift, bias = operands(node, 5)
    total = write("Add", write.plus(x, bias), skip)
    return [_layer_norm(node, write, total, scale, shift), None, None, total]


def simplified_skip_norm(node: Node, write: Writer) -> Results:
    x, skip, scale, bias = operands(node, 4)
    total = write("Add", write.plus(x, bias), skip)
    return [_rms_norm(write, total, scale, node.attrs.get("epsilon", 1e-12)), None, None, total]


def embedding_norm(node: Node, write: Writer) -> Results:
    ids, kinds, words, places, segments, scale, shift, mask, positions = operands(node, 9)
    positions = write.positions(ids) if positions is None else positions
    total = write("Add", write("Gather", words, ids), write("Gather", places, positions))
    if kinds is not None and segments is not None:
        total = write("Add", total, write("Gather", segments, kinds))
    count = None
    if mask is not None:
        count = write.along(
            "ReduceSum", write.cast(write("Equal", mask, 1), INT32), [1], keepdims=0
        )
    return [_layer_norm(node, write, total, scale, shift), count, total]


def gelu(node: Node, write: Writer) -> Results:
    narrow = write.plus(*operands(node, 2))
    x = write.wide(narrow)
    if node.op == "FastGelu":
        cubic = write("Add", x, write("Mul", write("Pow", x, 3.0), 0.044715))
        step = write("Tanh", write("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = write("Erf", write("Div", x, math.sqrt(2)))
    result = write("Mul", write("Mul", x, 0.5), write("Add", step, 1.0))
    return [write.cast(result, narrow.dtype)]


def quick_gelu(node: Node, write: Writer) -> Results:
    (x,), alpha = node.inputs, node.attrs.get("alpha", 1.702)
    return [write("Mul", x, write("Sigmoid", write.times(x, alpha)))]


def fused_matmul(node: Node, write: Writer) -> Results:
    def turned(tensor: Tensor, side: str) -> Tensor:
        order = list(range(len(tensor.shape)))
        if node.attrs.get(f"transBatch{side}") and len(order) > 2:
            order.insert(-1, order.pop(0))
        if node.attrs.get(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        return tensor if order == sorted(order) else write("Transpose", tensor, perm=order)

    result = write("MatMul", *map(turned, node.inputs, "AB"))
    return [write.times(result, node.attrs.get("alpha", 1))]


def with_activation(op: str, node: Node, write: Writer) -> Results:
    """`FusedGemm`, or `FusedConv`, which may also add a fourth input."""
    own = {key: value for key, value in node.attrs.items() if not key.startswith("activation")}
    *given, term = operands(node, 4)
    result = write.plus(write(op, *(t for t in given if t is not None), **own), term)
    kind, listed = node.attrs.get("activation"), node.attrs.get("activation_params", ())
    if not kind:
        return [result]
    if kind == "Clip":
        return [write("Clip", result, *listed)]
    if kind not in _ACTIVATIONS:
        raise Declined
    named = {key: node.attrs.get(f"activation_{key}") for key in _ACTIVATIONS[kind]}
    named |= dict(zip(_ACTIVATIONS[kind], listed, strict=False))
    return [write(kind, result, **{key: v for key, v in named.items() if v is not None})]


LAYERS: dict[str, Callable[[Node, Writer], Results]] = {
    "SimplifiedLayerNormalization": simplified_norm,
    "SkipLayerNormalization": skip_norm,
    "SkipSimplifiedLayerNormalization": simplified_skip_norm,
    "EmbedLayerNormalization": embedding_norm,
    "Gelu": gelu,
    "BiasGelu": gelu,
    "FastGelu": gelu,
    "QuickGelu": quick_gelu,
    "FusedMatMul": fused_matmul,
    "TransposeMatMul": fused_matmul,
    "FusedGemm": partial(with_activation, "Gemm"),
    "FusedConv": partial(with_activation, "Conv"),
}
