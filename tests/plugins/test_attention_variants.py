"""`jagged_attention` with grouped heads, windows, ALiBi, a softcap and keys of their own."""

from itertools import accumulate

import torch
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, sdpa_by_sequence, widened

ops = torch.ops.tensorrt_llm
NAME = "jagged_attention"


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def batch(lengths, key_lengths=None, heads=1, key_heads=None, d=16, dv=None, dtype=torch.float32):
    draw, rows, key_rows = Draw(dtype=dtype), sum(lengths), sum(key_lengths or lengths)
    call = {
        "q": draw.floats(rows, heads, d, scale=d**-0.25),
        "k": draw.floats(key_rows, key_heads or heads, d, scale=d**-0.25),
        "v": draw.floats(key_rows, key_heads or heads, dv or d),
        "offsets": offsets_of(lengths),
    }
    return call | ({"key_offsets": offsets_of(key_lengths)} if key_lengths else {})


def assert_is_attention(result, call):
    assert_as_accurate(result, sdpa_by_sequence(**call), sdpa_by_sequence(**widened(call)))


def check(run, call, **options):
    assert_is_attention(run(NAME, **call, **options), call | options)


def test_everything_at_once(run):
    call = batch([70, 3, 0, 90, 5], [150, 0, 4, 20, 5], heads=4, key_heads=2, dv=24)
    terms = {"bias_table": Draw().floats(4, 32), "alibi_slopes": Draw().floats(4).abs()}
    check(run, call | terms, window_left=40, window_right=9, softcap=2.0, key_mask=Draw().mask(179))
    check(run, call | terms, causal=True, key_mask=Draw().mask(179))
