"""The steps on either side of `torch.sort`.

Keys become integers first, so that one ascending sort serves both directions and puts every NaN
last. False lanes share a key, which keeps their order, and a scan of the mask then parts them
from the true ones.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportInvalidTypeForm=false, reportGeneralTypeIssues=false

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from .common import dense, words
from .scan_kernel import launch_scan

_BLOCK = 512
# These are the bits of infinity. Any greater magnitude is a NaN.
_INFINITY = {
    torch.float16: 0x1F << 10,
    torch.bfloat16: 0xFF << 7,
    torch.float32: 0xFF << 23,
    torch.float64: 0x7FF << 52,
}


@triton.jit
def _lanes(count, length, BLOCK: tl.constexpr):
    """Flat indices, those of their rows' first lanes, and which exist."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = first + tl.arange(0, BLOCK)
    column = ((first % length).to(tl.uint32) + tl.arange(0, BLOCK)) % length.to(tl.uint32)
    return lanes, lanes - column.to(tl.int64), lanes < count


@triton.jit(do_not_specialize=["count", "length"])
def encode_kernel(
    out_ptr, keys_ptr, mask_ptr, count: tl.int64, length,
    INFINITY: tl.constexpr, MOST: tl.constexpr, DESCENDING: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lanes, _, inside = _lanes(count, length, BLOCK)
    keys = tl.load(keys_ptr + lanes, inside)
    if INFINITY is not None:
        magnitude = keys & MOST
        keys = tl.where((keys < 0) != DESCENDING, -magnitude, magnitude)
        keys = tl.where(magnitude > INFINITY, MOST, keys)
    elif DESCENDING:
        keys = MOST - keys if keys.dtype.is_int_unsigned() else ~keys
    if mask_ptr is not None:
        keys = tl.where(tl.load(mask_ptr + lanes, inside) != 0, keys, 0)
    tl.store(out_ptr + lanes, keys, inside)


@triton.jit
def _rank(ranks_ptr, row, lanes, inside):
    """The true lanes among the first `lanes` of the sorted row."""
    if ranks_ptr is not None:
        lanes = tl.load(ranks_ptr + row + lanes - 1, inside & (lanes > 0), 0).to(tl.int64)
    return lanes


@triton.jit(do_not_specialize=["count", "length"])
def place_kernel(
    out_keys_ptr, out_values_ptr, out_mask_ptr, keys_ptr, values_ptr, order_ptr, ranks_ptr,
    count: tl.int64, length, BLOCK: tl.constexpr,
):  # fmt: skip
    lanes, row, inside = _lanes(count, length, BLOCK)
    column, source = lanes - row, row + tl.load(order_ptr + lanes, inside)
    before = _rank(ranks_ptr, row, column, inside)
    true = _rank(ranks_ptr, row, column + 1, inside) > before
    all_true = _rank(ranks_ptr, row, tl.zeros_like(row) + length, inside)
    place = row + tl.where(true, before, all_true + column - before)
    tl.store(out_keys_ptr + place, tl.load(keys_ptr + source, inside), inside)
    tl.store(out_values_ptr + place, tl.load(values_ptr + source, inside), inside)
    tl.store(out_mask_ptr + lanes, column < all_true, inside)


@triton.jit(do_not_specialize=["count", "length"])
def count_kernel(
    counts_ptr, last_ptr, keys_ptr, order_ptr, ranks_ptr, starts_ptr, ends_ptr,
    count: tl.int64, length, NAN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lanes, row, inside = _lanes(count, length, BLOCK)
    column, place = lanes - row, row + tl.load(order_ptr + lanes, inside)
    start, end = tl.load(starts_ptr + lanes, inside), tl.load(ends_ptr + lanes, inside)
    if NAN is not None:
        alone = tl.load(keys_ptr + lanes, inside) == NAN
        start, end = tl.where(alone, column, start), tl.where(alone, column + 1, end)
    rank = _rank(ranks_ptr, row, column + 1, inside)
    true = rank > _rank(ranks_ptr, row, column, inside)
    earlier = _rank(ranks_ptr, row, start, inside)
    tl.store(counts_ptr + place, tl.where(true, rank - earlier, 1), inside)
    tl.store(last_ptr + place, true & (rank == _rank(ranks_ptr, row, end, inside)), inside)


def _launch(kernel: Any, tensors: Sequence[Any], *constants: Hashable) -> None:
    count, length = tensors[0].numel(), tensors[0].shape[-1]
    grid = (cdiv(count, _BLOCK), 1, 1)
    launch_kernel(kernel, grid, tensors, (count, length), (*constants, _BLOCK))


def _sort(
    keys: torch.Tensor, mask: torch.Tensor | None, descending: bool, slots: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The sorted integer keys, their lanes, and the running count of true lanes among them."""
    bits = words(keys) if keys.is_floating_point() else keys
    encoded, most = torch.empty_like(bits), torch.iinfo(bits.dtype).max
    _launch(encode_kernel, (encoded, bits, mask), _INFINITY.get(keys.dtype), most, descending)
    encoded, order = encoded.sort(dim=-1, stable=True)
    if mask is None:
        return encoded, order, None
    ranks = torch.empty_like(order, dtype=torch.int32)
    launch_scan("sum", ranks, mask.gather(-1, order), None, slots)
    return encoded, order, ranks


def launch_sort(
    outputs: Sequence[torch.Tensor],
    slots: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    descending: bool,
) -> None:
    if keys.numel():
        keys, values = dense(keys), dense(values)
        _, order, ranks = _sort(keys, dense(mask), descending, slots)
        _launch(place_kernel, (*map(words, (*outputs, keys, values)), order, ranks))


def launch_count(
    outputs: Sequence[torch.Tensor], slots: torch.Tensor, x: torch.Tensor, mask: torch.Tensor | None
) -> None:
    if x.numel():
        keys, order, ranks = _sort(dense(x), dense(mask), False, slots)
        runs = [torch.searchsorted(keys, keys, right=right) for right in (False, True)]
        nan = torch.iinfo(keys.dtype).max if x.is_floating_point() else None
        _launch(count_kernel, (*map(words, outputs), keys, order, ranks, *runs), nan)
