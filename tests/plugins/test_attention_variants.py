"""`jagged_attention` with grouped heads, windows, ALiBi, a softcap and keys of their own."""

from itertools import accumulate

import pytest
import torch
from support.kernels import op_worker
from support.kernels.patching import with_constants
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, moved, sdpa_by_sequence, widened

from serrate.plugins import OPS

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


def slopes(heads):
    """ALiBi's, the steepest first."""
    return 2 ** (-8 * torch.arange(heads) / heads) * 0.84


def by_position(call):
    return [call.get(p.name, p.default) for p in OPS[NAME].parameters]


@pytest.mark.parametrize(
    ("heads", "key_heads", "d", "options"),
    [(3, 1, 16, {}), (4, 2, 80, {"causal": True}), (3, 1, 80, {"window_right": 5})],
    ids=["one key head", "two heads a tile", "tall tiles"],
)
def test_grouped_heads(run, heads, key_heads, d, options):
    check(run, batch([70, 3], None, heads, key_heads, d, 24, run.half), **options)


@pytest.mark.parametrize(
    ("left", "right", "causal"),
    [(0, 0, False), (5, 70, False), (64, 64, False), (70, 9, True), (3, -1, False)],
)
def test_windows(run, left, right, causal):
    call = batch([150, 2], dtype=run.half)
    check(run, call, window_left=left, window_right=right, causal=causal)


@pytest.mark.parametrize("keys", [2**31 - 2**16 - 1, 2**62])
def test_a_window_wider_than_any_sequence(run, keys):
    check(run, batch([70, 5], [3, 20], dtype=run.half), window_left=keys, window_right=keys)


def test_keys_far_outside_a_window_are_never_read(run):
    call, options = batch([320], dtype=run.half), {"window_left": 20, "window_right": 20}
    poisoned = call["v"].clone()
    poisoned[:64] = poisoned[-64:] = torch.nan
    result = run(NAME, **call | {"v": poisoned}, **options)
    assert torch.equal(result[128:192], run(NAME, **call, **options)[128:192])


def test_a_window_with_masked_keys_that_hold_nan(run):
    # Padded on the right, on the left, and with holes. Some windows hold no key.
    mask = torch.cat([torch.arange(140) < 3, torch.arange(100) > 89, Draw().mask(70)])
    call = batch([140, 100, 70], dtype=run.half)
    call |= {"key_mask": mask, "window_left": 66, "window_right": 2}
    hidden = {name: call[name].masked_fill(~mask[:, None, None], torch.nan) for name in "kv"}
    assert_is_attention(run(NAME, **call), call)
    assert_is_attention(run(NAME, **call | hidden), call)


@pytest.mark.parametrize("causal", [False, True])
def test_alibi(run, causal):
    check(run, batch([140, 3], heads=2, dtype=run.half), alibi_slopes=slopes(2), causal=causal)


@pytest.mark.parametrize(
    "options",
    [
        {"alibi_slopes": slopes(1), "causal": True, "key_mask": torch.arange(200) > 10},
        {"window_left": 100, "causal": True},
        {"window_left": 3, "window_right": 3},
    ],
    ids=["alibi", "causal window", "narrow window"],
)
def test_one_pass_is_enough_where_the_first_keys_are_far(interpreter, options):
    call, no_second_pass = batch([200]) | options, "attention.attention_kernel._attend_carefully"
    launch = (op_worker.launch, NAME, by_position(call))
    assert_is_attention(interpreter.call(with_constants, {no_second_pass: None}, *launch)[0], call)


def test_a_far_key_that_dwarfs_the_diagonal(run):
    call = batch([70])
    call["k"][2] = 100 * call["q"][68]
    check(run, call, alibi_slopes=slopes(1) / 8, window_left=66, softcap=200.0)


@pytest.mark.parametrize(("softcap", "scale"), [(1.5, 2.0), (50.0, -0.5)])
@pytest.mark.parametrize("half", [False, True])
def test_softcap(run, softcap, scale, half):
    call = batch([70], dtype=run.half if half else torch.float32)
    check(run, call, softcap=softcap, scale=scale)


@pytest.mark.parametrize("causal", [False, True])
def test_keys_of_their_own(run, causal):
    call = batch([3, 70, 0, 4, 5, 5], [140, 3, 6, 0, 9, 9], dtype=run.half)
    check(run, call, causal=causal, bias_table=Draw().floats(1, 32), is_bidirectional=not causal)


@pytest.mark.parametrize("keys", [[0, 0], [4, 0]])
def test_spare_rows_on_both_sides(run, keys):
    call = batch([5, 3], [9, 0] if any(keys) else keys)
    call |= {"offsets": offsets_of([5, 1]), "key_offsets": offsets_of(keys).long()}
    call["q"][6:] = call["k"][4:] = call["v"][4:] = torch.nan
    check(run, call)


@pytest.mark.parametrize(
    ("values", "empty"),
    [([1, 4, 9], 0), ([0, 4, 10], 0), ([0, -(2**40), 2**40], 0), ([0, 9, 4], 254)],
    ids=str,
)
def test_invalid_key_offsets_give_zeros_or_an_error(run, values, empty):
    call = batch([5, 3, *[0] * empty], [4, 5, *[0] * empty])
    call["key_offsets"] = torch.tensor(values + values[-1:] * empty)
    if run.place == "cpu":
        with pytest.raises(ValueError, match="jagged_attention: key_offsets"):
            run(NAME, **call)
    else:
        assert (run(NAME, **call) == 0).all()


def test_everything_at_once(run):
    call = batch([70, 3, 0, 5], [90, 0, 4, 5], heads=4, key_heads=2, dv=24)
    call |= {"bias_table": Draw().floats(4, 32), "alibi_slopes": slopes(8)[::2].half()}
    call |= {"window_left": 40, "window_right": 9, "softcap": 2.0, "key_mask": Draw().mask(99)}
    check(run, call)
    assert_is_attention(OPS[NAME].reference(*by_position(call))[0], call)


def test_cpu_path_in_several_blocks_of_queries(monkeypatch):
    monkeypatch.setattr("serrate.plugins.attention.attention_cpu.BLOCK_SCORES", 1)
    call = batch([40, 40, 50], [60, 60, 20], heads=2, key_heads=1)
    call |= {"window_left": 7, "causal": True, "alibi_slopes": slopes(2)}
    assert_is_attention(ops.jagged_attention(**call), call)


# Heads, key heads, head size and options, as in the models named.
MODELS = {
    "modernbert": (2, 2, 64, {"window_left": 64, "window_right": 64}),
    "qwen3": (4, 2, 128, {"causal": True}),
    "llama": (4, 1, 64, {"causal": True}),
    "mistral": (3, 1, 128, {"causal": True, "window_left": 255}),
    "embeddinggemma": (3, 1, 256, {"window_left": 256, "window_right": 256}),
    "gemma2": (2, 1, 256, {"causal": True, "window_left": 300, "softcap": 5.0}),
    "mpt": (2, 2, 128, {"causal": True, "alibi_slopes": slopes(2)}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_columns_of_a_merged_matmul_at_a_models_size(model, dtype):
    heads, key_heads, d, options = MODELS[model]
    draw, split = Draw(dtype=dtype), [heads, key_heads, key_heads]
    merged, mask = draw.floats(1700, sum(split), d), draw.mask(1700)
    mask[:1300] = True
    call = {
        "offsets": offsets_of([1141, 37, 512, 0]),
        "key_mask": mask,
        "scale": d**-0.5,
        **options,
    }
    result = ops.jagged_attention(*merged.cuda().split(split, 1), **moved(call, "cuda"))
    assert_is_attention(result, call | dict(zip("qkv", merged.split(split, 1), strict=True)))


@pytest.mark.parametrize(
    ("model", "capability", "kibibytes"), [("gemma2", 90, 227), ("mpt", 90, 113), ("mpt", 120, 99)]
)
def test_fits_in_shared_memory(compiler, model, capability, kibibytes):
    heads, key_heads, d, options = MODELS[model]
    call = batch([4], [9], heads, key_heads, d, dtype=torch.bfloat16) | options
    shared = compiler.call(op_worker.compile_kernels, NAME, by_position(call), capability)
    assert 0 < max(shared.values()) <= kibibytes * 1024


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            dict.fromkeys("kv", torch.ones(6, 3, 16)),
            "k has 3 heads but must have a divisor of q's 4",
        ),
        (dict.fromkeys("kv", torch.ones(6, 0, 16)), "k has 0 heads"),
        ({"v": torch.ones(6, 4, 16)}, r"v has shape \[6, 4, 16\] but must have k's rows and heads"),
        (dict.fromkeys("kv", torch.ones(5, 2, 16)), "k has 5 rows but q has 6; pass key_offsets"),
        ({"key_offsets": offsets_of([3, 3])}, "key_offsets has 3 entries but must have the 2"),
        ({"key_offsets": torch.tensor([0.0, 6.0])}, "key_offsets is torch.float32"),
        ({"window_left": -2}, "window_left is -2 but must be at least 0, or -1"),
        ({"window_right": -2}, "window_right is -2"),
        ({"alibi_slopes": torch.ones(2)}, r"alibi_slopes has shape \[2\] but must be \[4\]"),
        ({"alibi_slopes": torch.ones(4).long()}, "alibi_slopes is torch.int64"),
        ({"softcap": -1.0}, "softcap is -1.0"),
        ({"softcap": torch.inf}, "softcap is inf"),
    ],
)
def test_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=f"jagged_attention: {message}"):
        ops.jagged_attention(**batch([6], heads=4, key_heads=2) | change)
