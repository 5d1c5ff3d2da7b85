"""Stores new keys and values in a paged cache. A slot counts the tokens of all the pages."""

import torch

from ..checks import FLOATS, INDICES, check_dtype, check_rank
from ..op import Op, Spec, Tensors


def check_pages(pages: torch.Tensor) -> None:
    check_rank("pages", pages, ["pages", "page size", "key heads", "d + dv"])
    check_dtype("pages", pages, FLOATS)
    if pages.shape[1] == 0:
        raise ValueError(f"pages has shape {list(pages.shape)} but a page needs at least one slot")


def _check(pages: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    check_pages(pages)
    check_rank("slots", slots, ["rows"])
    check_dtype("slots", slots, INDICES)
    for name, tensor in (("k", k), ("v", v)):
        check_rank(name, tensor, ["rows", "key heads", "head size"])
        check_dtype(name, tensor, [pages.dtype])
        if (tensor.shape[0], tensor.shape[1]) != (slots.shape[0], pages.shape[2]):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but must have the {slots.shape[0]} rows of "
                f"slots and the {pages.shape[2]} key heads of pages"
            )
    if k.shape[2] + v.shape[2] != pages.shape[3]:
        raise ValueError(
            f"pages is {pages.shape[3]} wide but must hold a key of {k.shape[2]} and a value of "
            f"{v.shape[2]}"
        )


def _write(pages: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    by_slot, rows, slots = pages.flatten(0, 1), torch.cat([k, v], 2), slots.long()
    if not all(0 <= slot < by_slot.shape[0] for slot in slots.tolist()):
        inside = (slots >= 0) & (slots < by_slot.shape[0])
        rows, slots = rows[inside], slots[inside]
    by_slot.index_copy_(0, slots, rows)


def _reference(pages: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
    written = pages.clone(memory_format=torch.contiguous_format)
    _write(written, *rest)
    return [written]


def _launch(outputs: Tensors, scratch: Tensors, pages: torch.Tensor, *rest: torch.Tensor) -> None:
    from .paged_kernel import launch_write

    launch_write(outputs[0] if outputs[0] is pages else outputs[0].copy_(pages), *rest)


WRITE_PAGES = Op(
    name="write_pages",
    signature="(Tensor pages, Tensor k, Tensor v, Tensor slots) -> Tensor",
    check=_check,
    outputs=lambda pages, *_: [Spec(pages.shape, pages.dtype)],
    reference=_reference,
    launch=_launch,
    mutates="pages",
    cpu_in_place=_write,
)
