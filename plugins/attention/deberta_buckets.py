"""DeBERTa's rule from a query-to-key distance to a row of its position tables."""

from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

import torch

MAX_BUCKETS, MAX_DISTANCE = 2**10, 2**14


class Buckets(NamedTuple):
    """A distance up to `exact` is its own bucket, and each of `starts` begins one more."""

    # Half the rows of a table.
    span: int
    exact: int
    starts: tuple[int, ...]

    @property
    def reach(self) -> int:
        """From this distance on, the row no longer changes."""
        return self.starts[-1] if self.starts else self.exact

    def rows(self, relative: torch.Tensor) -> torch.Tensor:
        """The table's rows for `relative` = query position - key position."""
        distance = relative.abs()
        passed = torch.bucketize(distance, relative.new_tensor(self.starts), right=True)
        bucket = relative.sign() * (distance.clamp(max=self.exact) + passed)
        return (self.span + bucket).clamp(0, 2 * self.span - 1)


def check_rule(table_rows: int, position_buckets: int, max_distance: int) -> None:
    if position_buckets <= 0:
        if table_rows % 2 or not 2 <= table_rows <= 2 * MAX_DISTANCE:
            raise ValueError(
                f"the tables have {table_rows} rows but must have an even number from 2 to "
                f"{2 * MAX_DISTANCE}, half for each side of the query"
            )
        return
    if not 4 <= position_buckets <= MAX_BUCKETS:
        raise ValueError(
            f"position_buckets is {position_buckets} but must be from 4 to {MAX_BUCKETS}, "
            "or -1 for a row at every distance"
        )
    if table_rows != 2 * position_buckets:
        raise ValueError(
            f"the tables have {table_rows} rows but must have 2 * position_buckets = "
            f"{2 * position_buckets}"
        )
    if not position_buckets // 2 + 2 <= max_distance <= MAX_DISTANCE:
        raise ValueError(
            f"max_distance is {max_distance} but must be from {position_buckets // 2 + 2} to "
            f"{MAX_DISTANCE} with {position_buckets} buckets"
        )
    # With few buckets, the last starts far past `max_distance`.
    reach = buckets_from_rule(table_rows, position_buckets, max_distance).reach
    if reach > 2 * MAX_DISTANCE:
        raise ValueError(
            f"max_distance is {max_distance}, which starts the last of {position_buckets} buckets "
            f"past the limit of {2 * MAX_DISTANCE}; use more buckets or a shorter distance"
        )


@lru_cache(maxsize=256)
def buckets_from_rule(table_rows: int, position_buckets: int, max_distance: int) -> Buckets:
    """In whole numbers throughout, so that every device has the same thresholds."""
    span = table_rows // 2
    if position_buckets <= 0:
        return Buckets(span, span, ())
    exact = position_buckets // 2
    steps, top = exact - 1, max_distance - 1

    def start(k: int) -> int:
        """Of bucket exact + 1 + k: the least d with (d / exact)^steps > (top / exact)^k."""
        bound = top**k * exact**steps // exact**k
        return bisect_right(range(2**31), bound, key=lambda d: d**steps)

    return Buckets(span, exact, tuple(map(start, range(span - exact))))
