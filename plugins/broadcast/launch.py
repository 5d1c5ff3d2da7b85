"""Merges the operands' axes, and picks a kernel and its path from their strides."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ..launcher import cdiv, launch_kernel
from .broadcast_kernel import flat_kernel, turned_kernel

RANK = 4
# `flat_kernel` divides indices below this by multiplying.
MOST_ELEMENTS = 2**31 - 2**16
# On an H200, tiles up to four times as long are within 1% of these, and squares of 128 lose 3%.
FLAT_TILE, FLAT_WARPS = 1024, 4
TURNED_SIDE, TURNED_WARPS = 64, 4
# With a shorter side, most of a square tile would be empty.
_LEAST_SIDE = 12
_VECTOR = 8


class _Axis(NamedTuple):
    size: int
    # Strides.
    out: int
    a: int
    b: int


_UNIT = _Axis(1, 0, 0, 0)


class _Plan(NamedTuple):
    numbers: tuple[int, ...]
    programs: int
    # Whether sizes and strides let every access be a whole vector.
    vectors: bool


def launch_broadcast(operation: str, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """`out` is contiguous and may be `a`. `operation` is add, sub, mul, div, or `first` for a."""
    count = out.numel()
    if count > MOST_ELEMENTS:
        axis = next(axis for axis, size in enumerate(out.shape) if size > 1)
        half = out.shape[axis] // 2
        cut = [half - half % _VECTOR or half]
        halves = (x.expand(out.shape).tensor_split(cut, axis) for x in (out, a, b))
        for part in zip(*halves, strict=True):
            launch_broadcast(operation, *part)
        return
    if not count:
        return
    layouts = (a.shape, a.stride()), (b.shape, b.stride())
    axes = _merged(out.shape, layouts)
    if len(axes) > RANK:
        # The copy of one operand merges with the result on every axis.
        if a.shape == out.shape and a.is_contiguous():
            launch_broadcast(operation, out, a, b.expand(out.shape).contiguous())
        else:
            launch_broadcast(operation, out, a.expand(out.shape).contiguous(), b)
        return
    aligned = not (out.data_ptr() | a.data_ptr() | b.data_ptr()) % 16
    flat, turned = _flat_plan(axes, FLAT_TILE), tuple(_is_turned(*layout) for layout in layouts)
    if any(turned):
        # Both kernels are launched, one with no programs, so that no later size compiles.
        tiled = _turned_plan(axes, turned, TURNED_SIDE)
        launch_kernel(
            turned_kernel,
            (tiled.programs, 1, 1),
            (out, a, b),
            (*tiled.numbers, int(tiled.vectors and aligned)),
            (operation, *turned, TURNED_SIDE),
            num_warps=TURNED_WARPS,
        )
        flat = flat._replace(programs=0) if tiled.programs else flat
    launch_kernel(
        flat_kernel,
        (flat.programs, 1, 1),
        (out, a, b),
        (*flat.numbers, int(flat.vectors and aligned)),
        (operation, FLAT_TILE, 16 // max(out.itemsize, a.itemsize, b.itemsize)),
        num_warps=FLAT_WARPS,
    )


def _is_turned(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the operand is dense along some axis other than its last."""
    return 1 in strides[:-1] and strides[-1] > 1


@lru_cache(maxsize=1024)
def _merged(shape: torch.Size, layouts: tuple) -> tuple[_Axis, ...]:
    """The fewest axes that describe all three tensors, outermost first."""
    axes: list[_Axis] = []
    inner = 1
    for back, size in enumerate(reversed(shape), 1):
        if size == 1:
            continue
        a, b = (st[-back] if back <= len(sh) and sh[-back] > 1 else 0 for sh, st in layouts)
        if axes and (a, b) == (axes[0].a * axes[0].size, axes[0].b * axes[0].size):
            axes[0] = axes[0]._replace(size=axes[0].size * size)
        else:
            axes.insert(0, _Axis(size, inner, a, b))
        inner *= size
    return tuple(axes) or (_UNIT,)


def _reciprocal(size: int) -> tuple[int, int]:
    """(m, s) with i // size == (2 i m >> 32) >> s for every i below 2^31."""
    shift = (size - 1).bit_length()
    return cdiv(1 << (31 + shift), size), shift


@lru_cache(maxsize=1024)
def _flat_plan(axes: tuple[_Axis, ...], tile: int) -> _Plan:
    *outer, last = axes
    vectors = not (outer and last.size % _VECTOR) and all(
        last[side] == 0 or (last[side] == 1 and not any(axis[side] % _VECTOR for axis in outer))
        for side in (2, 3)
    )
    # That path has 32-bit offsets, which save a seventh of its instructions.
    vectors &= all(sum((x.size - 1) * x[side] for x in axes) < 2**31 for side in (2, 3))
    count, axes = math.prod(axis.size for axis in axes), (_UNIT,) * (RANK - len(axes)) + axes
    divisors = [n for axis in axes[1:] for n in (axis.size, *_reciprocal(axis.size))]
    strides = [axis[side] for side in (2, 3) for axis in axes]
    return _Plan((count, *divisors, *strides), cdiv(count, tile), vectors)


@lru_cache(maxsize=1024)
def _turned_plan(axes: tuple[_Axis, ...], turned: tuple[bool, ...], side: int) -> _Plan:
    """Rows are the axis that a turned operand is dense along. No programs if tiles do not suit."""
    *outer, columns = axes
    rows = next((axis for axis in outer if axis[2 + turned.index(True)] == 1), _UNIT)
    outer = [axis for axis in outer if axis is not rows]
    axes = (_UNIT, _UNIT, *outer, rows, columns)[-RANK:]
    vectors = not (rows.size | columns.size) % _VECTOR
    for place, dense in ((2, turned[0]), (3, turned[1])):
        along, across = (rows, columns) if dense else (columns, rows)
        vectors &= along[place] == 1 and not any(x[place] % _VECTOR for x in (across, *outer))
    tiles = math.prod((*(axis.size for axis in outer), *(cdiv(x.size, side) for x in axes[2:])))
    strides = [*(axis.out for axis in axes[:3]), *(axis[i] for i in (2, 3) for axis in axes)]
    suits = min(rows.size, columns.size) >= _LEAST_SIDE
    return _Plan((*(axis.size for axis in axes[1:]), *strides), tiles * suits, vectors)
