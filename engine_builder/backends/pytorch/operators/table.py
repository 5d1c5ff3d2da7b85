"""The table of ONNX operators that PyTorch runs.

An entry is a function that takes the node's inputs by position and its attributes by keyword. An
operand that later opsets turned from an attribute into an input is therefore one parameter. The
keywords `device`, `opset` and `outputs` (their number) go to a function that names them.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from ....format.dtypes import is_float, is_wide_unsigned
from ....graph.conversions import TORCH_FROM_NUMPY
from ....graph.ir import Node
from ....graph.walk import is_constant, present
from .unsigned import on_signed

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    # Inputs that arrive as Python numbers or lists, because PyTorch needs them on the host.
    numbers: Collection[int] = ()
    # For an attribute with values that `function` lacks: those that it has.
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)
    accepts: Callable[[Node], bool] = lambda node: True
    floats_only: bool = False
    several_outputs: bool = False
    # Why a CUDA graph cannot hold it.
    uncapturable: str | None = None

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **options: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS[name] = Operator(function, **options)
        return function

    return register


def function_from_node(node: Node, opset: int, device: torch.device) -> Callable[..., Any] | None:
    """The node as a function of its inputs. None if the table lacks any aspect of it."""
    entry = None if node.domain else OPERATORS.get(node.op)
    types = [tensor.dtype for tensor in present([*node.inputs, *node.outputs])]
    if (
        entry is None
        or any(dtype is not None and dtype not in TORCH_FROM_NUMPY for dtype in types)
        or (entry.floats_only and not is_float(types[0]))
        or (present(node.outputs[1:]) and not entry.several_outputs)
        or any(key in node.attrs and node.attrs[key] not in v for key, v in entry.choices.items())
        or not entry.accepts(node)
    ):
        return None
    keywords = {key: v.values if is_constant(v) else v for key, v in node.attrs.items()}
    context = {"device": device, "opset": opset, "outputs": len(node.outputs)}
    keywords.update({key: v for key, v in context.items() if key in entry.signature.parameters})
    try:
        entry.signature.bind(*given_inputs(node), **keywords)
    except TypeError:
        return None
    function = partial(entry.function, **keywords)
    return on_signed(node, function) if any(map(is_wide_unsigned, types)) else function


def given_inputs(node: Node) -> list[Any]:
    """Without the missing optionals at the end."""
    last = max((index for index, tensor in enumerate(node.inputs) if tensor.name), default=-1)
    return list(node.inputs[: last + 1])
