"""Maps programs to tiles of a jagged batch, from offsets that may be invalid.

There are at most `rows // BLOCK + B + 1` tiles, so a grid's size needs no value from the device.
The spare rows past `offsets[B]` count as one more sequence, and offsets that are invalid anywhere
make every row spare. A kernel finds its tile by one of two methods:
- `find_tile` searches the offsets. Sequence b owns the tiles from `offsets[b] // BLOCK + b`, which
  leaves some programs idle.
- `read_tile` reads a table with no gaps, for kernels in which an idle program costs too much. Each
  program that fills the table reads all the offsets, so none waits for another.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportGeneralTypeIssues=false, reportOperatorIssue=false

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from ..launcher import FP_FUSION, cdiv, launch_kernel
from .sequences import FIELDS

# Each program checks up to this many offsets itself. More get a pass of their own.
WINDOW = tl.constexpr(256)
_FIELDS = tl.constexpr(FIELDS)
_SCAN = tl.constexpr(2048)
# A program lists this many tiles of this many sequences at a time.
_TILES, _SEQUENCES = tl.constexpr(32), tl.constexpr(16)
_MOST_PROGRAMS = 128


_compiled: set[tuple[torch.device, torch.dtype]] = set()


def tile_count(rows: int, offsets: torch.Tensor, block: int) -> int:
    return rows // block + offsets.shape[0]


@triton.jit
def _load_offsets(offsets_ptr, index, sequences, rows):
    """The offsets at `index`, and which of them break a rule."""
    here_ptr = offsets_ptr + index
    here = tl.load(here_ptr, mask=index <= sequences, other=0)
    following = tl.load(here_ptr + 1, mask=index < sequences, other=0)
    following = tl.where(index < sequences, following, rows)
    return here, (index <= sequences) & ((here > following) | ((index == 0) & (here != 0)))


@triton.jit(
    do_not_specialize=["sequences", "rows"],
    do_not_specialize_on_alignment=["faults_ptr", "offsets_ptr"],
)
def count_faults_kernel(faults_ptr, offsets_ptr, sequences, rows, BLOCK: tl.constexpr):
    faults = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, sequences + 1, BLOCK):
        _, bad = _load_offsets(offsets_ptr, first + tl.arange(0, BLOCK), sequences, rows)
        faults |= bad.to(tl.int32)
    tl.store(faults_ptr, tl.sum(faults))


def launch_offsets_check(faults: torch.Tensor, offsets: torch.Tensor, rows: int) -> None:
    """Fill the int32 `faults [1]` that `find_tile` reads for long, contiguous offsets."""
    key = (offsets.device, offsets.dtype)
    # The first call launches whatever the size, so that a large batch never waits for a compile.
    if offsets.shape[0] > WINDOW.value or key not in _compiled:
        _compiled.add(key)
        count_faults_kernel[(1,)](
            faults, offsets, offsets.shape[0] - 1, rows, BLOCK=4096, num_warps=16, **FP_FUSION
        )


@triton.jit
def find_tile(tile, offsets_ptr, faults_ptr, sequences, rows, BLOCK: tl.constexpr):
    """Returns the sequence, its first row, its length, the tile's first row in it, and `spare`.

    The tile is idle if its first row is not less than the length.
    """
    lanes = tl.arange(0, WINDOW)
    if sequences < WINDOW:
        here, bad = _load_offsets(offsets_ptr, lanes, sequences, rows)
        begun = (lanes <= sequences) & (here // BLOCK + lanes <= tile)
        # One reduction carries both counts.
        counts = tl.sum(begun.to(tl.int32) + bad.to(tl.int32) * 65536)
        owner, faults = counts % 65536 - 1, counts // 65536
    else:
        faults = tl.load(faults_ptr)
        owner = 0
        span = sequences + 1
        while (span > 1) & (faults == 0):
            step = tl.cdiv(span, WINDOW)
            index = owner + lanes * step
            inside = (lanes * step < span) & (index <= sequences)
            probe = tl.load(offsets_ptr + index, mask=inside, other=0)
            passed = tl.sum((inside & (probe // BLOCK + index <= tile)).to(tl.int32))
            owner += (passed - 1) * step
            span = step
    valid = faults == 0
    spare = (owner == sequences) | (faults != 0)
    owner = tl.where(valid, owner, 0)
    owner_ptr = offsets_ptr + owner
    start = tl.load(owner_ptr, mask=valid, other=0).to(tl.int32)
    end = tl.load(owner_ptr + 1, mask=valid & (owner < sequences), other=0).to(tl.int32)
    length = tl.where(spare, rows, end) - start
    return owner, start, length, (tile - start // BLOCK - owner) * BLOCK, spare


@triton.jit
def find_sequence(owner, offsets_ptr, faults_ptr, sequences, rows):
    """The first row and the length of a sequence in other offsets, or zeros if they are invalid."""
    if sequences < WINDOW:
        _, bad = _load_offsets(offsets_ptr, tl.arange(0, WINDOW), sequences, rows)
        faults = tl.max(bad.to(tl.int32))
    else:
        faults = tl.load(faults_ptr)
    valid = (faults == 0) & (owner < sequences)
    start = tl.load(offsets_ptr + owner, mask=valid, other=0)
    end = tl.load(offsets_ptr + owner + 1, mask=valid, other=0)
    return start.to(tl.int64), (end - start).to(tl.int32)


@triton.jit
def _bounds(offsets_ptr, index, sequences, rows):
    """The first row and the end of each sequence, and whether they break a rule."""
    start = tl.load(offsets_ptr + index, mask=index <= sequences, other=rows)
    end = tl.load(offsets_ptr + index + 1, mask=index < sequences, other=rows)
    return start.to(tl.int32), end.to(tl.int32), (start > end) | ((index == 0) & (start != 0))


@triton.jit
def offsets_are_valid(offsets_ptr, sequences, rows):
    bad = tl.zeros((_SCAN,), tl.int1)
    for base in range(0, sequences + 1, _SCAN):
        bad |= _bounds(offsets_ptr, base + tl.arange(0, _SCAN), sequences, rows)[2]
    return tl.max(bad.to(tl.int32)) == 0


@triton.jit
def _survey(offsets_ptr, sequences, rows, own, deferred, BLOCK: tl.constexpr):
    """Counts faults, tiles that go early, and the early and late ones before sequence `own`."""
    zeros = tl.zeros((_SCAN,), tl.int32)
    faults, all_early, early, late = zeros, zeros, zeros, zeros
    for base in range(0, sequences + 1, _SCAN):
        index = base + tl.arange(0, _SCAN)
        start, end, bad = _bounds(offsets_ptr, index, sequences, rows)
        count = tl.cdiv(end - start, BLOCK)
        its_late = tl.minimum(count, deferred)
        faults |= bad.to(tl.int32)
        all_early += count - its_late
        early += tl.where(index < own, count - its_late, 0)
        late += tl.where(index < own, its_late, 0)
    return tl.sum(faults), tl.sum(all_early), tl.sum(early), tl.sum(late)


@triton.jit(
    do_not_specialize=["sequences", "rows", "share", "deferred", "first_leads"],
    do_not_specialize_on_alignment=["offsets_ptr"],
)
def tile_table_kernel(
    table_ptr,
    offsets_ptr,
    sequences,
    rows,
    share,
    deferred,
    first_leads,
    BLOCK: tl.constexpr,
    GRAIN: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if OVERLAP:
        gdc_launch_dependents()
    own = tl.program_id(0) * share
    faults, all_early, early, late = _survey(offsets_ptr, sequences, rows, own, deferred, BLOCK)
    valid = faults == 0
    early = tl.where(valid, early, 0)
    late = tl.where(valid, all_early + late, tl.maximum(tl.cdiv(rows, BLOCK) - deferred, 0))
    for base in range(own, tl.minimum(own + share, sequences + 1), _SEQUENCES):
        owner = base + tl.arange(0, _SEQUENCES)
        start, end, _ = _bounds(offsets_ptr, owner, sequences, rows)
        start = tl.where(valid, start, 0)
        length = tl.where(valid, end - start, tl.where(owner == sequences, rows, 0))
        count = tl.cdiv(length, BLOCK)
        lates = tl.minimum(count, deferred)
        earlies = count - lates
        early_slot = early + tl.cumsum(earlies) - earlies
        late_slot = late + tl.cumsum(lates) - count
        early, late = early + tl.sum(earlies), late + tl.sum(lates)
        shift = (-length & (BLOCK - 1)) // GRAIN * GRAIN
        for done in range(0, tl.max(count), _TILES):
            rank = done + tl.arange(0, _TILES)[None, :]
            listed = rank < count[:, None]
            tile = tl.where(rank < first_leads, 0, count[:, None] - 1 - rank + first_leads)
            first = tile * BLOCK - shift[:, None]
            slot = rank + tl.where(rank < earlies[:, None], early_slot[:, None], late_slot[:, None])
            entry_ptr = table_ptr + (slot + 1).to(tl.int64) * _FIELDS
            tl.store(entry_ptr, owner[:, None], mask=listed)
            tl.store(entry_ptr + 1, start[:, None], mask=listed)
            tl.store(entry_ptr + 2, length[:, None], mask=listed)
            tl.store(entry_ptr + 3, tl.maximum(first, 0), mask=listed)
            tl.store(entry_ptr + 4, tl.minimum(first + BLOCK, length[:, None]), mask=listed)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(table_ptr, late)


@triton.jit
def listed_tiles(table_ptr):
    return tl.load(table_ptr)


@triton.jit
def tile_entry(table_ptr, index):
    return table_ptr + tl.cast(index + 1, tl.int64) * _FIELDS


@triton.jit
def read_tile(table_ptr, index):
    """The tile's sequence, that one's first row and length, and the tile's span of rows in it."""
    entry_ptr = tile_entry(table_ptr, index)
    return (
        tl.load(entry_ptr),
        tl.load(entry_ptr + 1),
        tl.load(entry_ptr + 2),
        tl.load(entry_ptr + 3),
        tl.load(entry_ptr + 4),
    )


def launch_tile_table(
    table: torch.Tensor,
    offsets: torch.Tensor,
    rows: int,
    block: int,
    overlap: bool,
    grain: int | None = None,
    deferred: int = 0,
    first_leads: bool = False,
) -> int:
    """Fill `table`, and return the most tiles that it can have listed.

    A sequence's tiles are listed from its end, after its first one if `first_leads`. The last
    `deferred` tiles of every sequence follow all the others. With a `grain`, a sequence's first
    tile is shortened by multiples of it, so that its last is nearly full. With `overlap` the
    next kernel may start early, and must begin with `gdc_wait`.
    """
    entries = offsets.shape[0]
    share = cdiv(entries, _MOST_PROGRAMS * _SEQUENCES.value) * _SEQUENCES.value
    launch_kernel(
        tile_table_kernel,
        (cdiv(entries, share), 1, 1),
        (table, offsets.contiguous()),
        (entries - 1, rows, share, deferred, int(first_leads)),
        (block, grain or block, overlap),
        num_warps=8,
    )
    return tile_count(rows, offsets, block)
