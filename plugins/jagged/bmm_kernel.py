"""Each sequence's rows times its own matrix. Programs take turns over the listed tiles."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ..launcher import FP_FUSION, cdiv, dot_precision
from .blocks_kernel import (
    INTERPRETED,
    block_size,
    block_view,
    can_use_tma,
    load_block,
    one_group,
    store_block,
    with_dense_rows,
)
from .tiles_kernel import launch_tile_table, listed_tiles, read_tile, tile_entry


@triton.jit
def _prefetch(pointers):
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "prefetch.global.L1 [$1];", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit(do_not_specialize=["sequences"])
def bmm_kernel(out, jagged, dense, bias_ptr, table_ptr, sequences, C: tl.constexpr):
    if C.tma and not INTERPRETED:
        gdc_wait()
    M: tl.constexpr = C.block_m
    N: tl.constexpr = C.block_n
    K: tl.constexpr = C.block_k
    ACROSS: tl.constexpr = (C.n + N - 1) // N
    count = listed_tiles(table_ptr) * ACROSS
    for work in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=C.pipelined):
        owner, start, length, m0, _ = read_tile(table_ptr, work // ACROSS)
        following = tl.minimum(work + tl.num_programs(0), count - 1) // ACROSS
        _prefetch(tile_entry(table_ptr, following) + tl.arange(0, 2) * 4)
        n0 = work % ACROSS * N
        real = owner < sequences
        if bias_ptr is not None:
            # If it were loaded here, the bias would hold 64 registers through the whole matmul.
            row_ptr = bias_ptr + tl.where(real, owner, 0).to(tl.int64) * C.n
            _prefetch(row_ptr + tl.minimum(n0 + tl.arange(0, N), C.n - 1))
        rows, inner = tl.where(real, length, 0), tl.where(real, C.n if C.transposed else C.k, 0)
        acc = tl.zeros((M, N), tl.float32)
        for k0 in range(0, C.k, K):
            left = load_block(jagged, 0, start, rows, m0, k0, M, K, C.k, C.tma)
            if C.transposed:
                right = load_block(dense, owner, 0, inner, n0, k0, N, K, C.k, C.tma).T
            else:
                right = load_block(dense, owner, 0, inner, k0, n0, K, N, C.n, C.tma)
            acc = tl.dot(left, right, acc, input_precision=C.precision)
        if bias_ptr is not None:
            columns = n0 + tl.arange(0, N)
            bias = tl.load(row_ptr + columns, mask=real & (columns < C.n), other=0.0)
            acc += bias.to(tl.float32)[None, :]
        if C.pipelined:
            a, b = acc.reshape(M, 2, N // 2).permute(0, 2, 1).split()
            store_block(out, 0, start, length, m0, n0, a, M, N // 2, C.n, C.tma)
            store_block(out, 0, start, length, m0, n0 + N // 2, b, M, N // 2, C.n, C.tma)
        else:
            store_block(out, 0, start, length, m0, n0, acc, M, N, C.n, C.tma)


class Constants(NamedTuple):
    """What the kernel is compiled for. No length is among them."""

    k: int
    n: int
    block_m: int
    block_n: int
    block_k: int
    transposed: bool
    tma: bool
    precision: str
    pipelined: bool


class Tuning(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    residents: int
    # Loads run ahead into the next tile, and a tile is stored in halves to leave them room.
    pipelined: bool = False


# Two programs share a multiprocessor, so that one multiplies while the other stores. On an H200 at
# K = N = 256 that took 100 us, and one program with 128 x 256 tiles took 104.
TMA_TILE, TMA_WARPS, TMA_STAGES, TMA_RESIDENTS = (128, 128, 64), 4, 3, 2


def choose_tuning(dtype: torch.dtype, k: int, n: int, tma: bool) -> Tuning:
    """Without TMA the tiles fit the 99 KiB of shared memory of the smallest GPUs."""
    if dtype == torch.float32:
        return Tuning(64, block_size(n, 64), block_size(k, 32), 4, 2, 8)
    if tma and n > 64:
        rows, columns, depth = TMA_TILE
        return Tuning(
            rows, columns, block_size(k, depth), TMA_WARPS, TMA_STAGES, TMA_RESIDENTS, True
        )
    return Tuning(128, block_size(n, 128), block_size(k, 32), 4, 3, 4)


@cache
def _multiprocessors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 2


def launch_bmm(
    out: torch.Tensor,
    table: torch.Tensor,
    offsets: torch.Tensor,
    jagged: torch.Tensor,
    dense: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    rows, (sequences, k, n) = jagged.shape[0], dense.shape
    transposed = dense.stride(1) == 1 and dense.stride(2) != 1
    out, jagged = one_group(out), one_group(jagged)
    dense = with_dense_rows(dense.mT if transposed else dense, 1)
    tma = can_use_tma(out, jagged, dense)
    overlap = tma and not INTERPRETED.value
    tuning = choose_tuning(out.dtype, k, n, tma)
    block_m, block_n, block_k = tuning[:3]
    precision = dot_precision(out.dtype, "ieee")
    work = launch_tile_table(table, offsets, rows, block_m, overlap) * cdiv(n, block_n)
    bmm_kernel[(min(work, tuning.residents * _multiprocessors(out.device)),)](
        block_view(out, block_m, block_n // (1 + tuning.pipelined), tma),
        block_view(jagged, block_m, block_k, tma),
        block_view(dense, *((block_n, block_k) if transposed else (block_k, block_n)), tma),
        None if bias is None else bias.contiguous(),
        table,
        sequences,
        Constants(k, n, *tuning[:3], transposed, tma, precision, tuning.pipelined),
        num_warps=tuning.warps,
        num_stages=tuning.stages,
        launch_pdl=overlap,
        **FP_FUSION,
    )
