"""T5's rule from a query-to-key distance to a column of the bias table."""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import torch

from ..checks import FLOATS, check_dtype, check_rank

MAX_DISTANCE_LIMIT = 2**24
# No tile of the attention kernel is taller or wider than this.
LARGEST_BLOCK = 128


def check_rule(num_buckets: int, is_bidirectional: bool, max_distance: int) -> None:
    per_side = num_buckets // 2 if is_bidirectional else num_buckets
    if per_side < 2:
        raise ValueError(
            f"num_bucket (the table's width) is {num_buckets} but must be at least "
            f"{4 if is_bidirectional else 2}; tables are [heads, num_bucket]"
        )
    if not per_side // 2 < max_distance <= MAX_DISTANCE_LIMIT:
        raise ValueError(
            f"max_distance is {max_distance} but must be from {per_side // 2 + 1} to "
            f"{MAX_DISTANCE_LIMIT} with {num_buckets} buckets"
        )


def check_table(name: str, table: torch.Tensor, is_bidirectional: bool, max_distance: int) -> None:
    check_rank(name, table, ["heads", "num_bucket"])
    check_dtype(name, table, FLOATS)
    check_rule(table.shape[1], is_bidirectional, max_distance)


@lru_cache(maxsize=256)
def bucket_starts(num_buckets: int, is_bidirectional: bool, max_distance: int) -> tuple[int, ...]:
    """The first distance of each bucket on one side of the query.

    Whole numbers throughout: at (32, 128) a logarithm one ulp off moves distances 16, 32 and 64.
    """
    per_side = num_buckets // 2 if is_bidirectional else num_buckets
    exact = per_side // 2
    steps = per_side - exact
    # Bucket exact + k starts at the least d with (d / exact)^steps >= (max_distance / exact)^k.
    logarithmic = [
        bisect_left(
            range(max_distance), max_distance**k * exact ** (steps - k), key=lambda d: d**steps
        )
        for k in range(steps)
    ]
    return (*range(exact), *logarithmic)


def buckets_from_relative(
    relative: torch.Tensor,
    num_buckets: int,
    is_bidirectional: bool,
    max_distance: int,
    mirrored: bool = False,
) -> torch.Tensor:
    """Buckets for `relative` = key position - query position.

    Unidirectional, a future key gets bucket 0, or with `mirrored` that of the same distance back.
    """
    starts = bucket_starts(num_buckets, is_bidirectional, max_distance)
    distance = relative.abs() if is_bidirectional or mirrored else (-relative).clamp(min=0)
    bucket = torch.bucketize(distance, relative.new_tensor(starts), right=True) - 1
    return bucket + (relative > 0) * len(starts) if is_bidirectional else bucket


def bias_from_table(
    table: torch.Tensor,
    query_len: int,
    key_len: int,
    is_bidirectional: bool,
    max_distance: int,
    query_offset: int = 0,
    mirrored: bool = False,
) -> torch.Tensor:
    """The bias as `[heads, query_len, key_len]`, in plain PyTorch."""
    if query_len == 0 or key_len == 0:
        return table.new_empty(table.shape[0], query_len, key_len)
    relative = torch.arange(1 - query_len, key_len, device=table.device) - query_offset
    buckets = buckets_from_relative(
        relative, table.shape[1], is_bidirectional, max_distance, mirrored
    )
    # Each row is a window on one line of values, a step further left than the row above.
    return table[:, buckets].unfold(1, key_len, 1).flip(1)


class Band(NamedTuple):
    """The bias of each head as one fp32 line, indexed by key position minus query position.

    Past `reach` the bias no longer changes, so a short line serves sequences of any length.
    """

    reach: int
    centre: int  # This column holds distance 0.

    @property
    def width(self) -> int:
        return 2 * self.centre


@lru_cache(maxsize=256)
def band_from_rule(num_buckets: int, is_bidirectional: bool, max_distance: int) -> Band:
    reach = bucket_starts(num_buckets, is_bidirectional, max_distance)[-1]
    # This leaves room at each end for one tile that lies wholly past the reach.
    return Band(reach, reach + 2 * LARGEST_BLOCK)
