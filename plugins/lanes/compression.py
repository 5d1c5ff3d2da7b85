"""Moves between the true lanes of a row and the front of that row of `ref`, in order."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..checks import check_dtype
from ..op import Op, Spec, Tensors
from .common import (
    ADDABLE,
    check_lanes,
    check_mask,
    check_movable,
    dense,
    like_first,
    scan_scratch,
    starting_from,
    words,
)


def _check_expand(ref: torch.Tensor, mask: torch.Tensor) -> None:
    check_lanes("ref", ref)
    check_movable("ref", ref)
    check_lanes("mask", mask)
    check_dtype("mask", mask, [torch.bool])
    if ref.shape[:-1] != mask.shape[:-1]:
        raise ValueError(
            f"ref has shape {list(ref.shape)} and mask {list(mask.shape)}, but they may differ "
            "only in their last axis"
        )


def _check_store(ref: torch.Tensor, x: torch.Tensor, mask: torch.Tensor) -> None:
    check_dtype("x", x, [ref.dtype])
    check_mask(mask, "x", x)
    _check_expand(ref, mask)


def _check_add(ref: torch.Tensor, x: torch.Tensor, mask: torch.Tensor) -> None:
    check_dtype("ref", ref, ADDABLE)
    _check_store(ref, x, mask)


def _check_room(ref: torch.Tensor, *others: Any) -> None:
    mask, room = others[-1], ref.shape[-1]
    if mask.numel() and mask.shape[-1] > room and (most := int(mask.sum(-1).max())) > room:
        raise ValueError(
            f"a row of mask has {most} true lanes but ref has room for {room}; make ref longer"
        )


def _front(ref: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.arange(ref.shape[-1], device=ref.device) < mask.sum(-1, keepdim=True)


def _expanded(ref: torch.Tensor, mask: torch.Tensor) -> list[torch.Tensor]:
    out = words(ref).new_zeros(mask.shape)
    out[mask] = words(ref)[_front(ref, mask)]
    return [out.view(ref.dtype)]


def _stored(ref: torch.Tensor, x: torch.Tensor, mask: torch.Tensor) -> list[torch.Tensor]:
    out = ref.clone()
    words(out)[_front(ref, mask)] = words(x)[mask]
    return [out]


def _added(ref: torch.Tensor, x: torch.Tensor, mask: torch.Tensor) -> list[torch.Tensor]:
    out = ref.clone()
    out[_front(ref, mask)] += x[mask]
    return [out]


def _launch_expand(
    outputs: Tensors, scratch: Tensors, ref: torch.Tensor, mask: torch.Tensor
) -> None:
    from .scan_kernel import launch_scan

    launch_scan("expand", words(outputs[0]), words(dense(ref)), dense(mask), scratch[0])


def _launch_compress(
    mode: str,
    outputs: Tensors,
    scratch: Tensors,
    ref: torch.Tensor,
    x: torch.Tensor,
    mask: torch.Tensor,
) -> None:
    from .scan_kernel import launch_scan

    out = starting_from(ref, outputs[0])
    moved = (out, dense(x, out)) if mode == "add" else (words(out), words(dense(x, out)))
    launch_scan(mode, *moved, dense(mask, out), scratch[0])


LOAD_EXPANDED = Op(
    name="load_expanded",
    signature="(Tensor ref, Tensor mask) -> Tensor",
    check=_check_expand,
    outputs=lambda ref, mask: [Spec(mask.shape, ref.dtype)],
    reference=_expanded,
    launch=_launch_expand,
    scratch=lambda ref, mask: [scan_scratch(mask)],
    check_values=_check_room,
)
STORE_COMPRESSED = Op(
    name="store_compressed",
    signature="(Tensor ref, Tensor x, Tensor mask) -> Tensor",
    check=_check_store,
    outputs=like_first,
    reference=_stored,
    launch=partial(_launch_compress, "compress"),
    scratch=lambda ref, x, mask: [scan_scratch(mask)],
    check_values=_check_room,
    mutates="ref",
)
ADDUPDATE_COMPRESSED = replace(
    STORE_COMPRESSED,
    name="addupdate_compressed",
    check=_check_add,
    reference=_added,
    launch=partial(_launch_compress, "add"),
)
