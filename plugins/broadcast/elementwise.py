"""input + - * / other, broadcast, computed in fp32 and rounded once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..checks import FLOATS, check_dtype
from ..op import Dim, Op, Spec, Tensors, dim_max, dim_min

# NumPy's exact overlap test can take exponential time. This limit is about a millisecond.
_MOST_WORK = 10_000
_FUNCTIONS = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}
# Each pair gives the gradients of `input` (a) and `other` (b) from the result's gradient g.
_DERIVATIVES: dict[str, tuple[Callable[..., torch.Tensor], ...]] = {
    "add": (lambda g, a, b: g, lambda g, a, b: g),
    "sub": (lambda g, a, b: g, lambda g, a, b: -g),
    "mul": (lambda g, a, b: g * b, lambda g, a, b: g * a),
    "div": (lambda g, a, b: g / b, lambda g, a, b: -g * (a / b / b)),
}


def _check_overlap(name: str, input: torch.Tensor, other: torch.Tensor) -> list[torch.Tensor]:
    """Refuse an in-place call whose result would depend on the order of its writes."""
    if _has_memory(input) and _has_memory(other) and _partly_overlap(input, other):
        raise ValueError(
            f"{name}: other shares memory with input but is not the same view of it, so it would "
            "change as it is read; pass other.clone()"
        )
    return [input, other]


def _has_memory(tensor: torch.Tensor) -> bool:
    """A traced tensor has no memory. In a trace the op reads all of `other` before it writes."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def _partly_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    distance = second.data_ptr() - first.data_ptr()
    if not -second.nbytes() < distance < first.nbytes() or _places(a) == _places(b):
        return False
    try:
        return np.shares_memory(_outline(a), _outline(b), max_work=_MOST_WORK)  # pyright: ignore
    except np.exceptions.TooHardError:
        return True


def _places(tensor: torch.Tensor) -> Any:
    axes = enumerate(zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True))
    return tensor.data_ptr(), tensor.dtype, [axis for axis in axes if axis[1][0] != 1]


def _outline(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses, which may be a GPU's: it must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, True),
        "typestr": f"V{tensor.itemsize}",
        "shape": tuple(map(int, tensor.shape)),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _paired(input: Any, other: Any) -> list[tuple[Dim, Dim]]:
    return list(zip_longest(reversed(input.shape), reversed(other.shape), fillvalue=1))[::-1]


def _check(input: torch.Tensor, other: torch.Tensor) -> None:
    check_dtype("input", input, FLOATS)
    check_dtype("other", other, FLOATS)
    for a, b in _paired(input, other):
        if a != 1 and b != 1 and a != b:
            raise ValueError(
                f"input has shape {list(input.shape)} and other {list(other.shape)}, which do not "
                f"broadcast: {a} meets {b}; from the last axis, sizes must be equal or 1"
            )


def _check_in_place(input: torch.Tensor, other: torch.Tensor) -> None:
    _check(input, other)
    if other.dim() > input.dim() or any(b != 1 and a != b for a, b in _paired(input, other)):
        raise ValueError(
            f"other has shape {list(other.shape)}, so the result would not have input's shape "
            f"{list(input.shape)}; use the op without the trailing underscore"
        )


def _joined(a: Dim, b: Dim) -> Dim:
    for fixed, free in ((a, b), (b, a)):
        if isinstance(fixed, int):
            return free if fixed == 1 else fixed
    # The result is the larger size, except that 0 and 1 give 0.
    return a if a == b else dim_max(a, b) * dim_min(dim_min(a, b), 1)


def _result_type(input: Any, other: Any) -> torch.dtype:
    if bool(input.shape) != bool(other.shape):
        return input.dtype if input.shape else other.dtype
    return torch.promote_types(input.dtype, other.dtype)


def _outputs(input: Any, other: Any) -> list[Spec]:
    return [Spec([_joined(a, b) for a, b in _paired(input, other)], _result_type(input, other))]


def _reference(
    operation: str, in_place: bool, input: torch.Tensor, other: torch.Tensor
) -> list[torch.Tensor]:
    wide = torch.promote_types(input.dtype, torch.float32)
    result = _FUNCTIONS[operation](input.to(wide), other.to(wide))
    return [result.to(input.dtype if in_place else _result_type(input, other))]


def _launch(
    operation: str, outputs: Tensors, scratch: Tensors, input: torch.Tensor, other: torch.Tensor
) -> None:
    from .broadcast_kernel import launch_broadcast

    launch_broadcast(operation, outputs[0], input, other)


def _backward(
    operation: str, grads: Tensors, wanted: Sequence[str], input: Any, other: Any
) -> dict[str, torch.Tensor]:
    operands = {"input": input, "other": other}
    wide = [x.float() if isinstance(x, torch.Tensor) else x for x in (grads[0], input, other)]
    return {
        name: derivative(*wide).sum_to_size(operand.shape).to(operand.dtype)
        for (name, operand), derivative in zip(
            operands.items(), _DERIVATIVES[operation], strict=True
        )
        if name in wanted
    }


def _declare(operation: str) -> tuple[Op, Op]:
    functional = Op(
        name=f"broadcast_{operation}",
        signature="(Tensor input, Tensor other) -> Tensor",
        check=_check,
        outputs=_outputs,
        reference=partial(_reference, operation, False),
        launch=partial(_launch, operation),
        backward=partial(_backward, operation),
        saved=("input", "other") if operation in ("mul", "div") else (),
    )
    in_place = replace(
        functional,
        name=f"{functional.name}_",
        check=_check_in_place,
        outputs=lambda input, other: [Spec(input.shape, input.dtype)],
        reference=partial(_reference, operation, True),
        settle=partial(_check_overlap, f"{functional.name}_"),
        backward=None,
        saved=(),
        mutates="input",
    )
    return functional, in_place


BROADCAST_OPS = tuple(op for operation in _FUNCTIONS for op in _declare(operation))
