"""uint16, uint32 and uint64, which PyTorch stores and converts but has few kernels for.

An operator runs on signed stand-ins, and its results are turned back.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....graph.conversions import TORCH_FROM_NUMPY
from ....graph.ir import Node
from ....graph.walk import RESHAPES, SHAPE_READERS, present

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_AS_THEY_ARE = SHAPE_READERS | {"Cast", "CastLike"}
# Their results have the same bits with or without a sign.
_ON_BITS = RESHAPES | frozenset(
    """Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Concat CumSum Equal Expand Gather
    GatherElements GatherND Mul ReduceSum Slice Split Sub Tile Transpose Where""".split()  # noqa: SIM905
)
# They only compare and pick.
_ON_ORDER = frozenset(
    """ArgMax ArgMin Clip Greater GreaterOrEqual Less LessOrEqual Max Min ReduceMax ReduceMin
    TopK""".split()  # noqa: SIM905
)

Function = Callable[..., Any]


def on_signed(node: Node, function: Function) -> Function | None:
    """`function` for a node with such a tensor. None if no stand-in gives the operator's result."""
    if node.op in _AS_THEY_ARE:
        return function
    if any(tensor.dtype is None for tensor in present(node.outputs)):
        return None
    if node.op in _ON_BITS:
        return _through(node, function, _bits, Tensor.view)
    if node.op in _ON_ORDER:
        return _through(node, function, lambda x: _flip(_bits(x)), lambda y, t: _flip(y).view(t))
    if node.op == "Pow":
        return _through(node, function, _exponent, Tensor.to)
    if node.op in ("Div", "Mod") and node.outputs[0].dtype != np.uint64:
        return _through(node, function, Tensor.long, Tensor.to)
    return None


def _through(node: Node, function: Function, enter: Function, leave: Function) -> Function:
    types = [TORCH_FROM_NUMPY.get(tensor.dtype) for tensor in node.outputs]

    def restored(result: Tensor, dtype: torch.dtype | None) -> Tensor:
        return leave(result, dtype) if dtype in _SIGNED else result

    def run(*arguments: Any) -> Any:
        found = function(*(enter(x) if _is_unsigned(x) else x for x in arguments))
        if isinstance(found, Tensor):
            return restored(found, types[0])
        return [*map(restored, found, types)]

    return run


def _is_unsigned(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _SIGNED


def _bits(x: Tensor) -> Tensor:
    return x.view(_SIGNED[x.dtype])


def _flip(x: Tensor) -> Tensor:
    """With the top bit flipped, signed numbers are in the order of the unsigned ones."""
    return x ^ torch.iinfo(x.dtype).min


def _exponent(x: Tensor) -> Tensor:
    """One past int64 stays huge, and stays odd or even."""
    wide = _bits(x) if x.dtype == torch.uint64 else x.long()
    return torch.where(wide < 0, _flip(wide) | 2**62, wide)
