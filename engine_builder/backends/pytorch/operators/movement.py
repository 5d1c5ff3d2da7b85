"""Operators that make, reshape or index tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .....plugins.launcher import cdiv
from ....analysis.value_rules import indexed_sizes
from ....graph.conversions import TORCH_FROM_NUMPY, numpy_from_onnx
from ....graph.ir import Node
from ....graph.walk import describe, is_training
from .table import operator

_SCATTERS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}

operator("Identity")(lambda x: x)
operator("Size")(lambda x: torch.tensor(x.numel(), device="cpu"))
operator("Concat")(lambda *xs, axis: torch.cat(xs, axis))
operator("Tile", numbers=[1])(lambda x, repeats: x.repeat(repeats))
operator("Transpose")(lambda x, perm=None: x.permute(perm or [*range(x.dim())][::-1]))
operator("Expand", numbers=[1])(lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape)))
operator("NonZero", uncapturable="has an output size that depends on values")(
    lambda x: x.nonzero().T
)


operator("Dropout", accepts=lambda node: not is_training(node))(
    lambda x, ratio=None, training=None, seed=0: x
)


@operator("Shape")
def _shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu")


@operator("ConstantOfShape", numbers=[0])
def _constant_of_shape(shape: Sequence[int], value: Any = None, *, device: torch.device) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return torch.full(shape, value.item(), dtype=TORCH_FROM_NUMPY[value.dtype], device=device)


@operator("Range", numbers=[0, 1, 2])
def _range(
    start: Any, limit: Any, delta: Any, stash_type: int = 1, *, device: torch.device
) -> Tensor:
    start, limit, delta = (np.asarray(value).item() for value in (start, limit, delta))
    if isinstance(start, int):
        return torch.arange(start, (max if delta > 0 else min)(start, limit), delta, device=device)
    count = max(math.ceil((limit - start) / delta), 0)
    return torch.arange(count, dtype=torch.float64, device=device) * delta + start


@operator("EyeLike")
def _eye_like(x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    kind = x.dtype if dtype is None else TORCH_FROM_NUMPY[numpy_from_onnx(dtype)]
    return torch.ones_like(x, dtype=kind).triu(k).tril(k)


@operator("Reshape", numbers=[1])
def _reshape(x: Tensor, shape: Sequence[int], allowzero: int = 0) -> Tensor:
    if not allowzero and 0 in shape:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


@operator("Flatten")
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", numbers=[1])
def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return x.squeeze() if axes is None or axes == [] else x.squeeze(axes)


@operator("Unsqueeze", numbers=[1])
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    rank = x.dim() + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Slice", numbers=[1, 2, 3, 4])
def _slice(
    x: Tensor,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    every = zip(starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True)
    for start, end, axis, step in every:
        size = x.shape[axis]
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        if step < 0:
            x, start, end = x.flip(axis), size - 1 - max(start, 0), size - 1 - end
        start, end = (min(max(bound, 0), size) for bound in (start, end))
        x = x[(*[slice(None)] * (axis % x.dim()), slice(start, end, min(abs(step), size + 1)))]
    return x


@operator("Split", numbers=[1], several_outputs=True)
def _split(
    x: Tensor,
    split: Sequence[int] | None = None,
    axis: int = 0,
    num_outputs: int | None = None,
    *,
    outputs: int,
) -> Sequence[Tensor]:
    size = x.shape[axis]
    most = cdiv(size, outputs)
    even = [min(most, max(size - most * index, 0)) for index in range(outputs)]
    return x.split_with_sizes(split or even, axis)


@operator("Pad", numbers=[1, 2, 3], choices={"mode": ["constant", "edge", "reflect", "wrap"]})
def _pad(
    x: Tensor,
    pads: Sequence[int],
    value: Any = None,
    axes: Sequence[int] | None = None,
    mode: str = "constant",
) -> Tensor:
    padded = [axis % x.dim() for axis in (range(x.dim()) if axes is None else axes)]
    sides = dict(zip(padded, zip(pads, pads[len(padded) :], strict=False), strict=True))
    if mode == "constant":
        flat = [side for axis in reversed(range(x.dim())) for side in sides.get(axis, (0, 0))]
        fill = 0 if value is None else np.asarray(value).item()
        # Grow first: a crop may reach into the other side's padding.
        x = functional.pad(x, [max(side, 0) for side in flat], value=fill)
        return functional.pad(x, [min(side, 0) for side in flat]) if min(flat) < 0 else x
    for axis, (before, after) in sides.items():
        if before or after:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
            size = x.shape[axis]
            index = torch.arange(-max(before, 0), size + max(after, 0), device=x.device)
            if mode == "reflect" and size > 1:
                index = size - 1 - (index % (2 * size - 2) - size + 1).abs()
            x = x.index_select(axis, index % size if mode == "wrap" else index.clamp(0, size - 1))
    return x


@operator("Trilu", numbers=[1])
def _trilu(x: Tensor, k: Any = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else np.asarray(k).item()
    return x.triu(diagonal) if upper else x.tril(diagonal)


def _in_range(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end. One out of bounds would kill a CUDA context."""
    if not size and indices.numel():
        raise IndexError("cannot index an axis of size 0")
    return indices.long().clamp(-size, size - 1).remainder_(max(size, 1))


def with_indices_checked(node: Node, lookup: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a node whose indices the runtime does not check, which `_in_range` would only clamp."""
    op, attributes, label = node.op, dict(node.attrs), describe(node)

    def checked(x: Tensor, indices: Tensor, *rest: Tensor) -> Tensor:
        ends = np.array(indexed_sizes(op, attributes, x.shape, indices.shape)).squeeze()
        values = indices.cpu().numpy()
        if (wrong := (values < -ends) | (values >= ends)).any():
            raise ValueError(
                f"{label} has the index {values[wrong][0]}, but it must be from {-ends} to "
                f"{ends - 1}"
            )
        return lookup(x, indices, *rest)

    return checked


@operator("Gather")
def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.dim()
    rows = x.index_select(axis, _in_range(indices, x.shape[axis]).reshape(-1))
    return rows.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _in_range(indices, x.shape[axis]))


def _flat_indices(indices: Tensor, sizes: Sequence[int]) -> Tensor:
    """Index tuples, along the last axis, as positions among the flattened `sizes`."""
    flat = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for column, size in zip(indices.unbind(-1), sizes, strict=True):
        flat = flat * size + _in_range(column, size)
    return flat


@operator("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    depth = batch_dims + indices.shape[-1]
    sizes, rest = x.shape[batch_dims:depth], x.shape[depth:]
    batch, span = math.prod(x.shape[:batch_dims]), math.prod(sizes)
    flat = _flat_indices(indices, sizes).reshape(batch, math.prod(indices.shape[batch_dims:-1]))
    flat = flat + span * torch.arange(batch, device=x.device)[:, None]
    rows = x.reshape(batch * span, *rest).index_select(0, flat.reshape(-1))
    return rows.reshape((*indices.shape[:-1], *rest))


@operator("ScatterElements", choices={"reduction": ["none", *_SCATTERS]})
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _in_range(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _SCATTERS[reduction])


@operator("ScatterND", choices={"reduction": ["none", *_SCATTERS]})
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    sizes, width = x.shape[: indices.shape[-1]], math.prod(x.shape[indices.shape[-1] :])
    flat = _flat_indices(indices, sizes).reshape(-1, 1).expand(-1, width)
    rows = x.reshape(math.prod(sizes), width)
    return _scatter_elements(rows, flat, updates.reshape(flat.shape), 0, reduction).reshape(x.shape)


@operator("OneHot", numbers=[1])
def _one_hot(indices: Tensor, depth: Any, values: Tensor, axis: int = -1) -> Tensor:
    count, indices = int(np.asarray(depth).item()), indices.long()[..., None]
    classes = torch.arange(count, device=indices.device)
    hot = (indices == classes) | (indices == classes - count)
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)


@operator("DepthToSpace", choices={"mode": ["DCR", "CRD"]})
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, x.shape[1] // blocksize**2)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)
