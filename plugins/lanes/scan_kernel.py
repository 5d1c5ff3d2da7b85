"""One pass that scans every row, and then stores the scan or moves lanes by their rank.

The rows are laid end to end and cut into equal tiles, so many short rows and one long one run
alike. A tile publishes the total of its last row, and reads the totals of the earlier tiles of
its group. The last tile of a group includes what came before it. The order of additions is thus
fixed, and a tile waits only for programs that started before it.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportInvalidTypeForm=false, reportAttributeAccessIssue=false
# pyright: reportGeneralTypeIssues=false, reportPossiblyUnboundVariable=false
# pyright: reportAssignmentType=false, reportUnboundVariable=false

import math

import torch
import triton
import triton.language as tl

from ..launcher import cdiv, launch_kernel
from . import common
from .common import accumulator

# A lane's flags say that a true lane has been seen in its row, and that a row starts here.
SEEN, STARTS = tl.constexpr(1), tl.constexpr(2)
# A published word holds 32 bits of a total, with these flags above them.
READY, READY_AND_SEEN = tl.constexpr(1 << 32), tl.constexpr(3 << 32)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _sum_in_rows(a, a_flags, b, b_flags):
    return tl.where(b_flags >= STARTS, b, a + b), a_flags | b_flags


@triton.jit
def _count_in_rows(a, b):
    """A count within a tile is small, so its sign can say that a row has started."""
    return tl.where(b < 0, b, a + b)


@triton.jit
def _max_in_rows(a, a_flags, b, b_flags):
    starts = b_flags >= STARTS
    return tl.where(starts, b, _larger(a, b)), tl.where(starts, b_flags, a_flags | b_flags)


@triton.jit
def _joined(a, b, MODE: tl.constexpr):
    return _larger(a, b) if MODE == "max" else a + b


@triton.jit
def _total(values, MODE: tl.constexpr):
    return tl.reduce(values, 0, _larger) if MODE == "max" else tl.sum(values)


@triton.jit
def _publish(slot_ptr, total, seen):
    state = tl.where(seen != 0, READY_AND_SEEN, READY)
    if total.dtype.primitive_bitwidth == 64:
        bits = total.to(tl.int64, bitcast=True)
        tl.atomic_xchg(slot_ptr + 1, (bits >> 32).to(tl.uint32).to(tl.int64) | READY, sem="relaxed")
    else:
        bits = total.to(tl.uint32, bitcast=True)
    tl.atomic_xchg(slot_ptr, bits.to(tl.uint32).to(tl.int64) | state, sem="relaxed")


@triton.jit
def _awaited(pointers, wanted):
    found = tl.load(pointers, wanted, READY, volatile=True)
    while tl.min((found >> 32).to(tl.int32)) == 0:
        found = tl.load(pointers, wanted, READY, volatile=True)
    return found


@triton.jit
def _carried(slots_ptr, tile, row_tile, neutral, MODE: tl.constexpr, GROUP: tl.constexpr):
    """The total of the open row before this tile. Tile t writes slot t + 1."""
    WORDS: tl.constexpr = neutral.dtype.primitive_bitwidth // 32
    slots = tile - tile % GROUP + tl.arange(0, GROUP)
    wanted = (slots > row_tile) & (slots <= tile)
    low = _awaited(slots_ptr + WORDS * slots, wanted)
    if WORDS == 2:
        bits = _awaited(slots_ptr + 2 * slots + 1, wanted) << 32 | low.to(tl.uint32).to(tl.int64)
    else:
        bits = low.to(tl.uint32)
    totals = tl.where(wanted, bits.to(neutral.dtype, bitcast=True), neutral)
    return _total(totals, MODE), tl.max((low >> 33).to(tl.int32))


@triton.jit
def _load(ptr, lanes, left, SINGLY: tl.constexpr):
    if SINGLY:
        # A scattered store takes one lane a thread. Given vectors, the compiler scans twice.
        values = tl.load(tl.multiple_of(ptr + lanes, 1), lanes < left)
    elif left == lanes.shape[0]:
        # Only a load with no mask is vectorised.
        values = tl.load(ptr + lanes)
    else:
        values = tl.load(ptr + lanes, lanes < left)
    return values


@triton.jit
def _rows_begun(lanes, head, period):
    """How many rows have started in the tile at each lane, and whether one starts there."""
    past = tl.where(lanes >= head, lanes - head + period, 0).to(tl.uint32)
    begun = past // period.to(tl.uint32)
    return begun.to(tl.int32), (past == begun * period.to(tl.uint32)) & (lanes >= head)


@triton.jit
def _cumsum_by_warp(terms, WARPS: tl.constexpr):
    """For a tile in which each warp holds one stretch: warps then exchange a single total."""
    terms = tl.reshape(terms, (terms.shape[0] // (32 * WARPS), WARPS, 32))
    steps = tl.sum(terms, 2)
    warps = tl.sum(steps, 0)
    earlier = tl.cumsum(steps, 0) - steps + (tl.cumsum(warps, 0) - warps)[None, :]
    return tl.ravel(tl.cumsum(terms, 2) + earlier[:, :, None])


@triton.jit
def _scan_tile(
    out_ptr, x_ptr, mask_ptr, slots_ptr, left, length, ref_length, neutral,
    row, column, MODE: tl.constexpr, TILE: tl.constexpr, GROUP: tl.constexpr,
    WARPS: tl.constexpr, INSIDE: tl.constexpr,
):  # fmt: skip
    """INSIDE: the tile lies within one row, and no lane needs to ask which."""
    BY_RANK: tl.constexpr = MODE != "sum" and MODE != "max"
    SCATTERS: tl.constexpr = BY_RANK and MODE != "expand"
    TRACKS_SEEN: tl.constexpr = MODE == "max" and mask_ptr is not None
    tile, lanes = tl.program_id(0), tl.arange(0, TILE)
    first = tile.to(tl.int64) * TILE
    if INSIDE:
        left, head, tail = TILE, TILE, 0
        if SCATTERS:
            lanes = lanes // 32 % WARPS * (TILE // WARPS) + lanes // (32 * WARPS) * 32 + lanes % 32
    else:
        # The lanes before `head` end an earlier tile's row, and those from `tail` are the last row.
        head = tl.where(column > 0, tl.minimum(length - column, TILE), 0)
        period = tl.minimum(length, TILE)
        tail = tl.where(head < TILE, head + (TILE - 1 - head) // period * period, 0)

    if MODE != "expand":
        x = _load(x_ptr + first, lanes, left, SCATTERS)
    if mask_ptr is not None:
        true = (_load(mask_ptr + first, lanes, left, SCATTERS) != 0) & (lanes < left)
        terms = true.to(tl.int32) if BY_RANK else tl.where(true, x.to(neutral.dtype), neutral)
    else:
        terms = x.to(neutral.dtype)
    total = _total(tl.where(lanes >= tail, terms, neutral), MODE)
    seen = tl.max((true & (lanes >= tail)).to(tl.int32)) if TRACKS_SEEN else 0
    slot_ptr = slots_ptr + (tile + 1) * (neutral.dtype.primitive_bitwidth // 32)
    ends_group = (tile % GROUP == GROUP - 1) & (head == TILE)
    if not ends_group:
        _publish(slot_ptr, total, seen)

    if INSIDE and SCATTERS:
        scan = _cumsum_by_warp(terms, WARPS)
    elif INSIDE:
        scan = tl.associative_scan(terms, 0, _larger) if MODE == "max" else tl.cumsum(terms, 0)
        started = lanes >= tl.min(tl.where(true, lanes, TILE)) if TRACKS_SEEN else True
    elif BY_RANK:
        marked = tl.where(_rows_begun(lanes, head, period)[1], terms - 2**30, terms)
        scan = tl.associative_scan(marked, 0, _count_in_rows) & (2**30 - 1)
    else:
        flags = tl.where(_rows_begun(lanes, head, period)[1], STARTS, 0)
        flags |= true.to(tl.int32) if TRACKS_SEEN else 0
        if MODE == "max":
            scan, flags = tl.associative_scan((terms, flags), 0, _max_in_rows)
        else:
            scan, flags = tl.associative_scan((terms, flags), 0, _sum_in_rows)
        started = (flags & SEEN) != 0

    carry, seen_before = neutral, 0
    if column > 0:
        row_tile = ((first - column) // TILE).to(tl.int32)
        carry, seen_before = _carried(slots_ptr, tile, row_tile, neutral, MODE, GROUP)
    if ends_group:
        _publish(slot_ptr, _joined(carry, total, MODE), seen | seen_before)
    scan = tl.where(lanes < head, _joined(carry, scan, MODE), scan)

    if BY_RANK:
        if not INSIDE:
            row += _rows_begun(lanes, head, period)[0] - (column == 0).to(tl.int32)
        front, fits = row.to(tl.int64) * ref_length - 1, true & (scan <= ref_length)
    if MODE == "compress":
        tl.store(out_ptr + front + scan, x, fits)
    elif MODE == "add":
        tl.atomic_add(out_ptr + front + scan, x, fits, sem="relaxed")
    else:
        if MODE == "expand":
            scan = tl.load(x_ptr + front + scan, fits, 0)
        elif TRACKS_SEEN:
            started |= (lanes < head) & (seen_before != 0)
            scan = tl.where(started, scan, x.to(neutral.dtype))
        if left == TILE:
            tl.store(out_ptr + first + lanes, scan)
        else:
            tl.store(out_ptr + first + lanes, scan, lanes < left)


@triton.jit(do_not_specialize=["count", "length", "ref_length"])
def scan_kernel(
    out_ptr, x_ptr, mask_ptr, slots_ptr, count: tl.int64, length, ref_length,
    MODE: tl.constexpr, TYPE: tl.constexpr, NEUTRAL: tl.constexpr,
    TILE: tl.constexpr, GROUP: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    first, neutral = tl.program_id(0).to(tl.int64) * TILE, tl.full((), NEUTRAL, TYPE)
    left, row = tl.minimum(count - first, TILE).to(tl.int32), first // length
    column = (first - row * length).to(tl.int32)
    if length - column >= TILE:
        _scan_tile(
            out_ptr, x_ptr, mask_ptr, slots_ptr, left, length, ref_length, neutral,
            row, column, MODE, TILE, GROUP, WARPS, True,
        )  # fmt: skip
    else:
        _scan_tile(
            out_ptr, x_ptr, mask_ptr, slots_ptr, left, length, ref_length, neutral,
            row, column, MODE, TILE, GROUP, WARPS, False,
        )  # fmt: skip


def launch_scan(
    mode: str, out: torch.Tensor, x: torch.Tensor, mask: torch.Tensor | None, slots: torch.Tensor
) -> None:
    """All are contiguous. `sum` and `max` scan x; `expand`, `compress` and `add` move it."""
    lanes, ref = (out, x) if mode == "expand" else (x, out)
    if not lanes.numel():
        return
    dtype = accumulator(x.dtype) if mode in ("sum", "max") else torch.int32
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    scanned_as = getattr(tl, str(dtype).removeprefix("torch."))
    plans = {"sum": common.SUMS, "max": common.MAXIMA}
    tile, warps, group, registers = plans.get(mode, common.RANKS)
    launch_kernel(
        scan_kernel,
        (cdiv(lanes.numel(), tile), 1, 1),
        (out, x, mask, slots.zero_()),
        (lanes.numel(), lanes.shape[-1], ref.shape[-1]),
        (mode, scanned_as, lowest if mode == "max" else 0, tile, group, warps),
        num_warps=warps,
        maxnreg=registers,
    )
