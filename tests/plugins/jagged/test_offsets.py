"""`lengths_to_offsets`, and what each op makes of bad offsets and other bad arguments."""

import pytest
import torch
from support.oracles.jagged import offsets_of

ops = torch.ops.tensorrt_llm
ROWS = 300
GOOD = offsets_of([100, 0, 200], torch.int64)
BAD = {
    "starts at 1 but must start at 0": [1, 100, 100, 300],
    "falls from 200 to 100 at index 2": [0, 200, 100, 300],
    "ends at 301 but there are only 300 rows": [0, 100, 100, 301],
    "falls from 0 to -5": [0, -5, 100, 300],
    "ends at 4294967596": [0, 100, 100, 2**32 + 300],
    "starts at -9223372036854775808": [-(2**63), 2**63 - 1, -(2**63), 2**63 - 1],
}
VALUES, IDS = torch.ones(ROWS, 2), torch.zeros(ROWS, dtype=torch.int64)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("count", [0, 1, 2047, 2048, 5000])
def test_lengths_to_offsets(anywhere, count, dtype):
    top = 9 if dtype == torch.int32 else 2**40
    lengths = torch.randint(top, (2 * count,), generator=torch.Generator().manual_seed(0))
    lengths = lengths.to(dtype)[::2]
    expected = offsets_of(lengths.tolist(), dtype)
    torch.testing.assert_close(anywhere("lengths_to_offsets", lengths), [expected], rtol=0, atol=0)


def test_kernels_turn_a_negative_length_into_offsets_that_fall(kernels):
    assert kernels("lengths_to_offsets", torch.tensor([2, -1, 3]))[0].tolist() == [0, 2, 1, 4]


def calls_with(offsets):
    """Each op's name, its arguments, and the value of a row that no sequence owns."""
    twice = torch.ones(2 * ROWS, 2)
    return [
        ("concat_2D_jagged", (VALUES, VALUES, 0, 0, offsets, GOOD, 1), 0),
        ("concat_2D_jagged", (VALUES, VALUES, 100, 0, None, offsets, 1), 0),
        ("split_2D_jagged", (0, twice, None, None, GOOD, offsets, 1, ROWS), 0),
        ("split_2D_jagged", (0, twice, None, 100, offsets, None, 1), 0),
        ("jagged_to_padded_dense", (VALUES, offsets, 4, 7.0), 7),
        ("dense_to_jagged", (torch.ones(3, 4, 2), offsets, ROWS), 0),
        ("jagged_embedding_bag", (VALUES, IDS, offsets, "max"), 0),
    ]


@pytest.mark.parametrize("fault", BAD)
def test_bad_offsets_raise_on_the_cpu_and_in_the_checking_mode(device, fault, monkeypatch):
    if device == "cuda":
        monkeypatch.setenv("SERRATE_CHECK_VALUES", "1")
    for name, arguments, _ in calls_with(torch.tensor(BAD[fault])):
        arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments]
        with pytest.raises(ValueError, match=rf"{name}: offsets\w* {fault}"):
            getattr(ops, name)(*arguments)


@pytest.mark.parametrize("fault", BAD)
def test_kernels_treat_every_sequence_as_empty_given_bad_offsets(kernels, fault):
    for name, arguments, filler in calls_with(torch.tensor(BAD[fault])):
        assert all((out == filler).all() for out in kernels(name, *arguments)), name


def test_bad_lengths_and_ids_raise_on_the_cpu_and_in_the_checking_mode(device, monkeypatch):
    if device == "cuda":
        monkeypatch.setenv("SERRATE_CHECK_VALUES", "1")
    with pytest.raises(ValueError, match="lengths has -1 at index 1"):
        ops.lengths_to_offsets(torch.tensor([2, -1], device=device))
    with pytest.raises(ValueError, match=r"add up to 6442450941 .* use torch\.int64"):
        ops.lengths_to_offsets(torch.full((3,), 2**31 - 1, dtype=torch.int32, device=device))
    for wrong in (-1, ROWS):
        bag = VALUES, torch.tensor([0, wrong]), offsets_of([2])
        with pytest.raises(ValueError, match=f"has {wrong} at index 1 but the table has 300 rows"):
            ops.jagged_embedding_bag(*(x.to(device) for x in bag))


def test_garbage_does_not_size_what_split_allocates():
    with pytest.raises(ValueError, match="offsets_left ends at 1099511627776"):
        ops.split_2D_jagged(0, VALUES, None, None, torch.tensor([0, 2**40]), offsets_of([0]))


REFUSED = {
    "concat_2D_jagged": [
        ((IDS, VALUES, 0, 0, GOOD, GOOD), r"values_left has shape \[300\]"),
        ((VALUES, VALUES.half(), 0, 0, GOOD, GOOD), "values_right is torch.float16"),
        ((VALUES, VALUES[:, :1], 0, 0, GOOD, GOOD), "values_right has width 1"),
        ((VALUES, VALUES, 0, 0, GOOD.float(), GOOD), "offsets_left is torch.float32"),
        ((VALUES, VALUES, 0, 0, GOOD, GOOD[:3]), "offsets_right has 3 entries"),
        ((VALUES, VALUES, 0, 0, GOOD, GOOD, -1), "n_prefix_from_right is -1"),
        ((VALUES, VALUES, 0, 99, GOOD), "values_right has 300 rows .* 99 for each of 3"),
        ((VALUES, VALUES, 100, 50), "values_left has 300 rows .* 100 for each of 4"),
        ((VALUES, VALUES, None, 0, None, GOOD), "needs offsets_left, or max_len_left"),
    ],
    "split_2D_jagged": [
        ((0, IDS, None, None, GOOD, GOOD), r"values has shape \[300\]"),
        ((0, VALUES, None, None, GOOD[:0], GOOD), "offsets_left is empty"),
        ((0, VALUES, None, -1, GOOD), "max_len_right is -1"),
        ((0, VALUES, None, 101, GOOD), "max_len_right = 101 take 303"),
        ((0, VALUES, 3, 4), "values has 300 rows but 42 sequences"),
        ((0, VALUES, None, None, GOOD, GOOD, 0, 301), "total_len_left is 301"),
        (
            (0, VALUES, 1, None, None, GOOD, 0, 4),
            "total_len_left is 4 but the dense side makes it 3",
        ),
    ],
    "lengths_to_offsets": [
        ((VALUES,), r"lengths has shape \[300, 2\]"),
        ((VALUES[0],), "lengths is torch.float32"),
    ],
    "jagged_to_padded_dense": [
        ((VALUES[0, 0], GOOD, 1), r"values has shape \[\]"),
        ((VALUES, GOOD, -1), "max_len is -1"),
        ((IDS.byte(), GOOD, 1, -1.0), "padding_value is -1.0 .* 0 to 255"),
        ((IDS, GOOD, 1, torch.nan), "padding_value is nan"),
    ],
    "dense_to_jagged": [
        ((IDS, GOOD, 1), r"dense has shape \[300\]"),
        ((VALUES, GOOD, ROWS), "offsets has 4 entries .* 300 sequences"),
        ((VALUES[:3], GOOD, -1), "total_len is -1"),
    ],
    "jagged_embedding_bag": [
        ((VALUES.long(), IDS, GOOD), "table is torch.int64"),
        ((VALUES, IDS.float(), GOOD), "indices is torch.float32"),
        ((VALUES, IDS, GOOD, "min"), "mode is 'min'"),
        ((VALUES, IDS, GOOD, "max", IDS.float()), "per_sample_weights needs mode 'sum'"),
        ((VALUES, IDS, GOOD, "sum", IDS.half()), "per_sample_weights is torch.float16"),
        ((VALUES, IDS, GOOD, "sum", VALUES[0]), r"per_sample_weights has shape \[2\]"),
    ],
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_arguments_are_named(name):
    for arguments, message in REFUSED[name]:
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            getattr(ops, name)(*arguments)
