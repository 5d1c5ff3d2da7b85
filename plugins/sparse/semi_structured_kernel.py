"""Prunes and packs a matrix and its transpose in one pass. A thread holds whole 4x4 tiles."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportInvalidTypeForm=false, reportOperatorIssue=false, reportGeneralTypeIssues=false

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from .portable_kernel import aligned, packed, zeroed


def _merging(places: Sequence[int]) -> Iterator[int]:
    if len(places) == 2:
        yield from places
        return
    yield from _merging(places[0::2])
    yield from _merging(places[1::2])
    yield from places[1:-1]


def _sorting(places: Sequence[int]) -> Iterator[int]:
    """Batcher's odd-even network: the two places of each comparison in turn."""
    if len(places) > 1:
        yield from _sorting(places[: len(places) // 2])
        yield from _sorting(places[len(places) // 2 :])
        yield from _merging(places)


_WHOLE = tl.constexpr(tuple(_sorting(range(16))))
_BY_ROW = tl.constexpr(tuple(n for row in range(4) for n in _sorting(range(4 * row, 4 * row + 4))))
# A program has DOWN x ACROSS tiles. Two tiles a thread take 8% less time than one at 8192 x 8192 on
# an H200.
DOWN, ACROSS, WARPS = 16, 16, 4


@triton.jit
def _key(group, CELL: tl.constexpr, SIGNED: tl.constexpr):
    """From the top: the value's rank, a bit for its row, a bit for its column, and its number.

    An earlier cell has the higher row and column bits, so it wins a tie.
    """
    bits = (group >> CELL % 4 // 2 * 32).to(tl.int32) << (1 - CELL % 2) * 16
    rank = bits & 0x7FFF0000
    if SIGNED:
        rank = tl.where(bits < 0, -rank, rank)
    return rank | (0x8000 >> CELL // 4 | 0x800 >> CELL % 4 | CELL)


@triton.jit
def _exchanged(keys, HIGH: tl.constexpr, LOW: tl.constexpr):
    larger, smaller = tl.maximum(keys[HIGH], keys[LOW]), tl.minimum(keys[HIGH], keys[LOW])
    return keys[:HIGH] + (larger,) + keys[HIGH + 1 : LOW] + (smaller,) + keys[LOW + 1 :]  # noqa: RUF005


@triton.jit
def chosen_mask(rows, ALGORITHM: tl.constexpr):
    """Bit 4 row + column of the result says that the cell is kept."""
    CAUSAL: tl.constexpr = ALGORITHM == "causal1122"
    keys = ()
    for cell in tl.static_range(16):
        keys += (_key(rows[cell // 4], cell, ALGORITHM != "largest_abs_values_greedy"),)
    if CAUSAL:
        for n in tl.static_range(0, 2 * 20, 2):
            keys = _exchanged(keys, _BY_ROW[n], _BY_ROW[n + 1])
    else:
        for n in tl.static_range(0, 2 * 63, 2):
            keys = _exchanged(keys, _WHOLE[n], _WHOLE[n + 1])
    # These mark the rows and columns with a cell, and with two. A causal tile's top rows take one.
    mask = tl.zeros_like(keys[0])
    once, twice = mask + (0xC000 if CAUSAL else 0), mask
    for n in tl.static_range(16):
        taken = tl.where(keys[n] & twice & 0xFF00 == 0, keys[n], 16)
        twice |= once & taken
        once |= taken
        mask |= 1 << (taken & 31)
    return (mask & 0xFFFF).to(tl.uint32)


@triton.jit
def _column(rows, mask, J: tl.constexpr):
    """A tile's column as a group, and its four bits of the mask."""
    group = tl.zeros_like(rows[0])
    for i in tl.static_range(4):
        group |= (rows[i] >> 16 * J & 0xFFFF) << 16 * i
    # The multiplication gathers bits 0, 4, 8 and 12.
    return group, (mask >> J & 0x1111) * 0x1248 >> 12 & 15


@triton.jit
def _store_words(
    packed_ptr, meta_ptr, nibbles, top, left, rows, columns, contiguous, CUTLASS: tl.constexpr
):
    """`nibbles` has those of a tile's four rows. Four tiles side by side make a word of each."""
    DOWN: tl.constexpr = nibbles.shape[0]
    WORDS: tl.constexpr = nibbles.shape[1] // 4
    four = tl.arange(0, 4)[None, None, :]
    spread = tl.reshape(nibbles, (DOWN, WORDS, 4)).to(tl.uint64)
    spread = (spread & 0x0F000F) | (spread & 0x0F000F00) << 24
    joined = tl.sum(spread << 4 * four.to(tl.uint64), 2)
    words = (joined[:, :, None] >> 16 * four.to(tl.uint64)).to(tl.int16)
    r = 4 * (top + tl.arange(0, DOWN))[:, None, None] + four
    w = left // 4 + tl.arange(0, WORDS)[None, :, None]
    inner = (r & 7) * 8 + (r >> 2 & 4) + (w & 1) * 2 + (r >> 3 & 1)
    inside = (r < rows) & (w < columns // 16)
    if CUTLASS:
        in_pair = tl.where(contiguous != 0, columns // 32, 1)
        between_pairs = tl.where(contiguous != 0, 1, 2 * rows)
        place = ((r >> 5) * 64 + inner).to(tl.int64) * in_pair
        place += (w >> 1).to(tl.int64) * between_pairs
    else:
        in_block = (r >> 7) * 512 + (w & 2) * 128 + (r & 96) * 2 + inner
        place = (w >> 2).to(tl.int64) * rows * 4 + in_block
        tail = (packed_ptr + rows.to(tl.int64) * (columns // 4)).to(tl.pointer_type(tl.int16))
        tl.store(tail + place, words, inside)
    tl.store(meta_ptr + place, words, inside)


@triton.jit
def _store_side(
    packed_ptr, meta_ptr, groups, kept, top, left, rows, columns, contiguous,
    CUTLASS: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    """Packs the matrix or, TURNED, its transpose. The places and sizes are that side's own."""
    rows, columns = tl.cdiv(rows, 32) * 32, tl.cdiv(columns, 64) * 64
    down = top + tl.arange(0, groups[0].shape[1 if TURNED else 0])[:, None]
    across = left + tl.arange(0, groups[0].shape[0 if TURNED else 1])[None, :]
    pairs_ptr = packed_ptr + down.to(tl.int64) * columns + across
    inside, nibbles = (down < rows // 4) & (across < columns // 4), tl.zeros_like(kept[0])
    for i in tl.static_range(4):
        pairs, nibble = packed(groups[i], kept[i])
        pointers = tl.multiple_of(pairs_ptr + i * (columns // 4), [1, 1])
        tl.store(pointers, pairs.T if TURNED else pairs, inside)
        nibbles += nibble << i % 2 * 16 + i // 2 * 8
    if meta_ptr is not None:
        nibbles = nibbles.T if TURNED else nibbles
        _store_words(packed_ptr, meta_ptr, nibbles, top, left, rows, columns, contiguous, CUTLASS)


@triton.jit(do_not_specialize=["rows", "columns", "contiguous"])
def tile_kernel(
    input_ptr, masks_ptr, packed_ptr, packed_t_ptr, meta_ptr, meta_t_ptr, rows, columns, contiguous,
    ALGORITHM: tl.constexpr, CUTLASS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """With no ALGORITHM the masks are read. With no `packed_t_ptr` the result is dense."""
    per_row = tl.cdiv(columns, 4 * ACROSS)
    top, left = tl.program_id(0) // per_row * DOWN, tl.program_id(0) % per_row * ACROSS
    down, across = top + tl.arange(0, DOWN)[:, None], left + tl.arange(0, ACROSS)[None, :]
    # Padding ranks last: zero by magnitude, otherwise the lowest bits of all.
    PADDING: tl.constexpr = 0 if ALGORITHM == "largest_abs_values_greedy" else -1
    first, cells, present = down.to(tl.int64) * columns + across, (), ()
    for i in tl.static_range(4):
        present += ((4 * down + i < rows) & (across < columns // 4),)
        # The hints here and below keep each tile in one thread for every load and store.
        pointers = tl.multiple_of(input_ptr + first + i * (columns // 4), [1, 1])
        cells += (tl.load(pointers, present[i], PADDING).to(tl.uint64),)
    blocks = tl.cdiv(columns, 64) * 8
    places = ((down >> 1).to(tl.int64) * blocks * 4 + (down & 1) * 2) + (across + across // 2 * 2)
    places = tl.max_contiguous(masks_ptr + places, [1, 2])
    has_mask = (down < tl.cdiv(rows, 32) * 8) & (across < 2 * blocks)
    if ALGORITHM is None:
        mask = tl.load(tl.multiple_of(places, [1, 1]), has_mask, 0).to(tl.uint16).to(tl.uint32)
    else:
        mask = chosen_mask(cells, ALGORITHM)
        tl.store(tl.multiple_of(places, [1, 1]), mask, has_mask)
    groups, kept = (), ()
    for i in tl.static_range(4):
        kept += (mask >> 4 * i & 15,)
        groups += (zeroed(cells[i], tl.where(present[i], kept[i], 0)),)
    if packed_t_ptr is None:
        for i in tl.static_range(4):
            tl.store(packed_ptr + first + i * (columns // 4), groups[i], present[i])
    else:
        _store_side(
            packed_ptr, meta_ptr, groups, kept, top, left, rows, columns, contiguous, CUTLASS, False
        )
        turned, kept = (), ()
        for j in tl.static_range(4):
            group, bits = _column(groups, mask, j)
            turned, kept = turned + (group,), kept + (bits,)  # noqa: RUF005
        _store_side(
            packed_t_ptr, meta_t_ptr, turned, kept, left, top, columns, rows, contiguous,
            CUTLASS, True,
        )  # fmt: skip


def launch_tile(
    algorithm: str | None,
    input: torch.Tensor,
    masks: torch.Tensor,
    results: Sequence[torch.Tensor],
    metas: Sequence[torch.Tensor] = (),
) -> None:
    """`results` are the two packed tensors, or the one dense. With no algorithm, masks are read."""
    if not input.numel():
        return
    (rows, columns), is_dense = input.shape, len(results) == 1
    masks = aligned(masks, torch.int16) if algorithm is None else masks.view(torch.int16)
    words = [result.view(torch.int64 if is_dense else torch.int32) for result in results]
    meta_words = [meta.view(torch.int16) for meta in metas] or [None, None]
    down = cdiv(cdiv(rows, 64) * 16, DOWN)
    launch_kernel(
        tile_kernel,
        (down * cdiv(columns, 4 * ACROSS), 1, 1),
        (aligned(input, torch.int64), masks, *words, *[None] * is_dense, *meta_words),
        (rows, columns, int(all(meta.is_contiguous() for meta in metas))),
        (algorithm, results[0].dim() == 2, DOWN, ACROSS),
        num_warps=WARPS,
    )
