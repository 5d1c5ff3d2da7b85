"""Gathers from, scatters to and adds to `ref`. An index out of range acts as a false lane."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..checks import INDICES, check_dtype
from ..op import Op, Spec, Tensors
from .common import (
    ADDABLE,
    accumulator,
    all_true,
    check_count,
    check_mask,
    check_movable,
    check_same_shape,
    dense,
    like_first,
    starting_from,
    words,
)


def _check_gather(ref: torch.Tensor, indices: Tensors, mask: torch.Tensor | None) -> None:
    check_movable("ref", ref)
    if len(indices) != ref.dim() or not indices:
        raise ValueError(
            f"indices has {len(indices)} tensors and ref has shape {list(ref.shape)}, but there "
            "must be one for each axis, and at least one"
        )
    for axis, index in enumerate(indices):
        check_dtype(f"indices[{axis}]", index, INDICES)
        check_same_shape(f"indices[{axis}]", index, "indices[0]", indices[0])
    check_count("indices[0]", indices[0].numel())
    check_mask(mask, "indices[0]", indices[0])


def _check_store(ref: torch.Tensor, indices: Tensors, x: torch.Tensor, mask: Any) -> None:
    _check_gather(ref, indices, mask)
    check_dtype("x", x, [ref.dtype])
    check_same_shape("x", x, "indices[0]", indices[0])


def _check_add(ref: torch.Tensor, indices: Tensors, x: torch.Tensor, mask: Any) -> None:
    check_dtype("ref", ref, ADDABLE)
    _check_store(ref, indices, x, mask)


def _check_update(ref: torch.Tensor, x: torch.Tensor) -> None:
    check_dtype("ref", ref, ADDABLE)
    check_dtype("x", x, [ref.dtype])
    check_same_shape("x", x, "ref", ref)


def _true_lanes(ref: torch.Tensor, indices: Tensors, mask: Any) -> tuple[torch.Tensor, tuple]:
    """Which lanes count, and their indices."""
    mask = all_true(mask, indices[0])
    for index, size in zip(indices, ref.shape, strict=True):
        mask = mask & (index >= 0) & (index.long() < size)
    return mask, tuple(index[mask].long() for index in indices)


def _gathered(ref: torch.Tensor, indices: Tensors, mask: Any) -> list[torch.Tensor]:
    mask, places = _true_lanes(ref, indices, mask)
    out = words(ref).new_zeros(mask.shape)
    out[mask] = words(ref)[places]
    return [out.view(ref.dtype)]


def _stored(ref: torch.Tensor, indices: Tensors, x: torch.Tensor, mask: Any) -> list[torch.Tensor]:
    mask, places = _true_lanes(ref, indices, mask)
    out = ref.clone(memory_format=torch.contiguous_format)
    flat, order = (
        (torch.stack(places, -1) * places[0].new_tensor(out.stride())).sum(-1).sort(stable=True)
    )
    last = flat.diff(append=flat[-1:] + 1) != 0
    words(out).view(-1)[flat[last]] = words(x)[mask][order[last]]
    return [out]


def _added(ref: torch.Tensor, indices: Tensors, x: torch.Tensor, mask: Any) -> list[torch.Tensor]:
    mask, places = _true_lanes(ref, indices, mask)
    wide = accumulator(ref.dtype)
    return [ref.to(wide).index_put(places, x[mask].to(wide), accumulate=True).to(ref.dtype)]


def _places_scratch(indices: Sequence[Any]) -> Spec:
    return Spec((math.prod(indices[0].shape) * (len(indices) > 1),), torch.int64)


def _add_scratch(ref: Any, indices: Sequence[Any], *_: Any) -> list[Spec]:
    narrow = [Spec(ref.shape, torch.int32), Spec(ref.shape, torch.float32)]
    return [_places_scratch(indices), *narrow * (ref.dtype.itemsize == 2)]


def _launch_gather(
    outputs: Tensors, scratch: Tensors, ref: torch.Tensor, indices: Tensors, mask: Any
) -> None:
    from .indexed_kernel import launch_steps

    indices = [dense(index) for index in indices]
    launch_steps(["gather"], words(ref), words(outputs[0]), indices, dense(mask), *scratch)


def _launch_store(
    outputs: Tensors, scratch: Tensors, ref: torch.Tensor, indices: Tensors, x: Any, mask: Any
) -> None:
    from .indexed_kernel import launch_steps

    out = starting_from(ref, outputs[0])
    x, mask, *indices = (dense(tensor, out) for tensor in (x, mask, *indices))
    launch_steps(["clear", "claim", "store"], words(out), words(x), indices, mask, *scratch)


def _launch_add(
    outputs: Tensors, scratch: Tensors, ref: torch.Tensor, indices: Tensors, x: Any, mask: Any
) -> None:
    from .indexed_kernel import launch_steps

    out = starting_from(ref, outputs[0])
    x, mask, *indices = (dense(tensor, out) for tensor in (x, mask, *indices))
    # Added one by one in bf16, a sum of ones would stop at 256.
    steps = ["clear", "claim", "add total"] if len(scratch) > 1 else ["add"]
    launch_steps(steps, out, x, indices, mask, *scratch)


LOAD_GATHER = Op(
    name="load_gather",
    signature="(Tensor ref, Tensor[] indices, Tensor? mask=None) -> Tensor",
    check=_check_gather,
    outputs=lambda ref, indices, mask: [Spec(indices[0].shape, ref.dtype)],
    reference=_gathered,
    launch=_launch_gather,
    scratch=lambda ref, indices, mask: [_places_scratch(indices)],
)
STORE_SCATTER = Op(
    name="store_scatter",
    signature="(Tensor ref, Tensor[] indices, Tensor x, Tensor? mask=None) -> Tensor",
    check=_check_store,
    outputs=like_first,
    reference=_stored,
    launch=_launch_store,
    scratch=lambda ref, indices, *_: [_places_scratch(indices), Spec(ref.shape, torch.int32)],
    mutates="ref",
)
ADDUPDATE_SCATTER = replace(
    STORE_SCATTER,
    name="addupdate_scatter",
    check=_check_add,
    reference=_added,
    launch=_launch_add,
    scratch=_add_scratch,
)
ADDUPDATE = Op(
    name="addupdate",
    signature="(Tensor ref, Tensor x) -> Tensor",
    check=_check_update,
    outputs=like_first,
    reference=lambda ref, x: [ref + x],
    launch=lambda outputs, scratch, ref, x: _launch_add(outputs, scratch, ref, [], x, None),
    mutates="ref",
)
