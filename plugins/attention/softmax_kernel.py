"""What the kernels of softmax attention share: tiles of rows, masks on keys, and the sums."""
# pyright: reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# pyright: reportOperatorIssue=false, reportAttributeAccessIssue=false
# pyright: reportAssignmentType=false, reportGeneralTypeIssues=false

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# A program reads at most this many entries of a key mask at a time.
MASK_SCAN = tl.constexpr(2048)


@triton.jit
def tile_pointers(base_ptr, first, row_stride, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to `ROWS` rows from `first`, padded to a width that `tl.dot` takes."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    return base_ptr + tl.cast(first, tl.int64) * row_stride + (rows * row_stride + columns)


@triton.jit
def load_rows(base_ptr, first, row_stride, wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    mask = wanted[:, None] & (tl.arange(0, WIDTH)[None, :] < SIZE)
    return tl.load(
        tile_pointers(base_ptr, first, row_stride, wanted.shape[0], WIDTH), mask=mask, other=0.0
    )


@triton.jit
def unmasked_span(mask_ptr, length, SCAN: tl.constexpr):
    """The first unmasked key, the end of the last, and whether masked keys lie between."""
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
def hide_keys(scores, n0, high, mask_ptr, holes):
    """Scores of -inf for keys past `high` or in holes."""
    N: tl.constexpr = scores.shape[1]
    columns = tl.arange(0, N)
    # In a tensor core's layout the first part is a constant, so it takes no register.
    constants, keys = columns & ~6, n0 + (columns & 6)
    if n0 + N > high:
        scores = tl.where((constants < high - keys)[None, :], scores, -float("inf"))
    if mask_ptr is not None:  # noqa: SIM102 (decided when compiling)
        if holes:
            pointers = mask_ptr + keys.to(tl.int64) + constants
            kept = tl.load(pointers, mask=constants < high - keys, other=0) != 0
            scores = tl.where(kept[None, :], scores, -float("inf"))
    return scores


@triton.jit
def empty_sums(M: tl.constexpr, WIDTH: tl.constexpr):
    # The peak is finite, so that a row with no key yet gives weights of 0 and not NaN.
    peak = tl.full((M,), -3e38, tl.float32)
    return tl.zeros((M, WIDTH), tl.float32), tl.zeros((M,), tl.float32), peak


def rows_of_heads(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """The tensor with a dense last axis, and the strides of its rows and heads."""
    strides = tensor.stride()
    # Offsets within a tile are 32-bit.
    if strides[2] != 1 or strides[0] >= 2**23:
        tensor = tensor.contiguous()
        strides = tensor.stride()
    return tensor, strides[:2]
