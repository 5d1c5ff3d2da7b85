"""What one attention layer does beyond softmax(q k) v, in the terms of the kernels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...graph.ir import Tensor
from .relative_bias import Bias


@dataclass
class Mask:
    source: Tensor  # [batch, length], of 0 and 1
    padding: int  # which of the two hides a key
    # Whether a padded query sees no key either, as in DeBERTa.
    hides_queries: bool = False


@dataclass
class RelativeTerms:
    """DeBERTa's. Each table is [rows, heads, head size]."""

    key_table: np.ndarray | None
    query_table: np.ndarray | None
    position_buckets: int
    max_distance: int


@dataclass
class AttentionVariant:
    bias: Bias | None = None
    mask: Mask | None = None
    causal: bool = False
    # How many keys a query sees before itself, and after. -1 is no bound.
    window_left: int = -1
    window_right: int = -1
    # ALiBi's, one for each head.
    slopes: np.ndarray | None = None
    softcap: float = 0.0
    # How many query heads read each key head.
    group: int = 1
    relative: RelativeTerms | None = None
    cross: bool = False

    @property
    def keyless(self) -> Literal["none", "left", "any"]:
        """Which padded queries may have no key.

        The kernel gives zeros there, and the model whatever its way of masking leads to.
        """
        if self.mask is None:
            return "none"
        if self.mask.hides_queries or self.window_left >= 0:
            return "any"
        return "left" if self.causal or self.window_right >= 0 else "none"

    @property
    def only_masks(self) -> bool:
        unbounded = not self.causal and self.window_left == self.window_right == -1
        return unbounded and self.bias is None and self.slopes is None and not self.softcap

    def sees(self, pattern: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`[batch, queries, keys]`: what the kernel attends to under a `[batch, length]` mask."""
        ahead = positions[None, :] - positions[:, None]
        near = ahead <= 0 if self.causal else np.ones(ahead.shape, bool)
        if self.window_left >= 0:
            near &= ahead >= -self.window_left
        if self.window_right >= 0:
            near &= ahead <= self.window_right
        kept = pattern != self.mask.padding if self.mask else np.ones_like(pattern)
        seen = kept[:, None, :] & near
        return seen & kept[:, :, None] if self.mask and self.mask.hides_queries else seen

    def describe(self) -> str:
        parts = []
        if self.bias:
            direction = "bidirectional" if self.bias.is_bidirectional else "unidirectional"
            buckets, distance = self.bias.table.shape[1], self.bias.max_distance
            parts.append(f"{direction} bias, {buckets} buckets, max_distance {distance}")
        if self.slopes is not None:
            parts.append("ALiBi")
        if self.relative:
            buckets, distance = self.relative.position_buckets, self.relative.max_distance
            rule = f"{buckets} buckets, max_distance" if buckets > 0 else "distances up to"
            parts.append(f"disentangled, {rule} {distance}")
        parts = [*(parts or ["no bias"]), "key mask" if self.mask else "no mask"]
        parts += ["causal"] * self.causal + ["cross-attention"] * self.cross
        sides = ((self.window_left, "back"), (self.window_right, "ahead"))
        if bounds := [f"{count} {side}" for count, side in sides if count >= 0]:
            parts.append(f"window {' and '.join(bounds)}")
        if self.softcap:
            parts.append(f"softcap {self.softcap:g}")
        if self.group > 1:
            parts.append(f"{self.group} heads for each key head")
        return ", ".join(parts)
