"""HSTU attention over a jagged batch. One program takes one tile of queries of one head.

A query sees itself and one run of keys (`_seen`). A tile visits only the keys that some query of
it sees, and masks only those that some query does not.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false, reportGeneralTypeIssues=false

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ..jagged.blocks_kernel import (
    INTERPRETED,
    block_size,
    block_view,
    can_use_tma,
    load_block,
    store_block,
    with_dense_rows,
)
from ..jagged.sequences import MAX_ROWS
from ..jagged.tiles_kernel import launch_tile_table, listed_tiles, read_tile
from ..launcher import FP_FUSION, dot_precision


@triton.jit
def _seen(query, history, window, context):
    """The first key and the end of the keys that `query` sees. Candidates start at `history`."""
    merged = tl.maximum(context - 1, 0)
    place = tl.minimum(query, history)
    low = tl.where(place - window > merged, place - window, 0)
    return low, tl.where(query < context, history, place)


@triton.jit
def _silu(scores, alpha, EXACT: tl.constexpr):
    if EXACT:
        x = scores * alpha
        return x / (1 + tl.exp(-x))
    else:
        # One special-function instruction where the sigmoid takes two.
        half = scores * (0.5 * alpha)
        if INTERPRETED:
            tanh = 2 / (1 + tl.exp(-2 * half)) - 1
        else:
            tanh = tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [half], dtype=tl.float32, is_pure=True, pack=1
            )
        return half * tanh + half


@triton.jit
def _hide(scores, m0, n0, history, window, context, WINDOWED: tl.constexpr):
    """Scores of 0, which weigh nothing, for the keys that a query does not see."""
    queries, columns = m0 + tl.arange(0, scores.shape[0]), tl.arange(0, scores.shape[1])
    low, high = _seen(queries, history, window, context)
    # The index is split so that, in a tensor core's layout, a thread compares with constants.
    constants, keys = (columns & ~6)[None, :], (n0 + (columns & 6))[None, :]
    allowed = constants < high[:, None] - keys
    if WINDOWED:
        allowed &= constants >= low[:, None] - keys
    return tl.where(allowed | (constants == queries[:, None] - keys), scores, 0.0)


@triton.jit(
    do_not_specialize=["sequences", "window", "context"],
    do_not_specialize_on_alignment=["targets_ptr"],
)
def hstu_kernel(
    out,
    q,
    k,
    v,
    table_ptr,
    targets_ptr,
    sequences,
    window,
    context,
    alpha,
    scale,
    C: tl.constexpr,
):
    if C.tma and not INTERPRETED:
        gdc_wait()
    M: tl.constexpr = C.block_m
    N: tl.constexpr = C.block_n
    DV: tl.constexpr = C.block_dv
    tile, head = tl.program_id(0) // C.heads, tl.program_id(0) % C.heads
    owner, start, length, m0, m1 = read_tile(table_ptr, tile)
    if tile >= listed_tiles(table_ptr):
        return
    real = owner < sequences
    length = tl.where(real, length, 0)
    queries = load_block(q, head, start, length, m0, 0, M, C.block_d, C.d, C.tma)
    history = length
    if targets_ptr is not None:
        targets = tl.load(targets_ptr + owner, mask=real, other=0)
        history -= tl.minimum(tl.maximum(targets, 0), length).to(tl.int32)
    # With less than a whole context, every row sees only itself.
    history = tl.where(history < context, 0, history)

    low, first_high = _seen(m0, history, window, context)
    last_low, last_high = _seen(m1 - 1, history, window, context)
    # Every query sees the keys from last_low to common_high.
    common_high = tl.minimum(tl.maximum(m0, context), history)
    low = low // N * N
    run_steps = tl.cdiv(tl.maximum(first_high, last_high) - low, N)
    # Candidates skip from the history's end to their own keys.
    skipped = tl.maximum((m0 - low) // N - run_steps, 0)
    steps = tl.maximum(run_steps, tl.cdiv(m1 - low, N) - skipped)

    acc = tl.zeros((M, DV), tl.float32)
    # The loop visibly runs once or more: ptxas serialises the matmuls of one that may be skipped.
    for step in range(tl.maximum(steps, 1)):
        n0 = low + tl.where(step < run_steps, step, step + skipped) * N
        keys = load_block(k, head, start, length, n0, 0, N, C.block_d, C.d, C.tma)
        values = load_block(v, head, start, length, n0, 0, N, DV, C.dv, C.tma)
        scores = tl.dot(queries, keys.T, input_precision=C.precision)
        if (n0 + N > common_high) | (n0 < last_low):
            scores = _hide(scores, m0, n0, history, window, context, C.windowed)
        weights = _silu(scores, alpha, values.dtype == tl.float32)
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision=C.precision)
    store_block(out, head, start, m1, m0, 0, acc * scale, M, DV, C.dv, C.tma)


class Constants(NamedTuple):
    """What the kernel is compiled for. No length is among them."""

    heads: int
    d: int
    dv: int
    block_d: int
    block_dv: int
    block_m: int
    block_n: int
    windowed: bool
    tma: bool
    precision: str


class Tuning(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    registers: int | None = None
    grain: int | None = None
    cheap_rows: int = 384


def choose_tuning(dtype: torch.dtype, width: int, tma: bool) -> Tuning:
    """Tiles for a padded head size. Without TMA they fit the 99 KiB of the smallest GPUs."""
    if dtype == torch.float32:
        return Tuning(64, 32, 4, 1) if width <= 64 else Tuning(16, 16, 4, 1)
    if width > 128:
        return Tuning(32, 32, 4, 2)
    # Small tiles let three programs share a multiprocessor and overlap silu with the matmuls. On an
    # H200, 64 x uniform 2048 with heads of 128 took 214 us, against 222 with 64 x 64 tiles and 243
    # with 128 x 128.
    return Tuning(64, 32, 4, 3, 128, 32) if tma else Tuning(64, 64, 4, 2)


def launch_hstu(
    out: torch.Tensor,
    table: torch.Tensor,
    max_seq_len: int,
    alpha: float,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    num_targets: torch.Tensor | None,
    max_attn_len: int,
    context: int,
) -> None:
    (rows, heads, d), dv = q.shape, v.shape[2]
    out, q, k, v = (with_dense_rows(x, 0).transpose(0, 1) for x in (out, q, k, v))
    block_d, block_dv = block_size(d, 256), block_size(dv, 256)
    tma = can_use_tma(out, q, k, v)
    overlap = tma and not INTERPRETED.value
    tuning = choose_tuning(q.dtype, max(block_d, block_dv), tma)
    m, n = tuning.block_m, tuning.block_n
    precision = dot_precision(q.dtype, "tf32x3")
    window, context = min(max_attn_len or MAX_ROWS, MAX_ROWS), min(context, MAX_ROWS + 1)
    tiles = launch_tile_table(
        table, offsets, rows, m, overlap, tuning.grain, tuning.cheap_rows // m, context > 0
    )
    hstu_kernel[(tiles * heads,)](
        block_view(out, m, block_dv, tma),
        block_view(q, m, block_d, tma),
        block_view(k, n, block_d, tma),
        block_view(v, n, block_dv, tma),
        table,
        None if num_targets is None else num_targets.contiguous(),
        *(offsets.shape[0] - 1, window, context, float(alpha), 1 / max_seq_len),
        Constants(heads, d, dv, block_d, block_dv, m, n, max_attn_len > 0, tma, precision),
        num_warps=tuning.warps,
        num_stages=tuning.stages,
        launch_pdl=overlap,
        maxnreg=tuning.registers,
        **FP_FUSION,
    )
