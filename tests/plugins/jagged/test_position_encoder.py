"""`add_timestamp_positional_embeddings`, against its rule applied to one row at a time."""

import math
from itertools import pairwise

import pytest
import torch
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, widened
from support.oracles.hstu import INVALID_OFFSETS
from support.oracles.jagged import offsets_of

NAME = "add_timestamp_positional_embeddings"


def rows_of(lengths, width=8, dtype=torch.float32, spare=0):
    draw, rows = Draw(dtype=dtype), sum(lengths) + spare
    times = 1_700_000_000 + torch.randint(-50, 2000, (rows,), generator=draw.generator).cumsum(0)
    tables = Draw(seed=1).floats(12, width), draw.floats(15, width)
    return [draw.floats(rows, width), offsets_of(lengths), times, *tables]


def by_row(x, offsets, times, places, ages, alpha, targets, context, interleaved, curve, last):
    out = torch.zeros_like(x)
    for b, (start, end) in enumerate(pairwise(offsets.tolist())):
        history = end - start - (0 if targets is None else int(targets[b]) * (1 + interleaved))
        for i in range(end - start):
            place = i if i < context else min(history - min(i, history) + context, len(places) - 1)
            minutes = max(int(times[end - 1] - times[start + i]), 1e-6) / 60
            bucket = max(int(getattr(math, curve)(minutes)), 0)
            bucket = min(bucket, len(ages) - 1 if last == -1 else last)
            out[start + i] = alpha * x[start + i] + (places[place] + ages[bucket]).to(x.dtype)
    return out


@pytest.mark.parametrize(
    ("width", "dtype", "targets", "rule"),
    [
        (8, torch.float32, None, (0, False, "sqrt", -1)),
        (3, torch.float16, [1, 0, 4, 2], (2, True, "log", 4)),
        (264, torch.bfloat16, [0, 0, 30, 1], (3, False, "sqrt", 0)),
    ],
)
def test_positions_and_buckets(anywhere, width, dtype, targets, rule):
    given = rows_of([1, 0, 30, 3], width, dtype, spare=2)
    given[0][-2:] = torch.nan
    arguments = [*given, 1.5, targets and torch.tensor(targets), *rule]
    assert_as_accurate(*anywhere(NAME, *arguments), by_row(*arguments), by_row(*widened(arguments)))


def test_an_age_on_a_buckets_edge_is_in_that_bucket(anywhere):
    edges = 60 * torch.arange(100, 0, -1) ** 2
    times = -torch.cat([torch.stack([edges, edges - 1], 1).flatten(), torch.tensor([0])]).int()
    tables = torch.zeros(1, 1), torch.arange(200.0)[:, None]
    (out,) = anywhere(NAME, torch.zeros(201, 2)[:, :1], offsets_of([201]), times, *tables)
    assert out[:, 0].tolist() == [n - less for n in range(100, 0, -1) for less in (0, 1)] + [0]


def test_the_kernel_takes_any_offsets_targets_and_timestamps(kernels):
    x, offsets, _, *tables = rows_of([5, 4, 11])
    times = torch.tensor([2**63 - 1, -(2**63), 0, 2**62, -1] * 4)
    wrong, clamped = (
        kernels(NAME, x, offsets, times, *tables, 1.0, torch.tensor(targets))[0]
        for targets in ([-(2**40), 5, 2**32 + 1], [0, 4, 11])
    )
    assert torch.equal(wrong, clamped) and wrong.isfinite().all()
    for invalid in INVALID_OFFSETS:
        assert not kernels(NAME, x, torch.tensor(invalid), times, *tables)[0].any()


def test_bad_arguments_are_named():
    names = ("x", "seq_offsets", "timestamps", "position_table", "time_table")
    good = dict(zip(names, rows_of([2, 3]), strict=True))
    for changed, message in [
        ({"timestamps": torch.zeros(5)}, "timestamps is torch.float32"),
        ({"timestamps": torch.arange(4)}, r"timestamps has shape \[4\] but must be \[5\]"),
        ({"time_table": torch.zeros(3, 7)}, "time_table has width 7 but x has 8"),
        ({"max_bucket": 15}, "time_table has 15 rows but needs 16, for that max_bucket"),
        ({"contextual_seq_len": 13}, "position_table has 12 rows but needs 13"),
        ({"time_bucket_fn": "exp"}, "time_bucket_fn is 'exp'"),
        ({"num_targets": torch.tensor([3, 0])}, "num_targets has 3 at index 0"),
    ]:
        with pytest.raises(ValueError, match=f"{NAME}: {message}"):
            getattr(torch.ops.tensorrt_llm, NAME)(**good | changed)
