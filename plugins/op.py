"""What an op declares. The torch op, the ONNX node and the TensorRT plugin derive from it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import sympy
import torch

from .checks import check_offset_values, values_are_checked
from .compat import kernel_too_large, out_of_resources, parse_schema

NAMESPACE = "tensorrt_llm"

# An int, a SymInt, a SymPy expression or a TensorRT dimension: anything with + - * //.
Dim = Any
Tensors = Sequence[torch.Tensor]
Kind = Literal["tensor", "tensors", "size", "int", "float", "bool", "str", "dtype"]

_KINDS: dict[str, Kind] = {
    "TensorType": "tensor",
    "ListType": "tensors",
    "SymIntType": "size",
    "IntType": "int",
    "FloatType": "float",
    "BoolType": "bool",
    "StringType": "str",
    "ScalarTypeType": "dtype",
}


class Spec(NamedTuple):
    """A tensor's shape and type. Shape rules read only these two from their tensor arguments."""

    shape: Sequence[Dim]
    dtype: torch.dtype


def dim_min(a: Dim, b: Dim) -> Dim:
    """`min` for a shape rule."""
    return _extreme(a, b, "minimum", sympy.Min, torch.sym_min)


def dim_max(a: Dim, b: Dim) -> Dim:
    """`max` for a shape rule."""
    return _extreme(a, b, "maximum", sympy.Max, torch.sym_max)


def _extreme(a: Dim, b: Dim, method: str, symbolic: Callable, plain: Callable) -> Dim:
    if isinstance(a, sympy.Expr) or isinstance(b, sympy.Expr):
        return symbolic(a, b)
    if hasattr(a, method):
        return getattr(a, method)(b)
    return getattr(b, method)(a) if hasattr(b, method) else plain(a, b)


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    optional: bool
    has_default: bool
    default: Any

    @property
    def is_input(self) -> bool:
        """Whether the ONNX node takes it as an input. The others are attributes."""
        return self.kind in ("tensor", "tensors", "size")


@dataclass(frozen=True)
class Op:
    """One op. Every callable takes the op's arguments by position, defaults filled in."""

    name: str
    # The functional schema without the name: "(Tensor x, SymInt n, bool flag=True) -> Tensor".
    signature: str
    # Raises for a bad shape, dtype or scalar. It never reads a tensor's values.
    check: Callable[..., None]
    # The shape rule: only + - * //, `dim_min` and `dim_max`.
    outputs: Callable[..., list[Spec]]
    # Plain PyTorch, returning one tensor for each output.
    reference: Callable[..., Sequence[torch.Tensor]]
    # launch(outputs, scratch, *arguments) fills contiguous outputs on the current stream.
    launch: Callable[..., None]
    # A faster CPU path than the reference.
    cpu: Callable[..., Sequence[torch.Tensor]] | None = None
    # Workspace that `launch` needs, from concrete shapes. It may not shrink as a shape grows.
    scratch: Callable[..., list[Spec]] = lambda *arguments: []
    # prepare(*arguments) gives keyword arguments that spare `launch` work. It may read only the
    # scalars and the tensors in `prepared_from`; an engine calls it once if those are constant.
    prepare: Callable[..., dict[str, Any]] | None = None
    prepared_from: tuple[str, ...] = ()
    # If no kernel in flight can write these, an engine passes `launch` the keyword settled=True.
    reads_early: tuple[str, ...] = ()
    # Offsets argument -> the argument whose rows it divides into sequences.
    offsets: Mapping[str, str] = field(default_factory=dict)
    # Offsets argument -> the output, by position, whose rows it divides into sequences.
    output_offsets: Mapping[str, int] = field(default_factory=dict)
    # Indices argument -> the argument whose rows it picks.
    indices: Mapping[str, str] = field(default_factory=dict)
    # Arguments that hold a count for each sequence, never negative.
    counts: tuple[str, ...] = ()
    # Raises for invalid values other than offsets, which are checked first.
    check_values: Callable[..., None] | None = None
    # Integers taken only for drop-in use. Any value, a symbolic one too, goes on as 0.
    unused: tuple[str, ...] = ()
    # settle(*arguments) gives the arguments that a torch call or an export goes on with.
    settle: Callable[..., Sequence[Any]] = lambda *arguments: arguments
    # backward(grads, wanted, *arguments) gives, by name, the gradients of the arguments in
    # `wanted`. torch.compile traces it, so it reaches kernels only through torch ops (see
    # `define_kernel_op`). It gets the tensors named in `saved`, and a Spec for each of the others.
    backward: Callable[..., Mapping[str, torch.Tensor]] | None = None
    saved: tuple[str, ...] = ()
    # The argument that the public op overwrites with the functional form's only output.
    mutates: str | None = None
    # Overwrites that argument on the CPU, for an op that changes little of a large one.
    cpu_in_place: Callable[..., None] | None = None
    # Set where another library defines the default overload of the same name.
    overload: str = ""
    # Its meaning depends on its tensors' types, so an engine's precision leaves them as they are.
    keeps_types: bool = False
    # restride(outputs, *arguments) gives fresh outputs the strides that a torch call promises.
    # `launch` must take these as well as contiguous ones.
    restride: Callable[..., None] | None = None

    @cached_property
    def _schema(self) -> Any:
        return parse_schema(f"{NAMESPACE}::{self.name}{self.signature}")

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        parameters = []
        for argument in self._schema.arguments:
            optional = argument.real_type.kind() == "OptionalType"
            inner = argument.real_type.getElementType() if optional else argument.real_type
            default = (argument.has_default_value(), argument.default_value)
            parameters.append(Parameter(argument.name, _KINDS[inner.kind()], optional, *default))
        return tuple(parameters)

    @cached_property
    def output_count(self) -> int:
        return len(self._schema.returns)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {parameter.name: index for index, parameter in enumerate(self.parameters)}

    @cached_property
    def _defaults(self) -> list[Any]:
        return [parameter.default for parameter in self.parameters]

    def with_defaults(self, arguments: Sequence[Any]) -> list[Any]:
        return [*arguments, *self._defaults[len(arguments) :]]

    def validate(self, arguments: Sequence[Any]) -> torch.device:
        """Check shapes, types and devices, and return the one device of the tensors."""
        first: tuple[str, torch.device] | None = None
        for parameter, value in zip(self.parameters, arguments, strict=True):
            if value is None or parameter.kind not in ("tensor", "tensors"):
                continue
            for tensor in value if parameter.kind == "tensors" else (value,):
                first = first or (parameter.name, tensor.device)
                if tensor.device != first[1]:
                    raise ValueError(
                        f"{self.name}: {parameter.name} is on {tensor.device} but {first[0]} is "
                        f"on {first[1]}; move them to one device"
                    )
        assert first is not None, "an op takes at least one tensor"
        try:
            self.check(*arguments)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        return first[1]

    def _validate_values(self, arguments: Sequence[Any]) -> None:
        given = dict(zip(self.positions, arguments, strict=True))
        divided = [(name, given[rows_of]) for name, rows_of in self.offsets.items()]
        divided += [(name, self.outputs(*arguments)[i]) for name, i in self.output_offsets.items()]
        try:
            for name, values in divided:
                if given[name] is not None:
                    check_offset_values(name, given[name], values.shape[0])
            if self.check_values is not None:
                self.check_values(*arguments)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def empty_outputs(self, arguments: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
        outputs = allocate(self.outputs(*arguments), device)
        if self.restride is not None:
            self.restride(outputs, *arguments)
        return outputs

    def run(
        self,
        arguments: Sequence[Any],
        into: Sequence[torch.Tensor] | None = None,
        prepared: Mapping[str, Any] | None = None,
        device: torch.device | None = None,
    ) -> Sequence[torch.Tensor]:
        """Compute the outputs on the arguments' device, in the contiguous `into` if given.

        `device` is what `validate` gave for arguments of the same shapes, types and devices.
        """
        device = device or self.validate(arguments)
        if device.type != "cuda" or values_are_checked():
            self._validate_values(arguments)
        if device.type != "cuda":
            if self.cpu_in_place and into and any(into[0] is given for given in arguments):
                self.cpu_in_place(*arguments)
                return into
            results = (self.cpu or self.reference)(*arguments)
            if into is None and self.restride is None:
                return [result.contiguous() for result in results]
            into = into or self.empty_outputs(arguments, device)
            return [out.copy_(result) for out, result in zip(into, results, strict=True)]
        outputs = into or self.empty_outputs(arguments, device)
        # Entering the device costs several microseconds, even if it is the current one.
        is_current = device.index == torch.cuda.current_device()
        with nullcontext() if is_current else torch.cuda.device(device):
            scratch = allocate(self.scratch(*arguments), device)
            try:
                self.launch(outputs, scratch, *arguments, **(prepared or {}))
            except out_of_resources() as error:
                raise kernel_too_large(error) from error
        return outputs


def allocate(specs: Sequence[Spec], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(tuple(spec.shape), dtype=spec.dtype, device=device) for spec in specs]


# Every registered op, by name.
OPS: dict[str, Op] = {}
