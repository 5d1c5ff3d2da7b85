"""The kinds of node that fusion leaves in this backend's copy of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ....graph.edit import redirect
from ....graph.ir import Graph, Node, Tensor, gs
from ....graph.quantized_weights import Quantization, quantization_of
from .formulas import Formula

_DOMAIN = "serrate.torch"
# With an epilogue, two matrices alternate in groups of this many columns. A thread of the tensor
# cores then holds both halves of each of its results, so parting them moves no data.
INTERLEAVE = 8


@dataclass
class Projection:
    weight: Tensor
    # Whether the weight is [outputs, inputs].
    transposed: bool
    bias: Tensor | None

    @property
    def width(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]

    @property
    def depth(self) -> int:
        return self.weight.shape[1 if self.transposed else 0]

    @property
    def fp8(self) -> Quantization | None:
        found = quantization_of(self.weight)
        return found if found and found.codes.kind == "fp8" else None


class Fp8Cast(NamedTuple):
    # None if each row gets its own.
    scale: float | None
    # The epilogue and the cast as one row kernel.
    formula: Formula


# onnx-graphsurgeon compares nodes by their attributes, so plans compare by identity.
@dataclass(eq=False)
class Linear:
    """Matmuls of one input with constant matrices. There is an output for each of them, unless
    one of the following is set."""

    parts: list[Projection]
    # Applied to the one matmul: oneDNN's name for the function, and for its variant.
    activation: tuple[str, str] | None = None
    # Joins the one matmul with the node's second input.
    combine: Literal["add", "mul"] | None = None
    # Whether the result may overwrite that second input.
    in_place: bool = False
    # Makes the one output. Its operands are the matmuls, in order.
    epilogue: Formula | None = None
    # Whether a sparse matmul may leave the results column-major, which is how it makes them.
    column_major: bool = False
    # Set by the method, if the host takes long over it, as over cuSPARSELt.
    slow_to_launch: bool = False
    # Whether the node's inputs are FP8 codes and their scales.
    takes_fp8: bool = False
    # Makes the epilogue's output codes and scales too.
    cast: Fp8Cast | None = None


@dataclass(eq=False)
class Attention:
    """Its node reads q, the transposed k, v, and perhaps what is added to the scores."""

    scale: float


Plan = Linear | Formula | Attention


def plan_of(node: Node | None) -> Plan | None:
    """A Formula stands for a row kernel, whose node reads the formula's operands."""
    return node.attrs["plan"] if node is not None and node.domain == _DOMAIN else None


def replace_nodes(
    graph: Graph,
    nodes: Sequence[Node],
    plan: Plan,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> Node:
    """Put one fused node in the place of `nodes`. Call `tidy` on the graph afterwards."""
    inputs, outputs = list(inputs), list(outputs)
    for node in nodes:
        node.inputs.clear()
        node.outputs.clear()
    return add_fused(graph, nodes[0].name, plan, inputs, outputs)


def add_fused(
    graph: Graph, name: str, plan: Plan, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Node:
    op = "Rows" if isinstance(plan, Formula) else type(plan).__name__
    fused = gs.Node(op, name, {"plan": plan}, list(inputs), list(outputs), _DOMAIN)
    graph.nodes.append(fused)
    return fused


def substitute(graph: Graph, old: Tensor, new: Tensor) -> None:
    """A program's outputs go by position, so even one of those can be replaced."""
    redirect(old, new)
    graph.outputs = [new if tensor is old else tensor for tensor in graph.outputs]


def last_reader(graph: Graph, tensor: Tensor) -> Node | None:
    """The one node that needs `tensor`. None if another does, or the graph's caller."""
    readers = {id(node): node for node in tensor.outputs}
    is_output = any(output is tensor for output in graph.outputs)
    return None if is_output or len(readers) != 1 else tensor.outputs[0]


# What runs the fused nodes. "hopper" adds generated matmuls, tuned for that GPU alone.
Target = Literal["cpu", "triton", "hopper"]


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return "cpu"
    return "hopper" if torch.cuda.get_device_capability(device)[0] == 9 else "triton"
