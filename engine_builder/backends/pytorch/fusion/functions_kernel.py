"""Device functions that generated kernels call. Values are fp32 tiles of [rows, columns]."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportOperatorIssue=false
# pyright: reportAssignmentType=false

import triton
import triton.language as tl


@triton.jit
def _beyond_row(x, fill, WIDTH: tl.constexpr):
    """`x` with `fill` in the columns that round its width up to a power of two."""
    if x.shape[1] == WIDTH:
        return x
    else:
        return tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, x, fill)


@triton.jit
def row_sum(x, WIDTH: tl.constexpr):
    return tl.sum(_beyond_row(x, 0.0, WIDTH), 1, keep_dims=True)


@triton.jit
def rms_norm(x, epsilon, WIDTH: tl.constexpr):
    return x * tl.rsqrt(row_sum(x * x, WIDTH) * (1.0 / WIDTH) + epsilon)


@triton.jit
def softmax(x, WIDTH: tl.constexpr):
    weights = tl.exp(x - tl.max(_beyond_row(x, -float("inf"), WIDTH), 1, keep_dims=True))
    return weights / row_sum(weights, WIDTH)


@triton.jit
def swap_blocks(x, BLOCK: tl.constexpr):
    """Column c gets the value of column c ^ BLOCK."""
    # The sum of a pair's bits, less one's own, is the other's. That takes one shuffle at most.
    shape: tl.constexpr = (x.shape[0], x.shape[1] // (2 * BLOCK), 2, BLOCK)
    bits = tl.reshape(x.to(tl.int32, bitcast=True), shape)
    swapped = tl.sum(bits, 2, keep_dims=True) - bits
    return tl.reshape(swapped, x.shape).to(tl.float32, bitcast=True)


@triton.jit
def pick_columns(x, picks):
    return tl.gather(x, tl.broadcast_to(picks.to(tl.int32), x.shape), 1)


@triton.jit
def round_to_even(x):
    # From 2^23 on, fp32 holds only whole numbers.
    shift = tl.where(x < 0, -8388608.0, 8388608.0)
    return tl.where(tl.abs(x) < 8388608.0, (x + shift) - shift, x)


@triton.jit
def tanh(x):
    # Near zero the closed form cancels, and the series is exact to fp32.
    square = x * x
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, x * series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def gelu_erf(x):
    # The normal distribution's tail as 2 to a fitted polynomial, within 2e-7 of the result.
    # `tl.erf` made a matmul with this epilogue slower than cuBLAS and a separate kernel.
    size = tl.minimum(tl.abs(x), 6.0)
    power = 0.00785398285 + size * (-0.00069922764 + size * 2.50421055e-05)
    power = -1.15112886 + size * (-0.459013941 + size * (-0.0530705417 + size * power))
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL) - size * tl.exp2(size * power - 0.999999548)


@triton.jit
def gelu_tanh(x):
    # (1 + tanh(u)) / 2 is sigmoid(2 u). The constants hold the 2 and the change to base 2.
    # A reciprocal root, squared, takes fewer instructions than Triton's division.
    root = tl.rsqrt(1 + tl.exp2(x * (-2.302208198144325 - 0.1029432395800235 * x * x)))
    return x * root * root


@triton.jit
def store_in_strips(out, m, n, tile):
    """Stores a tile that is wider than the blocks of the descriptor `out`."""
    if tile.shape[1] == out.block_shape[1]:
        out.store([m, n], tile)
    else:
        HALF: tl.constexpr = tile.shape[1] // 2
        left, right = tile.reshape(tile.shape[0], 2, HALF).permute(0, 2, 1).split()
        store_in_strips(out, m, n, left)
        store_in_strips(out, m, n + HALF, right)


@triton.jit
def prefetch(base_ptr, start, end, LINES: tl.constexpr):
    """Asks for 16-bit elements [start, end) to be brought to the L2 cache."""
    lines = base_ptr + tl.minimum(start + tl.arange(0, LINES) * 64, end - 1)
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def look_up(table_ptr, index, columns, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    index = index.to(tl.int64)
    index = tl.minimum(tl.maximum(tl.where(index < 0, index + ROWS, index), 0), ROWS - 1)
    return tl.load(table_ptr + index * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def fp8_scales(x, WIDTH: tl.constexpr):
    """For each row, the least power of two at which it fits FP8, and no less than 2^-100."""
    peak = tl.max(_beyond_row(tl.abs(x), 0.0, WIDTH), 1, keep_dims=True)
    bits = (peak * (1.0 / 448)).to(tl.int32, bitcast=True)
    return tl.maximum((bits + 0x7FFFFF) & 0x7F800000, 27 << 23).to(tl.float32, bitcast=True)


@triton.jit
def coarse_scales(scales):
    """Rounds powers of two up to one of ..., 2^-5, 2, 2^7, ..."""
    exponent = ((scales.to(tl.int32, bitcast=True) >> 23) + 3) // 6 * 6 + 2
    return (tl.minimum(exponent, 255) << 23).to(tl.float32, bitcast=True)


@triton.jit
def fp8_codes(x, scales):
    # The conversion saturates.
    return (x * (1.0 / scales)).to(tl.float8e4nv)
