"""The arguments of the two HSTU attention ops, and the rule for which rows see which."""

from typing import Any, NamedTuple

import torch

from .hstu_bias import RelativeBias


class HstuCall(NamedTuple):
    """The arguments of either op. For a shape rule the tensors are `Spec`s."""

    max_seq_len: int
    alpha: float
    q: Any
    k: Any
    v: Any
    offsets: Any
    num_targets: Any = None
    window: int = 0
    context: int = 0
    attn_scale: Any = None
    full_rows: int = 0
    position_table: Any = None
    time_table: Any = None
    timestamps: Any = None
    query_timestamps: Any = None

    @property
    def bias(self) -> RelativeBias:
        return RelativeBias(*self[-4:])

    @property
    def delta(self) -> int:
        """How many queries each sequence has in `delta_hstu_mha`."""
        return self.q.shape[0] // max(self.offsets.shape[0] - 1, 1)

    def histories(self) -> torch.Tensor:
        """The lengths less the targets."""
        lengths = self.offsets.diff().long()
        return lengths if self.num_targets is None else lengths - self.num_targets

    def allowed(self, queries: Any, keys: Any, history: torch.Tensor) -> torch.Tensor:
        """Which positions see which. All three broadcast."""
        merged = max(self.context - 1, 0)
        top = history - merged
        i, j = (torch.minimum((place - merged).clamp(min=0), top) for place in (queries, keys))
        allowed = (queries == keys) | (i > j)
        if self.window:
            near = i - j <= self.window
            allowed &= near | (top - i <= self.full_rows) if self.full_rows else near
        return allowed | ((i == 0) & (j < top)) if self.context else allowed

    def scaled(self, mixed: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """`mixed` is `[..., heads, dv]` for these rows."""
        if self.attn_scale is None:
            return mixed / self.max_seq_len
        return mixed * self.attn_scale.expand(len(self.q))[rows][..., None, None]
