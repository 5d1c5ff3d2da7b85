"""Questions about a graph. Nothing here changes one."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from ..format.dims import symbols_in
from .ir import Graph, Node, Tensor, gs

SHAPE_READERS = frozenset({"Shape", "Size"})
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
# Every element of the result is one of the first input.
PICKS = RESHAPES | {"Expand", "Gather", "GatherElements", "Slice", "Tile", "Transpose"}
# The beginnings of the names of operators whose results differ from run to run.
RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# The beginnings of the names of operators that round their input to whole numbers.
QUANTISERS = ("Quantize", "DynamicQuantize", "QAttention")
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
ELEMENTWISE = frozenset(
    """Abs Add And Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mod Mul
    Neg Not Or Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Sqrt Sub Sum Swish Tanh
    Where Xor""".split()  # noqa: SIM905
)
# The default of `axis`, for the operators that work along one axis or from it onwards.
DEFAULT_AXES = {op: 0 for op in ("ArgMax", "ArgMin", "Concat", "Gather", "Split")}
DEFAULT_AXES |= {op: -1 for op in ("TopK", "Softmax", "LogSoftmax")}
DEFAULT_AXES |= {f"{kind}Normalization": -1 for kind in ("Layer", "RMS", "Lp")}
# Exporters write "to the end" as the largest int32 or int64.
OPEN_END = 2**31 - 1
# A term this low hides its key: BERT's -10000, as bf16 rounds it, and anything lower.
MASKED = -9000.0
_LISTED = 5


class Declined(Exception):
    """A rewrite leaves the graph as it is. The message says why."""


def is_constant(tensor: Tensor) -> bool:
    return isinstance(tensor, gs.Constant)


def is_constant_row(tensor: Tensor, width: int) -> bool:
    """Whether it holds one value for each of `width` columns, as a bias does."""
    return is_constant(tensor) and tensor.shape[-1:] == (width,) and tensor.values.size == width


def scalar_of(tensor: Tensor) -> float | None:
    """The value of a constant with one element."""
    return float(tensor.values.item()) if is_constant(tensor) and tensor.values.size == 1 else None


def present(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Without the empty names of missing optionals."""
    return [tensor for tensor in tensors if tensor.name]


def variables(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.name and not is_constant(tensor)]


def unique(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({tensor.name: tensor for tensor in tensors}.values())


def names(tensors: Iterable[Tensor]) -> list[str]:
    return [tensor.name for tensor in tensors]


def input_dims(graph: Graph) -> set[str]:
    """The names of its dynamic dimensions."""
    return symbols_in(dim for tensor in graph.inputs for dim in tensor.shape)


def constants_in(graph: Graph) -> list[Tensor]:
    return unique(tensor for node in graph.nodes for tensor in node.inputs if is_constant(tensor))


def values_by_type(graph: Graph) -> Counter[np.dtype]:
    """How many values its constants hold. An input counts as 16, for a graph with no weights."""
    counts = Counter[np.dtype]()
    for tensor in (*constants_in(graph), *graph.inputs):
        counts[tensor.dtype] += tensor.values.size if is_constant(tensor) else 16
    return counts


def outputs_of(nodes: Iterable[Node]) -> list[Tensor]:
    return [tensor for node in nodes for tensor in present(node.outputs)]


def either_order(node: Node | None) -> list[list[Tensor]]:
    """Both orders of the operands of a commutative node, if there is one."""
    return [list(node.inputs), node.inputs[::-1]] if node else []


def producer(tensor: Tensor, *ops: str) -> Node | None:
    """The node that makes `tensor`. None if there is none, or it is not one of `ops`."""
    node = tensor.inputs[0] if tensor.inputs else None
    return node if node is not None and (not ops or node.op in ops) else None


def only_reader(tensor: Tensor, *ops: str) -> Node | None:
    """The one node that reads `tensor`. None if there are more, or it is not one of `ops`."""
    node = tensor.outputs[0] if len(tensor.outputs) == 1 else None
    return node if node is not None and (not ops or node.op in ops) else None


def is_training(dropout: Node) -> bool:
    return bool(present(dropout.inputs[2:])) and scalar_of(dropout.inputs[2]) != 0


def describe(node: Node) -> str:
    return f"{node.op} {node.name!r}"


def contents(nodes: Sequence[Node]) -> str:
    """How many nodes there are, and how many of the commonest operators."""
    counts = Counter(node.op for node in nodes).most_common()
    listed = ", ".join(f"{op} {count}" for op, count in counts[:_LISTED])
    rest = ", ..." * (len(counts) > _LISTED)
    return f"{len(nodes)} node{'s' * (len(nodes) != 1)} ({listed}{rest})"


def axis_of(node: Node, opset: int) -> int:
    """The axis of one of `DEFAULT_AXES`, as a non-negative number."""
    default = 1 if "Softmax" in node.op and opset < 13 else DEFAULT_AXES[node.op]
    return node.attrs.get("axis", default) % len(node.inputs[0].shape)


def axes_of(node: Node) -> list[int] | None:
    """A reduction's axes as non-negative numbers, from its attribute or its constant input."""
    axes = node.attrs.get("axes")
    if axes is None and len(node.inputs) > 1 and is_constant(node.inputs[1]):
        axes = node.inputs[1].values.tolist()
    shape = node.inputs[0].shape
    return [axis % len(shape) for axis in axes] if axes and shape else None


def ancestors(
    tensors: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda tensor: False
) -> list[Node]:
    """The nodes that compute `tensors`, in running order, going no further up than `stop`."""
    order, seen = [], set()
    stack: list[tuple[Any, bool]] = [(tensor, False) for tensor in reversed(list(tensors))]
    while stack:
        item, finished = stack.pop()
        if finished:
            order.append(item)
        elif item.name and item.inputs and id(item.inputs[0]) not in seen and not stop(item):
            node = item.inputs[0]
            seen.add(id(node))
            stack.append((node, True))
            stack.extend((tensor, False) for tensor in reversed(node.inputs))
    return order


def free_inputs(nodes: Sequence[Node], outputs: Iterable[Tensor] = ()) -> list[Tensor]:
    """The variables that `nodes` read, or that `outputs` name, and no node of them makes."""
    made = {tensor.name for node in nodes for tensor in node.outputs}
    read = variables([*(tensor for node in nodes for tensor in node.inputs), *outputs])
    return unique(tensor for tensor in read if tensor.name not in made)


def used_outside(nodes: Sequence[Node], wanted: Container[str] = ()) -> list[Tensor]:
    """The outputs of `nodes` that another node reads or that `wanted` names."""
    inside = {id(node) for node in nodes}
    return [
        tensor
        for tensor in outputs_of(nodes)
        if tensor.name in wanted or any(id(reader) not in inside for reader in tensor.outputs)
    ]


def value_sources(graph: Graph) -> dict[str, frozenset[str]]:
    """For each variable, the graph inputs whose values (not only shapes) reach it."""
    sources = {tensor.name: frozenset([tensor.name]) for tensor in graph.inputs}
    for node in graph.nodes:
        read = [] if node.op in SHAPE_READERS else variables(node.inputs)
        reached = frozenset().union(*(sources[tensor.name] for tensor in read))
        sources.update((tensor.name, reached) for tensor in node.outputs)
    return sources


def readers(tensor: Tensor) -> list[Node]:
    """Exporters share a weight through an Identity, so this looks past those."""
    nested = (readers(n.outputs[0]) if n.op == "Identity" else [n] for n in tensor.outputs)
    return [node for nodes in nested for node in nodes]


def origin(tensor: Tensor, through: Container[str] = RESHAPES | {"Cast"}) -> Tensor:
    """The tensor that this one is a reshaped or cast copy of."""
    while (node := producer(tensor)) is not None and node.op in through:
        tensor = node.inputs[0]
    return tensor
