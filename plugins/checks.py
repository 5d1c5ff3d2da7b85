"""Argument checks that ops share, and the opt-in checking of values on CUDA."""

import os
from collections.abc import Sequence

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
MAX_HEAD_SIZE = 256


def values_are_checked() -> bool:
    """Whether CUDA calls read offsets back to check them. A graph capture cannot."""
    return (
        os.environ.get("SERRATE_CHECK_VALUES") == "1"
        and not torch.cuda.is_current_stream_capturing()
    )


def check_dtype(name: str, tensor: torch.Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        names = " or ".join(str(dtype) for dtype in allowed)
        raise ValueError(f"{name} is {tensor.dtype} but must be {names}; convert it with .to()")


def check_rank(name: str, tensor: torch.Tensor, axes: Sequence[str]) -> None:
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)} but must be [{', '.join(axes)}]")


def check_at_least(name: str, value: int, least: int) -> None:
    if value < least:
        raise ValueError(f"{name} is {value} but must be at least {least}")


def check_offsets(name: str, offsets: torch.Tensor) -> None:
    check_rank(name, offsets, ["sequences + 1"])
    check_dtype(name, offsets, INDICES)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} is empty but needs sequences + 1 entries, the first of them 0")


def check_offset_values(name: str, offsets: torch.Tensor, rows: int) -> None:
    values = offsets.tolist()
    if values[0] != 0:
        raise ValueError(f"{name} starts at {values[0]} but must start at 0")
    if values != sorted(values):
        at = next(at for at in range(1, len(values)) if values[at] < values[at - 1])
        raise ValueError(
            f"{name} falls from {values[at - 1]} to {values[at]} at index {at}; "
            "offsets are running totals of lengths and never decrease"
        )
    if values[-1] > rows:
        raise ValueError(f"{name} ends at {values[-1]} but there are only {rows} rows")


def check_head_sizes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    check_dtype("q", q, FLOATS)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, ["rows", "heads", "head size"])
        check_dtype(name, tensor, [q.dtype])
        if not 1 <= tensor.shape[2] <= MAX_HEAD_SIZE:
            raise ValueError(
                f"{name} has head size {tensor.shape[2]} but the limits are 1 to {MAX_HEAD_SIZE}"
            )


def check_qkv(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """For self-attention in which each query head has a key head of its own."""
    check_head_sizes(q, k, v)
    if k.shape != q.shape:
        raise ValueError(f"k has shape {list(k.shape)} but must match q's {list(q.shape)}")
    if v.shape[:2] != q.shape[:2]:
        raise ValueError(
            f"v has shape {list(v.shape)} but must have q's rows and heads, {list(q.shape[:2])}"
        )


def check_key_heads(name: str, key_heads: int, heads: int) -> None:
    if key_heads != heads and not (0 < key_heads < heads and heads % key_heads == 0):
        raise ValueError(f"{name} has {key_heads} heads but must have a divisor of q's {heads}")


def check_key_mask(key_mask: torch.Tensor | None, k: torch.Tensor) -> None:
    if key_mask is not None and key_mask.shape != k.shape[:1]:
        raise ValueError(
            f"key_mask has shape {list(key_mask.shape)} but must be [{k.shape[0]}], one a row of k"
        )
