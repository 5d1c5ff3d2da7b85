"""Keeps a scalar that the model computes from becoming a constant of a trace or an export.

PyTorch turns a tensor into the number that a schema asks for before any kernel sees the call. So
the call is met earlier, in Python. A trace then passes the value at run time. An ONNX node holds it
as an attribute, so an export must show that no input can change it, or else is refused.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..compat import (
    is_tracing,
    traced_graph,
    traced_value,
    wrap_op_call,
)
from ..op import NAMESPACE, Op, Parameter

_CONVERSIONS = {"int": "aten::Int", "float": "aten::Float", "bool": "aten::Bool"}


class ComputedScalarError(ValueError):
    """An export would freeze a value that inputs can change."""

    @classmethod
    def of(cls, op: Op, parameter: Parameter) -> "ComputedScalarError":
        return cls(
            f"{op.name}: {parameter.name} comes from a tensor's values or from a size that is not "
            "known to be fixed, but an export holds one value for every run; pass a constant "
            f"Python {parameter.kind}"
        )


def watch_scalars(op: Op) -> None:
    """Call it once all of the op's overloads are defined."""
    scalars = [p for p in op.parameters if p.kind in _CONVERSIONS and p.name not in op.unused]
    sizes = [p for p in op.parameters if p.kind == "size"]
    packet = getattr(getattr(torch.ops, NAMESPACE), op.name)
    if scalars:
        wrap_op_call(packet, partial(_watched, op, scalars))
    # A call by name reaches the overloads that take a size as a tensor. This one does not.
    if scalars or sizes:
        declared = getattr(packet, op.overload or "default")
        wrap_op_call(declared, partial(_watched, op, scalars + sizes))


def _watched(op: Op, watched: Sequence[Parameter], call: Callable[..., Any]) -> Callable[..., Any]:
    is_exporting = torch.compiler.is_exporting

    def checked(*args: Any, **kwargs: Any) -> Any:
        if not (is_tracing() or is_exporting()):
            return call(*args, **kwargs)
        named = dict(zip(op.positions, args, strict=False)) | kwargs
        given = {parameter: named.get(parameter.name) for parameter in watched}
        if is_tracing():
            result = call(*args, **kwargs)
            _connect(op, given)
            return result
        if torch.onnx.is_in_onnx_export():
            for parameter, value in given.items():
                if parameter.kind != "size" and is_symbolic(value):
                    raise ComputedScalarError.of(op, parameter)
        return call(*args, **kwargs)

    return checked


def _connect(op: Op, given: Mapping[Parameter, Any]) -> None:
    """In the node that the tracer has just recorded, put each tensor in place of its number."""
    for parameter, value in given.items():
        if isinstance(value, torch.Tensor):
            graph, source = traced_graph(), traced_value(value)
            node = graph.findAllNodes(f"{NAMESPACE}::{op.name}")[-1]
            # A tensor that the trace had not seen has only now become a constant, after the node.
            if source.node().isAfter(node):
                continue
            with graph.insert_point_guard(node):
                number = graph.insert(_CONVERSIONS.get(parameter.kind, "aten::Int"), [source])
            node.replaceInput(op.positions[parameter.name], number)


def is_symbolic(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_symbols

    symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return isinstance(value, torch.Tensor) or (symbolic and has_free_symbols(value))
