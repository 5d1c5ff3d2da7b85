"""`jagged_sum`, `jagged_softmax` and `jagged_broadcast`, against PyTorch on each sequence."""

import pytest
import torch
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate
from support.oracles.hstu import INVALID_OFFSETS
from support.oracles.jagged import offsets_of

ops = torch.ops.tensorrt_llm


def softmax(values, lengths):
    *sequences, spare = values.split([*lengths, len(values) - sum(lengths)])
    return torch.cat([*(rows.softmax(0) for rows in sequences), torch.zeros_like(spare)])


def total(values, lengths):
    return torch.stack([rows.sum(0) for rows in values[: sum(lengths)].split(lengths)])


def broadcast(dense, lengths, spare):
    rows = dense.repeat_interleave(torch.tensor(lengths), 0)
    return torch.cat([rows, dense.new_zeros(spare, *dense.shape[1:])])


@pytest.mark.parametrize(("name", "plain"), [("jagged_softmax", softmax), ("jagged_sum", total)])
@pytest.mark.parametrize(
    ("lengths", "shape", "dtype"),
    [([1, 0, 300, 7], (), torch.float32), ([3, 20, 0], (3, 6), torch.float16)],
)
def test_sequences_with_spare_rows_of_nan(anywhere, name, plain, lengths, shape, dtype):
    values = Draw(dtype=dtype).floats(sum(lengths) + 2, *shape, 2, scale=30)[..., 0]
    values[-2:] = torch.nan
    (result,) = anywhere(name, values, offsets_of(lengths))
    assert_as_accurate(result, plain(values, lengths), plain(values.double(), lengths))


def test_softmax_of_infinities_and_nan_is_pytorchs(anywhere):
    values = torch.tensor([0, -torch.inf, 0, -torch.inf, torch.nan, 1, torch.inf, 1, -1e30])
    lengths = [3, 1, 2, 2, 1]
    (result,) = anywhere("jagged_softmax", values, offsets_of(lengths))
    torch.testing.assert_close(result, softmax(values, lengths), equal_nan=True)


def test_broadcast_moves_any_type_and_view(anywhere):
    lengths, floats = [2, 0, 5], Draw().floats(3, 4, 6)
    for dense in (floats.mT, floats[:, 1].half(), torch.tensor([7, -1, 2**40])):
        (result,) = anywhere("jagged_broadcast", dense, offsets_of(lengths), 9)
        torch.testing.assert_close(result, broadcast(dense, lengths, 2), rtol=0, atol=0)


def test_no_rows_and_no_sequences(anywhere):
    nothing, empty = torch.ones(0, 2), offsets_of([0, 0])
    assert torch.equal(*anywhere("jagged_sum", nothing, empty), torch.zeros(2, 2))
    assert torch.equal(*anywhere("jagged_softmax", nothing, empty), nothing)
    assert torch.equal(*anywhere("jagged_broadcast", nothing, empty[:1], 3), torch.zeros(3, 2))


def test_kernels_give_zeros_for_invalid_offsets(kernels):
    values, offsets = torch.ones(20, 3), torch.tensor(INVALID_OFFSETS[3])
    assert not kernels("jagged_softmax", values, offsets)[0].any()
    assert not kernels("jagged_sum", values, offsets)[0].any()
    assert not kernels("jagged_broadcast", values[:3], offsets, 20)[0].any()


def test_the_gradients_of_target_attention(device):
    lengths, draw = [4, 0, 9], Draw(device)
    offsets, grad = offsets_of(lengths).to(device), draw.floats(3, 5)
    leaves = [draw.floats(15, 5).requires_grad_(), draw.floats(3, 5).requires_grad_()]
    items, targets = leaves
    scores = (items * ops.jagged_broadcast(targets, offsets, 15)).sum(1, keepdim=True)
    ours = ops.jagged_sum(ops.jagged_softmax(scores, offsets) * items, offsets)
    pairs = zip(items[:13].split(lengths), targets, strict=True)
    plain = torch.stack([(rows @ target).softmax(0) @ rows for rows, target in pairs])
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (ours, plain)))


def test_softmax_against_fbgemm():
    reason = "needs the fbgemm-gpu-cpu of requirements-dev.txt"
    pytest.importorskip("fbgemm_gpu", reason=reason, exc_type=ImportError)
    values, offsets = Draw().floats(500, 3), Draw().offsets(100, 500).long()
    theirs, _ = torch.ops.fbgemm.jagged_softmax(values, offsets, 500)
    torch.testing.assert_close(ops.jagged_softmax(values, offsets), theirs)


def test_bad_arguments_are_named():
    values, offsets = torch.ones(3, 2), offsets_of([1, 2])
    for name, arguments, message in [
        ("jagged_sum", (values[0, 0], offsets), r"values has shape \[\]"),
        ("jagged_softmax", (values.long(), offsets), "values is torch.int64"),
        ("jagged_softmax", (values[:2], offsets), "offsets ends at 3"),
        ("jagged_broadcast", (values, offsets, 3), "offsets has 3 entries .* 3 sequences"),
        ("jagged_broadcast", (values[:2], offsets, 2), "offsets ends at 3"),
        ("jagged_broadcast", (values[:2], offsets, -1), "total_len is -1"),
    ]:
        with pytest.raises(ValueError, match=f"{name}: {message}"):
            getattr(ops, name)(*arguments)
