"""What only a GPU shows: 64-bit addresses, large batches and the absence of waits."""

import pytest
import torch
from support.op_cases.jagged import JAGGED_CASES
from support.op_cases.registry import CASES
from support.oracles.jagged import assert_same_bits, caller_on, offsets_of, random_bits

pytestmark = pytest.mark.gpu
ops = torch.ops.tensorrt_llm


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.mark.parametrize("width", [1, 1024], ids=["rows", "elements"])
def test_moves_more_than_2_to_the_31(width):
    require_memory(12)
    long = 2**31 // width + 5
    left = torch.empty(long + 3, width, dtype=torch.uint8, device="cuda").random_()
    right = torch.empty(7, width, dtype=torch.uint8, device="cuda").random_()
    lefts, rights = (offsets_of(n, torch.int64).cuda() for n in ([long, 3], [3, 4]))
    out = ops.concat_2D_jagged(left, right, long, 4, lefts, rights, 1)
    parts = [right[:1], left[:long], right[1:4], left[long:], right[4:]]
    assert all(map(torch.equal, out.split([len(part) for part in parts]), parts))
    sides = ops.split_2D_jagged(0, out, None, None, lefts, rights, 1, len(left))
    assert all(map(torch.equal, sides, (left, right)))
    del out, sides

    half = long // 2 + 1
    offsets = offsets_of([half, len(left) - half - 1, 1], torch.int64).cuda()
    dense = ops.jagged_to_padded_dense(left, offsets, half + 3, 9.0)
    assert torch.equal(dense[1, : len(left) - half - 1], left[half:-1])
    assert torch.equal(dense[2, 0], left[-1]) and (dense[2, 1:] == 9).all()
    assert torch.equal(ops.dense_to_jagged(dense, offsets, len(left)), left)


def test_a_table_of_more_than_2_to_the_31_elements():
    require_memory(6)
    table = torch.zeros(2**22 + 2, 512, dtype=torch.float16, device="cuda")
    table[-2:] = torch.randint(8, (2, 512))
    indices = torch.tensor([2**22] * 130 + [2**22 + 1], dtype=torch.int32, device="cuda")
    out = ops.jagged_embedding_bag(table, indices, offsets_of([130, 1]).cuda())
    assert torch.equal(out, torch.stack([130 * table[-2], table[-1]]))


def test_100_000_sequences_agree_with_the_cpu():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, (2, 100_000), generator=generator)
    lengths[0, 70_000] = 5000
    lefts, rights = (offsets_of(row.tolist()) for row in lengths)
    left, right = (random_bits(int(offsets[-1]), 4) for offsets in (lefts, rights))
    # Small integers add up exactly in any order.
    table = torch.randint(8, (50, 8), generator=generator).float()
    for name, *arguments in [
        ("lengths_to_offsets", lengths[0]),
        ("concat_2D_jagged", left, right, 0, 0, lefts, rights, 2),
        ("split_2D_jagged", 0, torch.cat([left, right]), None, None, lefts, rights, 2),
        ("jagged_to_padded_dense", left, lefts, 2, 1.0),
        ("dense_to_jagged", random_bits(100_000, 2, 4), lefts, len(left)),
        (
            "jagged_embedding_bag",
            table,
            torch.randint(50, (len(left),), generator=generator),
            lefts,
        ),
    ]:
        assert_same_bits(*(caller_on(device)(name, *arguments) for device in ("cuda", "cpu")))


def test_offsets_of_more_blocks_than_one_step_adds():
    lengths = torch.randint(9, (2048 * 2050,), dtype=torch.int32, device="cuda")
    assert torch.equal(ops.lengths_to_offsets(lengths)[1:], lengths.cumsum(0, dtype=torch.int32))


@pytest.mark.parametrize("name", JAGGED_CASES)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_never_waits_for_the_gpu(name):
    arguments = CASES[name].arguments(40, "cuda")
    expected = getattr(ops, name)(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = getattr(ops, name)(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_capture_of_split_asks_for_the_size_of_the_left_side():
    arguments = CASES["split_2D_jagged"].arguments(9, "cuda")[:-1]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        arguments[1].neg_()
        with pytest.raises(ValueError, match="pass its number of rows as total_len_left"):
            ops.split_2D_jagged(*arguments)


def test_split_of_garbage_offsets_keeps_the_number_of_rows():
    values, offsets = torch.ones(6, 2, device="cuda"), torch.tensor([0, 2**40], device="cuda")
    left, right = ops.split_2D_jagged(0, values, None, None, offsets, torch.zeros_like(offsets))
    assert (len(left), len(right), left.any().item()) == (6, 0, False)
