"""Attention over a jagged batch. One program takes one tile of queries of one head.

At small head sizes the softmax's arithmetic sets the speed, so the main loop does little of it:
- A tile of keys far from the diagonal has one bias value, which folds into the exponent's shift.
  Only near tiles read the band, and only a ragged end, the diagonal or holes apply a mask.
- bf16 and fp32 have the range to shift every tile by the first tile's maximum, which spares the
  running maximum and the rescaling (H200, 4 x 4096: 445 us against 510).
- Masked keys' values are multiplied by a weight of 0 rather than left out.

Where a shortcut fails, the sums overflow or turn NaN, and `_attend_carefully` starts again.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false
# pyright: reportAssignmentType=false, reportGeneralTypeIssues=false

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..compat import triton_architecture, triton_interprets
from ..jagged.tiles_kernel import WINDOW, find_tile, launch_offsets_check, tile_count
from ..launcher import dot_precision, launch_kernel
from .t5_buckets import Band

LOG2_E = tl.constexpr(1.4426950408889634)
# Up to this many programs leave the GPU room to start the next kernel beside them.
_FEW_PROGRAMS = 512
_INTERPRETED = tl.constexpr(triton_interprets())


@triton.jit
def _tile(base_ptr, first, row_stride, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to `ROWS` rows from `first`, padded to a width that `tl.dot` takes."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    return base_ptr + tl.cast(first, tl.int64) * row_stride + (rows * row_stride + columns)


@triton.jit
def _load(base_ptr, first, row_stride, wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    mask = wanted[:, None] & (tl.arange(0, WIDTH)[None, :] < SIZE)
    return tl.load(_tile(base_ptr, first, row_stride, wanted.shape[0], WIDTH), mask=mask, other=0.0)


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
def _unmasked_span(mask_ptr, length):
    """The first unmasked key, the end of the last, and whether masked keys lie between."""
    SCAN: tl.constexpr = 2048
    lanes = tl.arange(0, SCAN)
    masked = tl.load(mask_ptr + lanes, mask=lanes < length, other=1) == 0
    for base in range(SCAN, length, SCAN):
        masked |= tl.load(mask_ptr + base + lanes, mask=lanes < length - base, other=1) == 0
    first, end, holes = 0, length, False
    if tl.max(masked.to(tl.int32)) != 0:
        first, end, count = length, 0, 0
        for base in range(0, length, SCAN):
            index = base + lanes
            kept = tl.load(mask_ptr + index, mask=index < length, other=0) != 0
            first = tl.minimum(first, tl.min(tl.where(kept, index, length)))
            end = tl.maximum(end, tl.max(tl.where(kept, index + 1, 0)))
            count += tl.sum(kept.to(tl.int32))
        first, holes = tl.minimum(first, end), count < end - first
    return first, end, holes


@triton.jit
def _hide(scores, m0, n0, high, mask_ptr, holes, CAUSAL: tl.constexpr):
    """Scores of -inf for keys past `high`, in holes or in the future."""
    M: tl.constexpr = scores.shape[0]
    N: tl.constexpr = scores.shape[1]
    columns = tl.arange(0, N)
    # Splitting as in `_bias` keeps a thread's column numbers out of registers.
    constants, keys = columns & ~6, n0 + (columns & 6)
    if n0 + N > high:
        scores = tl.where((constants < high - keys)[None, :], scores, -float("inf"))
    if mask_ptr is not None:  # noqa: SIM102 (decided when compiling)
        if holes:
            pointers = mask_ptr + keys.to(tl.int64) + constants
            kept = tl.load(pointers, mask=constants < high - keys, other=0) != 0
            scores = tl.where(kept[None, :], scores, -float("inf"))
    if CAUSAL:  # noqa: SIM102 (decided when compiling)
        if n0 + N > m0 + 1:
            past = constants[None, :] <= (m0 + tl.arange(0, M))[:, None] - keys[None, :]
            scores = tl.where(past, scores, -float("inf"))
    return scores


@triton.jit
def _empty_sums(M: tl.constexpr, WIDTH: tl.constexpr):
    # The peak is finite, so that a row with no key yet gives weights of 0 and not NaN.
    peak = tl.full((M,), -3e38, tl.float32)
    return tl.zeros((M, WIDTH), tl.float32), tl.zeros((M,), tl.float32), peak


@triton.jit
def _attend(q, k_ptr, v_ptr, band_ptr, mask_ptr, span, m0, scale, C: tl.constexpr):
    """The weighted sums of values and the sums of weights, by the shortcuts."""
    M: tl.constexpr = C.block_m
    N: tl.constexpr = C.block_n
    low, high, holes = span
    acc, total, peak = _empty_sums(M, C.block_dv)
    left, right = 0.0, 0.0
    if band_ptr is not None:
        left, right = tl.load(band_ptr - C.reach) * LOG2_E, tl.load(band_ptr + C.reach) * LOG2_E
    # The loop runs at least once, as ptxas serialises the matmuls of one that may be skipped.
    for step in range(tl.maximum(tl.cdiv(high - low, N), 1)):
        n0 = low + step * N
        inside = tl.arange(0, N) < high - n0
        k = _load(k_ptr, n0, C.k_stride, inside, C.d, C.block_d)
        v = _load(v_ptr, n0, C.v_stride, inside, C.dv, C.block_dv)
        # The base-2 logits are scores * gain + shift.
        scores = tl.dot(q, k.T, input_precision=C.precision)
        gain, shift = scale * LOG2_E, tl.where(n0 < m0, left, right)
        if band_ptr is not None:  # noqa: SIM102 (decided when compiling)
            if (n0 - m0 > 1 - C.reach - N) & (n0 - m0 < C.reach + M - 1):
                scores = scores * scale + _bias(band_ptr, n0 - m0, C.reach, M, N)
                gain, shift = LOG2_E, 0.0
        scores = _hide(scores, m0, n0, high, mask_ptr, holes, C.causal)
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
def _attend_carefully(q, k_ptr, v_ptr, band_ptr, mask_ptr, span, m0, scale, C: tl.constexpr):
    """The same sums by the plain online softmax, with no shortcuts."""
    M: tl.constexpr = C.block_m
    N: tl.constexpr = C.block_n
    low, high, holes = span
    acc, total, peak = _empty_sums(M, C.block_dv)
    for n0 in tl.range(low, high, N, num_stages=1):
        kept = tl.arange(0, N) < high - n0
        if mask_ptr is not None:
            kept = tl.load(mask_ptr + n0 + tl.arange(0, N), mask=kept, other=0) != 0
        k = _load(k_ptr, n0, C.k_stride, kept, C.d, C.block_d)
        scores = tl.dot(q, k.T, input_precision=C.precision) * scale
        if band_ptr is not None:
            scores += _bias(band_ptr, n0 - m0, C.reach, M, N)
        scores = _hide(scores, m0, n0, high, mask_ptr, holes, C.causal)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2((scores - new_peak[:, None]) * LOG2_E)
        fade = tl.exp2((peak - new_peak) * LOG2_E)
        total, peak = total * fade + tl.sum(weights, 1), new_peak
        v = _load(v_ptr, n0, C.v_stride, kept, C.dv, C.block_dv)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision=C.precision)
    return acc, total


@triton.jit(
    do_not_specialize=["sequences", "rows", "head_start"],
    do_not_specialize_on_alignment=["offsets_ptr", "faults_ptr", "mask_ptr"],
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
    q_row_stride,
    q_head_stride,
    k_head_stride,
    v_head_stride,
    sequences,
    rows,
    scale,
    head_start,
    C: tl.constexpr,
):
    if C.overlap:
        if head_start > 0:
            gdc_launch_dependents()
        if head_start < 2:
            gdc_wait()
    # Heads vary fastest, so a long sequence is spread over the GPU at once (5% on skewed lengths).
    tile, head = tl.program_id(0) // C.heads, (tl.program_id(0) % C.heads).to(tl.int64)
    start, length, m0, spare = find_tile(tile, offsets_ptr, faults_ptr, sequences, rows, C.block_m)
    if m0 >= length:
        # If every program left at once, the next kernel could pass the one before this.
        if C.overlap:
            gdc_wait()
        return
    start = start.to(tl.int64)
    k_ptr += start * C.k_stride + head * k_head_stride
    v_ptr += start * C.v_stride + head * v_head_stride
    if band_ptr is not None:
        band_ptr += (2 * head + 1) * C.centre

    low, high, holes = 0, tl.where(spare, 0, length), False
    if mask_ptr is not None:
        mask_ptr += start
        low, high, holes = _unmasked_span(mask_ptr, high)
    if C.causal:
        high = tl.minimum(high, m0 + C.block_m)
    span = (low, high, holes)

    if C.overlap:
        gdc_wait()
    inside = tl.arange(0, C.block_m) < length - m0
    q = _load(q_ptr + head * q_head_stride, start + m0, q_row_stride, inside, C.d, C.block_d)
    acc, total = _attend(q, k_ptr, v_ptr, band_ptr, mask_ptr, span, m0, scale, C)
    sound = tl.sum(acc, 1) * 0 + total < 1e30
    if tl.min(sound.to(tl.int32)) == 0:
        acc, total = _attend_carefully(q, k_ptr, v_ptr, band_ptr, mask_ptr, span, m0, scale, C)

    out = acc * (1 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(
        _tile(out_ptr + head * C.dv, start + m0, C.heads * C.dv, C.block_m, C.block_dv),
        out.to(out_ptr.dtype.element_ty),
        mask=inside[:, None] & (tl.arange(0, C.block_dv)[None, :] < C.dv),
    )


class Constants(NamedTuple):
    """What the kernel is compiled for. No length is among them."""

    heads: int
    d: int
    dv: int
    block_d: int
    block_dv: int
    block_m: int
    block_n: int
    reach: int
    centre: int
    causal: bool
    precision: str
    overlap: bool
    # As constants, these row strides free enough registers to stop the spills (H200: 5 to 7%).
    k_stride: int
    v_stride: int


class Tuning(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    registers: int | None = None


def choose_tuning(dtype: torch.dtype, width: int, architecture: int) -> Tuning:
    """Tiles for a padded head size. All fit the 99 KiB of shared memory of the smallest GPUs."""
    if dtype == torch.float32:
        return Tuning(64, 32, 4, 1) if width <= 64 else Tuning(16, 16, 4, 1)
    if width <= 64:
        # Four programs share a multiprocessor. On an H200 this beat 128 x 64 tiles with 8 warps at
        # 32 x 512 (89 us against 93) and on skewed lengths (41 against 48), and tied at 8192.
        # Without Hopper's matmuls, which read shared memory, a cap of 128 registers spills.
        return Tuning(64, 64, 4, 3, 128) if architecture == 90 else Tuning(64, 64, 4, 2)
    return Tuning(64, 64, 4, 2) if width <= 128 else Tuning(32, 32, 4, 1)


@cache
def _configure(
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int, int, int, int],
    band: Band | None,
    causal: bool,
    precision: str,
) -> tuple[Constants, dict[str, Any]]:
    """The kernel's constants and Triton's options, for `device`, which is the current one."""
    heads, d, dv, k_stride, v_stride = sizes
    blocks = [max(16, triton.next_power_of_2(size)) for size in (d, dv)]
    architecture = triton_architecture()
    tuning = choose_tuning(dtype, max(blocks), architecture)
    overlap = architecture == 90 and not _INTERPRETED
    tiles = (*blocks, *tuning[:2])
    rule = (*(band or (0, 0)), causal, precision, overlap)
    constants = Constants(heads, d, dv, *tiles, *rule, k_stride, v_stride)
    options = {"num_warps": tuning.warps, "num_stages": tuning.stages, "maxnreg": tuning.registers}
    return constants, options | {"launch_pdl": overlap}


def _rows_of_heads(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """The tensor with a dense last axis, and the strides of its rows and heads."""
    strides = tensor.stride()
    # Offsets within a tile are 32-bit.
    if strides[2] != 1 or strides[0] >= 2**23:
        tensor = tensor.contiguous()
        strides = tensor.stride()
    return tensor, strides[:2]


def launch_attention(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    faults: torch.Tensor,
    key_mask: torch.Tensor | None,
    band: Band | None,
    band_values: torch.Tensor | None,
    scale: float,
    causal: bool,
    settled: bool = False,
) -> None:
    """`settled` says that no kernel in flight writes the offsets or the mask."""
    (q, q_strides), (k, k_strides), (v, v_strides) = map(_rows_of_heads, (q, k, v))
    settled = settled and offsets.is_contiguous() and (key_mask is None or key_mask.is_contiguous())
    offsets, key_mask = offsets.contiguous(), None if key_mask is None else key_mask.contiguous()
    rows, heads, d = q.shape
    precision = dot_precision(q.dtype, "tf32x3")
    sizes = (heads, d, v.shape[2], k_strides[0], v_strides[0])
    constants, options = _configure(q.device, q.dtype, sizes, band, causal, precision)
    launch_offsets_check(faults, offsets, rows)
    programs, sequences = tile_count(rows, offsets, constants.block_m) * heads, offsets.shape[0] - 1
    # 1 lets the next kernel start early. 2 also finds the tile while the last kernel still runs.
    head_start = (programs <= _FEW_PROGRAMS) * (1 + (settled and sequences < WINDOW.value))
    launch_kernel(
        attention_kernel,
        (programs, 1, 1),
        (out, q, k, v, offsets, faults, key_mask, band_values),
        (*q_strides, k_strides[1], v_strides[1], sequences, rows, float(scale), head_start),
        (constants,),
        **options,
    )
