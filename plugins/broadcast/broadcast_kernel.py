"""Elementwise arithmetic over four merged axes, into a contiguous result.

Sizes, strides and alignment are run-time values, so that a new shape compiles nothing. Each kernel
branches once, between whole vectors and single elements. The launcher merges the operands' axes,
and picks the kernel and the branch from their strides.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportInvalidTypeForm=false, reportGeneralTypeIssues=false

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel

_STRIDES = [f"{operand}{axis}" for operand in "ab" for axis in range(4)]
_POINTERS = ["out_ptr", "a_ptr", "b_ptr"]
RANK = 4
# `flat_kernel` divides indices below this by multiplying.
MOST_ELEMENTS = 2**31 - 2**16
# On an H200, tiles up to four times as long are within 1% of these, and squares of 128 lose 3%.
FLAT_TILE, FLAT_WARPS = 1024, 4
TURNED_SIDE, TURNED_WARPS = 64, 4
# With a shorter side, most of a square tile would be empty.
_LEAST_SIDE = 12
_VECTOR = 8


@triton.jit
def _apply(a, b, OPERATION: tl.constexpr):
    a, b = a.to(tl.float32), b.to(tl.float32)
    if OPERATION == "add":
        a += b
    elif OPERATION == "sub":
        a -= b
    elif OPERATION == "mul":
        a *= b
    elif OPERATION == "div":
        a = tl.div_rn(a, b)
    return a


@triton.jit
def _divided(index, size, magic, shift):
    quotient = tl.umulhi(index + index, magic.to(tl.uint32)) >> shift.to(tl.uint32)
    return quotient, index - quotient * size.to(tl.uint32)


@triton.jit
def _dot(indices, strides, TYPE: tl.constexpr):
    total = tl.zeros(indices[0].shape, TYPE)
    for axis in tl.static_range(4):
        total += indices[axis].to(TYPE) * strides[axis].to(TYPE)
    return total


@triton.jit
def _offsets(index, divisors, a, b, TYPE: tl.constexpr):
    rest, i3 = _divided(index.to(tl.uint32), divisors[6], divisors[7], divisors[8])
    rest, i2 = _divided(rest, divisors[3], divisors[4], divisors[5])
    rest, i1 = _divided(rest, divisors[0], divisors[1], divisors[2])
    return _dot((rest, i1, i2, i3), a, TYPE), _dot((rest, i1, i2, i3), b, TYPE)


@triton.jit
def _vectors(starts, WIDTH: tl.constexpr):
    BYTES: tl.constexpr = WIDTH * starts.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(starts[:, None] + tl.arange(0, WIDTH)[None, :], [BYTES, BYTES])


@triton.jit
def _load_vectors(starts, step, WIDTH: tl.constexpr):
    # A predicate, unlike a branch, keeps the loads of both operands in flight together.
    dense = tl.load(_vectors(starts, WIDTH), step != 0)
    return tl.where(step != 0, dense, tl.load(starts[:, None], step == 0))


@triton.jit(
    do_not_specialize=[
        *(f"{name}{axis}" for axis in (1, 2, 3) for name in ("size", "magic", "shift")),
        *("count", *_STRIDES, "vectors"),
    ],
    do_not_specialize_on_alignment=_POINTERS,
)
def flat_kernel(
    out_ptr, a_ptr, b_ptr, count,
    size1, magic1: tl.uint32, shift1,
    size2, magic2: tl.uint32, shift2,
    size3, magic3: tl.uint32, shift3,
    a0: tl.int64, a1: tl.int64, a2: tl.int64, a3: tl.int64,
    b0: tl.int64, b1: tl.int64, b2: tl.int64, b3: tl.int64,
    vectors, OPERATION: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program makes TILE consecutive results, however short the last axis is."""
    divisors = (size1, magic1, shift1, size2, magic2, shift2, size3, magic3, shift3)
    a_strides, b_strides = (a0, a1, a2, a3), (b0, b1, b2, b3)
    first = tl.program_id(0) * TILE
    if (vectors != 0) & (first + TILE <= count):
        starts = first + WIDTH * tl.arange(0, TILE // WIDTH)
        a_starts, b_starts = _offsets(starts, divisors, a_strides, b_strides, tl.int32)
        a = _load_vectors(a_ptr + a_starts, a3, WIDTH)
        b = _load_vectors(b_ptr + b_starts, b3, WIDTH)
        tl.store(_vectors(out_ptr + starts, WIDTH), _apply(a, b, OPERATION))
    else:
        # Working in quarters keeps this path from setting the kernel's count of registers.
        for start in range(first, tl.minimum(first + TILE, count), TILE // 4):
            index = start + tl.arange(0, TILE // 4)
            in_a, in_b = _offsets(index, divisors, a_strides, b_strides, tl.int64)
            x, y = tl.load(a_ptr + in_a, index < count), tl.load(b_ptr + in_b, index < count)
            tl.store(out_ptr + index, _apply(x, y, OPERATION), index < count)


@triton.jit
def _tile(ptr, lines, stride, step, line_count, length, VECTORS: tl.constexpr):
    """Pointers and mask of a square whose second axis is the dense one."""
    places = tl.arange(0, lines.shape[0])
    if VECTORS:
        pointers = tl.multiple_of(ptr + lines[:, None] * stride + places[None, :], [16, 16])
        inside = places < length // 8 * 8
    else:
        pointers = ptr + lines[:, None] * stride + places[None, :].to(tl.int64) * step
        inside = places < length
    return pointers, (lines < line_count)[:, None] & inside[None, :]


@triton.jit
def _load_tile(ptr, lines, strides, rows, columns, TURNED: tl.constexpr, VECTORS: tl.constexpr):
    if TURNED:
        pointers, inside = _tile(ptr, lines, strides[1], strides[0], columns, rows, VECTORS)
        values = tl.load(pointers, inside).T
    else:
        pointers, inside = _tile(ptr, lines, strides[0], strides[1], rows, columns, VECTORS)
        values = tl.load(pointers, inside)
    return values


@triton.jit
def _square(
    pointers, out2, a, b, row, column, rows, columns, OPERATION: tl.constexpr,
    A_TURNED: tl.constexpr, B_TURNED: tl.constexpr, SIDE: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    lines, rows, columns = tl.arange(0, SIDE).to(tl.int64), rows - row, columns - column
    row, column = row.to(tl.int64), column.to(tl.int64)
    a_ptr, b_ptr = (
        pointers[1] + row * a[0] + column * a[1],
        pointers[2] + row * b[0] + column * b[1],
    )
    x = _load_tile(a_ptr, lines, a, rows, columns, A_TURNED, VECTORS)
    y = _load_tile(b_ptr, lines, b, rows, columns, B_TURNED, VECTORS)
    out, inside = _tile(pointers[0] + row * out2 + column, lines, out2, 1, rows, columns, VECTORS)
    tl.store(out, _apply(x, y, OPERATION), inside)


@triton.jit(
    do_not_specialize=["size1", "rows", "columns", "out0", "out1", "out2", *_STRIDES, "vectors"],
    do_not_specialize_on_alignment=_POINTERS,
)
def turned_kernel(
    out_ptr, a_ptr, b_ptr, size1, rows, columns,
    out0: tl.int64, out1: tl.int64, out2: tl.int64,
    a0: tl.int64, a1: tl.int64, a2: tl.int64, a3: tl.int64,
    b0: tl.int64, b1: tl.int64, b2: tl.int64, b3: tl.int64,
    vectors, OPERATION: tl.constexpr,
    A_TURNED: tl.constexpr, B_TURNED: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    """A program makes a square, so that a transposed operand is read along its dense axis."""
    across, down = tl.cdiv(columns, SIDE), tl.cdiv(rows, SIDE)
    tile = tl.program_id(0)
    column, row, outer = tile % across * SIDE, tile // across % down * SIDE, tile // across // down
    i0, i1 = (outer // size1).to(tl.int64), (outer % size1).to(tl.int64)
    pointers = (
        out_ptr + i0 * out0 + i1 * out1,
        a_ptr + i0 * a0 + i1 * a1,
        b_ptr + i0 * b0 + i1 * b1,
    )
    if vectors != 0:
        _square(
            pointers, out2, (a2, a3), (b2, b3), row, column, rows, columns,
            OPERATION, A_TURNED, B_TURNED, SIDE, True,
        )  # fmt: skip
    else:
        half: tl.constexpr = SIDE // 2
        for part in range(4):
            _square(
                pointers, out2, (a2, a3), (b2, b3), row + part // 2 * half,
                column + part % 2 * half, rows, columns, OPERATION, A_TURNED, B_TURNED, half, False,
            )  # fmt: skip


class _Axis(NamedTuple):
    size: int
    # These are each tensor's stride along the axis.
    out: int
    a: int
    b: int


_UNIT = _Axis(1, 0, 0, 0)


class _Plan(NamedTuple):
    numbers: tuple[int, ...]
    programs: int
    # This is true if the sizes and strides let every access be a whole vector.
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
    # The vector path has 32-bit offsets, which save a seventh of its instructions.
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
