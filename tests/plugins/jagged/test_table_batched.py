"""`table_batched_embedding_bag`, against PyTorch's `embedding_bag` and FBGEMM's CPU ops."""

from itertools import pairwise

import pytest
import torch
from support.op_cases.registry import Draw
from support.oracles.attention import assert_as_accurate, widened
from support.oracles.hstu import INVALID_OFFSETS
from support.oracles.jagged import offsets_of
from torch import nn
from torch.nn.functional import embedding_bag

from serrate.engine_builder import build_engine, load_engine
from serrate.plugins import quantize_table
from serrate.plugins.jagged import quantized_rows

NAME = "table_batched_embedding_bag"
op = getattr(torch.ops.tensorrt_llm, NAME)


def features(widths, lengths, dtype=torch.float32):
    """Tables of different sizes. `lengths` has a row for each feature."""
    draw = Draw(dtype=dtype)
    tables = [draw.floats(20 + 7 * f, width) for f, width in enumerate(widths)]
    ids = [
        torch.randint(len(table), (sum(row),), generator=draw.generator)
        for table, row in zip(tables, lengths, strict=True)
    ]
    return tables, torch.cat(ids), offsets_of([n for row in lengths for n in row])


def pytorch(tables, ids, offsets, mode="sum", weights=None):
    batch, parts = (len(offsets) - 1) // len(tables), []
    modes = (mode.split(",") * len(tables))[: len(tables)]
    for f, (start, end) in enumerate(pairwise(offsets[::batch].tolist())):
        starts = offsets[f * batch : (f + 1) * batch].long() - start
        own = None if weights is None else weights[start:end]
        bags = ids[start:end].long(), tables[f], starts
        parts.append(embedding_bag(*bags, mode=modes[f], per_sample_weights=own))
    return torch.cat(parts, 1)


def assert_is_pooled(results, *arguments):
    assert_as_accurate(*results, pytorch(*arguments), pytorch(*widened(arguments)))


def test_widths_modes_and_a_shared_table(anywhere):
    lengths = [[1, 0, 5, 2, 3], [0, 0, 0, 0, 0], [4, 1, 0, 0, 2], [1, 1, 1, 1, 6], [2, 0, 1, 0, 0]]
    tables, ids, offsets = features([32, 8, 264, 96, 32], lengths)
    tables[0] = tables[4]
    arguments = tables, ids, offsets, "sum,mean,mean,sum,mean"
    assert_is_pooled(anywhere(NAME, *arguments), *arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_weights_narrow_types_and_odd_widths(anywhere, dtype):
    tables, ids, offsets = features([1, 123, 64], [[3, 0], [2, 70], [0, 4]], dtype)
    arguments = tables, ids.int(), offsets.long(), "sum", Draw(dtype=dtype).floats(79)
    assert_is_pooled(anywhere(NAME, *arguments), *arguments)


def test_a_long_bag_and_a_short_one_give_the_same_bits_wherever_they_lie(anywhere):
    tables, ids, offsets = features([128], [[64, 65, 0, 3]])
    (out,) = anywhere(NAME, tables, ids, offsets, "mean")
    assert_is_pooled([out], tables, ids, offsets, "mean")
    (later,) = anywhere(NAME, tables, ids[64:], offsets_of([0] * 9 + [65, 0, 3]), "mean")
    assert torch.equal(later[9:], out[1:])


def test_more_features_than_one_launch_describes(anywhere):
    arguments = features([4] * 33, [[f % 2] for f in range(1, 34)])
    assert_is_pooled(anywhere(NAME, *arguments), *arguments)


def test_views_and_spare_rows(anywhere):
    (first, second), ids, offsets = features([9, 8], [[3, 0], [2, 4]])
    tables, weights = [first[:, 1:], second[:, ::2]], Draw().floats(9)
    spare_ids = torch.cat([ids, torch.tensor([-(2**40)])]).repeat_interleave(2)[::2]
    spare_weights = torch.cat([weights, torch.tensor([torch.nan])]).repeat_interleave(2)[::2]
    results = anywhere(NAME, tables, spare_ids, offsets, "sum", spare_weights)
    assert_is_pooled(results, tables, ids, offsets, "sum", weights)


def test_narrow_rows_add_up_in_fp32_and_nan_stays_in_its_bag(anywhere):
    table = torch.tensor([[2048.0], [1.0], [torch.nan]]).half()
    arguments = [table], torch.tensor([0, 1, 1, 1, 2]), offsets_of([4, 1, 0])
    (out,) = anywhere(NAME, *arguments, "sum", None, 8, torch.float32)
    torch.testing.assert_close(out.T, torch.tensor([[2051, torch.nan, 0]]), equal_nan=True)


@pytest.mark.parametrize("lengths", [[[], []], [[0, 0], [0, 0]]])
def test_nothing_to_pool(anywhere, lengths):
    (out,) = anywhere(NAME, *features([4, 0], lengths), "mean")
    assert torch.equal(out, torch.zeros(len(lengths[0]), 4))


@pytest.mark.parametrize(("bits", "widths"), [(8, [32, 7, 260]), (4, [32, 6, 264])])
def test_quantized_rows_beside_float_ones(anywhere, bits, widths):
    tables, ids, offsets = features([*widths, 8], [[3, 66], [2, 0], [1, 4], [1, 1]])
    packed, weights = [quantize_table(table, bits) for table in tables[:3]], Draw().floats(78)
    packed[0] = packed[0].view(torch.uint8)
    unpack = getattr(torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else '4bit'}_unpack")
    values = [unpack(table.view(torch.uint8)) for table in packed]
    results = anywhere(NAME, [*packed, tables[3]], ids, offsets, "sum", weights, bits)
    assert_is_pooled(results, [*values, tables[3]], ids, offsets, "sum", weights)


@pytest.fixture(scope="module")
def fbgemm():
    reason = "needs the fbgemm-gpu-cpu of requirements-dev.txt"
    return pytest.importorskip("fbgemm_gpu", reason=reason, exc_type=ImportError)


@pytest.mark.parametrize("bits", [8, 4])
def test_chunks_hold_the_bytes_that_fbgemm_writes(fbgemm, bits, monkeypatch):
    monkeypatch.setattr(quantized_rows, "_CHUNK_VALUES", 100)
    table, theirs = Draw().floats(50, 24), torch.ops.fbgemm
    table[7] = 3
    if bits == 8:
        expected = theirs.FloatToFused8BitRowwiseQuantized(table)
    else:
        expected = theirs.FloatToFusedNBitRowwiseQuantizedSBHalf(table, 4)
    assert torch.equal(quantize_table(table, bits).view(torch.uint8), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("mode", "weighted"), [("sum", True), ("mean", False), ("mean", True)])
def test_against_fbgemms_table_batched_bags(fbgemm, mode, weighted):
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        DenseTableBatchedEmbeddingBagsCodegen,
        PoolingMode,
    )

    draw, order = Draw(), [0, 1, 1, 2]
    bags = DenseTableBatchedEmbeddingBagsCodegen(
        [(50, 8), (70, 32), (60, 12)], order, pooling_mode=PoolingMode[mode.upper()], use_cpu=True
    ).requires_grad_(False)
    tables = [t.random_(8, generator=draw.generator) for t in bags.split_embedding_weights()]
    ids = torch.randint(50, (2000,), generator=draw.generator)
    offsets, weights = draw.offsets(4 * 100, 2000).long(), (ids % 3).float() if weighted else None
    ours = op([tables[t] for t in order], ids, offsets, mode, weights)
    torch.testing.assert_close(ours, bags(ids, offsets, weights))


def test_kernels_take_an_id_outside_its_own_table_for_a_row_of_zeros(kernels):
    tables, ids, offsets = features([8, 8], [[2, 70], [1, 3]])
    wrong = [0, 50, 72, 73]
    ids[wrong] = torch.tensor([20, -1, 2**32 + 1, -(2**63)])
    results = kernels(NAME, tables, ids, offsets, "mean")
    with pytest.raises(ValueError, match="has 20 at index 0 but the table of feature 0 has 20"):
        op(tables, ids, offsets)
    ids[wrong] = 27
    padded = [torch.cat([table, torch.zeros(28 - len(table), 8)]) for table in tables]
    assert_is_pooled(results, padded, ids, offsets, "mean")


def test_kernels_give_zeros_for_invalid_offsets(kernels):
    tables, ids, _ = features([8, 8, 8], [[5], [4], [11]])
    for offsets in INVALID_OFFSETS:
        assert not kernels(NAME, tables, ids, torch.tensor(offsets))[0].any()


def test_bad_arguments_are_named():
    (a, b), ids, offsets = features([8, 4], [[1, 2], [3, 4]])
    for arguments, message in [
        (([], ids, offsets), "tables is empty"),
        (([a, b.half()], ids, offsets), r"tables\[1\] is torch.float16"),
        (([a, b[0]], ids, offsets), r"tables\[1\] has shape \[4\]"),
        (([a, b.byte()], ids, offsets), r"tables\[1\] has rows of 4 bytes"),
        (([a, b, b], ids, offsets), r"offsets has 5 entries but must have 3 \* B \+ 1"),
        (([a, b], ids, offsets, "max"), "mode is 'max'"),
        (([a, b], ids, offsets, "sum,sum,sum"), "mode is 'sum,sum,sum'"),
        (([a, b], ids, offsets, "sum", a[0]), r"per_sample_weights has shape \[8\]"),
        (([a, b], ids, offsets, "sum", None, 2), "bits is 2"),
        (([a, b], ids, offsets, "sum", None, 8, torch.int32), "dtype is torch.int32"),
    ]:
        with pytest.raises(ValueError, match=f"{NAME}: {message}"):
            op(*arguments)
    for arguments, message in [
        ((a[:, :3], 4), "width 3"),
        ((a * 1e6, 4), "in row 0 .* finite in torch.float16"),
        ((a.index_fill(0, torch.tensor(5), torch.nan), 8), "from nan to nan in row 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            quantize_table(*arguments)


class TwoFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = Draw().weight(11, 8)

    def forward(self, ids, offsets):
        return op([self.table, self.table], ids, offsets, dtype=torch.float16).float()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_engine_keeps_the_given_type_at_any_precision(tmp_path):
    model, inputs = TwoFeatures(), {"ids": torch.arange(9), "offsets": offsets_of([2, 0, 4, 3])}
    path, axes = tmp_path / "model.onnx", {"ids": {0: "rows"}}
    torch.onnx.export(
        model, tuple(inputs.values()), path, input_names=[*inputs], dynamic_axes=axes, dynamo=False
    )
    path = build_engine(path, tmp_path / "engine", backend="torch", precision="bf16")
    with load_engine(path) as engine:
        (out,) = engine.run(inputs).values()
        torch.testing.assert_close(out.cpu(), model(**inputs))


@pytest.mark.gpu
def test_many_users_and_a_table_of_more_than_2_to_the_31_bytes():
    draw, widths = Draw(), [32, 64, 128, 256]
    lengths = torch.randint(80, (4, 3000), generator=draw.generator).tolist()
    tables, ids, offsets = features(widths, lengths, torch.float16)
    large = torch.empty(2**23 + len(tables[3]), 256, dtype=torch.float16, device="cuda")
    large[2**23 :] = tables[3]
    moved = ids.int().cuda()
    moved[offsets[3 * 3000] :] += 2**23
    out = op([*(table.cuda() for table in tables[:3]), large], moved, offsets.cuda())
    assert_is_pooled([out], tables, ids, offsets)
