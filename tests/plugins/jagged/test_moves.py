"""Concat, split and the two padding conversions, bit for bit against a loop over sequences."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.oracles import jagged as plain
from support.oracles.jagged import assert_same_bits, caller_on, offsets_of, random_bits

ops = torch.ops.tensorrt_llm
CONCAT, SPLIT = "concat_2D_jagged", "split_2D_jagged"
PAD, UNPAD = "jagged_to_padded_dense", "dense_to_jagged"
LEFT, RIGHT = [3, 0, 0, 70, 1, 0], [2, 0, 5, 1, 0, 0]


def check_all(call, left, right, width=4, dtype=torch.float32, prefix=2, spare=0, view=None):
    """`left` and `right` are lengths. Spare rows hold any bits, like the others."""
    view = view or (lambda tensor: tensor)
    lefts, rights = view(offsets_of(left)), offsets_of(right, torch.int64)
    a = view(random_bits(sum(left) + spare, width, dtype=dtype))
    b = view(random_bits(sum(right) + 2 * spare, width, dtype=dtype))
    result = call(CONCAT, a, b, 0, 0, lefts, rights, prefix)
    assert_same_bits(result, [plain.concat(a, b, lefts, rights, prefix)])

    values = view(random_bits(len(a) + len(b), width, dtype=dtype))
    result = call(SPLIT, 0, values, None, None, lefts, rights, prefix, len(a))
    assert_same_bits(result, plain.split(values, lefts, rights, prefix, len(a)))

    assert_same_bits(call(PAD, a, lefts, 5, 3.0), [plain.pad(a, lefts, 5, 3.0)])
    dense = view(random_bits(len(left), 5, width, dtype=dtype))
    assert_same_bits(call(UNPAD, dense, lefts, len(a)), [plain.unpad(dense, lefts, len(a))])


def test_the_prefix_goes_first(anywhere):
    left, right = torch.tensor([[10], [11]]), torch.tensor([[20], [21], [22]])
    (out,) = anywhere(CONCAT, left, right, 2, 3, offsets_of([2]), offsets_of([3]), 2)
    assert out.flatten().tolist() == [20, 21, 10, 11, 22]


@pytest.mark.parametrize("prefix", [0, 1, 3, 2**40])
def test_empty_sequences_and_right_sides_shorter_than_the_prefix(anywhere, prefix):
    check_all(anywhere, LEFT, RIGHT, prefix=prefix)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        *[(torch.int64, 1), (torch.bfloat16, 123), (torch.bfloat16, 64), (torch.float32, 7)],
        *[(torch.bool, 3), (torch.complex128, 1)],
    ],
    ids=str,
)
def test_types_and_widths(anywhere, dtype, width):
    check_all(anywhere, [3, 0, 9], [2, 1, 0], width, dtype)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn], ids=str)
def test_types_that_pytorch_only_stores(device, dtype):
    check_all(caller_on(device), [3, 0, 9], [2, 1, 0], 3, dtype)


def test_rows_wider_than_a_tile(anywhere):
    check_all(anywhere, [2], [1], 1025, torch.uint8)


def test_spare_rows_are_ignored_and_come_out_zero(anywhere):
    check_all(anywhere, LEFT, RIGHT, width=64, spare=67)


@pytest.mark.parametrize(
    ("left", "right", "width", "spare"),
    [([], [], 4, 0), ([], [], 4, 2), ([0, 0], [0, 0], 4, 0), ([0], [3], 4, 0), ([2], [1], 0, 0)],
)
def test_nothing_to_move(anywhere, left, right, width, spare):
    check_all(anywhere, left, right, width, spare=spare)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() > 1 else x,
        lambda x: x[:1].expand_as(x) if x.dim() > 1 else x,
    ],
    ids=["wide rows", "unaligned", "every other", "transposed", "expanded"],
)
def test_strided_views(anywhere, view):
    check_all(anywhere, [3, 0, 9], [2, 1, 0], 8, view=view)


@pytest.mark.parametrize("dense", ["left", "right", "both"])
@pytest.mark.parametrize("length", [0, 3])
def test_dense_sides(anywhere, dense, length):
    left = [length] * 4 if dense != "right" else [2, 0, 5, 1]
    right = [length] * 4 if dense != "left" else [2, 0, 5, 1]
    both = offsets_of(left), offsets_of(right)
    offsets = both[0] if dense == "right" else None, both[1] if dense == "left" else None
    a, b = random_bits(sum(left), 4), random_bits(sum(right), 4).flip(1)
    (out,) = anywhere(CONCAT, a, b, length, length, *offsets, 2)
    assert_same_bits([out], [plain.concat(a, b, *both, 2)])
    assert_same_bits(anywhere(SPLIT, 9, out, length, length, *offsets, 2), [a, b])


@pytest.mark.parametrize("trailing", [(), (2, 3)])
@pytest.mark.parametrize("max_len", [0, 1, 80])
def test_padding_keeps_trailing_axes_and_cuts_long_sequences(anywhere, trailing, max_len):
    offsets, values = offsets_of(LEFT), random_bits(sum(LEFT), *trailing)
    (dense,) = anywhere(PAD, values, offsets, max_len, -2.5)
    assert_same_bits([dense], [plain.pad(values, offsets, max_len, -2.5)])
    result = anywhere(UNPAD, dense, offsets, len(values))
    assert_same_bits(result, [plain.unpad(dense, offsets, len(values))])


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [(torch.float16, -1e9, -torch.inf), (torch.int64, -1.0, -1), (torch.int64, 2.0**40, 2**40)],
    ids=str,
)
def test_padding_value_takes_the_type_of_the_values(anywhere, dtype, value, stored):
    (out,) = anywhere(PAD, torch.ones(1, dtype=dtype), offsets_of([1]), 3, value)
    assert out.tolist() == [[1, stored, stored]]


@settings(
    max_examples=8,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=20),
    prefix=st.integers(0, 5),
    spare=st.integers(0, 3),
)
def test_any_lengths(anywhere, lengths, prefix, spare):
    check_all(anywhere, *zip(*lengths, strict=True), prefix=prefix, spare=spare)


def test_more_sequences_than_one_pass_of_the_check_covers(kernels):
    lengths = torch.zeros(9000, dtype=torch.int64)
    lengths[::500] = 2
    offsets, values = offsets_of(lengths.tolist()), random_bits(36, 1)
    arguments = (values, values.flip(0), 2, 2, offsets, offsets, 1)
    assert_same_bits(kernels(CONCAT, *arguments), [ops.concat_2D_jagged(*arguments)])
    offsets[8700] = 0
    assert not kernels(CONCAT, *arguments)[0].any()


def test_split_reads_the_size_of_the_left_side_if_it_must(device):
    lefts, rights = offsets_of(LEFT), offsets_of(RIGHT)
    values = random_bits(sum(LEFT) + sum(RIGHT) + 2, 4)
    arguments = (values.to(device), None, None, lefts.to(device), rights.to(device), 2)
    results = [side.cpu() for side in ops.split_2D_jagged(80, *arguments)]
    assert_same_bits(results, plain.split(values, lefts, rights, 2, sum(LEFT)))


def assert_same_gradients(ours, theirs, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    results, expected = ours(*inputs), theirs(*inputs)
    upstream = [torch.randn_like(result) for result in results]
    grads = [torch.autograd.grad(outputs, inputs, upstream) for outputs in (results, expected)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize("dense_right", [False, True])
def test_gradients_of_concat_and_split(device, dense_right):
    torch.manual_seed(0)
    lefts, rights = offsets_of(LEFT), offsets_of([3] * 6 if dense_right else RIGHT)
    left, right = (torch.randn(n, 5, device=device) for n in (lefts[-1] + 2, rights[-1]))
    sides = (70, 3, lefts.to(device), None if dense_right else rights.to(device), 2)
    assert_same_gradients(
        lambda a, b: [ops.concat_2D_jagged(a, b, *sides)],
        lambda a, b: [plain.concat(a, b, lefts, rights, 2)],
        *(left, right),
    )
    assert_same_gradients(
        lambda x: ops.split_2D_jagged(0, x, *sides, len(left)),
        lambda x: plain.split(x, lefts, rights, 2, len(left)),
        torch.randn(len(left) + len(right), 5, device=device),
    )


def test_gradients_of_the_padding_conversions(device):
    torch.manual_seed(0)
    offsets, rows = offsets_of(LEFT).to(device), sum(LEFT) + 2
    assert_same_gradients(
        lambda x: [ops.jagged_to_padded_dense(x, offsets, 4, 7.0)],
        lambda x: [plain.pad(x, offsets, 4, 7.0)],
        torch.randn(rows, 2, 3, device=device),
    )
    assert_same_gradients(
        lambda x: [ops.dense_to_jagged(x, offsets, rows)],
        lambda x: [plain.unpad(x, offsets, rows)],
        torch.randn(len(LEFT), 4, 3, device=device),
    )
