"""`paged_attention` against PyTorch's attention on the same keys laid out plainly."""

import pytest
import torch
from support.oracles.attention import assert_as_accurate, sdpa_by_sequence, widened

from serrate.plugins import OPS

ops = torch.ops.tensorrt_llm
HEADS = 6
_DRAW = torch.Generator().manual_seed(1)
TABLE, SLOPES = torch.randn(HEADS, 16, generator=_DRAW), torch.rand(HEADS, generator=_DRAW) / 8


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def scattered(queries, keys, key_heads, page_size, dtype, d=16, dv=24):
    """Plain operands, and the same in shuffled pages whose unused slots hold NaN."""
    draw = torch.Generator().manual_seed(0)
    shapes = ((sum(queries), HEADS, d), (sum(keys), key_heads, d), (sum(keys), key_heads, dv))
    q, k, v = (torch.randn(shape, generator=draw).to(dtype) for shape in shapes)
    width = -(-max(keys) // page_size)
    table = torch.randperm(len(keys) * width, generator=draw).view(len(keys), width).int()
    pages = torch.full((table.numel(), page_size, key_heads, d + dv), torch.nan, dtype=dtype)
    for row, rows in zip(table, torch.cat([k, v], 2).split(keys), strict=True):
        places = torch.arange(len(rows))
        pages[row[places // page_size], places % page_size] = rows
    return [q, k, v, offsets_of(queries)], [
        q,
        pages,
        offsets_of(queries),
        table,
        torch.tensor(keys),
    ]


def assert_matches(found, plain, keys, terms):
    terms = terms | {"key_offsets": offsets_of(keys)}
    exact = sdpa_by_sequence(*widened(plain), **widened(terms))
    assert_as_accurate(found, sdpa_by_sequence(*plain, **terms), exact)


VARIANTS = {
    "cross": (6, 1, {}),
    "t5": (3, 16, dict(causal=True, bias_table=TABLE, is_bidirectional=False, max_distance=20)),
    "grouped": (2, 5, dict(causal=True, scale=0.25)),
    "window": (1, 16, dict(causal=True, window_left=9, softcap=2.0)),
    "alibi": (3, 1, dict(causal=True, alibi_slopes=SLOPES, scale=0.25)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_prompts_and_steps_in_one_call(run, name):
    key_heads, page_size, terms = VARIANTS[name]
    queries, keys = [1, 0, 23, 1, 2], [70, 4, 40, 1, 0]
    plain, paged = scattered(queries, keys, key_heads, page_size, run.half)
    assert_matches(run("paged_attention", *paged, **terms), plain, keys, terms)


@pytest.mark.parametrize("name", ["grouped", "window"])
def test_a_long_cache_is_split_among_programs(run_kernel, name):
    key_heads, page_size, terms = VARIANTS[name]
    queries, keys = [1, 2], [530, 3]
    plain, paged = scattered(queries, keys, key_heads, page_size, run_kernel.half)
    assert_matches(run_kernel("paged_attention", *paged, **terms), plain, keys, terms)


# The queries and the keys of each sequence.
BATCHES = {
    "split": ([1], [3000]),
    "steps": ([1] * 300, [*range(1, 301)]),
    "prompts": ([700, 1, 130], [700, 577, 900]),
}


@pytest.mark.gpu
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("name", "d", "dtype"),
    [
        ("t5", 64, torch.bfloat16),
        ("t5", 128, torch.float32),
        ("cross", 64, torch.float16),
        ("grouped", 128, torch.bfloat16),
        ("grouped", 256, torch.float16),
        ("window", 64, torch.float32),
    ],
    ids=str,
)
def test_at_the_sizes_of_real_models(name, d, dtype, batch):
    (key_heads, _, terms), (queries, keys) = VARIANTS[name], BATCHES[batch]
    terms = terms | {"scale": d**-0.5}
    plain, paged = scattered(queries, keys, key_heads, 1, dtype, d, d)
    moved = {key: x.cuda() if isinstance(x, torch.Tensor) else x for key, x in terms.items()}
    assert_matches(ops.paged_attention(*(x.cuda() for x in paged), **moved), plain, keys, terms)


def test_garbage_tables_and_lengths_read_only_pages(run):
    _, (q, pages, offsets, table, _) = scattered([1, 1, 3], [8, 8, 8], 2, 4, torch.float32)
    table = table.long()
    table[0, 1], table[2] = 2**40, torch.tensor([-1, len(pages)])
    found = run("paged_attention", q, pages, offsets, table, torch.tensor([2**40, -5, 8]))
    first_page = ops.paged_attention(q, pages, offsets, table, torch.tensor([4, 0, 0]))
    torch.testing.assert_close(found, first_page)
    assert found[0].all() and not found[1:].any()


def test_nan_stays_in_its_sequence(run):
    _, (q, pages, *rest) = scattered([1, 1], [9, 9], 2, 4, torch.float32)
    clean = run("paged_attention", q, pages, *rest)
    pages[rest[1][0, 0], 1] = torch.nan
    found = run("paged_attention", q, pages, *rest)
    assert found[0].isnan().all() and torch.equal(found[1], clean[1])


def test_a_slot_outside_the_pages_is_not_written(run):
    k, v = torch.randn(4, 3, 40).split([16, 24], 2)
    expected = torch.zeros(2, 4, 3, 40)
    expected[1, 2], expected[0, 0] = torch.cat([k, v], 2)[[0, 3]]
    found = run("write_pages", torch.zeros(2, 4, 3, 40), k, v, torch.tensor([6, -1, 8, 0]))
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("pages", torch.zeros(2, 4, 4, 40), "pages has 4 heads but must have a divisor of q's 6"),
        ("pages", torch.zeros(2, 4, 2, 16), "pages is 16 wide but must hold a key"),
        ("lengths", torch.tensor([1]), "lengths has 1 sequences but offsets divides q into 2"),
        ("page_table", torch.zeros(2, 1), "page_table is torch.float32"),
    ],
)
def test_bad_arguments_are_named(name, value, message):
    arguments = scattered([1, 1], [3, 3], 2, 4, torch.float32)[1]
    arguments[OPS["paged_attention"].positions[name]] = value
    with pytest.raises(ValueError, match=message):
        ops.paged_attention(*arguments)
