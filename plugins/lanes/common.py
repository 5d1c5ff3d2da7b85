"""What the lane ops share: checks, views of their operands, and the tiling of a scan."""

import math
from typing import Any

import torch

from ..checks import FLOATS, INDICES, check_dtype
from ..op import Dim, Spec

# A GPU adds these types atomically.
ADDABLE = (*FLOATS, torch.float64, *INDICES)
NUMBERS = (*ADDABLE, torch.int16, torch.int8, torch.uint8)
# Ranks of lanes are counted in int32.
MOST_LANES = 2**31 - 1

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Each tuning gives a tile's lanes, its warps, the size of a group of tiles and a register cap. A
# group's tiles read each other's totals, and it needs one for each thread or warps could disagree.
# The cap lets programs share a multiprocessor. On an H200 at 2^26 lanes, 8 warps took 6% longer for
# sums, 10% for maxima and 18% for ranks.
SUMS = (4096, 4, 128, 96)
MAXIMA = (4096, 4, 128, 128)
RANKS = (4096, 4, 512, 168)


def check_lanes(name: str, tensor: torch.Tensor) -> None:
    if tensor.dim() == 0:
        raise ValueError(f"{name} has no axes but needs at least one, the lanes")
    check_count(name, tensor.shape[-1])


def check_count(name: str, lanes: Dim) -> None:
    # A symbolic size is left free here, and checked when the op runs.
    if isinstance(lanes, int) and lanes > MOST_LANES:
        raise ValueError(f"{name} has {lanes} lanes but may have {MOST_LANES}; split it")


def check_movable(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype.itemsize not in _WORDS:
        raise ValueError(f"{name} is {tensor.dtype} but may be 8 bytes wide; move its two parts")


def check_same_shape(name: str, tensor: torch.Tensor, like_name: str, like: torch.Tensor) -> None:
    if tensor.shape != like.shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but must have that of {like_name}, "
            f"{list(like.shape)}"
        )


def check_mask(mask: torch.Tensor | None, like_name: str, like: torch.Tensor) -> None:
    if mask is not None:
        check_dtype("mask", mask, [torch.bool])
        check_same_shape("mask", mask, like_name, like)


def check_numbers(x: torch.Tensor, mask: torch.Tensor | None) -> None:
    check_lanes("x", x)
    check_dtype("x", x, NUMBERS)
    check_mask(mask, "x", x)


def like_first(first: Any, *_: Any) -> list[Spec]:
    return [Spec(first.shape, first.dtype)]


def all_true(mask: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(like, dtype=torch.bool) if mask is None else mask


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)


def word_type(dtype: torch.dtype) -> torch.dtype:
    return _WORDS[dtype.itemsize]


def words(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits as integers, so that one kernel moves every type of a width."""
    return tensor.view(word_type(tensor.dtype))


def dense(tensor: torch.Tensor | None, apart_from: torch.Tensor | None = None) -> Any:
    """Contiguous, with bool as bytes, and sharing no memory with a tensor that a kernel writes."""
    if tensor is None:
        return None
    if apart_from is not None and _storage(tensor) == _storage(apart_from):
        tensor = tensor.clone()
    return (words(tensor) if tensor.dtype == torch.bool else tensor).contiguous()


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def starting_from(ref: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`out` with the values of `ref`, which in an eager call it is."""
    return out if out is ref else out.copy_(ref)


def scan_scratch(lanes: Any) -> Spec:
    """Two words for each tile, and for the start."""
    tile = min(SUMS[0], MAXIMA[0], RANKS[0])
    return Spec((2 * (math.prod(lanes.shape) // tile + 2),), torch.int64)
