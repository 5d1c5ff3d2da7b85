"""The arguments of one call of `jagged_attention`, and what they add to its scores."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from .t5_buckets import buckets_from_relative

MAX_ROWS = 2**31 - 2**16


class AttentionCall(NamedTuple):
    """In the schema's order. Shape rules fill it with Specs in place of tensors."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    offsets: torch.Tensor
    bias_table: torch.Tensor | None = None
    scale: float = 1.0
    causal: bool = False
    is_bidirectional: bool = True
    max_distance: int = 128
    key_mask: torch.Tensor | None = None
    window_left: int = -1
    window_right: int = -1
    alibi_slopes: torch.Tensor | None = None
    softcap: float = 0.0
    key_offsets: torch.Tensor | None = None

    @property
    def window(self) -> tuple[int, int]:
        """How many keys a query sees on each side of itself. -1 is all of them."""
        left, right = self.window_left, 0 if self.causal else self.window_right
        return left if left < MAX_ROWS else -1, right if right < MAX_ROWS else -1

    def sequences(self) -> Iterator[tuple[range, range]]:
        """The rows of each sequence's queries, and of its keys."""
        sides = (self.offsets, self.offsets if self.key_offsets is None else self.key_offsets)
        queries, keys = ([range(*ends) for ends in pairwise(side.tolist())] for side in sides)
        return zip(queries, keys, strict=True)

    def bias(self, relative: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`[heads or 1, *relative.shape]` for key position minus query position.

        It is -inf outside the window.
        """
        if self.bias_table is None:
            bias = relative.new_zeros(1, *relative.shape, dtype=dtype)
        else:
            rule = (self.bias_table.shape[1], self.is_bidirectional, self.max_distance)
            bias = self.bias_table.to(dtype)[:, buckets_from_relative(relative, *rule)]
        if self.alibi_slopes is not None:
            slopes = self.alibi_slopes.to(dtype).view(-1, *[1] * relative.dim())
            bias = bias - slopes * relative.abs()
        left, right = self.window
        if left >= 0:
            bias = bias.masked_fill(relative < -left, -math.inf)
        return bias if right < 0 else bias.masked_fill(relative > right, -math.inf)
