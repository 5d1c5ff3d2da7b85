"""Attention over a jagged batch. One program takes one tile of queries of one head, or of two.

At small head sizes the softmax's arithmetic sets the speed, so the main loop does little of it:
- A tile of keys far from the diagonal has one bias value, which folds into the exponent's shift.
  Only near tiles read the band, and only a ragged end, a window's edge or holes apply a mask.
- bf16 and fp32 have the range to shift every tile by the first tile's maximum, which spares the
  running maximum and the rescaling (H200, 4 x 4096: 445 us against 510). Far keys say nothing of
  the maximum under ALiBi, and few are seen at a window's edge, so there the diagonal goes first.
- Masked keys' values are multiplied by a weight of 0 rather than left out.

Where a shortcut fails, the sums overflow or turn NaN, and `_attend_carefully` starts again.

Positions count a sequence's keys: a tile's first key is at `n0` and its first query at `m0`.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false
# pyright: reportAssignmentType=false, reportGeneralTypeIssues=false

from collections import namedtuple
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..compat import triton_architecture, triton_interprets
from ..jagged.tiles_kernel import WINDOW, find_sequence, find_tile, launch_offsets_check, tile_count
from ..launcher import dot_precision, launch_kernel
from .call import AttentionCall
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
from .t5_buckets import Band
from .tuning import Variant, choose_tuning, padded

# Up to this many programs leave the GPU room to start the next kernel beside them.
_FEW_PROGRAMS = 512
_INTERPRETED = tl.constexpr(triton_interprets())


@triton.jit
def _bias(diagonal_ptr, gap, REACH: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """The bias of a tile whose first key is `gap` past its first query."""
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    gap = tl.minimum(tl.maximum(gap, -REACH - N), REACH + M)
    # This is columns - rows, split so that in a tensor core's layout a thread has one address and
    # constant offsets from it. Any other layout gives the same values.
    pointers = diagonal_ptr + gap + ((columns & 6) - (rows & ~8))
    constants = (columns & ~6) - (rows & 8)
    if _INTERPRETED:
        return tl.load(pointers + constants)
    else:
        # tl.load would choose a layout of its own and convert through shared memory.
        return tl.inline_asm_elementwise(
            "{ .reg .u64 at; mad.wide.s32 at, $2, 4, $1; ld.global.nc.f32 $0, [at]; }",
            "=f,l,r",
            [pointers, constants],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )


@triton.jit
def _distances(gap, M: tl.constexpr, N: tl.constexpr):
    """|key - query| in a tile whose first key is `gap` past its first query."""
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    # Split as in `_bias`, each costs one addition of a constant.
    return tl.abs((gap + (columns & 6) - rows).to(tl.float32) + (columns & ~6).to(tl.float32))


@triton.jit
def _products(q, k, scale, C: tl.constexpr):
    """The scores before any bias, short of a factor: the softcap if there is one, else `scale`."""
    products = tl.dot(q, k.T, input_precision=C.precision)
    if C.softcap > 0:
        x = products * (scale / C.softcap)
        if _INTERPRETED:
            products = (2 / (1 + tl.exp(-2 * x.to(tl.float64))) - 1).to(tl.float32)
        elif q.dtype == tl.bfloat16:
            # One instruction, whose 11 good bits are more than bf16 has.
            products = tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
            )
        else:
            products = libdevice.tanh(x)
    return products


@triton.jit
def _queries(C: tl.constexpr):
    """Each row's place among its head's queries in the tile."""
    rows = tl.arange(0, C.tile_heads * C.block_m)
    return rows if C.tile_heads == 1 else rows % C.block_m


@triton.jit
def _query_pointers(base_ptr, first, row_stride, head_stride, WIDTH: tl.constexpr, C: tl.constexpr):
    if C.tile_heads == 1:
        return tile_pointers(base_ptr, first, row_stride, C.block_m, WIDTH)
    else:
        heads = (tl.arange(0, C.tile_heads * C.block_m) // C.block_m).to(tl.int64)
        rows = (first + _queries(C)) * row_stride + heads * head_stride
        return base_ptr + rows[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _hide(scores, m0, n0, high, mask_ptr, holes, C: tl.constexpr):
    """Scores of -inf for keys past `high`, in holes or outside the window."""
    scores = hide_keys(scores, n0, high, mask_ptr, holes)
    columns = tl.arange(0, C.block_n)
    # The terms are ordered so that no window overflows.
    constants, keys = (columns & ~6)[None, :], (n0 + (columns & 6))[None, :]
    if C.right >= 0:  # noqa: SIM102 (decided when compiling)
        if n0 - C.right + C.block_n > m0 + 1:
            last = (m0 + _queries(C))[:, None] - (keys - C.right)
            scores = tl.where(constants <= last, scores, -float("inf"))
    if C.left >= 0:  # noqa: SIM102 (decided when compiling)
        if m0 - n0 + (C.block_m - 1) > C.left:
            first = (m0 - C.left + _queries(C))[:, None] - keys
            scores = tl.where(constants >= first, scores, -float("inf"))
    return scores


@triton.jit
def _span(mask_ptr, length, m0, C: tl.constexpr):
    """The first key that the tile may see, the end of the last, and whether holes lie between."""
    low, high, holes = 0, length, False
    if C.left < 0:
        if mask_ptr is not None:
            low, high, holes = unmasked_span(mask_ptr, high, C.scan)
        if C.right >= 0:
            high = tl.minimum(high - C.right, m0 + C.block_m) + C.right
    else:
        low = tl.maximum(m0, C.left) - C.left
        if C.right >= 0:
            high = tl.minimum(high - C.right, m0 + C.block_m) + C.right
        # Reading all of the mask would make a window's time quadratic.
        if mask_ptr is not None:
            first, end, holes = unmasked_span(mask_ptr + low, tl.maximum(high - low, 0), C.scan)
            low, high = low + first, low + end
    return low, high, holes


@triton.jit
def _attend(q, k_ptr, v_ptr, band_ptr, mask_ptr, slope_ptr, span, m0, scale, C: tl.constexpr):
    """The weighted sums of values and the sums of weights, by the shortcuts."""
    M: tl.constexpr = C.block_m
    N: tl.constexpr = C.block_n
    low, high, holes = span
    acc, total, peak = empty_sums(q.shape[0], C.block_dv)
    factor = C.softcap if C.softcap > 0 else scale
    left, right = 0.0, 0.0
    if band_ptr is not None:
        left, right = tl.load(band_ptr - C.reach) * LOG2_E, tl.load(band_ptr + C.reach) * LOG2_E
    if slope_ptr is not None:
        slope = tl.load(slope_ptr).to(tl.float32) * LOG2_E
    if C.from_diagonal:
        # The keys from `middle` on go first, and then those before it.
        middle = tl.maximum(tl.where(m0 < high, m0, high - N), low)
        ahead = tl.cdiv(tl.maximum(high - middle, 0), N)
        steps = ahead + tl.cdiv(middle - low, N)
    else:
        steps = tl.cdiv(high - low, N)
    # The loop runs at least once, as ptxas serialises the matmuls of one that may be skipped.
    for step in range(tl.maximum(steps, 1)):
        n0, end = low + step * N, high
        if C.from_diagonal:
            n0 = tl.where(step < ahead, middle + step * N, low + (step - ahead) * N)
            end = tl.where(step < ahead, high, middle)
        inside = tl.arange(0, N) < end - n0
        k = load_rows(k_ptr, n0, C.k_stride, inside, C.d, C.block_d)
        v = load_rows(v_ptr, n0, C.v_stride, inside, C.dv, C.block_dv)
        # The base-2 logits are scores * gain + shift.
        scores = _products(q, k, scale, C)
        gain, shift = factor * LOG2_E, tl.where(n0 < m0, left, right)
        if band_ptr is not None:  # noqa: SIM102 (decided when compiling)
            if (n0 - m0 > 1 - C.reach - N) & (n0 - m0 < C.reach + M - 1):
                scores = scores * factor + _bias(band_ptr, n0 - m0, C.reach, M, N)
                gain, shift = LOG2_E, 0.0
        if slope_ptr is not None:
            scores, gain = scores * gain - slope * _distances(n0 - m0, M, N), 1.0
        scores = _hide(scores, m0, n0, end, mask_ptr, holes, C)
        if q.dtype == tl.float16:
            new_peak = tl.maximum(peak, tl.max(scores, 1) * gain + shift)
            fade = tl.exp2(peak - new_peak)
            acc, total, peak = acc * fade[:, None], total * fade, new_peak
        elif step == 0:
            peak = tl.maximum(peak, tl.max(scores, 1) * gain + shift)
        weights = tl.exp2(scores * gain + (shift - peak)[:, None])
        total += tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc, input_precision=C.precision)
    return acc, total


@triton.jit
def _attend_carefully(
    q, k_ptr, v_ptr, band_ptr, mask_ptr, slope_ptr, span, m0, scale, C: tl.constexpr
):
    """The same sums by the plain online softmax, with no shortcuts."""
    M: tl.constexpr = C.block_m
    N: tl.constexpr = C.block_n
    low, high, holes = span
    acc, total, peak = empty_sums(q.shape[0], C.block_dv)
    for n0 in tl.range(low, high, N, num_stages=1):
        kept = tl.arange(0, N) < high - n0
        if mask_ptr is not None:
            kept = tl.load(mask_ptr + n0 + tl.arange(0, N), mask=kept, other=0) != 0
        k = load_rows(k_ptr, n0, C.k_stride, kept, C.d, C.block_d)
        scores = _products(q, k, scale, C) * (C.softcap if C.softcap > 0 else scale)
        if band_ptr is not None:
            scores += _bias(band_ptr, n0 - m0, C.reach, M, N)
        if slope_ptr is not None:
            scores -= tl.load(slope_ptr).to(tl.float32) * _distances(n0 - m0, M, N)
        scores = _hide(scores, m0, n0, high, mask_ptr, holes, C)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2((scores - new_peak[:, None]) * LOG2_E)
        fade = tl.exp2((peak - new_peak) * LOG2_E)
        total, peak = total * fade + tl.sum(weights, 1), new_peak
        v = load_rows(v_ptr, n0, C.v_stride, kept, C.dv, C.block_dv)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision=C.precision)
    return acc, total


@triton.jit(
    do_not_specialize=["sequences", "rows", "head_start", "key_rows"],
    do_not_specialize_on_alignment=[
        "offsets_ptr",
        "faults_ptr",
        "mask_ptr",
        "slope_ptr",
        "key_offsets_ptr",
    ],
)
def attention_kernel(
    out_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    offsets_ptr,
    faults_ptr,
    mask_ptr,
    band_ptr,
    slope_ptr,
    key_offsets_ptr,
    q_row_stride,
    q_head_stride,
    k_head_stride,
    v_head_stride,
    sequences,
    rows,
    scale,
    head_start,
    key_rows,
    C: tl.constexpr,
):
    if C.overlap:
        if head_start > 0:
            gdc_launch_dependents()
        if head_start < 2:
            gdc_wait()
    # Heads vary fastest, so a long sequence is spread over the GPU at once (5% on skewed lengths).
    ACROSS: tl.constexpr = C.heads // C.tile_heads
    program = tl.num_programs(0) - 1 - tl.program_id(0) if C.backwards else tl.program_id(0)
    tile, head = program // ACROSS, (program % ACROSS).to(tl.int64) * C.tile_heads
    owner, start, length, first, spare = find_tile(
        tile, offsets_ptr, faults_ptr, sequences, rows, C.block_m
    )
    if first >= length:
        # If every program left at once, the next kernel could pass the one before this.
        if C.overlap:
            gdc_wait()
        return
    start = start.to(tl.int64)
    key_start, key_length, m0 = start, length, first
    if key_offsets_ptr is not None:
        key_start, key_length = find_sequence(
            owner, key_offsets_ptr, faults_ptr + 1, sequences, key_rows
        )
        m0 = first + (key_length - length)
    key_head = head if C.group == 1 else (head.to(tl.int32) // C.group).to(tl.int64)
    k_ptr += key_start * C.k_stride + key_head * k_head_stride
    v_ptr += key_start * C.v_stride + key_head * v_head_stride
    if band_ptr is not None:
        band_ptr += (2 * head + 1) * C.centre
    if slope_ptr is not None:
        slope_ptr += head
    key_length = tl.where(spare, 0, key_length)
    if mask_ptr is not None:
        mask_ptr += key_start
    span = _span(mask_ptr, key_length, m0, C)

    if C.overlap:
        gdc_wait()
    inside = _queries(C) < length - first
    q_ptr, place = q_ptr + head * q_head_stride, start + first
    wanted = inside[:, None] & (tl.arange(0, C.block_d)[None, :] < C.d)
    pointers = _query_pointers(q_ptr, place, q_row_stride, q_head_stride, C.block_d, C)
    q = tl.load(pointers, mask=wanted, other=0.0)
    acc, total = _attend(q, k_ptr, v_ptr, band_ptr, mask_ptr, slope_ptr, span, m0, scale, C)
    sound = tl.sum(acc, 1) * 0 + total < 1e30
    if tl.min(sound.to(tl.int32)) == 0:
        acc, total = _attend_carefully(
            q, k_ptr, v_ptr, band_ptr, mask_ptr, slope_ptr, span, m0, scale, C
        )

    out = acc * (1 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(
        _query_pointers(out_ptr + head * C.dv, place, C.heads * C.dv, C.dv, C.block_dv, C),
        out.to(out_ptr.dtype.element_ty),
        mask=inside[:, None] & (tl.arange(0, C.block_dv)[None, :] < C.dv),
    )


# What the kernel is compiled for: a `Variant`, and how it is computed.
Constants = namedtuple(
    "Constants",
    (
        *Variant._fields,
        *("block_d", "block_dv", "block_m", "block_n", "tile_heads", "scan"),
        *("from_diagonal", "backwards", "overlap"),
    ),
)


@cache
def _configure(
    device: torch.device, dtype: torch.dtype, fields: tuple[Any, ...]
) -> tuple[Constants, dict[str, Any]]:
    """The constants and Triton's options for a `Variant`'s fields, on the current `device`."""
    variant, architecture = Variant(*fields), triton_architecture()
    tuning = choose_tuning(dtype, variant, architecture)
    left, right = variant.left, variant.right
    widest = left + right + tuning.block_m if min(left, right) >= 0 else MASK_SCAN.value
    constants = Constants(
        *variant,
        block_d=padded(variant.d),
        block_dv=padded(variant.dv),
        block_m=tuning.block_m,
        block_n=tuning.block_n,
        tile_heads=tuning.heads,
        scan=min(MASK_SCAN.value, padded(widest)),
        # A narrower window's first tile is at the diagonal as it is.
        from_diagonal=variant.alibi or left >= tuning.block_n,
        # A causal sequence's last tiles take longest, so they should not be the last to start.
        backwards=left < 0 <= right and not variant.is_plain,
        overlap=architecture == 90 and not _INTERPRETED,
    )
    options = {"num_warps": tuning.warps, "num_stages": tuning.stages, "maxnreg": tuning.registers}
    return constants, options | {"launch_pdl": constants.overlap}


def launch_attention(
    out: torch.Tensor,
    call: AttentionCall,
    faults: torch.Tensor,
    band: Band | None,
    band_values: torch.Tensor | None,
    settled: bool = False,
) -> None:
    """`settled` says that no kernel in flight writes the offsets or the mask."""
    (q, q_strides), (k, k_strides), (v, v_strides) = map(rows_of_heads, call[:3])
    vectors = [call.offsets, call.key_mask, call.alibi_slopes, call.key_offsets]
    for index, vector in enumerate(vectors):
        if vector is not None and not vector.is_contiguous():
            vectors[index], settled = vector.contiguous(), False
    offsets, key_mask, slopes, key_offsets = vectors
    (rows, heads, d), (key_rows, key_heads, dv) = q.shape, v.shape
    sizes = (heads, heads // key_heads, d, dv, k_strides[0], v_strides[0])
    terms = (*(band or (0, 0)), slopes is not None, float(call.softcap), key_offsets is not None)
    fields = (*sizes, *call.window, *terms, dot_precision(q.dtype, "tf32x3"))
    constants, options = _configure(q.device, q.dtype, fields)
    launch_offsets_check(faults, offsets, rows)
    if key_offsets is not None:
        launch_offsets_check(faults[1:], key_offsets, key_rows)
    programs = tile_count(rows, offsets, constants.block_m) * (heads // constants.tile_heads)
    sequences = offsets.shape[0] - 1
    # 1 lets the next kernel start early. 2 also finds the tile while the last kernel still runs.
    head_start = (programs <= _FEW_PROGRAMS) * (1 + (settled and sequences < WINDOW.value))
    strides = (*q_strides, k_strides[1], v_strides[1])
    launch_kernel(
        attention_kernel,
        (programs, 1, 1),
        (out, q, k, v, offsets, faults, key_mask, band_values, slopes, key_offsets),
        (*strides, sequences, rows, float(call.scale), head_start, key_rows),
        (constants,),
        **options,
    )
