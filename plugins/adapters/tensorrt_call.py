"""One call of an op, as a TensorRT plugin sees it. This module does not import TensorRT.

A plugin's fields are the op's scalars by name, and `input_types`, which lists its tensors:
"float16:3,absent,bool:1,float16:2:constant" gives each a type and a rank. TensorRT asks for output
types without shapes and for output shapes without types, and a shape rule needs both.

A size that is not a field is a shape input. `enqueue` never sees those, so each comes back as an
extra, empty output of shape [0, max(size, 0), max(-size, 0)].
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch

from ..compat import storage_at
from ..launcher import cdiv
from ..op import Dim, Op, Spec, dim_max
from .onnx_node import arguments_from_node, input_parameters, node_from_arguments

Field = int | float | str
Shape = Sequence[Dim]

INPUTS_FIELD = "input_types"
ALIGNMENT = 256
_FIELD_TYPES: dict[str, type] = {"float": float, "str": str, "dtype": str}
# Plugin layers cannot take or give these, so they travel as int32.
CARRIED = (torch.bool, torch.uint8)


def carried(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype in CARRIED else dtype


@dataclass(frozen=True)
class Operand:
    """A tensor argument."""

    dtype: torch.dtype
    rank: int
    # Its values never change, so the op's `prepare` may read them once.
    constant: bool = False

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}:{self.rank}" + ":constant" * self.constant


def field_kinds(op: Op) -> dict[str, type]:
    """Every field that the op's plugin knows, with its Python type."""
    kinds: dict[str, type] = {INPUTS_FIELD: str}
    for parameter in op.parameters:
        if parameter.kind == "tensors":
            kinds[f"{parameter.name}_count"] = int
        elif parameter.kind != "tensor":
            kinds[parameter.name] = _FIELD_TYPES.get(parameter.kind, int)
    return kinds


def fields_from_arguments(op: Op, arguments: Sequence[Any]) -> dict[str, Field]:
    """The fields of a call. Tensors are `Operand`s; a size that is no int is a shape input."""
    inputs, fields = node_from_arguments(op, op.with_defaults(arguments))
    listed = []
    for parameter, value in zip(input_parameters(op, fields), inputs, strict=True):
        if parameter.kind == "size" and isinstance(value, int):
            fields[parameter.name] = value
        elif value is None:
            listed.append("absent")
        else:
            listed.append("size" if parameter.kind == "size" else str(value))
    return {**fields, INPUTS_FIELD: ",".join(listed)}


class PluginCall:
    def __init__(self, op: Op, fields: Mapping[str, Field]) -> None:
        self.op, self.fields = op, dict(fields)
        parameters = input_parameters(op, fields)
        listed = [p for p in parameters if p.name not in fields]
        entries = str(fields.get(INPUTS_FIELD, "")).split(",")
        # An earlier release's plan does not list the optional tensors that were added since.
        if all(p.optional and p.has_default for p in listed[len(entries) :]):
            entries += ["absent"] * (len(listed) - len(entries))
        if INPUTS_FIELD not in fields or len(entries) != len(listed):
            raise ValueError(
                f"the {op.name} plugin's field {INPUTS_FIELD!r} is {fields.get(INPUTS_FIELD)!r} "
                f"but must describe {', '.join(p.name for p in listed)}; pass the ONNX file "
                "through serrate.engine_builder.backends.tensorrt.prepare_onnx first"
            )
        remaining = iter(entries)
        # For each input of the op's node: an Operand, "size", a constant size or None.
        self._slots = [
            fields[p.name] if p.name in fields else _parse_entry(op, next(remaining))
            for p in parameters
        ]
        self.operands = [slot for slot in self._slots if isinstance(slot, Operand)]
        self.size_count = self._slots.count("size")
        changing = {
            parameter.name
            for parameter, slot in zip(parameters, self._slots, strict=True)
            if not (isinstance(slot, Operand) and slot.constant)
        }
        self.can_prepare = op.prepare is not None and changing.isdisjoint(op.prepared_from)

    def arguments(self, tensors: Sequence[Any], sizes: Sequence[Dim]) -> list[Any]:
        """The op's arguments, from the plugin's inputs and its shape inputs' values."""
        tensors_left, sizes_left = iter(tensors), iter(sizes)
        inputs = [
            next(tensors_left)
            if isinstance(slot, Operand)
            else (next(sizes_left) if slot == "size" else slot)
            for slot in self._slots
        ]
        return arguments_from_node(self.op, inputs, self.fields)

    def _described(self, shapes: Sequence[Shape], sizes: Sequence[Dim]) -> list[Any]:
        pairs = zip(shapes, self.operands, strict=True)
        return self.arguments([Spec(tuple(shape), o.dtype) for shape, o in pairs], sizes)

    def outputs(self, shapes: Sequence[Shape], sizes: Sequence[Dim]) -> list[Spec]:
        """The op's outputs, then one for each shape input."""
        echoes = [Spec((0, dim_max(size, 0), dim_max(0 - size, 0)), torch.int32) for size in sizes]
        return [*self.op.outputs(*self._described(shapes, sizes)), *echoes]

    @cached_property
    def output_types(self) -> list[torch.dtype]:
        def unknown(count: int) -> list[Dim]:
            return [sympy.Dummy(integer=True, positive=True) for _ in range(count)]

        shapes = [unknown(operand.rank) for operand in self.operands]
        return [spec.dtype for spec in self.outputs(shapes, unknown(self.size_count))]

    def scratch_bytes(self, shapes: Sequence[Shape], output_shapes: Sequence[Shape]) -> int:
        """The workspace of a call in which no tensor travels as int32."""
        largest_sizes = [shape[1] for shape in output_shapes[self.op.output_count :]]
        return sum(map(_aligned_bytes, self.op.scratch(*self._described(shapes, largest_sizes))))

    def workspace_bytes(self, shapes: Sequence[Shape], output_shapes: Sequence[Shape]) -> int:
        """Enough for these shapes and all smaller ones."""
        types = [*(operand.dtype for operand in self.operands), *self.output_types]
        pairs = zip((*shapes, *output_shapes), types, strict=True)
        narrow = [Spec(shape, dtype) for shape, dtype in pairs if dtype in CARRIED]
        return self.scratch_bytes(shapes, output_shapes) + sum(map(_aligned_bytes, narrow))


class Launch:
    """A call on given memory. Making one restores the inputs that travelled as int32."""

    def __init__(
        self,
        call: PluginCall,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        workspace: int,
    ) -> None:
        self._op, self._device, self._next = call.op, outputs[0].device, workspace
        count = call.op.output_count
        tensors = [
            given if given.dtype == o.dtype else self._take(Spec(given.shape, o.dtype)).copy_(given)
            for given, o in zip(inputs, call.operands, strict=True)
        ]
        sizes = [echo.shape[1] - echo.shape[2] for echo in outputs[count:]]
        self.arguments = call.arguments(tensors, sizes)
        call.op.validate(self.arguments)
        self._outputs = outputs[:count]
        self._results = [
            given if given.dtype == dtype else self._take(Spec(given.shape, dtype))
            for given, dtype in zip(self._outputs, call.output_types, strict=False)
        ]

    def _take(self, spec: Spec) -> torch.Tensor:
        address, self._next = self._next, self._next + _aligned_bytes(spec)
        return tensor_at(address, spec, self._device)

    def run(self, prepared: Mapping[str, Any]) -> None:
        """Fill the outputs, on the current stream."""
        scratch = [self._take(spec) for spec in self._op.scratch(*self.arguments)]
        self._op.launch(self._results, scratch, *self.arguments, **prepared)
        for output, result in zip(self._outputs, self._results, strict=True):
            if output is not result:
                output.copy_(result)


def tensor_at(address: int, spec: Spec, device: torch.device) -> torch.Tensor:
    """A contiguous view of memory that someone else owns."""
    shape = tuple(spec.shape)
    size = math.prod(shape) * spec.dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=spec.dtype, device=device)
    if not address:
        raise ValueError(f"a tensor of shape {list(shape)} was given a null address")
    # The CUDA array interface has no bfloat16 and asks the driver about every pointer.
    storage = storage_at(address, device, size)
    return torch.empty(0, dtype=spec.dtype, device=device).set_(storage, 0, shape)  # pyright: ignore


def _aligned_bytes(spec: Spec) -> int:
    return cdiv(math.prod(spec.shape) * spec.dtype.itemsize, ALIGNMENT) * ALIGNMENT


def _parse_entry(op: Op, entry: str) -> Operand | str | None:
    if entry in ("absent", "size"):
        return None if entry == "absent" else entry
    name, _, rest = entry.partition(":")
    rank, _, flag = rest.partition(":")
    dtype = getattr(torch, name, None)
    if not (isinstance(dtype, torch.dtype) and rank.isdecimal() and flag in ("", "constant")):
        raise ValueError(
            f"the {op.name} plugin's field {INPUTS_FIELD!r} has the entry {entry!r}, but each must "
            "be like 'float16:3', 'float16:2:constant', 'size' or 'absent'"
        )
    return Operand(dtype, int(rank), bool(flag))
