"""The matmul of a few rows with a packed weight, which is bound by reading the weight.

It reads 9/16 of the dense bytes and expands them in registers for the dense tensor cores. K is
split between programs, and a second kernel adds their parts in a fixed order.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportInvalidTypeForm=false, reportGeneralTypeIssues=false

import torch
import triton
import triton.language as tl
from torch.nn import functional

from ..compat import triton_interprets
from ..launcher import cdiv, launch_kernel
from .portable_kernel import aligned, expanded

# A warp has 16 of the weight's rows.
BLOCK_N, STAGES = 64, 3
# Each pair is a block of K, and about how many programs K is split for. The first reads whole
# sectors of the metadata, which took 16 x 8192 x 8192 from 41 us to 36 on an H200. For a block of
# more than 16 rows it would need over 99 KiB of shared memory.
FEW_ROWS, MORE_ROWS = (256, 256), (128, 512)
_SUM_BLOCK = 256
# Byte permutes expand a group in half the instructions of shifts. The interpreter has none.
PERMUTE = not triton_interprets()
# Each cell gets a byte of `pick`: 0x10 takes the first value, 0x32 the second and 0x44 zero.
_EXPAND = tl.constexpr("""{
    .reg .b32 first, second, pick, low, high;
    shl.b32 first, $5, 3;
    shf.l.wrap.b32 first, 0, 0x54, first;
    shl.b32 second, $5, 1;
    and.b32 second, second, 24;
    shl.b32 second, 0x76, second;
    xor.b32 pick, first, second;
    xor.b32 pick, pick, 0x44444444;
    prmt.b32 low, $4, 0, pick;
    shr.u32 pick, pick, 16;
    prmt.b32 high, $4, 0, pick;
    mov.b32 {$0, $1}, low;
    mov.b32 {$2, $3}, high;
}""")


@triton.jit
def _cells(pairs, words, PERMUTE: tl.constexpr):
    """The bits of each group's four cells, as [..., 2, 2]."""
    if PERMUTE:
        nibbles = tl.expand_dims(words, -1) >> 4 * tl.arange(0, 8)
        a, b, c, d = tl.inline_asm_elementwise(
            _EXPAND,
            "=h,=h,=h,=h,r,r",
            [pairs, nibbles],
            (tl.uint16, tl.uint16, tl.uint16, tl.uint16),
            is_pure=True,
            pack=1,
        )
        cells = tl.join(tl.join(a, c), tl.join(b, d))
    else:
        groups = expanded(pairs, words)
        halves = tl.join(groups.to(tl.uint32), (groups >> 32).to(tl.uint32))
        cells = tl.join(halves.to(tl.uint16), (halves >> 16).to(tl.uint16))
    return cells


@triton.jit
def _as_operand(cells, dtype: tl.constexpr):
    """[rows, 64] with rows and columns in the order in which threads already hold them.

    That is the tensor cores' order too, so the weight needs no trip through shared memory.
    """
    ROWS: tl.constexpr = cells.shape[0]
    cells = tl.permute(tl.reshape(cells, (2, ROWS // 16, 8, 4, 8, 2)), (1, 0, 2, 4, 3, 5))
    return tl.reshape(cells, (ROWS, 64)).to(dtype, bitcast=True)


@triton.jit
def _words_of_step(words, STEP: tl.constexpr):
    """[rows, 2] from [rows, 2, steps]."""
    STEPS: tl.constexpr = words.shape[2]
    if STEPS == 2:
        return tl.split(words)[STEP]
    else:
        halves = tl.split(tl.reshape(words, (words.shape[0], 2, STEPS // 2, 2)))
        return _words_of_step(halves[STEP % 2], STEP // 2)


@triton.jit(do_not_specialize=["rows", "columns", "share"])
def sparse_matmul_kernel(
    partials_ptr, x_ptr, values_ptr, meta_ptr, rows, columns, stretches, share,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PERMUTE: tl.constexpr,
):  # fmt: skip
    """K is counted in stretches of 32, and each part has `share` blocks of them."""
    BLOCK: tl.constexpr = BLOCK_K // 32
    first, part, n = tl.program_id(0) * BLOCK_N, tl.program_id(1), tl.arange(0, BLOCK_N)
    m, k = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, 64)
    # This is the weight's column at each place of `_as_operand`. Its row is found below.
    k = tl.max_contiguous(tl.multiple_of(k // 2 % 4 * 16 + k // 8 * 2 + k % 2, 2), 2)
    starts = tl.minimum(first + n, columns - 1).to(tl.int64)[:, None] * stretches
    word, pair = tl.arange(0, BLOCK)[None, :], tl.arange(0, 16)[None, :]
    x_ptr += tl.minimum(m, rows - 1).to(tl.int64)[:, None] * stretches * 32 + k[None, :]
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for block in range(part * share, tl.minimum((part + 1) * share, tl.cdiv(stretches, BLOCK))):
        at = block * BLOCK
        words = tl.load(meta_ptr + starts + word + at, word + at < stretches, 0)
        words = tl.permute(tl.reshape(words, (BLOCK_N, BLOCK // 2, 2)), (0, 2, 1))
        for step in tl.static_range(BLOCK // 2):
            at = block * BLOCK + 2 * step
            pairs = tl.load(values_ptr + 8 * starts + pair + 8 * at, pair < 8 * (stretches - at), 0)
            x = tl.load(x_ptr + 32 * at, tl.arange(0, 64)[None, :] // 4 % 2 < stretches - at, 0.0)
            cells = _cells(tl.reshape(pairs, (BLOCK_N, 2, 8)), _words_of_step(words, step), PERMUTE)
            total = tl.dot(_as_operand(cells, x.dtype), x.T, total)
    n = first + n // 8 % 2 * (BLOCK_N // 2) + n // 16 * 8 + n % 8
    places = (part * rows + m).to(tl.int64)[None, :] * columns + n[:, None]
    tl.store(partials_ptr + places, total, (m < rows)[None, :] & (n < columns)[:, None])


@triton.jit(do_not_specialize=["count", "columns", "parts"])
def sum_kernel(
    out_ptr, partials_ptr, bias_ptr, count: tl.int64, columns, parts,
    MOST_PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(MOST_PARTS):
        total += tl.load(partials_ptr + part * count + index, (index < count) & (part < parts), 0.0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + index % columns, index < count).to(tl.float32)
    tl.store(out_ptr + index, total, index < count)


def launch_matmul(
    out: torch.Tensor,
    x: torch.Tensor,
    values: torch.Tensor,
    meta: torch.Tensor,
    bias: torch.Tensor | None,
    partials: torch.Tensor,
    block_m: int = 16,
) -> None:
    """`partials` is fp32 [most parts, rows, N]. With no rows it only compiles."""
    (rows, depth), (columns, stretches) = x.shape, meta.shape
    if depth % 32:
        x = functional.pad(x, (0, -depth % 32))
    block_k, programs = FEW_ROWS if block_m == 16 else MORE_ROWS
    tiles, blocks = cdiv(columns, BLOCK_N), cdiv(32 * stretches, block_k)
    wanted = min(max(programs // max(tiles, 1), 1), len(partials))
    share = max(cdiv(blocks, wanted), 1)
    parts = cdiv(blocks, share)
    launch_kernel(
        sparse_matmul_kernel,
        (tiles, parts, cdiv(rows, block_m)),
        (partials, aligned(x, x.dtype), aligned(values, torch.int32), aligned(meta, torch.int32)),
        (rows, columns, stretches, share),
        (block_m, BLOCK_N, block_k, PERMUTE),
        num_warps=BLOCK_N // 16,
        num_stages=STAGES,
    )
    launch_kernel(
        sum_kernel,
        (cdiv(out.numel(), _SUM_BLOCK), 1, 1),
        (out, partials, None if bias is None else bias.contiguous()),
        (out.numel(), columns, parts),
        (len(partials), _SUM_BLOCK),
        num_warps=8,
    )
