"""The variants of `jagged_attention`'s kernel, and the tiles that each is compiled with."""

from typing import NamedTuple

import torch


class Variant(NamedTuple):
    """What a call asks of the kernel. No length is among these."""

    heads: int
    group: int
    d: int
    dv: int
    # As constants, these row strides free enough registers to stop the spills (H200: 5 to 7%).
    k_stride: int
    v_stride: int
    # Keys seen on each side of the query. -1 is all of them.
    left: int
    right: int
    # The `Band` of a bias table, or zeros.
    reach: int
    centre: int
    alibi: bool
    softcap: float
    cross: bool
    precision: str

    @property
    def is_plain(self) -> bool:
        """Self-attention with nothing but a bias table, a key mask or causality."""
        extras = self.alibi or self.softcap or self.cross
        return self.group == 1 and self.left < 0 and self.right <= 0 and not extras


class Tuning(NamedTuple):
    # Queries of one head, and keys.
    block_m: int
    block_n: int
    warps: int
    stages: int
    registers: int | None = None
    # Query heads of one group that a program takes, to load their keys and values once.
    heads: int = 1


# For heads of 128 on Hopper, two of which share their keys.
PAIRED = Tuning(64, 64, 8, 3, heads=2)


def padded(size: int) -> int:
    """The next size that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


def choose_tuning(dtype: torch.dtype, variant: Variant, architecture: int) -> Tuning:
    """Off Hopper, all fit the 99 KiB of shared memory of the smallest GPUs."""
    width = padded(max(variant.d, variant.dv))
    # The first tile of keys sets each query's shift. For these, the queries past a tile's width
    # would see no key of it, or only far ones.
    square = variant.alibi or 0 <= variant.left < 128
    if dtype == torch.float32:
        return Tuning(32 if square else 64, 32, 4, 1) if width <= 64 else Tuning(16, 16, 4, 1)
    if width <= 64:
        # Four programs share a multiprocessor. On an H200 this beat 128 x 64 tiles with 8 warps at
        # 32 x 512 (89 us against 93) and on skewed lengths (41 against 48), and tied at 8192.
        # Without Hopper's matmuls, which read shared memory, a cap of 128 registers spills.
        return Tuning(64, 64, 4, 3, 128) if architecture == 90 else Tuning(64, 64, 4, 2)
    if architecture != 90 or variant.is_plain:
        return Tuning(64, 64, 4, 2) if width <= 128 else Tuning(32, 32, 4, 1)
    # Wide heads leave room for few programs, so 128 rows share each load of keys. Two heads of 64
    # queries waste less than one of 128 at a diagonal and at a sequence's end.
    stages = 3 if width <= 128 else 2
    if variant.group % 2 == 0 and not (variant.reach or variant.alibi):
        return Tuning(*PAIRED) if width <= 128 else Tuning(64, 64, 8, stages, heads=2)
    return Tuning(64, 64, 4, stages) if square else Tuning(128, 64, 8, stages)
