"""Pruning, the portable packed form, and the matmul with it."""

import math

import pytest
import torch
from support.oracles.attention import assert_as_accurate
from support.tensors import floats
from torch.nn import functional

ops = torch.ops.tensorrt_llm


def pruned_by_loop(weight):
    rows = weight.tolist()
    for row in rows:
        for start in range(0, len(row), 4):
            group = range(start, min(start + 4, len(row)))
            for column in sorted(group, key=lambda column: -abs(row[column]))[2:]:
                row[column] = 0
    return torch.tensor(rows, dtype=weight.dtype).reshape(weight.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_prune_keeps_the_two_largest_and_the_earlier_of_a_tie(call, dtype):
    for weight in (floats(70, 37), floats(64, 5).round().T, floats(0, 4), floats(3, 0)):
        weight = weight.to(dtype)
        assert torch.equal(call("sparse_prune", weight)[0], pruned_by_loop(weight))


def test_the_packed_form_of_a_worked_row(call):
    groups = [[1, 0, 0, 2], [0, 3, 4, 0], [0, 5, 0, 0], [0, 0, 6, 0], [0, 0, 7, 8], [9, 10, 0, 0]]
    values, meta = call("sparse_pack", torch.tensor(groups).half().view(1, 24))
    assert values.tolist() == [[1, 2, 3, 4, 5, 0, 0, 6, 7, 8, 9, 10, 0, 0, 0, 0]]
    assert meta.view(torch.uint32).tolist() == [[0xCC4E8D9C]]


@pytest.mark.parametrize("shape", [(70, 96), (3, 37), (0, 32), (2, 0)])
def test_unpack_inverts_pack_exactly(call, shape):
    weight = pruned_by_loop(floats(*shape, dtype=torch.bfloat16) * (floats(*shape, seed=1) > -0.5))
    weight[:1, :4] = torch.tensor([math.nan, 0, 0, -math.inf])[: shape[1]]
    (found,) = call("sparse_unpack", *call("sparse_pack", weight))
    wanted = functional.pad(weight, (0, -shape[1] % 32))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_a_weight_that_is_not_2_4_raises_on_the_cpu_and_is_pruned_by_the_kernel(run_kernel):
    weight = floats(2, 32)
    with pytest.raises(ValueError, match="row 0, columns 0 to 3; prune it with sparse_prune"):
        ops.sparse_pack(weight)
    packed = run_kernel.all("sparse_pack", weight)
    assert torch.equal(ops.sparse_unpack(*packed), pruned_by_loop(weight))


@pytest.mark.parametrize(
    ("lead", "width", "depth", "has_bias"),
    [
        ((), 70, 288, True),
        ((3,), 20, 1024, False),
        ((2, 9), 5, 37, False),
        ((3, 11), 24, 100, True),
        ((40,), 16, 64, False),
        ((0,), 16, 32, True),
        ((2,), 16, 0, True),
    ],
)
def test_linear_matches_the_dense_matmul(run, lead, width, depth, has_bias):
    x, weight = floats(*lead, depth, dtype=run.half), floats(width, depth, dtype=run.half, seed=1)
    operands = [x, ops.sparse_prune(weight), floats(width, dtype=run.half)][: 2 + has_bias]
    found = run("sparse_linear", x, *ops.sparse_pack(operands[1]), *operands[2:])
    exact = functional.linear(*(operand.double() for operand in operands))
    assert_as_accurate(found, functional.linear(*operands), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [8192, 8192 + 96])
def test_linear_at_a_size_that_keeps_the_pipeline_full(depth):
    x, weight = floats(16, depth).cuda(), ops.sparse_prune(floats(4100, depth).cuda())
    found = ops.sparse_linear(x, *ops.sparse_pack(weight))
    assert_as_accurate(found, x @ weight.T, x.double() @ weight.T.double())


def test_bad_arguments_are_named():
    values, meta = ops.sparse_pack(ops.sparse_prune(floats(8, 64)))
    for arguments, message in (
        ([floats(2, 32), values, meta], r"input has shape \[2, 32\].*64 columns"),
        ([floats(2, 64).float(), values, meta], "input is torch.float32"),
        ([floats(2, 64), values, meta[:, :1]], r"values has shape \[8, 32\] and meta \[8, 1\]"),
        ([floats(2, 64), values, meta, floats(7)], r"bias has shape \[7\] but must be \[8\]"),
        ([floats(2, 64), values, meta * 0], "columns 0 and 0 in row 0, group 0"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.sparse_linear(*arguments)
