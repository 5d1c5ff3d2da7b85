"""Gives each row of FP8 codes one scale, where a matmul's tiles gave it several."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportOperatorIssue=false

import triton
import triton.language as tl

BLOCK_ROWS = tl.constexpr(8)
_BLOCK_COLUMNS = tl.constexpr(512)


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
    own = tl.load(tile_scales_ptr + tile * rows + row, known, 0.0)
    largest = tl.max(own, 1, keep_dims=True)
    tl.store(scales_ptr + row, largest, row < rows)
    if tl.max((known & (own != largest)).to(tl.int32)) > 0:
        for start in range(0, WIDTH, _BLOCK_COLUMNS):
            column = start + tl.arange(0, _BLOCK_COLUMNS)[None, :]
            inside = (row < rows) & (column < WIDTH)
            old = tl.load(tile_scales_ptr + column // TILE * rows + row, inside, 0.0)
            place, stale = codes_ptr + row * WIDTH + column, inside & (old != largest)
            values = tl.load(place, stale).to(tl.float32) * (old * (1.0 / largest))
            tl.store(place, values.to(tl.float8e4nv), stale)
