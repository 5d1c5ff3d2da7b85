"""`relative_position_bias` and `relative_attention_bias`, against Hugging Face's T5."""

import pytest
import torch
from support.op_cases.registry import Draw
from support.oracles.attention import t5_bias

ops = torch.ops.tensorrt_llm
RULES = [(32, 128), (32, 256), (64, 256), (320, 800)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
both_directions = pytest.mark.parametrize("is_bidirectional", [True, False])


@both_directions
@pytest.mark.parametrize(("buckets", "max_distance"), RULES)
def test_buckets_equal_hugging_faces_at_every_distance(
    run, buckets, max_distance, is_bidirectional
):
    table = torch.arange(buckets, dtype=torch.float32)[None]
    middle = max_distance + 50
    arguments = (table, 1, 2 * middle + 1, is_bidirectional, max_distance, middle)
    assert torch.equal(run("relative_position_bias", *arguments), t5_bias(*arguments))


@both_directions
@pytest.mark.parametrize(
    ("queries", "keys", "offset", "dtype"),
    [
        (1, 1, 0, torch.float32),
        (9, 7, 0, torch.float16),
        (5, 123, 60, torch.bfloat16),
        (3, 2101, 1500, torch.float16),
        (2, 40, 500, torch.float32),
        (0, 5, 0, torch.float32),
        (5, 0, 0, torch.float32),
    ],
)
def test_position_bias_equals_compute_bias(run, queries, keys, offset, dtype, is_bidirectional):
    # Hugging Face's weight, transposed: a strided table.
    table = Draw(dtype=dtype).floats(8, 2).T
    arguments = (table, queries, keys, is_bidirectional, 20, offset)
    assert torch.equal(run("relative_position_bias", *arguments), t5_bias(*arguments))


@pytest.mark.parametrize("offset", [-3, -(2**40), 2**40])
def test_query_offset_may_be_negative_or_huge(run, offset):
    table = Draw().floats(1, 8)
    near = max(-100, min(offset, 100))
    expected = t5_bias(table, 2, 130, True, 20, 100 + near)[:, :, 100:]
    assert torch.equal(run("relative_position_bias", table, 2, 30, True, 20, offset), expected)


@both_directions
@pytest.mark.parametrize("flat", [False, True])
def test_attention_bias_fills_a_square_one_longer(run, is_bidirectional, flat):
    table, out = Draw().floats(2, 8), torch.full((2, 11, 11), torch.nan)
    expected = t5_bias(table, 11, 11, is_bidirectional, 7)
    if not is_bidirectional:
        expected = expected.tril() + expected.tril(-1).mT
    if flat:
        table, out, expected = table.flatten(), out.flatten(), expected.flatten()
    result = run("relative_attention_bias", out, table, 2, 10, 8, is_bidirectional, 7)
    assert torch.equal(result, expected)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:, ::2, ::2], lambda x: x.flatten()[3 : 3 + 2 * 41 * 41].view(2, 41, 41)],
    ids=["strided", "unaligned"],
)
def test_attention_bias_writes_only_its_view(device, view):
    table = Draw(dtype=torch.float16).floats(2, 8)
    expected = torch.zeros(3, 82, 82, dtype=torch.float16)
    memory = expected.to(device, copy=True)
    view(expected).copy_(t5_bias(table, 41, 41, True, 7))
    ops.relative_attention_bias(view(memory), table.to(device), 2, 40, 8, True, 7)
    assert torch.equal(memory.cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [1023, 1024, 1025])
def test_large_bias(length, dtype):
    table = Draw(dtype=dtype).floats(3, 32)
    result = ops.relative_position_bias(table.cuda(), length, length)
    assert torch.equal(result.cpu(), t5_bias(table, length, length))


@pytest.mark.gpu
def test_bias_of_more_than_2_to_the_31_elements():
    table = Draw(dtype=torch.bfloat16).floats(2100, 32)
    result = ops.relative_position_bias(table.cuda(), 1023, 1023)
    assert torch.equal(result[-2:].cpu(), t5_bias(table[-2:], 1023, 1023))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(32), 4, 4), r"table has shape \[32\] but must be \[heads, num_bucket\]"),
        ((torch.ones(2, 32).long(), 4, 4), "table is torch.int64"),
        ((torch.ones(2, 3), 4, 4), "num_bucket .* is 3 but must be at least 4"),
        ((torch.ones(2, 1), 4, 4, False), "num_bucket .* is 1 but must be at least 2"),
        ((torch.ones(2, 32), 4, 4, True, 8), "max_distance is 8 but must be from 9"),
        ((torch.ones(2, 32), 4, 4, True, 2**40), "max_distance is 1099511627776"),
        ((torch.ones(2, 32), -1, 4), "query_len is -1"),
        ((torch.ones(2, 32), 4, -1), "key_len is -1"),
        ((torch.ones(2, 32), 4.5, 4), "query_len is 4.5 but must be an integer"),
    ],
)
def test_position_bias_names_a_bad_argument(arguments, message):
    with pytest.raises(ValueError, match=f"relative_position_bias: {message}"):
        ops.relative_position_bias(*arguments)


@pytest.mark.parametrize(
    ("out", "table", "max_seq_len", "message"),
    [
        (torch.ones(2, 4, 4), torch.ones(2, 8), 4, r"out has shape .* must be \[2, 5, 5\]"),
        (torch.ones(2, 5, 5), torch.ones(8, 2), 4, r"table has shape \[8, 2\] but must be \[2, 8"),
        (torch.ones(2, 5, 5), torch.ones(2, 8).half(), 4, "table is torch.float16"),
        (torch.ones(0), torch.ones(2, 8), -1, "max_seq_len is -1"),
    ],
)
def test_attention_bias_names_a_bad_argument(out, table, max_seq_len, message):
    with pytest.raises(ValueError, match=f"relative_attention_bias: {message}"):
        ops.relative_attention_bias(out, table, 2, max_seq_len, 8, True, 7)
    assert (out == 1).all()


def test_neither_has_a_gradient(device):
    table = torch.ones(2, 8, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="relative_position_bias has no gradient"):
        ops.relative_position_bias(table, 3, 3).sum().backward()
    out = torch.empty(2, 3, 3, device=device)
    ops.relative_attention_bias(out, table, 2, 2, 8, True, 7)
    with pytest.raises(NotImplementedError, match="relative_attention_bias has no gradient"):
        out.sum().backward()


def test_autograd_notices_the_overwrite():
    weight, out = torch.ones(2, 3, 3, requires_grad=True), torch.ones(2, 3, 3)
    loss = (weight * out).sum()
    ops.relative_attention_bias(out, torch.zeros(2, 8), 2, 2, 8, True, 7)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
