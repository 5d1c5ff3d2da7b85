"""An op declaration as an ONNX node in the domain `tensorrt_llm`.

Tensors and sizes are the node's inputs, in the schema's order; a size is an int64 scalar and a
missing optional is an empty name. A list takes one input an element and the attribute
`<name>_count`. Other scalars are attributes, a type by PyTorch's name for it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from ..compat import (
    script_attributes,
    script_constant,
    script_is_none,
    script_list_items,
    script_type,
)
from ..op import NAMESPACE, OPS, Op, Parameter, Spec
from .fixed_values import Sizes, SizesOf, exporter_sizes, fixed_value
from .traced_scalars import ComputedScalarError

_ATTRIBUTE_TYPES: dict[str, Any] = {"int": int, "bool": int, "float": float, "str": str}
_ATTRIBUTE_TYPES["dtype"] = lambda dtype: str(dtype).removeprefix("torch.")
# The types that an engine can hold, by the number that TorchScript has for each.
_DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32")))
_DTYPES |= {7: "float64", 15: "bfloat16"}


def node_from_arguments(op: Op, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The node's inputs (None where missing) and attributes."""
    inputs, attributes = [], {}
    for parameter, value in zip(op.parameters, arguments, strict=True):
        if parameter.kind == "tensors":
            inputs.extend(value)
            attributes[f"{parameter.name}_count"] = len(value)
        elif parameter.is_input:
            inputs.append(value)
        elif value is not None:
            attributes[parameter.name] = _ATTRIBUTE_TYPES[parameter.kind](value)
    return inputs, attributes


def input_parameters(op: Op, attributes: Mapping[str, Any]) -> list[Parameter]:
    """The parameter that each input of the node belongs to."""
    slots = []
    for parameter in op.parameters:
        if parameter.kind == "tensors":
            slots += [parameter] * int(attributes.get(f"{parameter.name}_count", 0))
        elif parameter.is_input:
            slots.append(parameter)
    return slots


def arguments_from_node(op: Op, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """The inverse of `node_from_arguments`. Sizes come back as they were given."""
    remaining = iter(inputs)
    arguments = []
    for parameter in op.parameters:
        if parameter.kind == "tensors":
            count = int(attributes.get(f"{parameter.name}_count", 0))
            value = [next(remaining) for _ in range(count)]
        else:
            value = next(remaining, None) if parameter.is_input else attributes.get(parameter.name)
        if value is None and not (parameter.has_default or parameter.optional):
            raise ValueError(f"the {op.name} node has no {parameter.name}; export the model again")
        if value is None:
            value = parameter.default
        elif parameter.kind == "dtype":
            value = _dtype(op, parameter, value)
        arguments.append(bool(value) if parameter.kind == "bool" else value)
    return arguments


def _dtype(op: Op, parameter: Parameter, name: Any) -> torch.dtype:
    if name not in _DTYPES.values():
        raise ValueError(
            f"the {op.name} node's {parameter.name} is {name!r} but must be one of "
            f"{', '.join(_DTYPES.values())}"
        )
    return getattr(torch, name)


def emit(op: Op, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Record the node while the default exporter runs."""
    op.validate(arguments)
    specs = op.outputs(*arguments)
    inputs, attributes = node_from_arguments(op, arguments)
    return torch.onnx.ops.symbolic_multi_out(
        f"{NAMESPACE}::{op.name}",
        [_as_input(value) for value in inputs],
        attributes,
        dtypes=[spec.dtype for spec in specs],
        shapes=[list(spec.shape) for spec in specs],
        version=1,
    )


def _as_input(value: Any) -> torch.Tensor | None:
    if value is None:
        return None
    if isinstance(value, torch.Tensor):
        return value.detach()
    return torch.full((), value, dtype=torch.int64)


def in_place_error(op: Op) -> RuntimeError:
    return RuntimeError(
        f"{op.name} writes in place, and torch.onnx.export(dynamo=False) would drop the call. "
        "Export the Python module with the default exporter (dynamo=True), or give the saved "
        "module to build-engine."
    )


def register_torchscript_symbolic(op: Op) -> None:
    """Teach the node to the `dynamo=False` exporter, on a torch that still has it."""
    register = getattr(torch.onnx, "register_custom_op_symbolic", None)
    if register is None:
        return

    def refuse(graph: Any, *values: Any) -> Any:
        raise in_place_error(op)

    def symbolic(graph: Any, *values: Any) -> Any:
        arguments = [
            0 if parameter.name in op.unused else _from_value(graph, op, parameter, value)
            for parameter, value in zip(op.parameters, values, strict=True)
        ]
        return script_node(graph, op, arguments)

    register(f"{NAMESPACE}::{op.name}", refuse if op.mutates else symbolic, 1)
    if op.mutates:
        # The builder rewrites a saved module to call this twin, which returns the new value. The
        # exporter looks a name up without its last underscore.
        register(f"{NAMESPACE}::_{op.name.removesuffix('_')}", symbolic, 1)


def script_node(graph: Any, op: Op, arguments: Sequence[Any]) -> Any:
    """Record the node while the `dynamo=False` exporter runs."""
    inputs, attributes = node_from_arguments(op, op.settle(*arguments))
    outputs = graph.op(
        f"{NAMESPACE}::{op.name}",
        *(_missing(graph) if value is None else value for value in inputs),
        outputs=op.output_count,
        **{f"{name}_{type(value).__name__[0]}": value for name, value in attributes.items()},
    )
    _set_types(op, inputs, attributes, outputs if op.output_count > 1 else [outputs])
    return outputs


def script_scalar(graph: Any, position: int) -> Any:
    """An argument of the call being converted, as a number. None if an input may change it."""
    fixed = fixed_value(graph, position, _op_output_sizes)
    return None if fixed is None else fixed.item()


def _from_value(graph: Any, op: Op, parameter: Parameter, value: Any) -> Any:
    if script_is_none(value):
        return None
    if parameter.kind == "tensors":
        return script_list_items(value)
    if parameter.kind == "size":
        return graph.op("Cast", value, to_i=7)  # TensorProto.INT64
    if parameter.is_input:
        return value
    if parameter.kind == "dtype":
        number = script_constant(value, "i", parameter.name)
        return _DTYPES.get(number, f"type number {number}")
    if parameter.kind == "str":
        return script_constant(value, "s", parameter.name)
    if (fixed := script_scalar(graph, op.positions[parameter.name])) is None:
        raise ComputedScalarError.of(op, parameter)
    return fixed


def _missing(graph: Any) -> Any:
    value = graph.op("prim::Constant")
    value.setType(script_type("Optional").ofTensor())
    return value


def _set_types(op: Op, inputs: list[Any], attributes: dict[str, Any], outputs: list[Any]) -> None:
    """Give the exporter the outputs' types and ranks, which later symbolics ask for."""
    specs = _output_specs(op, inputs, attributes, exporter_sizes)
    for output, spec in zip(outputs, specs, strict=False):
        output.setType(script_type("Tensor").get().with_dtype(spec.dtype).with_sizes(spec.shape))


def _op_output_sizes(output: Any, sizes_of: SizesOf) -> Sizes:
    node = output.node()
    inputs = [None if script_is_none(value) else value for value in node.inputs()]
    op = OPS[node.kind().removeprefix(f"{NAMESPACE}::")]
    specs = _output_specs(op, inputs, script_attributes(node), sizes_of)
    return specs[output.offset()].shape if specs else None


def _output_specs(
    op: Op, inputs: list[Any], attributes: dict[str, Any], sizes_of: SizesOf
) -> list[Spec]:
    """With None for a size that is not fixed. Empty if an input's rank or type is unknown."""
    described = []
    for parameter, value in zip(input_parameters(op, attributes), inputs, strict=True):
        if value is None or parameter.kind == "size":
            described.append(None if value is None else sympy.Dummy())
            continue
        sizes, dtype = sizes_of(value), value.type().dtype()
        if sizes is None or dtype is None:
            return []
        described.append(Spec([sympy.Dummy() if n is None else n for n in sizes], dtype))
    return [
        Spec([size if isinstance(size, int) else None for size in spec.shape], spec.dtype)
        for spec in op.outputs(*arguments_from_node(op, described, attributes))
    ]
