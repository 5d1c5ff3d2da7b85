"""HSTU attention for the last rows of each sequence, with the loop of `hstu_kernel`.

Few queries make few tiles. So for a small batch several programs divide a tile's keys, and a second
kernel adds their sums in a fixed order.
"""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false, reportGeneralTypeIssues=false
# pyright: reportInvalidTypeForm=false

import torch
import triton
import triton.language as tl

from ..jagged.blocks_kernel import load_block, store_block
from ..jagged.offsets_kernel import launch_starts, wait_for_table
from ..launcher import FP_FUSION, cdiv, launch_kernel
from .hstu_call import HstuCall
from .hstu_kernel import attend, history_of, prepare_launch

# An H100 or H200 runs three programs on each of its 132 multiprocessors.
_RESIDENT = 396
# A split has about this many keys or more, so that its fixed costs stay small.
_LEAST_KEYS = 128
_BLOCK = 512


@triton.jit(
    do_not_specialize=["delta", "splits", "window", "context"],
    do_not_specialize_on_alignment=["targets_ptr"],
)
def delta_hstu_kernel(
    out,
    q,
    k,
    v,
    partials_ptr,
    table_ptr,
    targets_ptr,
    delta,
    splits,
    window,
    context,
    alpha,
    scale,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    M: tl.constexpr = C.block_m
    DV: tl.constexpr = C.block_dv
    # The tiles that read the same keys are neighbours, and so share them through the L2 cache.
    tiles, program = tl.cdiv(delta, M), tl.program_id(0)
    first, split = program % tiles * M, program // tiles % splits
    head, owner = program // (tiles * splits) % C.heads, program // (tiles * splits * C.heads)
    valid, starts_ptr = wait_for_table(table_ptr, OVERLAP)
    start = tl.load(starts_ptr + owner, mask=valid, other=0).to(tl.int32)
    length = tl.load(starts_ptr + owner + 1, mask=valid, other=0).to(tl.int32) - start
    queries = load_block(q, head, owner * delta, delta, first, 0, M, C.block_d, C.d, C.tma)
    history = history_of(targets_ptr, owner, valid, length, context)
    # In a sequence of fewer than `delta` rows, the first queries have negative positions.
    origin = length - delta + first
    span = tl.maximum(origin, 0), tl.maximum(tl.minimum(origin + M, length), 1), origin
    rule = history, window, context
    sequence = head, start, length
    acc = attend(queries, k, v, sequence, span, rule, None, alpha, None, None, (split, splits), C)
    rows = tl.arange(0, M)[:, None]
    acc = tl.where(origin + rows >= 0, acc * scale, 0.0)
    if splits == 1:
        store_block(out, head, owner * delta, delta, first, 0, acc, M, DV, C.dv, C.tma)
    else:
        columns = tl.arange(0, DV)[None, :]
        slots = ((owner * delta + first + rows) * C.heads + head) * splits + split
        inside = (first + rows < delta) & (columns < C.dv)
        tl.store(partials_ptr + slots * C.dv + columns, acc, mask=inside)


@triton.jit(do_not_specialize=["rows", "splits"])
def add_splits_kernel(out_ptr, partials_ptr, rows, splits, DV: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < rows * DV
    partials_ptr += index // DV * (splits * DV) + index % DV
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, splits, 8):
        for i in tl.static_range(8):
            present = inside & (first + i < splits)
            total += tl.load(partials_ptr + (first + i) * DV, mask=present, other=0.0)
    tl.store(out_ptr + index, total, mask=inside)


def launch_delta_hstu(
    out: torch.Tensor, starts: torch.Tensor, partials: torch.Tensor, call: HstuCall
) -> None:
    views, constants, tuning, window, context = prepare_launch(out, call)
    sequences, key_rows = call.offsets.shape[0] - 1, call.k.shape[0]
    rows = out.shape[0] * out.shape[1]
    programs = sequences * constants.heads * cdiv(call.delta, tuning.block_m)
    limits = _RESIDENT // programs, key_rows // (sequences * _LEAST_KEYS), len(partials) // rows
    splits = max(1, min(limits))
    overlap = launch_starts(starts, sequences, [(call.offsets, None, key_rows)])
    delta_hstu_kernel[(programs * splits,)](
        *views,
        partials,
        starts,
        None if call.num_targets is None else call.num_targets.contiguous(),
        *(call.delta, splits, window, context, float(call.alpha), 1 / call.max_seq_len),
        constants,
        overlap,
        num_warps=tuning.warps,
        num_stages=tuning.stages,
        launch_pdl=overlap,
        maxnreg=tuning.registers,
        **FP_FUSION,
    )
    # An empty grid runs nothing, but spares a later, smaller batch the wait for a compile.
    grid = (cdiv(out.numel(), _BLOCK) if splits > 1 else 0, 1, 1)
    launch_kernel(add_splits_kernel, grid, (out, partials), (rows, splits), (constants.dv, _BLOCK))
