"""An op declaration as `torch.ops.tensorrt_llm.<name>`.

The public op is a composite, so that it can turn into an ONNX node during export with no
translation table. Otherwise it calls `_<name>`, which has the kernels.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..compat import any_requires_grad, below_autograd
from ..op import NAMESPACE, Op, Parameter, Spec
from . import onnx_node
from .traced_scalars import watch_scalars

# A fragment, because TensorRT-LLM owns the namespace where it is installed.
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
_TYPES = {"tensor": "Tensor", "tensors": "Tensor[]", "size": "SymInt", "dtype": "ScalarType"}


def _refuse_gradient(grad: torch.Tensor, like: Sequence[int], name: str) -> torch.Tensor:
    raise NotImplementedError(f"{name} has no gradient; detach its result or use torch.no_grad()")


# An op of its own, so that torch.compile can trace a backward pass that never runs.
_LIBRARY.define("_refuse_gradient(Tensor grad, SymInt[] like, str name) -> Tensor")
_LIBRARY.impl("_refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    f"{NAMESPACE}::_refuse_gradient", lambda grad, like, name: grad.new_empty(like), lib=_LIBRARY
)


def define_torch_op(op: Op) -> None:
    functional = define_kernel_op(op)
    direct = _define_direct_write(op) if op.mutates else None
    converted = [
        (i, p) for i, p in enumerate(op.parameters) if p.kind == "size" or p.name in op.unused
    ]

    def composite(*given: Any) -> Any:
        filled = op.with_defaults(given)
        for index, parameter in converted:
            filled[index] = _plain(op, parameter, filled[index])
        arguments = op.settle(*filled)
        exporting = torch.onnx.is_in_onnx_export()
        symbolic = exporting and torch.compiler.is_exporting()
        if direct is None:
            if symbolic:
                return _returned(onnx_node.emit(op, arguments))
            if torch.is_grad_enabled() and any_requires_grad(*arguments):
                return functional(*arguments)
            # The autograd kernel is a further trip through Python, which would only do this.
            with below_autograd():
                return functional(*arguments)
        target = arguments[op.positions[str(op.mutates)]]
        if symbolic:
            target.copy_(onnx_node.emit(op, arguments)[0])
        elif exporting:
            raise onnx_node.in_place_error(op)
        elif (
            torch.compiler.is_compiling()
            or (torch.is_grad_enabled() and any_requires_grad(*arguments))
            or not target.is_contiguous()
        ):
            target.copy_(functional(*arguments))
        else:
            direct(*arguments)
        return None

    for overload, size_types in _overloads(op):
        name = f"{op.name}.{overload}" if overload else op.name
        _LIBRARY.define(name + _public_signature(op, size_types))
        _LIBRARY.impl(name, composite, "CompositeImplicitAutograd")
    watch_scalars(op)


def define_kernel_op(op: Op) -> Any:
    """Define and return `_<name>`. On its own, that suits a kernel of some op's `backward`."""
    name = f"_{op.name}"

    def fake(*given: Any) -> Any:
        arguments = op.with_defaults(given)
        device = op.validate(arguments)
        return _returned(op.empty_outputs(arguments, device))

    _LIBRARY.define(name + op.signature)
    _LIBRARY.impl(
        name, lambda *given: _returned(op.run(op.with_defaults(given))), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_LIBRARY)
    _register_gradient(op)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _register_gradient(op: Op) -> None:
    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        given = dict(zip(op.positions, op.with_defaults(inputs), strict=True))
        ctx.wanted = [name for name, value in given.items() if any_requires_grad(value)]
        ctx.save_for_backward(*(given[name] for name in op.saved))
        ctx.described = {
            name: Spec(value.shape, value.dtype) if isinstance(value, torch.Tensor) else value
            for name, value in given.items()
        }

    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        given = ctx.described | dict(zip(op.saved, ctx.saved_tensors, strict=True))
        if op.backward is None:
            refuse = getattr(torch.ops, NAMESPACE)._refuse_gradient
            found = {name: refuse(grads[0], given[name].shape, op.name) for name in ctx.wanted}
        else:
            found = op.backward(grads, ctx.wanted, *given.values())
        nothing = {name: [None] * len(x) for name, x in given.items() if isinstance(x, list)}
        return tuple(found[name] if name in ctx.wanted else nothing.get(name) for name in given)

    torch.library.register_autograd(
        f"{NAMESPACE}::_{op.name}", backward, setup_context=remember, lib=_LIBRARY
    )


def _define_direct_write(op: Op) -> Any:
    """The eager form of an in-place op, which spares the twin's extra pass over memory."""
    name = f"_{op.name}_"

    def write(*given: Any) -> None:
        arguments = op.with_defaults(given)
        target = arguments[op.positions[str(op.mutates)]]
        op.run(arguments, into=[target])
        torch.autograd.graph.increment_version(target)

    def fake(*given: Any) -> None:
        op.validate(op.with_defaults(given))

    _LIBRARY.define(name + _public_signature(op, {}))
    _LIBRARY.impl(name, write, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_LIBRARY)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _overloads(op: Op) -> Iterator[tuple[str, dict[str, str]]]:
    """Overload names in the order that they are tried, each with the types of its sizes.

    The tracer passes a traced size as a tensor and freezes it if that matches a SymInt, so every
    mix of tensors comes before the declared form. A miss costs about 20 us, so plain numbers get
    the first try: a Scalar takes them and refuses a tensor.
    """
    sizes = [parameter.name for parameter in op.parameters if parameter.kind == "size"]
    if sizes:
        yield "numbers", dict.fromkeys(sizes, "Scalar")
    for count in range(len(sizes), 0, -1):
        for chosen in itertools.combinations(sizes, count):
            yield "traced_" + "_".join(chosen), dict.fromkeys(chosen, "Tensor")
    yield op.overload, {}


def _public_signature(op: Op, size_types: Mapping[str, str]) -> str:
    parts = []
    for parameter in op.parameters:
        kind = size_types.get(parameter.name) or _TYPES.get(parameter.kind, parameter.kind)
        optional, default = parameter.optional, parameter.default
        if parameter.name == op.mutates:
            kind = "Tensor(a!)"
        elif parameter.name in op.unused:
            kind = "SymInt"
        elif kind == "Tensor" and parameter.has_default:
            optional, default = True, None
        suffix = f"={default!r}" if parameter.has_default else ""
        parts.append(f"{kind}{'?' * optional} {parameter.name}{suffix}")
    return f"({', '.join(parts)}) -> {'()' if op.mutates else op.signature.split('->')[-1]}"


def _plain(op: Op, parameter: Parameter, value: Any) -> Any:
    if parameter.kind != "size":
        return 0
    if value is None:
        return parameter.default
    value = value.item() if isinstance(value, torch.Tensor) else value
    if not isinstance(value, int | torch.SymInt):
        raise ValueError(f"{op.name}: {parameter.name} is {value} but must be an integer")
    return value


def _returned(outputs: Sequence[torch.Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
