"""The tile ops against PyTorch's Python references, and on a GPU against its CUDA op."""

import math

import pytest
import torch
from support.graphs.small import write_model
from support.kernels import op_worker
from support.oracles.jagged import assert_same_bits
from torch.sparse import _semi_structured_conversions as pytorch

from serrate.engine_builder import build_engine, load_engine

ops = torch.ops.tensorrt_llm
TILE = "sparse_semi_structured_tile"
SIGNED, BY_MAGNITUDE, CAUSAL = "largest_values_greedy", "largest_abs_values_greedy", "causal1122"


def halves(rows, columns, seed=0, dtype=torch.float16):
    """Never zero, so that a decoded matrix shows its mask."""
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    return (values + values.sign() / 8).to(dtype)


def without_ties(rows, columns, dtype):
    generator = torch.Generator().manual_seed(0)
    ranks = torch.rand(rows // 4, columns // 4, 16, generator=generator).argsort(-1) + 1
    ranks *= torch.randint(2, ranks.shape, generator=generator) * 2 - 1
    return ranks.unflatten(-1, (4, 4)).transpose(1, 2).reshape(rows, columns).to(dtype)


def causal_tile(tile):
    held = [0] * 4
    for row, count in enumerate((1, 1, 2, 2)):
        free = [column for column in range(4) if held[column] < 2]
        kept = sorted(free, key=lambda column: -tile[row][column])[:count]
        held = [n + (column in kept) for column, n in enumerate(held)]
        yield [column in kept for column in range(4)]


def expected(x, algorithm):
    if algorithm == CAUSAL:
        tiles = x.unfold(0, 4, 4).unfold(1, 4, 4).tolist()
        kept = torch.tensor([[list(causal_tile(tile)) for tile in row] for row in tiles])
        return x * kept.transpose(1, 2).reshape(x.shape)
    ranked = x.abs() if algorithm == BY_MAGNITUDE else x.clone()
    return x * (pytorch._sparse_semi_structured_tile(ranked) != 0)


def decoded(packed, meta):
    flat = meta.permute(2, 0, 1).reshape(len(packed), -1)
    return pytorch.sparse_semi_structured_to_dense_cutlass(packed, flat)


@pytest.mark.parametrize("algorithm", ["", BY_MAGNITUDE, CAUSAL])
def test_both_packings_decode_to_pytorchs_choice_ties_included(call, algorithm):
    x = halves(64, 64)
    x[32:] = x[32:].sign() * x[32:].abs().ceil()
    packed, meta, packed_t, meta_t, masks = call(TILE, x, algorithm)
    wanted = expected(x, algorithm)
    assert torch.equal(decoded(packed, meta), wanted)
    assert torch.equal(decoded(packed_t, meta_t), wanted.T)
    other = halves(64, 64, seed=1).masked_fill(wanted == 0, math.nan)
    kept = other.masked_fill(wanted == 0, 0)
    assert_same_bits(call("sparse_semi_structured_apply_dense", other, masks), [kept])
    applied, applied_t = call("sparse_semi_structured_apply", other, masks)
    assert torch.equal(decoded(applied, meta), kept)
    assert torch.equal(decoded(applied_t, meta_t), kept.T)


def test_a_worked_tile_and_its_place_among_the_masks(call):
    x = torch.zeros(32, 64).half()
    x[12:16, 16:20] = torch.tensor([[4, 3, 2, 1], [-1, -3, 0.6, 0.5], [1, 2, 3, 4], [10, 2, -1, 5]])
    masks = call(TILE, x, BY_MAGNITUDE)[-1]
    assert masks[1, 2].tolist() == [0x33, 0xCC, 0x33, 0xCC, 0x63, 0x9C, 0x33, 0xCC]


def test_words_sit_where_the_two_layouts_put_them(call):
    x = halves(256, 128)
    cutlass, flat = ops.sparse_semi_structured_tile(x), call(TILE, x, "", False)
    for side, (rows, columns) in ((0, x.shape), (2, x.T.shape)):
        values, meta = cutlass[side : side + 2]
        assert meta.stride() == (2, 1, 2 * rows)
        r, w = torch.arange(rows)[:, None], torch.arange(columns // 16)
        inner = 8 * (r % 8) + 4 * (r % 32 // 16) + 2 * (w % 2) + r % 16 // 8
        words = meta.permute(2, 0, 1).flatten()[w // 2 * 2 * rows + r // 32 * 64 + inner]
        place = w // 4 * 4 * rows + r // 128 * 512 + w // 2 % 2 * 256 + r % 128 // 32 * 64 + inner
        front, tail = flat[side].tensor_split([values.numel()])
        assert torch.equal(tail.view(torch.int16)[place], words)
        assert_same_bits(
            [front, flat[side + 1]], [values.flatten(), tail.view(rows // 128, -1, 256)]
        )


@pytest.mark.parametrize(("shape", "algorithm"), [((1, 32), ""), ((70, 96), BY_MAGNITUDE)])
def test_padding_ranks_last_and_packs_as_zeros(call, shape, algorithm):
    x = halves(*shape[::-1]).T
    whole = torch.full((128, 128), 0 if algorithm else -math.inf).half()
    whole[: shape[0], : shape[1]] = x
    wanted = torch.zeros_like(whole)
    wanted[: shape[0], : shape[1]] = ops.sparse_semi_structured_apply_dense(
        whole, ops.sparse_semi_structured_tile(whole, algorithm)[-1]
    )[: shape[0], : shape[1]]
    packed, meta, packed_t, meta_t, _ = call(TILE, x, algorithm)
    for found, matrix in ((decoded(packed, meta), wanted), (decoded(packed_t, meta_t), wanted.T)):
        assert torch.equal(found, matrix[: len(found), : found.shape[1]])


def test_the_kernel_equals_the_cpu_path_on_any_bits(call):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-(2**15), 2**15, (37, 64), generator=generator).short().view(torch.bfloat16)
    x[:8] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1, -0.0, 0.0]).repeat(8)
    assert_same_bits(call(TILE, x), ops.sparse_semi_structured_tile(x))
    masks = torch.randint(256, (8, 8, 8), generator=generator).to(torch.uint8)
    assert_same_bits(
        call("sparse_semi_structured_apply", x, masks), ops.sparse_semi_structured_apply(x, masks)
    )


def test_empty_inputs(call):
    for shape in ((0, 32), (5, 0)):
        x = torch.zeros(shape).half()
        *packed, masks = call(TILE, x)
        assert not any(tensor.numel() for tensor in packed)
        assert call("sparse_semi_structured_apply_dense", x, masks)[0].shape == shape


def test_the_cutlass_layout_compiles(compiler):
    assert compiler.call(op_worker.compile_kernels, TILE, [halves(5, 32), CAUSAL], 90)


def test_the_cutlass_layout_traces_with_its_strides(device):
    report = torch.library.opcheck(getattr(ops, TILE).default, (halves(40, 96).to(device),))
    assert set(report.values()) == {"SUCCESS"}


def test_an_engine_gives_the_same_meta_contiguous(tmp_path):
    text = f"""g (float16[n, 64] x) => (int16[] meta) {{
        packed, meta, packed_t, meta_t, masks = tensorrt_llm.{TILE}(x)
    }}"""
    path = build_engine(write_model(tmp_path, text), backend="torch", max_batch_size=80)
    with load_engine(path) as engine:
        found = engine.run({"x": halves(70, 64)})["meta"]
    assert found.is_contiguous()
    assert torch.equal(found, ops.sparse_semi_structured_tile(halves(70, 64))[1])


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", [SIGNED, BY_MAGNITUDE, CAUSAL])
def test_masks_and_decoded_matrices_equal_pytorchs_cuda_op(algorithm):
    x = without_ties(384, 640, torch.bfloat16).cuda()
    ours, theirs = (
        f(x, algorithm) for f in (getattr(ops, TILE), torch._sparse_semi_structured_tile)
    )
    assert [(t.shape, t.stride(), t.dtype) for t in ours] == [
        (t.shape, t.stride(), t.dtype) for t in theirs
    ]
    assert torch.equal(ours[4], theirs[4])
    for side in (0, 2):
        assert torch.equal(ours[side], theirs[side])
        # PyTorch leaves the index of a spare slot unset, so only slots with a value are compared.
        assert torch.equal(
            nonzero_slots(*ours[side : side + 2]), nonzero_slots(*theirs[side : side + 2])
        )


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", [SIGNED, BY_MAGNITUDE, CAUSAL])
def test_the_cusparselt_layout_equals_pytorchs_cuda_op(algorithm):
    x = without_ties(384, 640, torch.bfloat16).cuda()
    ours, theirs = (
        f(x, algorithm, False) for f in (getattr(ops, TILE), torch._sparse_semi_structured_tile)
    )
    assert [t.shape for t in ours] == [t.shape for t in theirs]
    assert torch.equal(ours[4], theirs[4])
    for side, rows in ((0, 384), (2, 640)):
        (values, columns), (their_values, their_columns) = (
            flat_slots(result[side], rows, x.numel() // 2) for result in (ours, theirs)
        )
        assert torch.equal(values, their_values) and torch.equal(columns, their_columns)


def flat_slots(packed, rows, count):
    """The values of a cuSPARSELt buffer, and the column of each that is not zero."""
    values, words = packed[:count].view(rows, -1), packed[count:].view(torch.int16)
    r, w = torch.arange(rows)[:, None], torch.arange(values.shape[1] // 8)
    inner = 8 * (r % 8) + 4 * (r % 32 // 16) + 2 * (w % 2) + r % 16 // 8
    places = w // 4 * 4 * rows + r // 128 * 512 + w // 2 % 2 * 256 + r % 128 // 32 * 64 + inner
    columns = words[places][..., None] >> torch.arange(0, 16, 2, device=words.device) & 3
    return values, columns.flatten(1) * (values != 0)


def nonzero_slots(packed, meta):
    """The column that each value decodes to, within its group."""
    rows, words = len(packed), packed.shape[1] // 8
    places = pytorch._calculate_meta_reordering_scatter_offsets(
        rows, words, torch.int16, meta.device
    )
    ordered = meta.permute(2, 0, 1).flatten()[places].view(rows, words, 1)
    columns = ordered >> torch.arange(0, 16, 2, device=meta.device) & 3
    return columns.flatten(1) * (packed != 0)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (TILE, [torch.zeros(32, 32)], "input is torch.float32"),
        (TILE, [halves(32, 40)], "40 columns; pad them to a multiple of 32"),
        (TILE, [halves(32, 32), "best"], "algorithm is 'best' but must be one of"),
        (TILE, [halves(64, 128), "", False], r"\[64, 128\].*multiples of 128"),
        (
            "sparse_semi_structured_apply",
            [halves(33, 32), torch.zeros(4, 8, 8, dtype=torch.uint8)],
            r"threads_masks has shape \[4, 8, 8\] but must be \[8, 8, 8\]",
        ),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(*arguments)
