import pytest
import torch
from support.kernels import op_worker
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, moved, widened
from support.oracles.hstu import (
    INVALID_OFFSETS,
    bmm_by_sequence,
    bmm_gradients,
    offsets_from,
    with_grad_op,
)

import serrate.plugins  # noqa: F401

NAME = "jagged_dense_bmm_broadcast_add"
bmm = getattr(torch.ops.tensorrt_llm, NAME)


def arguments_for(lengths, k=16, n=24, dtype=torch.float32, spare=0):
    draw, count = Draw(dtype=dtype), len(lengths)
    operands = [draw.floats(sum(lengths) + spare, k), draw.floats(count, k, n)]
    return [0, offsets_from(lengths), *operands, draw.floats(count, n)]


def grad_for(arguments):
    return Draw(dtype=arguments[2].dtype, seed=1).floats(len(arguments[2]), arguments[3].shape[2])


def assert_follows_contract(result, arguments):
    assert_as_accurate(result, bmm_by_sequence(*arguments), bmm_by_sequence(*widened(arguments)))


def gradients(run, arguments, grad):
    offsets, jagged, dense = arguments[1:4]
    if run.place != "interpreter":
        found = bmm_gradients(bmm, *moved([offsets, arguments[2:], grad], run.place))
        return [each.cpu() for each in found]
    # Short chunks, so that short sequences take the path of long ones.
    sums = run.worker.call(with_grad_op, "launch", 64, [offsets, jagged, grad, True])
    return [run(NAME, 0, offsets, grad, dense.mT), *sums]


def assert_gradients_match_autograd(found, arguments, grad):
    given = [arguments[1], arguments[2:], grad]
    plain, exact = (bmm_gradients(bmm_by_sequence, *each) for each in (given, widened(given)))
    for answers in zip(found, plain, exact, strict=True):
        assert_as_accurate(*answers)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (37, 67), (72, 264), (16, 136), (0, 8), (8, 0)])
@pytest.mark.parametrize("half", [False, True])
def test_widths_and_empty_sequences_forward_and_backward(run, k, n, half):
    arguments = arguments_for([0, 130, 1], k, n, run.half if half else torch.float32, spare=2)
    assert_follows_contract(run(NAME, *arguments), arguments)
    grad = grad_for(arguments)
    found = gradients(run, arguments, grad)
    assert_gradients_match_autograd(found, arguments, grad)
    assert not found[1][0].any() and not found[2][0].any()


def test_gradients_of_long_sequences(run):
    chunk = 64 if run.place == "interpreter" else 4096
    arguments = arguments_for([chunk, 5, 3 * chunk + 9, chunk - 14, chunk], dtype=run.half)
    grad = grad_for(arguments)
    assert_gradients_match_autograd(gradients(run, arguments, grad), arguments, grad)


@pytest.mark.parametrize("position", [2, 3, 4], ids=["jagged", "dense", "bias"])
def test_one_gradient_alone_from_an_expanded_one(device, position):
    arguments = arguments_for([4, 0, 9])
    ones = torch.ones(13, 24)
    expected = bmm_gradients(bmm_by_sequence, arguments[1], arguments[2:], ones)[position - 2]
    arguments = moved(arguments, device)
    arguments[position].requires_grad_()
    bmm(*arguments).sum().backward()
    torch.testing.assert_close(arguments[position].grad.cpu(), expected)


def test_gradients_pass_opcheck(device):
    arguments = moved(arguments_for([4, 0, 9]), device)
    for operand in arguments[2:]:
        operand.requires_grad_()
    report = torch.library.opcheck(getattr(torch.ops.tensorrt_llm, f"_{NAME}"), tuple(arguments))
    assert set(report.values()) == {"SUCCESS"}


def test_agrees_with_fbgemm():
    pytest.importorskip("fbgemm_gpu", reason="needs fbgemm-gpu-cpu")
    arguments = arguments_for([0, 30, 1, 7], 19, 11)
    offsets, grad = arguments[1].long(), grad_for(arguments)

    def theirs(_, offsets, jagged, dense, bias):
        result = torch.ops.fbgemm.jagged_dense_bmm(jagged, offsets, dense, 30)[0]
        return result + bias.repeat_interleave(offsets.diff(), 0)

    torch.testing.assert_close(bmm(*arguments), theirs(0, offsets, *arguments[2:]))
    torch.testing.assert_close(
        *(bmm_gradients(function, offsets, arguments[2:], grad) for function in (bmm, theirs))
    )


def test_rounds_once(run):
    # The matmul alone would round to 1, and the sum to 0.
    jagged = torch.tensor([[1.0, 2.0**-12]], dtype=run.half)
    ones = torch.ones(1, 2, 1, dtype=run.half)
    assert run(NAME, 0, offsets_from([1]), jagged, ones, -ones[:, 0]).item() == 2.0**-12


@pytest.mark.gpu
def test_fp32_follows_the_tf32_switch(monkeypatch):
    jagged, dense = torch.full((1, 1), 1 + 2.0**-20).cuda(), torch.ones(1, 1, 1).cuda()
    for precision, expected in (("ieee", 1 + 2.0**-20), ("tf32", 1)):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        assert bmm(0, offsets_from([1]).cuda(), jagged, dense, None).item() == expected


def test_strided_views_and_no_bias(run):
    _, offsets, jagged, dense, bias = arguments_for([9, 11], dtype=run.half)
    unaligned = torch.cat([jagged.new_zeros(1), jagged.flatten()])[1:].view(jagged.shape)
    for operands in (
        [jagged.repeat(1, 2)[:, :16], dense.mT.contiguous().mT, None],
        [jagged.T.contiguous().T, dense[:1].expand(dense.shape), bias[:1].expand(bias.shape)],
        [unaligned, dense.repeat_interleave(2, 2)[..., ::2], bias.T.contiguous().T],
    ):
        arguments = [7, offsets.long().repeat_interleave(2)[::2], *operands]
        assert_follows_contract(run(NAME, *arguments), arguments)


@pytest.mark.parametrize("k", [16, 12])
def test_nan_stays_in_its_sequence_and_spare_rows_are_zero(run, k):
    arguments = arguments_for([5, 7, 6], k, dtype=run.half, spare=4)
    grad = grad_for(arguments)
    clean = [run(NAME, *arguments), *gradients(run, arguments, grad)]
    for rows in (arguments[2], grad):
        rows[5:12] = rows[18:] = torch.nan
    arguments[3][1] = arguments[4][1] = torch.nan
    found = [run(NAME, *arguments), *gradients(run, arguments, grad)]
    for result, expected, own in zip(found, clean, [slice(5, 12)] * 2 + [1] * 2, strict=True):
        expected[own] = torch.nan
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert not found[0][18:].any() and not found[1][18:].any()


@pytest.mark.parametrize(("lengths", "spare"), [([0, 0], 0), ([], 3)])
def test_no_rows_or_no_sequences(run, lengths, spare):
    arguments = arguments_for(lengths, spare=spare)
    assert torch.equal(run(NAME, *arguments), torch.zeros(spare, 24))
    found = gradients(run, arguments, grad_for(arguments))
    torch.testing.assert_close(found, [torch.zeros_like(x) for x in arguments[2:]])


@pytest.mark.parametrize("offsets", INVALID_OFFSETS, ids=str)
def test_invalid_offsets_give_zeros_in_the_kernels_and_raise_on_the_cpu(run_kernel, offsets):
    arguments = arguments_for([5, 4, 11], dtype=run_kernel.half)
    arguments[1] = torch.tensor(offsets)
    found = [run_kernel(NAME, *arguments), *gradients(run_kernel, arguments, grad_for(arguments))]
    assert all((each == 0).all() for each in found)
    with pytest.raises(ValueError, match=f"{NAME}: seq_offsets"):
        bmm(*arguments)


def test_more_tiles_than_one_step_of_the_table(run_kernel):
    lengths = [0] * 4500
    lengths[0], lengths[2047], lengths[2048], lengths[-1] = 3, 130, 1, 2
    arguments = arguments_for(lengths, 8, 8, run_kernel.half, spare=1)
    assert_follows_contract(run_kernel(NAME, *arguments), arguments)


def test_100_000_sequences(device):
    arguments = arguments_for([0, 3, 1, 2], 4, 5)
    grad = grad_for(arguments)
    expected = [bmm_by_sequence(*arguments)]
    expected += bmm_gradients(bmm_by_sequence, arguments[1], arguments[2:], grad)
    *operands, grad = (torch.cat([x] * 25_000).to(device) for x in (*arguments[2:], grad))
    offsets = offsets_from([0, 3, 1, 2] * 25_000).to(device)
    found = [bmm(0, offsets, *operands), *bmm_gradients(bmm, offsets, operands, grad)]
    for result, part in zip(found, expected, strict=True):
        torch.testing.assert_close(result.cpu(), torch.cat([part] * 25_000))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 252], ids=["copy engine", "pointers"])
def test_more_than_2_to_the_31_elements(width):
    arguments = arguments_for([200, 56], width, width, torch.bfloat16)
    copies, grad = 2**31 // arguments[2].numel() + 2, grad_for(arguments)
    *operands, grads = (torch.cat([x.cuda()] * copies) for x in (*arguments[2:], grad))
    offsets = offsets_from([200, 56] * copies).cuda()
    assert_follows_contract(bmm(0, offsets, *operands)[-256:], arguments)
    found = [each.chunk(copies)[-1] for each in bmm_gradients(bmm, offsets, operands, grads)]
    assert_gradients_match_autograd(found, arguments, grad)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, torch.zeros(2), "seq_offsets is torch.float32"),
        (2, torch.zeros(4), r"jagged has shape \[4\]"),
        (2, torch.zeros(4, 16).double(), "jagged is torch.float64"),
        (2, torch.zeros(1, 16).expand(2**30 + 1, 16), "jagged has 1073741825 rows but the limit"),
        (3, torch.zeros(2, 16, 24), r"dense has shape \[2, 16, 24\] but must be \[1, 16, N\]"),
        (3, torch.zeros(1, 15, 24), r"dense has shape \[1, 15, 24\]"),
        (3, torch.zeros(1, 16, 24).half(), "dense is torch.float16"),
        (4, torch.zeros(24), r"bias has shape \[24\]"),
        (4, torch.zeros(1, 23), r"bias has shape \[1, 23\] but must be \[1, 24\]"),
    ],
)
def test_a_bad_argument_is_named(position, value, message):
    arguments = arguments_for([4])
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        bmm(*arguments)


@pytest.mark.parametrize(("capability", "kib"), [(80, 99), (120, 99), (90, 227)])
def test_fits_shared_memory(compiler, capability, kib):
    arguments = arguments_for([9], 256, 256, torch.bfloat16)
    shared = compiler.call(op_worker.compile_kernels, NAME, arguments, capability)
    assert 0 < max(shared.values()) <= kib * 1024


def test_backward_compiles_once_and_fits_shared_memory(compiler):
    def kernels(lengths):
        arguments = arguments_for(lengths, 128, 128, torch.bfloat16)
        given = [*arguments[1:3], grad_for(arguments), True]
        return compiler.call(with_grad_op, "compile_kernels", 4096, given, 120)

    first = kernels([9, 3])
    assert 0 < max(first.values()) <= 99 * 1024
    assert kernels([1]) == kernels([16, 5000, 0]) == first
