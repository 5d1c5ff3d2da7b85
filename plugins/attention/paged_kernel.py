"""Writes a paged cache, and attends to it.

A program takes the query heads that share a key head, for as many queries as fit a tile, so a
decoding step reads each key once. That step is bound by memory, so it has small tiles of one warp.
Where there are too few programs to fill the GPU, each tile's keys are split among several, and
`join_kernel` adds up their results.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false
# pyright: reportAssignmentType=false, reportGeneralTypeIssues=false

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..compat import triton_architecture, triton_interprets
from ..jagged.tiles_kernel import WINDOW, find_tile, launch_offsets_check, tile_count
from ..launcher import cdiv, dot_precision, launch_kernel
from .attention_kernel import _bias as band_tile
from .call import MAX_ROWS
from .paged_call import SPLIT_ROWS, PagedCall
from .softmax_kernel import LOG2_E, empty_sums, rows_of_heads
from .tuning import Tuning, padded

# A cache of up to this many keys is read by one program sooner than a second kernel starts.
_NOT_WORTH_SPLITTING = 128
_MOST_SPLITS = 32
# With up to this many queries a sequence on average, a call counts as a decoding step.
_STEP_QUERIES = 4
# Up to this many warps leave the GPU room to start the next kernel beside them.
_FEW_WARPS = 2048


class Constants(NamedTuple):
    heads: int
    group: int
    d: int
    dv: int
    page_size: int
    # Keys seen on each side of the query. -1 is all of them.
    left: int
    right: int
    # The `Band` of a bias table, or zeros.
    reach: int
    centre: int
    softcap: float
    precision: str
    block_d: int
    block_dv: int
    block_m: int
    block_n: int
    # A tile has this many queries of this many heads.
    tile_queries: int
    tile_heads: int
    overlap: bool


@triton.jit(
    do_not_specialize=["capacity", "head_start"], do_not_specialize_on_alignment=["slots_ptr"]
)
def write_kernel(
    pages_ptr,
    k_ptr,
    v_ptr,
    slots_ptr,
    k_row_stride,
    k_head_stride,
    v_row_stride,
    v_head_stride,
    capacity,
    head_start,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if OVERLAP:
        if head_start > 0:
            gdc_launch_dependents()
        gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]).to(tl.int64)
    column = tl.arange(0, BLOCK_D)[None, :]
    in_k, in_v = (head < HEADS) & (column < D), (head < HEADS) & (column < DV)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    k = tl.load(k_ptr + row * k_row_stride + head * k_head_stride + column, mask=in_k)
    v = tl.load(v_ptr + row * v_row_stride + head * v_head_stride + column, mask=in_v)
    if (slot >= 0) & (slot < capacity):
        pointers = pages_ptr + (slot * HEADS + head) * (D + DV) + column
        tl.store(pointers, k, mask=in_k)
        tl.store(pointers + D, v, mask=in_v)


def launch_write(
    pages: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor
) -> None:
    """`pages` is contiguous."""
    (k, k_strides), (v, v_strides) = rows_of_heads(k), rows_of_heads(v)
    (rows, heads, d), dv, overlap = k.shape, v.shape[2], _can_overlap()
    if not (rows and pages.numel()):
        return
    block_d = padded(max(d, dv))
    block_h = max(1, 1024 // block_d)
    launch_kernel(
        write_kernel,
        (rows, cdiv(heads, block_h), 1),
        (pages, k, v, slots.contiguous()),
        (*k_strides, *v_strides, pages.shape[0] * pages.shape[1], int(4 * rows <= _FEW_WARPS)),
        (heads, d, dv, block_h, block_d, overlap),
        num_warps=4,
        launch_pdl=overlap,
    )


@triton.jit
def _scores(q, k, gap, found, band_ptr, slopes, scale, C: tl.constexpr):
    """The base-2 logits of a tile whose first key is `gap` past its first query."""
    scores = tl.dot(q, k.T, input_precision=C.precision) * scale
    if C.softcap > 0:
        scores = C.softcap * (2 * tl.sigmoid(scores * (2 / C.softcap)) - 1)
    query, key = tl.arange(0, C.block_m)[:, None] // C.tile_heads, tl.arange(0, C.block_n)[None, :]
    if band_ptr is not None:
        scores += band_tile(band_ptr, gap, C.reach, C.block_m, C.block_n)
    if slopes is not None:
        scores -= slopes[:, None] * tl.abs(key + (gap - query)).to(tl.float32)
    if C.right >= 0:
        scores = tl.where(key + (gap - query) <= C.right, scores, -float("inf"))
    if C.left >= 0:
        scores = tl.where(key + (gap - query) >= -C.left, scores, -float("inf"))
    return tl.where(found[None, :], scores * LOG2_E, -float("inf"))


@triton.jit(
    do_not_specialize=["sequences", "rows", "page_count", "table_stride", "capacity", "head_start"],
    do_not_specialize_on_alignment=[
        "offsets_ptr",
        "faults_ptr",
        "table_ptr",
        "lengths_ptr",
        "slope_ptr",
    ],
)
def paged_attention_kernel(
    out_ptr,
    partial_ptr,
    q_ptr,
    pages_ptr,
    offsets_ptr,
    faults_ptr,
    table_ptr,
    lengths_ptr,
    band_ptr,
    slope_ptr,
    q_row_stride,
    q_head_stride,
    sequences,
    rows,
    page_count,
    table_stride,
    capacity,
    scale,
    head_start,
    C: tl.constexpr,
):
    if C.overlap:
        if head_start > 0:
            gdc_launch_dependents()
        if head_start < 2:
            gdc_wait()
    ACROSS: tl.constexpr = C.heads // C.tile_heads
    WIDTH: tl.constexpr = C.d + C.dv
    tile, first_head = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * C.tile_heads
    split, splits = tl.program_id(1), tl.num_programs(1)
    owner, start, queries, first, spare = find_tile(
        tile, offsets_ptr, faults_ptr, sequences, rows, C.tile_queries
    )
    keys = tl.load(lengths_ptr + owner, mask=not spare, other=0)
    keys = tl.minimum(tl.maximum(keys, 0), capacity).to(tl.int32)
    if C.overlap:
        gdc_wait()
    if first >= queries:
        return

    # The queries are the sequence's last positions.
    m0, low, high = keys - queries + first, 0, keys
    if C.left >= 0:
        low = tl.maximum(m0, C.left) - C.left
    if C.right >= 0:
        high = tl.minimum(high - C.right, m0 + C.tile_queries) + C.right
    share = tl.cdiv(tl.cdiv(tl.maximum(high - low, 0), C.block_n), splits) * C.block_n
    low += split * share
    high = tl.minimum(high, low + share)

    lanes = tl.arange(0, C.block_m)
    query, head = lanes // C.tile_heads, first_head + lanes % C.tile_heads
    inside = (query < C.tile_queries) & (query < queries - first)
    row = (start + first + query).to(tl.int64)
    across_d, across_dv = tl.arange(0, C.block_d)[None, :], tl.arange(0, C.block_dv)[None, :]
    q_ptr += (row * q_row_stride + head.to(tl.int64) * q_head_stride)[:, None]
    q = tl.load(q_ptr + across_d, mask=inside[:, None] & (across_d < C.d), other=0.0)
    table_ptr += owner.to(tl.int64) * table_stride
    pages_ptr += first_head // C.group * WIDTH
    if band_ptr is not None:
        band_ptr += (2 * first_head.to(tl.int64) + 1) * C.centre
    slopes = None
    if slope_ptr is not None:
        slopes = tl.load(slope_ptr + head).to(tl.float32)

    acc, total, peak = empty_sums(C.block_m, C.block_dv)
    # The loop runs at least once, as ptxas serialises the matmuls of one that may be skipped.
    for step in range(tl.maximum(tl.cdiv(high - low, C.block_n), 1)):
        n0 = low + step * C.block_n
        key = n0 + tl.arange(0, C.block_n)
        page = tl.load(table_ptr + key // C.page_size, mask=key < high, other=-1).to(tl.int64)
        # A key that is not found is never loaded, so no NaN of another sequence is met.
        found = (page >= 0) & (page < page_count)
        slot = page * C.page_size + key % C.page_size
        slot_ptr = pages_ptr + (slot * (C.heads // C.group * WIDTH))[:, None]
        k = tl.load(slot_ptr + across_d, mask=found[:, None] & (across_d < C.d), other=0.0)
        v = tl.load(slot_ptr + C.d + across_dv, mask=found[:, None] & (across_dv < C.dv), other=0.0)
        scores = _scores(q, k, n0 - m0, found, band_ptr, slopes, scale, C)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * fade + tl.sum(weights, 1), new_peak
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision=C.precision)

    out = acc * (1 / tl.where(total == 0, 1.0, total))[:, None]
    place, wanted = row * C.heads + head, inside[:, None] & (across_dv < C.dv)
    if splits == 1:
        narrow = out.to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + place[:, None] * C.dv + across_dv, narrow, mask=wanted)
    else:
        place = place * splits + split
        count = rows * C.heads * splits
        tl.store(partial_ptr + place[:, None] * C.dv + across_dv, out, mask=wanted)
        tl.store(partial_ptr + count * C.dv + place, peak + tl.log2(total), mask=inside)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(
    out_ptr,
    partial_ptr,
    splits,
    DV: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    split, column = tl.arange(0, SPLITS), tl.arange(0, BLOCK_DV)
    place, count = tl.program_id(0) * splits + split, tl.num_programs(0) * splits
    sizes = tl.load(partial_ptr + count * DV + place, mask=split < splits, other=-float("inf"))
    wanted = (split < splits)[:, None] & (column < DV)[None, :]
    parts = tl.load(partial_ptr + place[:, None] * DV + column[None, :], mask=wanted, other=0.0)
    weights = tl.exp2(sizes - tl.maximum(tl.max(sizes), -3e38))
    total = tl.sum(weights)
    out = tl.sum(parts * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    out_ptr += tl.program_id(0) * DV
    tl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty), mask=column < DV)


def _can_overlap() -> bool:
    return triton_architecture() == 90 and not triton_interprets()


def _tunings(call: PagedCall) -> tuple[Tuning, ...]:
    """For prompts, and for steps. All fit 99 KiB of shared memory."""
    d = call.q.shape[2]
    widest = padded(max(d, call.pages.shape[3] - d))
    if call.q.dtype == torch.float32:
        return (Tuning(32, 32, 4, 1) if widest <= 64 else Tuning(16, 16, 4, 1),) * 2
    if widest > 128:
        return (Tuning(32, 32, 4, 3),) * 2
    # On an H200, a step of 64 sequences of 512 keys took 29 us with the second tiles, and 53 with
    # tiles of 64.
    return Tuning(64, 64, 4, 3), Tuning(16, 32, 1, 3)


def _constants(call: PagedCall, tuning: Tuning) -> Constants:
    (_, heads, d), (_, page_size, key_heads, width) = call.q.shape, call.pages.shape
    group, (block_m, block_n) = heads // key_heads, tuning[:2]
    # A tile reads the band of one head.
    most_heads = 1 if call.band else min(group, block_m)
    tile_heads = next(size for size in range(most_heads, 0, -1) if group % size == 0)
    terms = (*call.terms().window, *(call.band or (0, 0)), float(call.softcap))
    blocks = (padded(d), padded(width - d), block_m, block_n, block_m // tile_heads, tile_heads)
    sizes = (heads, group, d, width - d, page_size)
    return Constants(*sizes, *terms, dot_precision(call.q.dtype, "tf32x3"), *blocks, _can_overlap())


def launch_attention(
    out: torch.Tensor,
    call: PagedCall,
    faults: torch.Tensor,
    partial: torch.Tensor,
    band_values: torch.Tensor | None,
    settled: bool,
) -> None:
    """`settled` says that no kernel in flight writes the offsets or the lengths."""
    q, q_strides = rows_of_heads(call.q)
    settled = settled and call.offsets.is_contiguous() and call.lengths.is_contiguous()
    pages, offsets, table, lengths = (tensor.contiguous() for tensor in call[1:5])
    slopes = None if call.alibi_slopes is None else call.alibi_slopes.contiguous()
    (rows, heads, _), sequences = q.shape, lengths.shape[0]
    tunings = _tunings(call)
    tuning, spare = tunings[::-1] if rows <= _STEP_QUERIES * sequences else tunings
    constants = _constants(call, tuning)
    capacity = min(table.shape[1] * constants.page_size, MAX_ROWS // 2)
    programs = tile_count(rows, offsets, constants.tile_queries) * (heads // constants.tile_heads)
    splits = 1
    if capacity > _NOT_WORTH_SPLITTING:
        room = min(SPLIT_ROWS // (programs * tuning.block_m), cdiv(capacity, tuning.block_n))
        splits = max(1, min(room, _MOST_SPLITS))
    # 1 lets the next kernel start early. 2 also finds the tile while the last kernel still runs.
    is_few = programs * splits * tuning.warps <= _FEW_WARPS
    head_start = is_few * (1 + (settled and sequences < WINDOW.value))
    sizes = (sequences, rows, pages.shape[0], table.shape[1], capacity)
    launch_offsets_check(faults, offsets, rows)
    # An empty grid runs nothing, but has its kernel compiled before another batch needs it.
    for count, each in ((0, spare), (programs, tuning)):
        launch_kernel(
            paged_attention_kernel,
            (count, splits, 1),
            (out, partial, q, pages, offsets, faults, table, lengths, band_values, slopes),
            (*q_strides, *sizes, float(call.scale), head_start),
            (_constants(call, each),),
            num_warps=each.warps,
            num_stages=each.stages,
            launch_pdl=constants.overlap,
        )
    launch_kernel(
        join_kernel,
        (rows * heads * (splits > 1), 1, 1),
        (out, partial),
        (splits,),
        (constants.dv, constants.block_dv, _MOST_SPLITS, constants.overlap),
        num_warps=4,
        launch_pdl=constants.overlap,
    )
