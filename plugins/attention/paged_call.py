"""The arguments of one call of `paged_attention`, and the same as one of `jagged_attention`."""

from typing import NamedTuple

import torch

from .call import AttentionCall
from .t5_buckets import Band, band_from_rule

# Long caches are split until all the tiles have this many rows. That gives each of an H100's
# multiprocessors two tiles of 64, or eight of 16.
SPLIT_ROWS = 132 * 128


class PagedCall(NamedTuple):
    """In the schema's order. Shape rules fill it with Specs in place of tensors."""

    q: torch.Tensor
    pages: torch.Tensor
    offsets: torch.Tensor
    page_table: torch.Tensor
    lengths: torch.Tensor
    bias_table: torch.Tensor | None
    scale: float
    causal: bool
    is_bidirectional: bool
    max_distance: int
    window_left: int
    window_right: int
    alibi_slopes: torch.Tensor | None
    softcap: float

    @property
    def band(self) -> Band | None:
        if self.bias_table is None:
            return None
        return band_from_rule(self.bias_table.shape[1], self.is_bidirectional, self.max_distance)

    def terms(self) -> AttentionCall:
        """What it adds to the scores, as a call with no keys yet."""
        return AttentionCall(self.q, self.q, self.q, self.offsets, *self[5:10], None, *self[10:])

    def gathered(self) -> AttentionCall:
        """The same call, with each sequence's keys and values taken out of their pages."""
        (count, size), d = self.pages.shape[:2], self.q.shape[2]
        lengths = self.lengths.clamp(0, self.page_table.shape[1] * size)
        places = torch.arange(int(lengths.max()) if len(lengths) else 0, device=lengths.device)
        used = places < lengths[:, None]
        page = self.page_table[:, places // size].long()
        slots, found = (page * size + places % size)[used], ((page >= 0) & (page < count))[used]
        by_slot = self.pages.flatten(0, 1) if count else self.pages.new_zeros(self.pages.shape[1:])
        rows = by_slot.index_select(0, slots * found)
        key_offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        keys = {"k": rows[..., :d], "v": rows[..., d:], "key_offsets": key_offsets}
        return self.terms()._replace(**keys, key_mask=found)
