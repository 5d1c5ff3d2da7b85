"""The CPU paths against FBGEMM on 100,000 sequences. Other tests hold the kernels to these."""

import pytest
import torch

import serrate.plugins  # noqa: F401

ops = torch.ops.tensorrt_llm
SEQUENCES = 100_000


@pytest.fixture(scope="module")
def fbgemm():
    reason = (
        "needs the fbgemm-gpu-cpu of requirements-dev.txt, which is built for one torch release"
    )
    pytest.importorskip("fbgemm_gpu", reason=reason, exc_type=ImportError)
    return torch.ops.fbgemm


def drawn(seed, dtype=torch.int64):
    """Lengths, a quarter of them 0 and one long, and rows to go with them."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (SEQUENCES,), generator=generator, dtype=dtype)
    lengths[seed] = 500
    return lengths, torch.randn(int(lengths.sum()), 3, generator=generator)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_lengths_to_offsets(fbgemm, dtype):
    lengths, _ = drawn(0, dtype)
    assert_equal(ops.lengths_to_offsets(lengths), fbgemm.asynchronous_complete_cumsum(lengths))


@pytest.mark.parametrize("max_len", [2, 5])
def test_jagged_to_padded_dense(fbgemm, max_len):
    lengths, values = drawn(1)
    offsets = fbgemm.asynchronous_complete_cumsum(lengths)
    theirs = fbgemm.jagged_to_padded_dense(values, [offsets], [max_len], -2.5)
    assert_equal(ops.jagged_to_padded_dense(values, offsets, max_len, -2.5), theirs)


def test_dense_to_jagged(fbgemm):
    offsets = fbgemm.asynchronous_complete_cumsum(drawn(2)[0].clamp(max=4))
    dense, rows = torch.arange(SEQUENCES * 12.0).view(SEQUENCES, 4, 3), int(offsets[-1])
    theirs, _ = fbgemm.dense_to_jagged(dense, [offsets], rows)
    assert_equal(ops.dense_to_jagged(dense, offsets, rows), theirs)


@pytest.mark.parametrize("prefix", [0, 2])
def test_concat_and_split(fbgemm, prefix):
    """FBGEMM has no concat, but it can put the pieces of every sequence in that order."""
    (left_lengths, left), (right_lengths, right) = drawn(3), drawn(4)
    first = right_lengths.clamp(max=prefix)
    pieces = torch.cat([left_lengths, torch.stack([first, right_lengths - first], 1).flatten()])
    each = torch.arange(SEQUENCES)
    order = torch.stack([SEQUENCES + 2 * each, each, SEQUENCES + 2 * each + 1], 1).flatten()
    theirs, _ = fbgemm.jagged_index_select(torch.cat([left, right]), pieces, order)

    offsets = [fbgemm.asynchronous_complete_cumsum(x) for x in (left_lengths, right_lengths)]
    assert_equal(ops.concat_2D_jagged(left, right, 500, 500, *offsets, prefix), theirs)
    assert_equal(ops.split_2D_jagged(1000, theirs, None, None, *offsets, prefix), (left, right))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_embedding_bag(fbgemm, mode, weighted):
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        DenseTableBatchedEmbeddingBagsCodegen,
        PoolingMode,
    )

    bags = DenseTableBatchedEmbeddingBagsCodegen(
        [(50, 8)], pooling_mode=PoolingMode[mode.upper()], use_cpu=True
    ).requires_grad_(False)
    generator, offsets = torch.Generator().manual_seed(5), ops.lengths_to_offsets(drawn(5)[0])
    # Small integers add up exactly in any order.
    table = bags.split_embedding_weights()[0].random_(8, generator=generator)
    ids = torch.randint(50, (int(offsets[-1]),), generator=generator)
    weights = (ids % 3).float() if weighted else None
    ours = ops.jagged_embedding_bag(table, ids, offsets, mode, weights)
    torch.testing.assert_close(ours, bags(ids, offsets, weights))
