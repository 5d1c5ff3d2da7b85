import itertools

import pytest
import torch
from support.kernels import op_worker
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, widened
from support.oracles.hstu import INVALID_OFFSETS, hstu_by_sequence, hstu_mask, offsets_from

from serrate.plugins import OPS

hstu_mha = torch.ops.tensorrt_llm.hstu_mha


def arguments_for(lengths, targets=None, rule=(0, 0), dtype=torch.float32, sizes=(1, 16, 16)):
    draw, (heads, d, dv) = Draw(dtype=dtype), sizes
    q, k, v = (draw.floats(sum(lengths), heads, width) for width in (d, d, dv))
    targets = None if targets is None else torch.tensor(targets)
    return [10, d**-0.5, q, k, v, offsets_from(lengths), targets, *rule]


def assert_follows_contract(result, arguments):
    assert_as_accurate(result, hstu_by_sequence(*arguments), hstu_by_sequence(*widened(arguments)))


def visible_keys(run, lengths, targets, rule):
    """Each row's mask, read from the op: every score is the same and the values are one-hot."""
    positions = torch.cat([torch.arange(length) for length in lengths])
    v = torch.nn.functional.one_hot(positions, -(-max(lengths) // 8) * 8)[:, None].to(run.half)
    q = torch.ones(len(v), 1, 8, dtype=run.half)
    targets = None if targets is None else torch.tensor(targets)
    seen = run("hstu_mha", 1, 1.0, q, q, v, offsets_from(lengths), targets, *rule)[:, 0]
    # A key that was counted twice would show as 2.
    return [part[:, : len(part)] for part in (seen / 8).round().split(lengths)]


def test_a_mask_worked_by_hand(run):
    rows = ["111110", "111110", "111000", "001100", "000110", "000011"]
    expected = torch.tensor([[int(cell) for cell in row] for row in rows])
    assert torch.equal(hstu_mask(6, 1, 1, 2), expected.bool())
    assert torch.equal(visible_keys(run, [6], [1], (1, 2))[0].long(), expected)


@pytest.mark.parametrize("rule", [(0, 0), (2, 0), (0, 1), (0, 3), (1, 3), (2**40, 2**40)], ids=str)
def test_masks_of_short_sequences(run, rule):
    lengths, targets = zip(*[(1, 1), (2, 0), (3, 1), (4, 1), (4, 4), (7, 2)], strict=True)
    for n, t, seen in zip(lengths, targets, visible_keys(run, lengths, targets, rule), strict=True):
        assert torch.equal(seen.float(), hstu_mask(n, t, *rule).float()), (n, t)


def test_cpu_masks_at_every_small_size():
    cases = [(n, t) for n in range(1, 7) for t in range(n + 1)]
    lengths, targets = zip(*cases, strict=True)
    for rule, counts in itertools.product(itertools.product((0, 1, 3), (0, 1, 4)), (targets, None)):
        arguments = arguments_for(lengths, counts, rule)
        exact = hstu_by_sequence(*widened(arguments))
        torch.testing.assert_close(hstu_mha(*arguments), exact.float())
        torch.testing.assert_close(OPS["hstu_mha"].reference(*widened(arguments))[0], exact)


@pytest.mark.parametrize(
    ("targets", "rule"),
    [(None, (0, 0)), (220, (0, 2)), (10, (40, 0)), (100, (33, 140))],
    ids=["causal", "skips to candidates", "window", "long context"],
)
def test_masks_across_tiles(run, targets, rule):
    (seen,) = visible_keys(run, [250], targets and [targets], rule)
    assert torch.equal(seen.float(), hstu_mask(250, targets, *rule).float())


def test_long_sequences_with_random_rules(run):
    """Past the length at which tiles are reordered. A GPU takes many more draws."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(12 if run.place == "cuda" else 1):
        extra, targets, window, context = torch.randint(300, (4,), generator=generator).tolist()
        lengths, rule = [0, 650 + extra, 3], (window * (window % 2), context * (context % 3 > 0))
        arguments = arguments_for(lengths, [0, targets, 1], rule, run.half, (1, 128, 128))
        reference = OPS["hstu_mha"].reference
        exact = reference(*widened(arguments))[0]
        assert_as_accurate(run("hstu_mha", *arguments), reference(*arguments)[0], exact)


@pytest.mark.parametrize("sizes", [(3, 1, 5), (2, 24, 40), (1, 256, 130)], ids=str)
@pytest.mark.parametrize("half", [False, True])
def test_head_sizes_and_empty_sequences(run, sizes, half):
    dtype = run.half if half else torch.float32
    arguments = arguments_for([0, 35, 0, 1, 0], [0, 4, 0, 0, 0], (0, 2), dtype, sizes)
    assert_follows_contract(run("hstu_mha", *arguments), arguments)


@pytest.mark.parametrize("shift", [-12.0, -4.0, 30.0])
def test_scores_far_from_zero(run, shift):
    for dtype in {run.half, torch.float16}:
        arguments = arguments_for([40], dtype=dtype)
        arguments[2][..., 0], arguments[3][..., 0] = 4, shift
        assert_follows_contract(run("hstu_mha", *arguments), arguments)


def test_strided_views(run):
    arguments = arguments_for([9, 11], [2, 3], dtype=run.half, sizes=(2, 16, 16))
    q, k, v, offsets, targets = arguments[2:7]
    expected = run("hstu_mha", *arguments)
    arguments[2:5] = torch.stack([q, k, v], 1).unbind(1)
    arguments[5:7] = (x.long().repeat_interleave(2)[::2] for x in (offsets, targets))
    assert torch.equal(run("hstu_mha", *arguments), expected)
    unaligned = torch.cat([v.new_zeros(1), v.flatten()])[1:].view(v.shape)
    arguments[2:5] = q.mT.contiguous().mT, k[:, :1].expand(k.shape), unaligned
    assert_follows_contract(run("hstu_mha", *arguments), arguments)


@pytest.mark.parametrize("width", [16, 12])
def test_nan_stays_in_its_sequence_and_spare_rows_are_zero(run, width):
    arguments = arguments_for([5, 7, 6, 4], dtype=run.half, sizes=(1, width, width))
    arguments[5] = arguments[5][:-1]
    clean = run("hstu_mha", *arguments)
    for tensor in arguments[2:5]:
        tensor[5:12] = tensor[18:] = torch.nan
    result = run("hstu_mha", *arguments)
    assert result[5:12].isnan().all()
    assert torch.equal(result[:5], clean[:5]) and torch.equal(result[12:18], clean[12:18])
    assert (result[18:] == 0).all()


def test_no_rows_and_no_sequences(run):
    assert run("hstu_mha", *arguments_for([0, 0], [0, 0])).shape == (0, 1, 16)
    arguments = arguments_for([3])
    arguments[5:7] = offsets_from([]), torch.zeros(0, dtype=torch.int64)
    assert torch.equal(run("hstu_mha", *arguments), torch.zeros(3, 1, 16))


@pytest.mark.parametrize("offsets", INVALID_OFFSETS, ids=str)
def test_invalid_offsets_give_zeros_in_the_kernel_and_raise_on_the_cpu(run_kernel, offsets):
    arguments = arguments_for([5, 4, 11], [1, 1, 1], dtype=run_kernel.half)
    arguments[5] = torch.tensor(offsets)
    assert (run_kernel("hstu_mha", *arguments) == 0).all()
    with pytest.raises(ValueError, match="hstu_mha: seq_offsets"):
        hstu_mha(*arguments)


def test_invalid_targets_are_clamped_in_the_kernel_and_raise_on_the_cpu(run_kernel):
    wrong, clamped = (arguments_for([5, 4, 11], t) for t in ([-(2**40), 5, 2**32 + 1], [0, 4, 11]))
    assert torch.equal(run_kernel("hstu_mha", *wrong), run_kernel("hstu_mha", *clamped))
    with pytest.raises(ValueError, match=r"num_targets has 5 at index 1 .* length, 4"):
        hstu_mha(*arguments_for([5, 4], [5, 5]))


def test_100_000_sequences(device):
    arguments = arguments_for([0, 3, 1, 2], [0, 1, 0, 2], (0, 1), sizes=(1, 16, 16))
    q, k, v = (x.repeat(25_000, 1, 1).to(device) for x in arguments[2:5])
    offsets, targets = offsets_from([0, 3, 1, 2] * 25_000), arguments[6].repeat(25_000)
    result = hstu_mha(*arguments[:2], q, k, v, offsets.to(device), targets.to(device), 0, 1)
    expected = hstu_by_sequence(*arguments).repeat(25_000, 1, 1)
    torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 124], ids=["copy engine", "pointers"])
def test_more_than_2_to_the_31_elements(width):
    arguments = arguments_for([100, 28], [9, 1], dtype=torch.bfloat16, sizes=(4, width, width))
    copies = 2**31 // arguments[2].numel() + 2
    arguments[2:5] = [arguments[2]] * 3
    x, targets = arguments[2].cuda().repeat(copies, 1, 1), arguments[6].cuda().repeat(copies)
    result = hstu_mha(*arguments[:2], x, x, x, offsets_from([100, 28] * copies).cuda(), targets)
    assert_follows_contract(result[-128:], arguments)
    assert torch.equal(result[128:], result[:-128])


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, 0, "max_seq_len is 0 but must be at least 1"),
        (1, float("nan"), "alpha is nan"),
        (2, torch.zeros(4, 16), r"q has shape \[4, 16\]"),
        (3, torch.zeros(4, 1, 8), "k has shape .* must match q's"),
        (3, torch.zeros(4, 1, 16).half(), "k is torch.float16"),
        (4, torch.zeros(5, 1, 16), "v has shape .* q's rows and heads"),
        (4, torch.zeros(4, 1, 257), "v has head size 257"),
        (5, torch.zeros(2), "seq_offsets is torch.float32"),
        (6, torch.zeros(2, dtype=torch.int64), r"num_targets has shape \[2\] but must be \[1\]"),
        (6, torch.zeros(1), "num_targets is torch.float32"),
        (7, -1, "max_attn_len is -1"),
        (8, -1, "contextual_seq_len is -1"),
    ],
)
def test_a_bad_argument_is_named(position, value, message):
    arguments = arguments_for([4])
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        hstu_mha(*arguments)


def test_backward_is_refused():
    arguments = arguments_for([4])
    arguments[2].requires_grad_()
    with pytest.raises(NotImplementedError, match="hstu_mha has no gradient"):
        hstu_mha(*arguments).sum().backward()


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "kib"),
    [
        (80, torch.bfloat16, 128, 99),
        (120, torch.float16, 256, 99),
        (120, torch.float32, 256, 99),
        (90, torch.bfloat16, 128, 227),
    ],
)
def test_fits_shared_memory(compiler, capability, dtype, width, kib):
    arguments = arguments_for([9], [1], dtype=dtype, sizes=(4, width, width))
    shared = compiler.call(op_worker.compile_kernels, "hstu_mha", arguments, capability)
    assert 0 < max(shared.values()) <= kib * 1024
