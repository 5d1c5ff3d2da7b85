"""`hstu_mha`'s scale, full rows and relative bias, and `delta_hstu_mha`, against plain loops."""

import math
from itertools import pairwise

import pytest
import torch
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, widened
from support.oracles.hstu import INVALID_OFFSETS, hstu_by_sequence, hstu_mask, offsets_from

ops = torch.ops.tensorrt_llm


def attention(lengths, targets=None, rule=(0, 0), dtype=torch.float32, sizes=(2, 16, 16)):
    draw, (heads, d, dv) = Draw(dtype=dtype), sizes
    q, k, v = (draw.floats(sum(lengths), heads, width) for width in (d, d, dv))
    targets = None if targets is None else torch.tensor(targets)
    return [10, d**-0.5, q, k, v, offsets_from(lengths), targets, *rule]


def bias_of(start, end, position_table=None, time_table=None, timestamps=None, **rest):
    bias = [[0.0] * (end - start) for _ in range(start, end)]
    distances, gaps = (None if x is None else x.tolist() for x in (position_table, time_table))
    keys = gaps and timestamps[start:end].tolist()
    queries = gaps and rest.get("query_timestamps", timestamps)[start:end].tolist()
    for i, row in enumerate(bias):
        for j in range(len(row)):
            if distances:
                row[j] += distances[min(max(j - i + len(distances) // 2, 0), len(distances) - 1)]
            if gaps:
                bucket = int(math.log(max(abs(queries[i] - keys[j]), 1)) / 0.301)
                row[j] += gaps[min(bucket, len(gaps) - 1)]
    return torch.tensor(bias, dtype=torch.float64).reshape(end - start, end - start)


def by_sequence(arguments, attn_scale=None, min_full_attn_seq_len=0, **bias):
    max_seq_len, alpha, q, k, v, offsets, targets, *rule = arguments
    out, scale = torch.zeros_like(v), 1 / max_seq_len
    for b, (start, end) in enumerate(pairwise(offsets.tolist())):
        own = None if targets is None else int(targets[b])
        mask = hstu_mask(end - start, own, *rule, min_full_attn_seq_len).to(v.dtype)
        scores = alpha * torch.einsum("ihd,jhd->hij", q[start:end], k[start:end])
        weights = torch.nn.functional.silu(scores + bias_of(start, end, **bias).to(v.dtype)) * mask
        if attn_scale is not None:
            scale = attn_scale.expand(len(q))[start:end, None, None].to(v.dtype)
        out[start:end] = torch.einsum("hij,jhd->ihd", weights, v[start:end]) * scale
    return out


def assert_follows_contract(run, arguments, **options):
    expected = (by_sequence(given, **options) for given in (arguments, widened(arguments)))
    assert_as_accurate(run("hstu_mha", *arguments, **options), *expected)


def times(rows, start, step):
    return start + torch.randint(step, (rows,), generator=Draw().generator).cumsum(0)


@pytest.mark.parametrize(("targets", "rule", "full"), [(None, (9, 0), 20), (12, (40, 3), 70)])
def test_the_last_rows_have_no_window(run, targets, rule, full):
    arguments = attention([150, 5], targets and [targets, 1], rule, run.half, (1, 16, 16))
    assert_follows_contract(run, arguments, min_full_attn_seq_len=full)


def test_a_scale_for_all_rows_or_for_each(run):
    arguments = attention([9, 0, 4, 2], dtype=run.half)
    arguments[5] = arguments[5][:-1]
    each = torch.cat([Draw().floats(26), torch.full((4,), torch.nan)])[::2]
    for scale in (torch.tensor(0.37), torch.tensor([0.2]), each):
        assert_follows_contract(run, arguments, attn_scale=scale)


@pytest.mark.parametrize("half", [False, True])
def test_both_biases_past_the_ends_of_their_tables(run, half):
    dtype = run.half if half else torch.float32
    arguments = attention([3, 170 if half else 40, 0], [1, 9, 0], (0, 2), dtype, (1, 16, 16))
    # Milliseconds since 1970, whose gaps fp32 alone would round away.
    draw, timestamps = Draw(seed=1), times(len(arguments[2]) + 1, 1_700_000_000_000, 30)
    tables = {"position_table": draw.floats(21), "time_table": draw.floats(20).to(dtype)}
    stamps = {"timestamps": timestamps[:-1], "query_timestamps": timestamps[1:]}
    assert_follows_contract(run, arguments, **tables, **stamps)


def test_either_bias_alone(run):
    arguments, table = attention([20, 7], dtype=run.half), Draw(seed=1).floats(129)
    assert_follows_contract(run, arguments, position_table=table)
    unordered = times(27, -(10**6), 10**5).int().roll(5)
    assert_follows_contract(run, arguments, time_table=table, timestamps=unordered)


def test_the_kernels_bias_takes_any_timestamps_and_offsets(run_kernel):
    arguments, draw = attention([5, 4, 11], dtype=run_kernel.half), Draw(seed=1)
    extremes = torch.tensor([2**63 - 1, -(2**63), 0, 2**62, -1] * 4)
    bias = {"position_table": draw.floats(1), "time_table": draw.floats(3), "timestamps": extremes}
    assert run_kernel("hstu_mha", *arguments, **bias).isfinite().all()
    arguments[5] = torch.tensor(INVALID_OFFSETS[3])
    assert not run_kernel("hstu_mha", *arguments, **bias, attn_scale=draw.floats(20)).any()


def last_rows(rows, offsets, delta):
    """With zeros before a sequence of fewer rows."""
    padded = (torch.cat([rows.new_zeros(delta, *rows.shape[1:]), rows[a:b]]) for a, b in offsets)
    return torch.cat([sequence[len(sequence) - delta :] for sequence in padded])


def assert_is_the_last_rows(run, arguments, delta):
    spans, whole = list(pairwise(arguments[5].tolist())), (arguments, widened(arguments))
    queries = last_rows(arguments[2], spans, delta)
    result = run("delta_hstu_mha", *arguments[:2], queries, *arguments[3:])
    assert_as_accurate(result, *(last_rows(hstu_by_sequence(*x), spans, delta) for x in whole))


@pytest.mark.parametrize(
    ("lengths", "targets", "rule", "delta", "sizes"),
    [
        ([9, 0, 2, 30], [2, 0, 1, 6], (4, 3), 4, (2, 12, 20)),
        ([5, 100], None, (0, 0), 70, (1, 16, 16)),
        ([400], [300], (0, 2), 70, (1, 16, 24)),
        ([390], [5], (20, 0), 3, (2, 16, 16)),
    ],
    ids=["short sequences", "two tiles", "split keys", "more splits than steps"],
)
def test_delta_gives_the_last_rows(run, lengths, targets, rule, delta, sizes):
    assert_is_the_last_rows(run, attention(lengths, targets, rule, run.half, sizes), delta)


def test_delta_in_fp32_beside_nan_and_with_nothing(run):
    assert_is_the_last_rows(run, attention([260], [7], sizes=(1, 16, 16)), 9)
    _, _, q, k, v, offsets, *_ = attention([5, 7, 4], dtype=run.half)
    clean = run("delta_hstu_mha", 10, 0.25, q[:4], k, v, offsets[:-1])
    k[5:] = v[5:] = torch.nan
    assert torch.equal(run("delta_hstu_mha", 10, 0.25, q[:4], k, v, offsets[:-1])[:2], clean[:2])
    assert run("delta_hstu_mha", 10, 0.25, q[:0], k, v, offsets).shape == (0, 2, 16)
    assert not run("delta_hstu_mha", 10, 0.25, q[:3], k[:0], v[:0], 0 * offsets).any()


def test_deltas_kernel_gives_zeros_for_invalid_offsets(run_kernel):
    _, _, q, k, v, *_ = attention([20], dtype=run_kernel.half, sizes=(1, 16, 16))
    for offsets in INVALID_OFFSETS:
        assert not run_kernel("delta_hstu_mha", 1, 1.0, q[:6], k, v, torch.tensor(offsets)).any()


@pytest.mark.gpu
def test_long_sequences_and_wide_heads_agree_with_the_cpu():
    arguments = attention([1500, 70, 900], [256, 3, 0], (300, 2), torch.bfloat16, (4, 128, 128))
    draw, stamps = Draw(seed=1), times(2470, 1_700_000_000, 5000)
    options = [draw.floats(2470), 100, draw.floats(2047), draw.floats(129), stamps]
    calls = [(ops.hstu_mha, [*arguments, *options])]
    for delta in (256, 800):
        calls += [(ops.delta_hstu_mha, [10, 0.1, arguments[2][: 3 * delta], *arguments[3:]])]
    for op, given in calls:
        on_gpu = op(*(x.cuda() if torch.is_tensor(x) else x for x in given)).cpu().float()
        exact = op(*given[:2], *(x.float() for x in given[2:5]), *given[5:])
        # The weights and the result are each rounded to bf16.
        assert (on_gpu - exact).norm() <= torch.finfo(torch.bfloat16).eps * exact.norm()


def test_bad_arguments_are_named():
    arguments, table, stamps = attention([4, 2]), torch.zeros(5), torch.arange(6)
    for options, message in [
        ({"attn_scale": table}, r"attn_scale, if no scalar, has shape \[5\] but must be \[6\]"),
        ({"attn_scale": stamps}, "attn_scale is torch.int64"),
        ({"min_full_attn_seq_len": -1}, "min_full_attn_seq_len is -1"),
        ({"position_table": table[:4]}, "position_table has 4 entries"),
        ({"time_table": table[:0], "timestamps": stamps}, "time_table is empty"),
        ({"time_table": table}, "time_table needs timestamps"),
        ({"timestamps": stamps}, "timestamps needs a time_table"),
        ({"time_table": table, "timestamps": stamps.float()}, "timestamps is torch.float32"),
        ({"time_table": table, "timestamps": stamps[1:]}, r"timestamps has shape \[5\]"),
    ]:
        with pytest.raises(ValueError, match=f"hstu_mha: {message}"):
            ops.hstu_mha(*arguments, **options)
    q, k, v, offsets = arguments[2:6]
    for tensors, message in [
        ((q[:3], k, v, offsets), "delta_q has 3 rows .* each of the 2 sequences"),
        ((q, k, v, offsets[:1]), "delta_q has 6 rows .* each of the 0 sequences"),
        ((q[:, :1], k, v, offsets), "delta_q, k and v have shapes"),
        ((q, k[:5], v[:5], offsets), "seq_offsets ends at 6"),
    ]:
        with pytest.raises(ValueError, match=f"delta_hstu_mha: {message}"):
            ops.delta_hstu_mha(10, 1.0, *tensors)
