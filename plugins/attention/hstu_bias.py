"""HSTU's relative bias: an entry for the distance between two rows, and one for their time gap."""

from typing import Any, NamedTuple

import torch

from ..checks import FLOATS, INDICES, check_dtype, check_rank
from ..jagged.sequences import check_one_for_each_row, check_rows, surely
from ..op import Dim, Spec

# A bucket spans this much of the gap's natural logarithm.
BUCKET_WIDTH = 0.301
# The kernel's copy of the time table has this many entries. No int64 gap is past bucket 149.
TIME_ENTRIES = 160
# Its copy of the position table repeats each end this often, and that of the timestamps has
# this many more rows, so that a whole tile can be read anywhere.
MARGIN = 128


class RelativeBias(NamedTuple):
    """Each is a tensor, a Spec or None."""

    position_table: Any = None
    time_table: Any = None
    timestamps: Any = None
    query_timestamps: Any = None

    @property
    def is_given(self) -> bool:
        return self.position_table is not None or self.time_table is not None

    def check(self, rows: Dim) -> None:
        for name in ("position_table", "time_table"):
            if (table := getattr(self, name)) is not None:
                check_rank(name, table, ["entries"])
                check_dtype(name, table, FLOATS)
                check_rows(name, table.shape[0], 2**29)
                if surely(table.shape[0] == 0):
                    raise ValueError(f"{name} is empty but needs an entry; pass None for no bias")
        if self.position_table is not None and surely(self.position_table.shape[0] % 2 == 0):
            raise ValueError(
                f"position_table has {self.position_table.shape[0]} entries but must have an odd "
                "number, 2 * N - 1, with distance 0 in the middle"
            )
        if self.time_table is not None and self.timestamps is None:
            raise ValueError("time_table needs timestamps, one a row")
        for name in ("timestamps", "query_timestamps"):
            if (times := getattr(self, name)) is not None:
                if self.time_table is None:
                    raise ValueError(f"{name} needs a time_table")
                check_dtype(name, times, INDICES)
                check_one_for_each_row(name, times, rows)

    def scratch(self, rows: Dim) -> list[Spec]:
        positions = 0 if self.position_table is None else self.position_table.shape[0]
        shapes = (
            [(TIME_ENTRIES + positions + 2 * MARGIN,), (rows + MARGIN, 2)] if self.is_given else []
        )
        return [Spec(shape, torch.float32) for shape in shapes]

    def add_to(self, scores: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor) -> None:
        """`scores` is `[..., heads, Q, K]`, for the rows `[..., Q]` and `[..., K]`."""
        queries, keys = queries[..., None, :, None], keys[..., None, None, :]
        if self.position_table is not None:
            last = len(self.position_table) - 1
            scores += self.position_table[(keys - queries + last // 2).clamp(0, last)]
        if self.time_table is not None:
            asked = self.timestamps if self.query_timestamps is None else self.query_timestamps
            gaps = (asked[queries].long() - self.timestamps[keys].long()).float().abs()
            buckets = (gaps.clamp(min=1).log() / BUCKET_WIDTH).long()
            scores += self.time_table[buckets.clamp(max=len(self.time_table) - 1)]
