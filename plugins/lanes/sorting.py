"""The two ops that sort each row: a stable sort under a mask, and counts of equal values."""

from typing import Any

import torch

from ..checks import check_dtype
from ..op import Op, Spec, Tensors
from .common import (
    NUMBERS,
    all_true,
    check_lanes,
    check_mask,
    check_movable,
    check_same_shape,
    scan_scratch,
    words,
)


def _check_sort(keys: torch.Tensor, values: torch.Tensor, mask: Any, descending: bool) -> None:
    check_lanes("keys", keys)
    check_dtype("keys", keys, NUMBERS)
    check_movable("values", values)
    check_same_shape("values", values, "keys", keys)
    check_mask(mask, "keys", keys)


def _order(keys: torch.Tensor, mask: torch.Tensor, descending: bool) -> torch.Tensor:
    if descending:
        keys = -keys if keys.is_floating_point() else ~keys
    order = keys.masked_fill(~mask, 0).argsort(dim=-1, stable=True)
    return order.gather(-1, (~mask).gather(-1, order).argsort(dim=-1, stable=True))


def _sorted(keys: torch.Tensor, values: torch.Tensor, mask: Any, descending: bool) -> Tensors:
    mask = all_true(mask, keys)
    order = _order(keys, mask, descending)
    return [words(x).gather(-1, order).view(x.dtype) for x in (keys, values, mask)]


def _check_count(x: torch.Tensor, mask: torch.Tensor | None) -> None:
    check_lanes("x", x)
    check_dtype("x", x, (*NUMBERS, torch.uint32))
    check_mask(mask, "x", x)


def _sortable(x: torch.Tensor) -> torch.Tensor:
    """PyTorch cannot sort uint32. Counts need only equality, which the same bits as int32 keep."""
    return words(x) if x.dtype == torch.uint32 else x


def _counted(x: torch.Tensor, mask: torch.Tensor | None) -> Tensors:
    x, mask = _sortable(x), all_true(mask, x)
    order, lanes = _order(x, mask, False), torch.arange(x.shape[-1], device=x.device)
    keys, true = x.gather(-1, order), mask.gather(-1, order)
    repeats = true & (keys == keys.roll(1, -1)) & (lanes > 0)
    counts = lanes - lanes.masked_fill(repeats, 0).cummax(-1).values + 1
    last = true & ~repeats.roll(-1, -1)
    return [torch.empty_like(y).scatter_(-1, order, y) for y in (counts.int(), last)]


def _launch_sort(outputs: Tensors, scratch: Tensors, *arguments: Any) -> None:
    from .sorting_kernel import launch_sort

    launch_sort(outputs, scratch[0], *arguments)


def _launch_count(outputs: Tensors, scratch: Tensors, x: torch.Tensor, mask: Any) -> None:
    from .sorting_kernel import launch_count

    launch_count(outputs, scratch[0], _sortable(x), mask)


SORT_KEY_VAL = Op(
    name="sort_key_val",
    signature="(Tensor keys, Tensor values, Tensor? mask=None, bool descending=False) "
    "-> (Tensor, Tensor, Tensor)",
    check=_check_sort,
    outputs=lambda keys, values, *_: [
        Spec(keys.shape, dtype) for dtype in (keys.dtype, values.dtype, torch.bool)
    ],
    reference=_sorted,
    launch=_launch_sort,
    scratch=lambda keys, *_: [scan_scratch(keys)],
)
SCAN_COUNT = Op(
    name="scan_count",
    signature="(Tensor x, Tensor? mask=None) -> (Tensor, Tensor)",
    check=_check_count,
    outputs=lambda x, mask: [Spec(x.shape, torch.int32), Spec(x.shape, torch.bool)],
    reference=_counted,
    launch=_launch_count,
    scratch=lambda x, mask: [scan_scratch(x)],
)
