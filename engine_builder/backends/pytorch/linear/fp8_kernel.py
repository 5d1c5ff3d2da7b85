"""Gives each row of FP8 codes one scale, where a matmul's tiles gave it several."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportOperatorIssue=false

import triton
import triton.language as tl

BLOCK_ROWS = tl.constexpr(8)
_TILES_A_STEP = tl.constexpr(4)


@triton.jit(do_not_specialize=["rows"])
def unify_scales_kernel(
    codes_ptr,
    scales_ptr,
    tile_scales_ptr,
    rows,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
):
    """`tile_scales` is [tiles, rows]. Only tiles with less than their row's scale are touched."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    tile = tl.arange(0, BLOCK_TILES)[None, :]
    known = (row < rows) & (tile * TILE < WIDTH)
    own = tl.load(tile_scales_ptr + tile * rows + row, known, 2.0**-126)
    largest = tl.max(own, 1, keep_dims=True)
    tl.store(scales_ptr + row, largest, row < rows)
    if tl.max((known & (own != largest)).to(tl.int32)) > 0:
        line, wanted = row[:, :, None], largest[:, :, None]
        for first in range(0, tl.cdiv(WIDTH, TILE), _TILES_A_STEP):
            part = first + tl.arange(0, _TILES_A_STEP)[None, :, None]
            inside = (line < rows) & (part * TILE < WIDTH)
            share = tl.load(tile_scales_ptr + part * rows + line, inside, 0.0) * (1.0 / wanted)
            column = part * TILE + tl.arange(0, TILE)[None, None, :]
            place, stale = (
                codes_ptr + line * WIDTH + column,
                inside & (share != 1) & (column < WIDTH),
            )
            values = tl.load(place, stale).to(tl.float32) * share
            tl.store(place, values.to(tl.float8e4nv), stale)
