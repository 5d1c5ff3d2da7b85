"""HSTU attention over a jagged batch. One program takes one tile of queries of one head.

A query sees itself and one run of keys (`_seen`). A tile visits only the keys that some query of
it sees, and masks only those that some query does not.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false, reportGeneralTypeIssues=false

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from .hstu_bias_kernel import lay_out_bias, position_bias, query_times, time_bias
from .hstu_call import HstuCall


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
def _hide(scores, m0, n0, rule, full_from, WINDOWED: tl.constexpr):
    """Scores of 0, which weigh nothing, for the keys that a query does not see."""
    history, window, context = rule
    queries, columns = m0 + tl.arange(0, scores.shape[0]), tl.arange(0, scores.shape[1])
    low, high = _seen(queries, history, window, context)
    if full_from is not None:
        low = tl.where(queries >= full_from, 0, low)
    # The index is split so that, in a tensor core's layout, a thread compares with constants.
    constants, keys = (columns & ~6)[None, :], (n0 + (columns & 6))[None, :]
    allowed = constants < high[:, None] - keys
    if WINDOWED:
        allowed &= constants >= low[:, None] - keys
    return tl.where(allowed | (constants == queries[:, None] - keys), scores, 0.0)


@triton.jit
def history_of(targets_ptr, owner, real, length, context):
    """How many rows of the sequence come before its candidates."""
    history = length
    if targets_ptr is not None:
        targets = tl.load(targets_ptr + owner, mask=real, other=0)
        history -= tl.minimum(tl.maximum(targets, 0), length).to(tl.int32)
    # With less than a whole context, every row sees only itself.
    return tl.where(history < context, 0, history)


@triton.jit
def attend(
    queries, k, v, sequence, span, rule, full_from, alpha, bias, times, share, C: tl.constexpr
):
    """The unscaled result of a tile of queries, whose first row has the position `origin`.

    Only those from m0 up to m1 count. Queries from `full_from` on have no window. With `share`, it
    covers only that one of so many parts of the keys.
    """
    M: tl.constexpr = C.block_m
    N: tl.constexpr = C.block_n
    DV: tl.constexpr = C.block_dv
    EXACT: tl.constexpr = queries.dtype == tl.float32
    head, start, length = sequence
    m0, m1, origin = span
    history, window, context = rule
    low, first_high = _seen(m0, history, window, context)
    last_low, last_high = _seen(m1 - 1, history, window, context)
    if full_from is not None:
        low = tl.where(m1 > full_from, 0, low)
        last_low = tl.where(m0 >= full_from, 0, last_low)
    # Every query sees the keys from last_low to common_high.
    common_high = tl.minimum(tl.maximum(m0, context), history)
    low = low // N * N
    run_steps = tl.cdiv(tl.maximum(first_high, last_high) - low, N)
    # Candidates skip from the history's end to their own keys.
    skipped = tl.maximum((m0 - low) // N - run_steps, 0)
    steps = tl.maximum(run_steps, tl.cdiv(m1 - low, N) - skipped)
    if share is not None:
        each = tl.cdiv(steps, share[1])
        done = share[0] * each
        # A part with no steps takes one all the same. Its keys lie past all that are seen.
        steps = tl.minimum(steps - done, each)
        low += done * N
        run_steps -= done

    acc = tl.zeros((M, DV), tl.float32)
    # The loop visibly runs once or more: ptxas serialises the matmuls of one that may be skipped.
    for step in range(tl.maximum(steps, 1)):
        n0 = low + tl.where(step < run_steps, step, step + skipped) * N
        keys = load_block(k, head, start, length, n0, 0, N, C.block_d, C.d, C.tma)
        values = load_block(v, head, start, length, n0, 0, N, DV, C.dv, C.tma)
        if bias is not None:
            # With these loads ahead of the matmul, the kernel takes 7% less time on an H200.
            buffer_ptr, pairs_ptr, positions = bias
            terms = -0.0
            if C.position_bias:
                terms += position_bias(buffer_ptr, positions, origin, n0, M, N)
            if times is not None:
                terms += time_bias(buffer_ptr, pairs_ptr, times, start + n0, N, EXACT)
        scores = tl.dot(queries, keys.T, input_precision=C.precision)
        if bias is not None:
            # The tables are halved, so these are the halves that `_silu` would begin with.
            scores = scores * (0.5 * alpha) + terms
        if (n0 + N > common_high) | (n0 < last_low):
            scores = _hide(scores, origin, n0, rule, full_from, C.windowed)
        weights = _silu(scores, alpha if bias is None else 2.0, EXACT)
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision=C.precision)
    return acc


@triton.jit(
    do_not_specialize=["sequences", "window", "context", "full_rows", "scales_stride", "positions"],
    do_not_specialize_on_alignment=["targets_ptr", "scales_ptr", "times_ptr"],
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
    full_rows,
    scales_ptr,
    scales_stride,
    bias_ptr,
    pairs_ptr,
    times_ptr,
    positions,
    C: tl.constexpr,
):
    """An option's arguments are None without it, which leaves nothing of it in the code."""
    if C.tma and not INTERPRETED:
        gdc_wait()
    M: tl.constexpr = C.block_m
    tile, head = tl.program_id(0) // C.heads, tl.program_id(0) % C.heads
    owner, start, length, m0, m1 = read_tile(table_ptr, tile)
    if tile >= listed_tiles(table_ptr):
        return
    real = owner < sequences
    length = tl.where(real, length, 0)
    queries = load_block(q, head, start, length, m0, 0, M, C.block_d, C.d, C.tma)
    history = history_of(targets_ptr, owner, real, length, context)
    full_from, bias, times = None, None, None
    if full_rows is not None:
        full_from = history - full_rows
    if bias_ptr is not None:
        bias = bias_ptr, pairs_ptr, positions
    if times_ptr is not None:
        times = query_times(times_ptr, start, length, m0, M)
    sequence, span, rule = (head, start, length), (m0, m1, m0), (history, window, context)
    acc = attend(queries, k, v, sequence, span, rule, full_from, alpha, bias, times, None, C)
    if scales_ptr is not None:
        row = m0 + tl.arange(0, M)[:, None]
        scales_ptr += (start + row).to(tl.int64) * scales_stride
        scale = tl.load(scales_ptr, mask=row < length, other=0).to(tl.float32)
    store_block(out, head, start, m1, m0, 0, acc * scale, M, C.block_dv, C.dv, C.tma)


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
    position_bias: bool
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


def prepare_launch(
    out: torch.Tensor, call: HstuCall
) -> tuple[list[Any], Constants, Tuning, int, int]:
    """The views of out, q, k and v, what to compile for, and the window and context in 32 bits."""
    (_, heads, d), dv = call.q.shape, call.v.shape[2]
    out, q, k, v = (with_dense_rows(x, 0).transpose(0, 1) for x in (out, call.q, call.k, call.v))
    block_d, block_dv = block_size(d, 256), block_size(dv, 256)
    tma = can_use_tma(out, q, k, v)
    tuning = choose_tuning(q.dtype, max(block_d, block_dv), tma)
    if tma and tuning.registers and call.bias.is_given:
        # The most that still lets three programs share a multiprocessor.
        tuning = tuning._replace(registers=168)
    m, n = tuning.block_m, tuning.block_n
    blocks = (out, m, block_dv), (q, m, block_d), (k, n, block_d), (v, n, block_dv)
    options = call.window > 0, call.position_table is not None, tma
    constants = Constants(
        heads, d, dv, block_d, block_dv, m, n, *options, dot_precision(q.dtype, "tf32x3")
    )
    window, context = min(call.window or MAX_ROWS, MAX_ROWS), min(call.context, MAX_ROWS + 1)
    return [block_view(*block, tma) for block in blocks], constants, tuning, window, context


def launch_hstu(out: torch.Tensor, scratch: Sequence[torch.Tensor], call: HstuCall) -> None:
    views, constants, tuning, window, context = prepare_launch(out, call)
    table, rows, m = scratch[0], out.shape[0], tuning.block_m
    overlap = constants.tma and not INTERPRETED.value
    bias = (
        lay_out_bias(scratch[1], scratch[2], call.bias, rows) if call.bias.is_given else [None] * 4
    )
    scales = None if call.attn_scale is None else call.attn_scale.expand(rows)
    tiles = launch_tile_table(
        table, call.offsets, rows, m, overlap, tuning.grain, tuning.cheap_rows // m, context > 0
    )
    hstu_kernel[(tiles * constants.heads,)](
        *views,
        table,
        None if call.num_targets is None else call.num_targets.contiguous(),
        *(call.offsets.shape[0] - 1, window, context, float(call.alpha), 1 / call.max_seq_len),
        min(call.full_rows, MAX_ROWS) if call.window and call.full_rows else None,
        scales,
        None if scales is None else scales.stride(0),
        *bias,
        constants,
        num_warps=tuning.warps,
        num_stages=tuning.stages,
        launch_pdl=overlap,
        maxnreg=tuning.registers,
        **FP_FUSION,
    )
