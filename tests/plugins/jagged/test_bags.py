"""`jagged_embedding_bag`, against PyTorch's `embedding_bag`."""

import pytest
import torch
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, widened
from support.oracles.jagged import offsets_of
from torch.nn.functional import embedding_bag

NAME, ENTRIES = "jagged_embedding_bag", 50
every_mode = pytest.mark.parametrize("mode", ["sum", "mean", "max"])


def bags(lengths, width=8, dtype=torch.float32):
    draw = Draw(dtype=dtype)
    indices = torch.randint(ENTRIES, (sum(lengths),), generator=draw.generator)
    return draw.floats(ENTRIES, width), indices, offsets_of(lengths)


def pytorch(table, indices, offsets, mode, weights=None):
    starts = offsets[:-1].long()
    return embedding_bag(indices.long(), table, starts, mode=mode, per_sample_weights=weights)


def assert_is_pooled(results, *arguments):
    assert_as_accurate(*results, pytorch(*arguments), pytorch(*widened(arguments)))


@every_mode
def test_bags_on_either_side_of_a_chunk(anywhere, mode):
    arguments = *bags([1, 0, 127, 128, 0, 129, 300, 0]), mode
    assert_is_pooled(anywhere(NAME, *arguments), *arguments)


def test_a_bag_of_more_chunks_than_one_step_adds(anywhere):
    arguments = *bags([5, 128 * 9 + 3], 128), "sum"
    assert_is_pooled(anywhere(NAME, *arguments), *arguments)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float16, 1), (torch.float16, 123), (torch.bfloat16, 64), (torch.float32, 132)],
    ids=str,
)
def test_weights_types_and_widths(anywhere, dtype, width):
    table, indices, offsets = bags([3, 0, 20], width, dtype)
    arguments = table, indices.int(), offsets.long(), "sum", Draw(dtype=dtype).floats(23)
    assert_is_pooled(anywhere(NAME, *arguments), *arguments)


def test_narrow_types_add_up_in_fp32(anywhere):
    table, indices = torch.tensor([[2048.0], [1.0]]).half(), torch.tensor([0] + [1] * 200)
    assert anywhere(NAME, table, indices, offsets_of([201]))[0].item() == 2248


def test_strided_views(anywhere):
    table, indices, offsets = bags([3, 0, 20], 9)
    weights = Draw().floats(46)[::2]
    indices, offsets = (x.repeat_interleave(2)[::2] for x in (indices, offsets))
    for view in (table[:, 1:], table[:, ::2]):
        arguments = view, indices, offsets, "sum", weights
        assert_is_pooled(anywhere(NAME, *arguments), *arguments)


def test_spare_indices_and_weights_affect_nothing(anywhere):
    table, indices, offsets = bags([3, 0, 20])
    weights = Draw().floats(23)
    spare_indices = torch.cat([indices, torch.full((300,), -(2**40))])
    spare_weights = torch.cat([weights, torch.full((300,), torch.nan)])
    results = anywhere(NAME, table, spare_indices, offsets, "sum", spare_weights)
    assert_is_pooled(results, table, indices, offsets, "sum", weights)


@every_mode
def test_nan_stays_in_its_bag(anywhere, mode):
    table = torch.tensor([[-1.0], [torch.nan], [-torch.inf]])
    (out,) = anywhere(NAME, table, torch.tensor([0, 0, 1, 0, 2]), offsets_of([1, 3, 0, 1]), mode)
    torch.testing.assert_close(
        out.T, torch.tensor([[-1, torch.nan, 0, -torch.inf]]), equal_nan=True
    )


def test_a_bag_gives_the_same_bits_wherever_it_lies(anywhere):
    table, indices, offsets = bags([77, 300])
    (both,) = anywhere(NAME, table, indices, offsets)
    assert torch.equal(anywhere(NAME, table, indices[77:], offsets_of([300]))[0], both[1:])


@every_mode
@pytest.mark.parametrize(("lengths", "width"), [([], 4), ([0, 0], 4), ([2], 0)])
def test_nothing_to_pool(anywhere, mode, lengths, width):
    (out,) = anywhere(NAME, *bags(lengths, width), mode)
    assert torch.equal(out, torch.zeros(len(lengths), width))


@every_mode
def test_kernels_take_an_id_out_of_range_for_a_row_of_zeros(kernels, mode):
    table, indices, offsets = bags([2, 1, 200])
    wrong = [0, 2, 50, 202]
    indices[wrong] = torch.tensor([-1, ENTRIES, 2**32 + 1, -(2**63)])
    results = kernels(NAME, table, indices, offsets, mode)
    indices[wrong] = ENTRIES
    assert_is_pooled(results, torch.cat([table, torch.zeros(1, 8)]), indices, offsets, mode)
