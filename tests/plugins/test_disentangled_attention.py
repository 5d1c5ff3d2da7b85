"""`disentangled_attention`, against Hugging Face's DeBERTa-v2 layer."""

from itertools import accumulate

import pytest
import torch
from support.kernels import op_worker
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, moved, widened
from support.oracles.deberta import deberta_by_sequence, deberta_scale

from serrate.plugins import OPS
from serrate.plugins.attention.deberta_buckets import buckets_from_rule

ops = torch.ops.tensorrt_llm
NAME = "disentangled_attention"
TABLES = ("key_table", "query_table")


def batch(lengths, heads=1, d=16, dtype=torch.float32, rule=(16, 40), tables=TABLES, spare=0):
    draw, span = Draw(dtype=dtype), rule[0] if rule[0] > 0 else rule[1]
    call = {name: draw.floats(sum(lengths) + spare, heads, d) for name in "qkv"}
    call["offsets"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    call |= {name: draw.floats(2 * span, heads, d) if name in tables else None for name in TABLES}
    scale = deberta_scale(d, len(tables))
    return call | {"scale": scale, "position_buckets": rule[0], "max_distance": rule[1]}


def assert_is_deberta(result, call):
    assert_as_accurate(result, deberta_by_sequence(**call), deberta_by_sequence(**widened(call)))


@pytest.mark.parametrize("rule", [(256, 512), (256, 1024), (128, 512), (32, 128), (5, 16)], ids=str)
def test_rows_are_hugging_faces_at_every_distance(rule):
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    relative, span = torch.arange(-5000, 5000), rule[0]
    expected = (make_log_bucket_position(relative, *rule).long() + span).clamp(0, 2 * span - 1)
    assert torch.equal(buckets_from_rule(2 * span, *rule).rows(relative), expected)


@pytest.mark.parametrize(("half", "lengths"), [(False, [1, 0, 33]), (True, [64, 200])])
def test_lengths_past_a_tile_and_past_the_last_bucket(run, half, lengths):
    call = batch(lengths, dtype=run.half if half else torch.float32)
    assert_is_deberta(run(NAME, **call), call)
    assert_is_deberta(OPS[NAME].reference(*call.values(), None)[0], call)


@pytest.mark.parametrize(
    "options",
    [{"tables": TABLES[:1]}, {"tables": TABLES[1:]}, {"rule": (-1, 20)}, {"d": 72}],
    ids=["c2p", "p2c", "no buckets", "wide heads"],
)
def test_forms(run, options):
    call = batch([66], heads=2, dtype=run.half, **options)
    assert_is_deberta(run(NAME, **call), call)


def test_masked_keys_and_spare_rows_are_left_out_even_if_nan(run):
    # Padded on the right, on the left, with holes, wholly masked, and spare.
    mask = [torch.arange(70) < 3, torch.arange(70) > 4, Draw().mask(70), torch.arange(8) > 4]
    call = batch([70, 70, 70, 5], dtype=run.half, spare=3) | {"key_mask": torch.cat(mask)}
    poisoned = {name: call[name].clone() for name in "qkv"}
    for name, tensor in poisoned.items():
        tensor[-3:] = tensor[~call["key_mask"] & (name != "q")] = torch.nan
    assert_is_deberta(run(NAME, **call | poisoned), call)


def test_strided_views(run):
    call = batch([20], heads=2)
    views = {name: call[name].permute(2, 0, 1).contiguous().permute(1, 2, 0) for name in TABLES}
    views |= dict(zip("qkv", torch.stack([call[name] for name in "qkv"], 1).unbind(1), strict=True))
    assert_is_deberta(run(NAME, **call | views), call)


@pytest.mark.parametrize(("lengths", "heads"), [([], 1), ([0, 0], 1), ([3], 0)])
def test_empty_inputs(run, lengths, heads):
    assert run(NAME, **batch(lengths, heads)).shape == (sum(lengths), heads, 16)


@pytest.mark.parametrize("values", [[2, 5, 10], [0, 7, 3], [0, 2**32 + 5]], ids=str)
def test_kernel_answers_invalid_offsets_with_zeros(run_kernel, values):
    assert (run_kernel(NAME, **batch([10]) | {"offsets": torch.tensor(values)}) == 0).all()


def test_cpu_path_in_several_blocks(monkeypatch):
    monkeypatch.setattr("serrate.plugins.attention.attention_cpu.BLOCK_SCORES", 1)
    call = batch([40, 3], heads=2) | {"key_mask": Draw().mask(43)}
    assert_is_deberta(ops.disentangled_attention(**call), call)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_at_a_models_size(dtype):
    call = batch([1141, 37, 512], heads=2, d=64, dtype=dtype, rule=(256, 512))
    call["key_mask"] = Draw().mask(1690) | (torch.arange(1690) < 1300)
    assert_is_deberta(ops.disentangled_attention(**moved(call, "cuda")), call)


def test_fits_the_shared_memory_of_the_smallest_gpus(compiler):
    arguments = [*batch([4], d=64, dtype=torch.bfloat16).values()]
    shared = compiler.call(op_worker.compile_kernels, NAME, arguments, 120)
    assert 0 < max(shared.values()) <= 99 * 1024


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict.fromkeys(TABLES), "key_table and query_table are both None"),
        ({"key_table": torch.ones(32, 32)}, r"key_table has shape \[32, 32\] but must be \[2 \*"),
        ({"query_table": torch.ones(30, 2, 16)}, r"query_table has .* must be \[32, 2, 16\]"),
        ({"key_table": torch.ones(32, 2, 16).half()}, "key_table is torch.float16"),
        ({"position_buckets": 8}, r"the tables have 32 rows but must have 2 \* position_buckets"),
        ({"position_buckets": 2}, "position_buckets is 2 but must be from 4 to 1024"),
        ({"max_distance": 9}, "max_distance is 9 but must be from 10 to 16384"),
        (batch([6], 2, rule=(5, 2**14)), "max_distance is 16384, which"),
        (
            dict.fromkeys(TABLES, torch.ones(3, 2, 16)) | {"position_buckets": -1},
            "the tables have 3",
        ),
        ({"scale": torch.nan}, "scale is nan"),
        ({"key_mask": torch.ones(5)}, r"key_mask has shape \[5\]"),
    ],
)
def test_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=f"{NAME}: {message}"):
        ops.disentangled_attention(**batch([6], heads=2) | change)
