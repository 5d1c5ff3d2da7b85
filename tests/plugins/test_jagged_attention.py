"""`jagged_attention`, against PyTorch's attention with Hugging Face's bias."""

from itertools import accumulate

import pytest
import torch
from support.kernels import op_worker
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, sdpa_by_sequence, t5_bias, widened
from torch.nn.functional import scaled_dot_product_attention

ops = torch.ops.tensorrt_llm
NAME = "jagged_attention"


def batch(lengths, heads=1, d=16, dv=None, dtype=torch.float32, spare=0):
    """q, k, v, offsets and a bias table."""
    draw, rows = Draw(dtype=dtype), sum(lengths) + spare
    q, k = (draw.floats(rows, heads, d, scale=d**-0.25) for _ in range(2))
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return [q, k, draw.floats(rows, heads, dv or d), offsets, draw.floats(heads, 32)]


def assert_is_attention(result, arguments, **options):
    exact = sdpa_by_sequence(*widened(arguments), **options)
    assert_as_accurate(result, sdpa_by_sequence(*arguments, **options), exact)


def check(run, arguments, **options):
    assert_is_attention(run(NAME, *arguments, **options), arguments, **options)


@pytest.mark.parametrize("half", [False, True])
def test_lengths_on_either_side_of_a_tile(run, half):
    dtype = run.half if half else torch.float32
    check(run, batch([1, 0, 63, 65, 0, 128, 129], dtype=dtype))


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "is_bidirectional": False}, {"is_bidirectional": False}],
    ids=["encoder", "decoder", "unidirectional"],
)
def test_sequence_longer_than_the_bias_varies(run, options):
    check(run, batch([3, 390], dtype=run.half), max_distance=70, **options)


@pytest.mark.parametrize(("d", "dv"), [(1, 1), (24, 7), (64, 64), (80, 128), (256, 200)])
def test_head_sizes(run, d, dv):
    check(run, batch([35, 2], heads=2, d=d, dv=dv, dtype=run.half))


@pytest.mark.parametrize("scale", [0.125, 0.0, -0.5])
def test_scales_with_and_without_a_bias(run, scale):
    arguments = batch([70])
    check(run, arguments, scale=scale)
    check(run, arguments[:4], scale=scale)


@pytest.mark.parametrize("half", [False, True])
def test_a_late_key_that_dwarfs_the_first_ones(run, half):
    q, k, v, offsets, table = batch([100], dtype=run.half if half else torch.float32)
    k[90] = 100 * q[5]
    check(run, [q, k, v, offsets, table])


def test_a_table_that_shuts_out_far_keys(run):
    q, k, v, offsets, table = batch([140])
    table[:, 15], table[:, 31] = -1e30, -torch.inf
    check(run, [q, k, v, offsets, table], max_distance=16)


@pytest.mark.parametrize("causal", [False, True])
def test_masked_keys_are_left_out_even_if_nan(run, causal):
    # Padded on the right, on the left, with holes, wholly masked, and not masked.
    lengths = [70, 135, 70, 5, 5]
    mask = [torch.arange(70) < 3, torch.arange(135) > 129, Draw().mask(70)]
    mask = torch.cat([*mask, torch.arange(10) >= 5])
    q, k, v, offsets, table = arguments = batch(lengths, dtype=run.half)
    options = {"causal": causal, "key_mask": mask}
    result = run(NAME, *arguments, **options)
    assert_is_attention(result, arguments, **options)
    assert not result[-10:-5].any()
    k, v = (x.masked_fill(~mask[:, None, None], torch.nan) for x in (k, v))
    assert_is_attention(run(NAME, q, k, v, offsets, table, **options), arguments, **options)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32], ids=str)
def test_any_nonzero_keeps_a_key(run, dtype):
    check(run, batch([20]), key_mask=(Draw().mask(20) * 2).to(dtype))


def test_strided_views(run):
    draw = Draw()
    q = draw.floats(30, 3, 2, 16)[:, 1]
    k = draw.floats(2, 16, 30).permute(2, 0, 1)
    v = draw.floats(30, 1, 19)[..., 3:].expand(30, 2, 16)
    offsets = torch.tensor([9, 0, 9, 11, 9, 30])[1::2]
    check(run, [q, k, v, offsets, draw.floats(32, 2).T], key_mask=draw.mask(60)[::2])


def test_table_of_another_precision(run):
    q, k, v, offsets, table = batch([20])
    check(run, [q, k, v, offsets, table.half()])


@pytest.mark.parametrize(("lengths", "heads"), [([], 1), ([0, 0], 1), ([3], 0)])
def test_empty_inputs(run, lengths, heads):
    assert run(NAME, *batch(lengths, heads, dv=5)).shape == (sum(lengths), heads, 5)


def test_nan_stays_in_its_sequence(run):
    arguments = batch([5, 9, 7], dtype=run.half)
    clean = run(NAME, *arguments)
    for tensor in arguments[:3]:
        tensor[5:14] = torch.nan
    result = run(NAME, *arguments)
    assert result[5:14].isnan().all()
    assert torch.equal(result[:5], clean[:5]) and torch.equal(result[14:], clean[14:])


@pytest.mark.parametrize("lengths", [[5, 9], []])
def test_spare_rows_affect_nothing_and_become_zero(run, lengths):
    arguments, used = batch(lengths, spare=140, dtype=run.half), sum(lengths)
    for tensor in arguments[:3]:
        tensor[used:] = torch.nan
    result = run(NAME, *arguments, key_mask=torch.ones(used + 140, dtype=torch.bool))
    assert_is_attention(result, arguments)
    assert (result[used:] == 0).all()


GARBAGE = [
    ([2, 5, 10], "starts at 2 but must start at 0"),
    ([-(2**31), 5, 10], "starts at -2147483648"),
    ([0, 7, 3, 10], "falls from 7 to 3 at index 2"),
    ([0, 2**31 - 1, -(2**31), 10], "falls from 2147483647"),
    ([0, 5, 11], "ends at 11 but there are only 10 rows"),
    ([0, 2**32 + 5], "ends at 4294967301"),
]


def garbage(values):
    q, k, v, _, table = batch([10])
    dtype = torch.int64 if max(values) >= 2**31 else torch.int32
    return [q, k, v, torch.tensor(values, dtype=dtype), table]


@pytest.mark.parametrize("values", [values for values, _ in GARBAGE], ids=str)
def test_kernel_answers_invalid_offsets_with_zeros(run_kernel, values):
    assert (run_kernel(NAME, *garbage(values)) == 0).all()


@pytest.mark.parametrize(("values", "message"), GARBAGE)
def test_invalid_offsets_raise_on_the_cpu_and_when_checking(device, monkeypatch, values, message):
    monkeypatch.setenv("SERRATE_CHECK_VALUES", str(int(device == "cuda")))
    with pytest.raises(ValueError, match=f"jagged_attention: offsets {message}"):
        ops.jagged_attention(*(tensor.to(device) for tensor in garbage(values)))


@pytest.mark.gpu
def test_checking_does_not_break_graph_capture(monkeypatch):
    monkeypatch.setenv("SERRATE_CHECK_VALUES", "1")
    arguments = [tensor.cuda() for tensor in batch([10])]
    expected, graph = ops.jagged_attention(*arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.jagged_attention(*arguments)
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("count", [2, 256, 257, 70_000])
def test_random_bits_as_offsets(count, dtype):
    q, k, v, _, table = (tensor.cuda() for tensor in batch([300]))
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(count)
    offsets = torch.randint(limits.min, limits.max, (count,), dtype=dtype, generator=generator)
    for values in (offsets, offsets.sort().values, offsets % 300 + 1):
        assert (ops.jagged_attention(q, k, v, values.cuda(), table) == 0).all()


@pytest.mark.parametrize("sequences", [255, 256])
def test_more_sequences_than_a_program_reads_at_once(run, sequences):
    check(run, batch([2, *[0] * (sequences - 3), 70, 3], spare=2))


def test_more_than_65535_sequences(device):
    # The CPU path takes a sequence at a time, so there most are empty.
    used = 70_000 if device == "cuda" else 100
    q, k, v, offsets, table = batch([0] * (70_000 - used) + [3] * used, heads=2)

    def dense(q, k, v, table):
        q, k, v = (x.view(used, 3, 2, 16).transpose(1, 2) for x in (q, k, v))
        result = scaled_dot_product_attention(q, k, v, t5_bias(table, 3, 3), scale=1.0)
        return result.transpose(1, 2).flatten(0, 1)

    result = ops.jagged_attention(*(x.to(device) for x in (q, k, v, offsets, table)))
    assert_as_accurate(result, dense(q, k, v, table), dense(*widened((q, k, v, table))))


def test_cpu_path_in_several_blocks_of_queries(monkeypatch):
    monkeypatch.setattr("serrate.plugins.attention.attention_cpu.BLOCK_SCORES", 1)
    arguments, options = batch([40, 3, 40]), {"causal": True, "key_mask": Draw().mask(83)}
    assert_is_attention(ops.jagged_attention(*arguments, **options), arguments, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("d", [64, 128])
def test_columns_of_a_merged_matmul_at_a_models_size(d, dtype):
    draw = Draw(dtype=dtype)
    merged, table = draw.floats(1700, 3, 2, d), draw.floats(2, 32, scale=4)
    offsets, mask = torch.tensor([0, 512, 549, 1690, 1690, 1690]).int(), draw.mask(1700)
    mask[:600] = True
    result = ops.jagged_attention(
        *merged.cuda().unbind(1), offsets.cuda(), table.cuda(), key_mask=mask.cuda()
    )
    assert_is_attention(result, [*merged.unbind(1), offsets, table], key_mask=mask)


@pytest.mark.gpu
def test_65536_tokens_in_linear_memory():
    length = 65_536
    q, k, v, _, table = arguments = batch([length], heads=2, d=64, dtype=torch.bfloat16)
    mask = torch.arange(length) != 40_000
    on_gpu = [tensor.cuda() for tensor in arguments]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = ops.jagged_attention(*on_gpu, key_mask=mask.cuda())
    assert torch.cuda.max_memory_allocated() - before < 1.1 * v.nbytes

    def some_rows(q, k, v, table, first):
        # Hugging Face's bias for these rows: the ends of a shorter one repeat.
        distance = torch.arange(length) - torch.arange(first, first + 4)[:, None]
        bias = t5_bias(table, 1, 401, query_offset=200)[:, 0][:, distance.clamp(-200, 200) + 200]
        q, k, v = (x.transpose(0, 1) for x in (q[first : first + 4], k, v))
        bias = bias.masked_fill(~mask, -torch.inf)
        return scaled_dot_product_attention(q, k, v, bias, scale=1.0).transpose(0, 1)

    for first in (0, 39_998, length - 4):
        exact = some_rows(*widened((q, k, v, table)), first)
        assert_as_accurate(result[first : first + 4], some_rows(q, k, v, table, first), exact)


@pytest.mark.gpu
def test_rows_past_2_to_the_31_elements():
    q, k, v, offsets, table = arguments = batch([3, 200, 100], d=64, dtype=torch.bfloat16)
    wide = torch.empty(303, 2**23 - 64, dtype=torch.bfloat16, device="cuda")
    views = wide[:, :192].view(303, 3, 1, 64).copy_(torch.stack([q, k, v], 1)).unbind(1)
    assert_is_attention(ops.jagged_attention(*views, offsets.cuda(), table.cuda()), arguments)


@pytest.mark.parametrize("capability", [80, 120])
@pytest.mark.parametrize(
    ("dtype", "d"),
    [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float16, 256), (torch.float32, 256)],
    ids=str,
)
def test_fits_the_shared_memory_of_the_smallest_gpus(compiler, capability, dtype, d):
    arguments = batch([4], d=d, dtype=dtype)
    shared = compiler.call(op_worker.compile_kernels, NAME, arguments, capability)
    assert 0 < max(shared.values()) <= 99 * 1024


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(6, 32)}, r"q has shape \[6, 32\] but must be \[rows, heads, head size\]"),
        ({"q": torch.ones(6, 2, 16).double()}, "q is torch.float64"),
        ({"v": torch.ones(6, 2, 16).half()}, "v is torch.float16 but must be torch.float32"),
        ({"k": torch.ones(6, 2, 8)}, r"k has shape \[6, 2, 8\] but must match q's"),
        ({"v": torch.ones(5, 2, 16)}, r"v has shape \[5, 2, 16\]"),
        ({"v": torch.ones(6, 2, 257)}, "v has head size 257 but the limits are 1 to 256"),
        (dict.fromkeys("qkv", torch.ones(1).expand(2**31, 2, 16)), "q has 2147483648 rows"),
        ({"offsets": torch.tensor([0.0, 6.0])}, "offsets is torch.float32"),
        ({"offsets": torch.tensor([[0, 6]])}, "offsets has shape"),
        ({"offsets": torch.zeros(0).long()}, "offsets is empty"),
        ({"bias_table": torch.ones(32, 2)}, "bias_table has shape .* transpose"),
        ({"max_distance": 8}, "max_distance is 8"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"key_mask": torch.ones(1, 6)}, r"key_mask has shape \[1, 6\] but must be \[6\]"),
    ],
)
def test_names_a_bad_argument(change, message):
    good = dict(zip(["q", "k", "v", "offsets", "bias_table"], batch([6], heads=2), strict=True))
    with pytest.raises(ValueError, match=f"jagged_attention: {message}"):
        ops.jagged_attention(**(good | change))


@pytest.mark.parametrize("index", [0, 4], ids=["q", "bias_table"])
def test_has_no_gradient(device, index):
    arguments = [tensor.to(device) for tensor in batch([6])]
    arguments[index].requires_grad_()
    result = ops.jagged_attention(*arguments)
    with pytest.raises(NotImplementedError, match="jagged_attention has no gradient"):
        result.sum().backward()
