"""DeBERTa's attention. One program takes one tile of queries of one head.

The tables are first spread into lines, with a row for each distance. A tile of B queries and B keys
spans fewer than 2B distances, which are two blocks of a line: `upper`, for keys at or before the
tile's diagonal, and `lower`. A query, or a key, meets each distance modulo B exactly once. So its
products with the two blocks merge into one row of B, and rotating that row gives its scores.
One tile's lower block is the next one's upper block.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false
# pyright: reportAssignmentType=false, reportGeneralTypeIssues=false

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..compat import triton_architecture
from ..jagged.tiles_kernel import find_tile, launch_offsets_check, tile_count
from ..launcher import cdiv, dot_precision, launch_kernel
from .deberta_buckets import Buckets
from .softmax_kernel import (
    LOG2_E,
    MASK_SCAN,
    empty_sums,
    hide_keys,
    load_rows,
    rows_of_heads,
    tile_pointers,
    unmasked_span,
)
from .tuning import Tuning, padded

_LINE_BLOCK = 128


@triton.jit
def lines_kernel(
    out_ptr,
    table_ptr,
    row_stride,
    head_stride,
    column_stride,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    SPAN: tl.constexpr,
    EXACT: tl.constexpr,
    STARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    head, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    distance = tl.abs(place - WIDTH // 2)
    bucket = tl.minimum(distance, EXACT)
    for index in tl.static_range(len(STARTS)):
        bucket += (distance >= STARTS[index]).to(tl.int32)
    row = tl.minimum(SPAN + tl.where(place < WIDTH // 2, -bucket, bucket), 2 * SPAN - 1)
    table_ptr += head * head_stride + row.to(tl.int64)[:, None] * row_stride
    out_ptr += (head * 2 * WIDTH + place[:, None]) * D
    for first in range(0, D, 32):
        columns = first + tl.arange(0, 32)[None, :]
        inside = (place[:, None] < WIDTH) & (columns < D)
        values = tl.load(table_ptr + columns.to(tl.int64) * column_stride, mask=inside)
        tl.store(out_ptr + columns, values, mask=inside)


def launch_lines(
    lines: torch.Tensor,
    key_table: torch.Tensor | None,
    query_table: torch.Tensor | None,
    buckets: Buckets,
) -> None:
    """Fill the contiguous `lines [heads, 2, width, d]`, with distance 0 in the middle row."""
    heads, _, width, d = lines.shape
    grid, constants = (heads, cdiv(width, _LINE_BLOCK), 1), (width, d, *buckets, _LINE_BLOCK)
    for side, table in enumerate((key_table, query_table)):
        if table is not None and heads:
            tensors = (lines[:, side], table)
            launch_kernel(lines_kernel, grid, tensors, table.stride(), constants, num_warps=4)


@triton.jit
def _line_block(line_ptr, distance, C: tl.constexpr):
    """A line's rows from `distance` on. Its ends repeat one row, so they serve any distance."""
    first = C.centre + tl.minimum(tl.maximum(distance, -C.centre), C.centre - C.block)
    return load_rows(line_ptr, first, C.d, tl.full((C.block,), 1, tl.int1), C.d, C.block_d)


@triton.jit
def _pick(tile, rows, columns):
    """`tile[rows, columns]`, for a square tile."""
    B: tl.constexpr = tile.shape[0]
    # A gather from a vector goes once through shared memory, where one along an axis changes the
    # layout twice and shuffles. In this order a tensor core's threads meet in no bank.
    flat = tile.reshape(B // 8, 8, B // 8, 4, 2).permute(0, 2, 4, 1, 3).reshape(B * B)
    places = (rows >> 3) * (8 * B) + (rows & 7) * 4
    places += (columns >> 3) * 64 + (columns & 1) * 32 + ((columns >> 1) & 3)
    return tl.gather(flat, places.reshape(B * B), 0).reshape(B, B)


@triton.jit
def _attend(q, k_ptr, v_ptr, keys_ptr, mask_ptr, low, high, m0, scale, C: tl.constexpr):
    """The weighted sums of values and the sums of weights. `mask_ptr` is only for holes."""
    B: tl.constexpr = C.block
    rows, columns = tl.arange(0, B)[:, None], tl.arange(0, B)[None, :]
    rotation = (rows - columns) & (B - 1)
    queries_ptr = keys_ptr + 2 * C.centre * C.d
    acc, total, peak = empty_sums(B, C.block_dv)
    if C.has_keys:
        upper = tl.dot(q, _line_block(keys_ptr, m0 - low, C).T, input_precision=C.precision)
    # The loop runs at least once, as ptxas serialises the matmuls of one that may be skipped.
    steps = tl.maximum(tl.cdiv(high - low, B), 1)
    for step in tl.range(steps, num_stages=C.stages if mask_ptr is None else 1):
        n0 = low + step * B
        kept = tl.arange(0, B) < high - n0
        if mask_ptr is not None:
            kept = tl.load(mask_ptr + n0 + tl.arange(0, B), mask=kept, other=0) != 0
        k = load_rows(k_ptr, n0, C.k_stride, kept, C.d, C.block_d)
        v = load_rows(v_ptr, n0, C.v_stride, kept, C.dv, C.block_dv)
        scores = tl.zeros((B, B), tl.float32)
        if C.has_keys:
            lower = tl.dot(q, _line_block(keys_ptr, m0 - n0 - B, C).T, input_precision=C.precision)
            scores = _pick(tl.where(columns <= rows, upper, lower), rows, rotation)
            upper = lower
        if C.has_queries:
            upper_queries = _line_block(queries_ptr, m0 - n0, C)
            lower_queries = _line_block(queries_ptr, m0 - n0 - B, C)
            by_key = tl.where(
                rows + columns < B,
                tl.dot(upper_queries, k.T, input_precision=C.precision),
                tl.dot(lower_queries, k.T, input_precision=C.precision),
            )
            scores += _pick(by_key, rotation, columns)
        scores = tl.dot(q, k.T, scores, input_precision=C.precision) * (scale * LOG2_E)
        scores = hide_keys(scores, n0, high, mask_ptr, True)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * fade + tl.sum(weights, 1), new_peak
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision=C.precision)
    return acc, total


@triton.jit(
    do_not_specialize=["sequences", "rows"],
    do_not_specialize_on_alignment=["offsets_ptr", "faults_ptr", "mask_ptr"],
)
def disentangled_kernel(
    out_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    offsets_ptr,
    faults_ptr,
    mask_ptr,
    lines_ptr,
    q_row_stride,
    q_head_stride,
    k_head_stride,
    v_head_stride,
    sequences,
    rows,
    scale,
    C: tl.constexpr,
):
    tile, head = tl.program_id(0) // C.heads, (tl.program_id(0) % C.heads).to(tl.int64)
    _, start, length, m0, spare = find_tile(tile, offsets_ptr, faults_ptr, sequences, rows, C.block)
    if m0 >= length:
        return
    start = start.to(tl.int64)
    k_ptr += start * C.k_stride + head * k_head_stride
    v_ptr += start * C.v_stride + head * v_head_stride
    lines_ptr += head * (4 * C.centre * C.d)
    low, high, holes = 0, tl.where(spare, 0, length), False
    if mask_ptr is not None:
        mask_ptr += start
        low, high, holes = unmasked_span(mask_ptr, high, MASK_SCAN)

    inside = tl.arange(0, C.block) < length - m0
    q = load_rows(q_ptr + head * q_head_stride, start + m0, q_row_stride, inside, C.d, C.block_d)
    if holes:
        acc, total = _attend(q, k_ptr, v_ptr, lines_ptr, mask_ptr, low, high, m0, scale, C)
    else:
        acc, total = _attend(q, k_ptr, v_ptr, lines_ptr, None, low, high, m0, scale, C)

    out = acc * (1 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(
        tile_pointers(out_ptr + head * C.dv, start + m0, C.heads * C.dv, C.block, C.block_dv),
        out.to(out_ptr.dtype.element_ty),
        mask=inside[:, None] & (tl.arange(0, C.block_dv)[None, :] < C.dv),
    )


class Constants(NamedTuple):
    """What the kernel is compiled for. No length is among them."""

    heads: int
    d: int
    dv: int
    k_stride: int
    v_stride: int
    centre: int
    has_keys: bool
    has_queries: bool
    precision: str
    block_d: int
    block_dv: int
    block: int
    stages: int


def choose_tuning(dtype: torch.dtype, width: int, architecture: int) -> Tuning:
    """Square tiles. Off Hopper, all fit the 99 KiB of shared memory of the smallest GPUs."""
    if dtype == torch.float32:
        return Tuning(32, 32, 4, 1) if width <= 32 else Tuning(16, 16, 4, 1)
    if width <= 64:
        # On Hopper this takes 112 KiB, so two programs share a multiprocessor.
        return Tuning(64, 64, 4, 2 if architecture == 90 else 1)
    return Tuning(32, 32, 4, 1)


@cache
def _configure(
    device: torch.device, dtype: torch.dtype, variant: tuple[Any, ...]
) -> tuple[Constants, int]:
    """The kernel's constants and its warps, for `device`, which is the current one."""
    blocks = [padded(size) for size in variant[1:3]]
    tuning = choose_tuning(dtype, max(blocks), triton_architecture())
    return Constants(*variant, *blocks, tuning.block_m, tuning.stages), tuning.warps


def launch_disentangled(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    faults: torch.Tensor,
    key_mask: torch.Tensor | None,
    lines: torch.Tensor,
    terms: tuple[bool, bool],
    scale: float,
) -> None:
    """`terms` says whether `lines` holds the key table, and the query table."""
    (q, q_strides), (k, k_strides), (v, v_strides) = map(rows_of_heads, (q, k, v))
    offsets, key_mask = offsets.contiguous(), None if key_mask is None else key_mask.contiguous()
    rows, heads, d = q.shape
    sizes = (heads, d, v.shape[2], k_strides[0], v_strides[0], lines.shape[2] // 2)
    variant = (*sizes, *terms, dot_precision(q.dtype, "tf32x3"))
    constants, warps = _configure(q.device, q.dtype, variant)
    launch_offsets_check(faults, offsets, rows)
    launch_kernel(
        disentangled_kernel,
        (tile_count(rows, offsets, constants.block) * heads, 1, 1),
        (out, q, k, v, offsets, faults, key_mask, lines),
        (*q_strides, k_strides[1], v_strides[1], offsets.shape[0] - 1, rows, float(scale)),
        (constants,),
        num_warps=warps,
    )
