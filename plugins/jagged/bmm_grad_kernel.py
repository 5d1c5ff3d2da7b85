"""For each sequence, jagged^T grad and the sum of grad's rows: the gradients of dense and bias.

A program sums one block of one sequence's result. So that a long sequence does not hold up the
rest, a first pass sums every aligned chunk of rows that lies within one sequence. There are no
atomics, so the result is the same on every run.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false, reportGeneralTypeIssues=false

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launcher import FP_FUSION, cdiv, dot_precision
from .blocks_kernel import block_size, block_view, can_use_tma, load_block, one_group, store_block
from .tiles_kernel import offsets_are_valid


@triton.jit
def _place(program, C: tl.constexpr):
    """The program's sequence or chunk, and its block's corner. A `k0` past K means the bias."""
    DOWN: tl.constexpr = (C.k + C.block_k - 1) // C.block_k + C.with_bias
    ACROSS: tl.constexpr = (C.n + C.block_n - 1) // C.block_n
    k0, n0 = program // ACROSS % DOWN * C.block_k, program % ACROSS * C.block_n
    return program // (DOWN * ACROSS), k0, n0


@triton.jit
def _step_rows(step, head, tail, R: tl.constexpr):
    """Walks two runs of rows, each a (start, length), as one."""
    head_steps = tl.cdiv(head[1], R)
    early = step < head_steps
    first = tl.where(early, step, step - head_steps) * R
    return tl.where(early, head[0], tail[0]), tl.where(early, head[1], tail[1]), first


@triton.jit
def _products(jagged, grad, head, tail, k0, n0, C: tl.constexpr):
    R: tl.constexpr = C.block_rows
    K: tl.constexpr = C.block_k
    N: tl.constexpr = C.block_n
    acc = tl.zeros((K, N), tl.float32)
    for step in range(tl.maximum(tl.cdiv(head[1], R) + tl.cdiv(tail[1], R), 1)):
        start, length, first = _step_rows(step, head, tail, R)
        left = load_block(jagged, 0, start, length, first, k0, R, K, C.k, C.tma)
        right = load_block(grad, 0, start, length, first, n0, R, N, C.n, C.tma)
        acc = tl.dot(left.T, right, acc, input_precision=C.precision)
    return acc


@triton.jit
def _row_sums(grad, head, tail, n0, C: tl.constexpr):
    R: tl.constexpr = C.block_rows
    N: tl.constexpr = C.block_n
    acc = tl.zeros((R, N), tl.float32)
    for step in tl.range(tl.cdiv(head[1], R) + tl.cdiv(tail[1], R), num_stages=3):
        start, length, first = _step_rows(step, head, tail, R)
        acc += load_block(grad, 0, start, length, first, n0, R, N, C.n, C.tma).to(tl.float32)
    return tl.sum(acc, 0)


@triton.jit
def _chunk_sums(sums_ptr, chunk, C: tl.constexpr):
    """A chunk's sums are `[K + 1, N]`, the bias's last."""
    return sums_ptr + chunk.to(tl.int64) * (C.k + 1) * C.n


@triton.jit(do_not_specialize=["sequences", "rows"], do_not_specialize_on_alignment=["offsets_ptr"])
def chunk_sums_kernel(
    sums_ptr, valid_ptr, jagged, grad, offsets_ptr, sequences, rows, C: tl.constexpr
):
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(valid_ptr, offsets_are_valid(offsets_ptr, sequences, rows).to(tl.int32))
        return
    chunk, k0, n0 = _place(tl.program_id(0), C)
    start = chunk * C.chunk
    low, high = 0, sequences
    while low < high:
        middle = (low + high) // 2
        later = tl.load(offsets_ptr + middle) > start
        low, high = tl.where(later, low, middle + 1), tl.where(later, middle, high)
    if tl.load(offsets_ptr + low) < start + C.chunk:
        return
    head, tail = (start, tl.full((), C.chunk, tl.int32)), (start, tl.full((), 0, tl.int32))
    sums_ptr = _chunk_sums(sums_ptr, chunk, C)
    if k0 < C.k:
        acc = _products(jagged, grad, head, tail, k0, n0, C)
        view = (sums_ptr, 0, C.n)
        store_block(view, 0, 0, C.k, k0, n0, acc, C.block_k, C.block_n, C.n, False)
    else:
        columns = n0 + tl.arange(0, C.block_n)
        total = _row_sums(grad, head, tail, n0, C)
        tl.store(sums_ptr + C.k * C.n + columns, total, mask=columns < C.n)


@triton.jit(do_not_specialize_on_alignment=["offsets_ptr"])
def sequence_sums_kernel(
    dense_grad, bias_grad_ptr, sums_ptr, valid_ptr, jagged, grad, offsets_ptr, C: tl.constexpr
):
    owner, k0, n0 = _place(tl.program_id(0), C)
    valid = tl.load(valid_ptr) != 0
    start = tl.where(valid, tl.load(offsets_ptr + owner), 0).to(tl.int32)
    end = tl.where(valid, tl.load(offsets_ptr + owner + 1), 0).to(tl.int32)
    first_chunk, end_chunk = tl.cdiv(start, C.chunk), end // C.chunk
    chunked = first_chunk < end_chunk
    head = (start, tl.where(chunked, first_chunk * C.chunk, end) - start)
    tail = (end_chunk * C.chunk, tl.where(chunked, end % C.chunk, 0))
    if k0 < C.k:
        acc = _products(jagged, grad, head, tail, k0, n0, C)
        for chunk in range(first_chunk, end_chunk):
            view = (_chunk_sums(sums_ptr, tl.cast(chunk, tl.int64), C), 0, C.n)
            acc += load_block(view, 0, 0, C.k, k0, n0, C.block_k, C.block_n, C.n, False)
        store_block(dense_grad, owner, 0, C.k, k0, n0, acc, C.block_k, C.block_n, C.n, C.tma)
    else:
        columns = n0 + tl.arange(0, C.block_n)
        total = _row_sums(grad, head, tail, n0, C)
        for chunk in range(first_chunk, end_chunk):
            row_ptr = _chunk_sums(sums_ptr, tl.cast(chunk, tl.int64), C) + C.k * C.n
            total += tl.load(row_ptr + columns, mask=columns < C.n, other=0.0)
        tl.store(bias_grad_ptr + owner.to(tl.int64) * C.n + columns, total, mask=columns < C.n)


class Constants(NamedTuple):
    """What the kernels are compiled for. No length is among them."""

    k: int
    n: int
    block_k: int
    block_n: int
    block_rows: int
    chunk: int
    with_bias: int
    tma: bool
    precision: str


class Tuning(NamedTuple):
    block_k: int
    block_n: int
    block_rows: int
    warps: int
    stages: int


def choose_tuning(dtype: torch.dtype, k: int, n: int, tma: bool) -> Tuning:
    """Without TMA the tiles fit the 99 KiB of shared memory of the smallest GPUs."""
    if dtype == torch.float32:
        return Tuning(block_size(k, 64), block_size(n, 64), 32, 4, 2)
    block_k, block_n = block_size(k, 128), block_size(n, 128)
    if tma:
        # 4 warps spill a little, but two programs share a multiprocessor. On an H200 at
        # K = N = 256 that took 127 us, and 8 warps 177.
        return Tuning(block_k, block_n, 64, 4, 3)
    return Tuning(block_k, block_n, 32, 8 if block_k == block_n == 128 else 4, 3)


def launch_bmm_grad(
    dense_grad: torch.Tensor,
    bias_grad: torch.Tensor,
    sums: torch.Tensor,
    valid: torch.Tensor,
    offsets: torch.Tensor,
    jagged: torch.Tensor,
    grad: torch.Tensor,
    chunk: int,
) -> None:
    """An empty `bias_grad` is left out."""
    rows, (sequences, k, n) = jagged.shape[0], dense_grad.shape
    jagged, grad = one_group(jagged), one_group(grad)
    offsets = offsets.contiguous()
    tma = can_use_tma(dense_grad, jagged, grad)
    tuning = choose_tuning(grad.dtype, k, n, tma)
    block_k, block_n, block_rows = tuning[:3]
    with_bias, precision = int(bias_grad.numel() > 0), dot_precision(grad.dtype, "ieee")
    constants = Constants(k, n, *tuning[:3], chunk, with_bias, tma, precision)
    blocks = (cdiv(k, block_k) + with_bias) * cdiv(n, block_n)
    left = block_view(jagged, block_rows, block_k, tma)
    right = block_view(grad, block_rows, block_n, tma)
    options = {"num_warps": tuning.warps, "num_stages": tuning.stages}
    chunk_sums_kernel[(rows // chunk * blocks + 1,)](
        sums, valid, left, right, offsets, sequences, rows, constants, **options, **FP_FUSION
    )
    target = block_view(dense_grad, block_k, block_n, tma)
    sequence_sums_kernel[(sequences * blocks,)](
        target, bias_grad, sums, valid, left, right, offsets, constants, **options, **FP_FUSION
    )
