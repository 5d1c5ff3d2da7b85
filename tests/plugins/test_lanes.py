"""The lane ops against their worked examples and against plain Python loops."""

import math
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import op_worker
from support.oracles import lanes as lane_loops
from support.oracles.attention import moved
from support.tensors import assert_same

from serrate.plugins import OPS

ops = torch.ops.tensorrt_llm
seeded = settings(max_examples=8, deadline=None, derandomize=True, database=None)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def flags(*values):
    return ints(*values, dtype=torch.bool)


SCATTER = (ints(0, 0, 0), [ints(1, 1, 2)], ints(5, 6, 7), flags(1, 1, 0))
EXAMPLES = [
    ("load_expanded", ints(5, 6, 7, 8), flags(1, 0, 1, 1), [[5, 0, 6, 7]]),
    ("store_compressed", ints(9, 9, 9, 9), ints(5, 6, 7, 8), flags(1, 0, 1, 1), [[5, 7, 8, 9]]),
    ("addupdate", ints(1, 2), ints(5, 6), [[6, 8]]),
    ("addupdate_compressed", ints(1, 1, 1), ints(5, 6, 7), flags(0, 1, 1), [[7, 8, 1]]),
    ("load_gather", ints(10, 20, 30), [ints(2, 0, 1)], flags(1, 0, 1), [[30, 0, 20]]),
    ("store_scatter", *SCATTER, [[0, 6, 0]]),
    ("addupdate_scatter", *SCATTER, [[0, 11, 0]]),
    ("bitcast", ints(0x00020001), torch.int16, [[1, 2]]),
    ("cumsum", ints(1, 2, 3, 4), flags(0, 1, 0, 1), [[0, 2, 2, 6]]),
    ("cummax", ints(9, 8, 1, 7, 3), flags(0, 0, 1, 0, 1), [[9, 8, 1, 1, 3]]),
    ("scan_count", ints(7, 3, 7, 7, 3), flags(1, 1, 0, 1, 1), [[1, 1, 1, 2, 2], [0, 0, 0, 1, 1]]),
    (
        *("sort_key_val", ints(3, 1, 3, 0, 2), ints(0, 1, 2, 3, 4), flags(1, 0, 1, 0, 1)),
        [[2, 3, 3, 1, 0], [4, 0, 2, 1, 3], [1, 1, 1, 0, 0]],
    ),
    ("pack", ints(1, 2, 3), ints(4, 5, 0x10006), "interleaved", [[1, 4, 2, 5, 3, 6]]),
    ("pack", ints(1, 2, 3), ints(4, 5, 6), "compressed", [[[1, 2], [3, 4], [5, 6]]]),
    ("unpack", ints(1, -1, 2, -2, dtype=torch.int16), "interleaved", [[1, 2], [-1, -2]]),
    ("all_reduce_population_count", flags(0, 1, 1, 0), 2, [[2, 2]]),
    ("all_reduce_ffs", flags(0, 0, 1, 1), [[2, 2, 2, 2]]),
]


def test_worked_examples(call):
    for name, *arguments, wanted in EXAMPLES:
        assert [x.tolist() for x in call(name, *arguments)] == wanted, name


def drawn(shape, dtype, seed, special=False):
    """Small whole numbers, so that every sum is exact, or with `special` the extremes too."""
    generator = torch.Generator().manual_seed(seed)
    values = [-2, -1, 0, 1, 2] if dtype.is_signed else [0, 1, 2]
    if special and dtype.is_floating_point:
        values = [*values * 9, -0.0, -math.inf, -math.inf, math.inf, math.nan, -math.nan]
    elif special:
        values += [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    return torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape, generator=generator)]


def drawn_mask(shape, share, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < share


def check_rows(call, name, shape, dtype, share, seed):
    """A `share` of None passes no mask where one is optional."""
    x = drawn(shape, dtype, seed, name not in ("cumsum", "addupdate_compressed"))
    other, mask = drawn(shape, dtype, seed + 1), drawn_mask(shape, share or 1, seed + 2)
    tensors = [other, x, mask] if "compressed" in name else [x, mask]
    tensors = {"sort": [x, other, mask], "all_": [mask]}.get(name[:4], tensors)
    scalars = [seed % 2 == 1] if name == "sort_key_val" else []
    optional = share is None and OPS[name].parameters[len(tensors) - 1].optional
    found = call(name, *tensors[:-1], None if optional else mask, *scalars)
    rows = zip(
        *(t.reshape(math.prod(shape[:-1]), shape[-1]).tolist() for t in tensors), strict=True
    )
    wanted = [getattr(lane_loops, name)(*row, *scalars) for row in rows]
    for index, result in enumerate(found):
        values = torch.tensor([row[index] for row in wanted], dtype=result.dtype)
        assert_same(result, values.reshape(shape))


ROW_OPS = [name for name in OPS if hasattr(lane_loops, name)]
TYPES = [torch.int32, torch.float32, torch.float16, torch.int64, torch.float64]
# In the interpreter a tile has 64 lanes and a group 4 tiles.
SHAPES = [(0,), (0, 3), (2, 0), (70, 1), (2, 9, 7), (3, 64), (2, 130), (330,)]


@pytest.mark.parametrize("name", ROW_OPS)
def test_rows_equal_python_loops(call, name):
    check_rows(call, name, (2, 290), torch.float32, 0.6, 0)
    check_rows(call, name, (330,), torch.int64, 0.01, 1)

    @seeded
    @given(*map(st.sampled_from, (SHAPES, TYPES, [0.5, None, 0.05], range(99))))
    def check(shape, dtype, share, seed):
        check_rows(call, name, shape, dtype, share, seed)

    check()


@pytest.mark.parametrize("name", ["cummax", "sort_key_val", "scan_count", "store_compressed"])
def test_narrow_integers(call, name):
    for dtype in (torch.uint8, torch.int8):
        check_rows(call, name, (2, 20), dtype, 0.7, 1)


def test_scan_count_takes_uint32(device):
    x = torch.tensor([2**32 - 1, 2**31, 0, 2**31 - 1, 2**31, 2**32 - 1, 0, 2**31])
    mask = flags(1, 1, 1, 1, 0, 1, 1, 1)
    counts, last = torch.ops.tensorrt_llm.scan_count(x.to(torch.uint32).to(device), mask.to(device))
    assert counts.tolist() == [1, 1, 1, 1, 1, 2, 2, 2]
    assert last.tolist() == [0, 0, 0, 1, 0, 1, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROW_OPS)
def test_rows_that_span_many_groups_equal_the_cpu_path(name):
    arguments_of = {"sort": "xxm", "all_": "m", "stor": "xxm", "addu": "xxm"}.get(name[:4], "xm")
    for shape in ((2**23 + 5,), (3, 2**21 + 4097), (50_000, 37), (600, 4096)):
        for dtype in (torch.float32, torch.int64):
            x = drawn(shape, dtype, 0) + (torch.arange(shape[-1]) // 999 if "max" in name else 0)
            given = [x if kind == "x" else drawn_mask(shape, 0.3, 1) for kind in arguments_of]
            arguments = OPS[name].with_defaults(given)
            if "sort" in name or "count" in name:
                arguments = [x[..., : 2**18] if torch.is_tensor(x) else x for x in arguments]
            found = OPS[name].run(moved(arguments, "cuda"))
            assert_same([x.cpu() for x in found], OPS[name].run(arguments))


def test_gather_and_scatters_equal_python_loops(call):
    @seeded
    @given(st.lists(st.integers(0, 4), min_size=1, max_size=3), st.sampled_from(TYPES), st.data())
    def check(shape, dtype, data):
        lanes, seed = data.draw(st.sampled_from([40, 600, 0])), data.draw(st.integers(0, 99))
        ref = drawn(shape[::-1], dtype, seed).permute(*reversed(range(len(shape))))
        x, mask = drawn((lanes,), dtype, seed + 1), drawn_mask((lanes,), 0.8, seed)
        indices = [drawn((lanes,), torch.int64, seed + 2 + i, True) for i in range(len(shape))]
        gathered, stored, added = torch.zeros_like(x), ref.clone(), ref.clone()
        for lane, place in lane_loops.true_places(shape, [i.tolist() for i in indices], mask):
            gathered[lane], stored[place] = ref[place], x[lane]
            added[place] += x[lane]
        assert_same(call("load_gather", ref, indices, mask), [gathered])
        assert_same(call("store_scatter", ref, indices, x, mask), [stored])
        assert_same(call("addupdate_scatter", ref, indices, x, mask), [added])

    check()


def test_16_bit_floats_accumulate_in_fp32(call):
    x = torch.tensor([2048.0, *[1] * 100]).half()
    assert call("cumsum", x)[0][-1] == 2148
    assert call("addupdate_scatter", x[:1] * 0, [ints(*[0] * 101)], x)[0] == 2148


def test_a_false_lane_hides_nan_and_no_row_reaches_another(call):
    x = torch.tensor([[1, math.nan, 2], [math.nan, 1, 1], [1, 2, 3]])
    mask = flags([1, 0, 1], [1, 1, 1], [1, 1, 1])
    assert_same(call("cumsum", x, mask)[0], torch.tensor([[1, 1, 3], [math.nan] * 3, [1, 3, 6]]))


def test_bitcast_equals_struct(call):
    x = torch.tensor([[1.5, -2.0], [math.inf, 3e-40]]).T
    rows = [struct.pack("<2f", *row) for row in x.tolist()]
    for dtype, form in ((torch.uint8, "<8B"), (torch.int16, "<4h"), (torch.int64, "<q")):
        (found,) = call("bitcast", x, dtype)
        assert found.tolist() == [list(struct.unpack(form, row)) for row in rows]
        assert_same(call("bitcast", found, x.dtype), [x])


@pytest.mark.parametrize("format", ["interleaved", "compressed"])
def test_unpack_inverts_pack(call, format):
    for dtype, half in ((torch.float32, None), (torch.float32, torch.float16), (torch.int16, None)):
        a, b = drawn((2, 3, 401), dtype, 0)
        (packed,) = call("pack", a, b, format, half)
        assert 2 * packed.itemsize == a.itemsize
        assert_same(call("unpack", packed, format), [a, b])


def test_a_ref_may_be_its_own_source_or_a_view(device):
    x, mask = torch.arange(20_000, device=device), drawn_mask((20_000,), 0.5, 0).to(device)
    ref = x.clone()
    ops.store_compressed(ref, ref, mask)
    assert torch.equal(ref, torch.cat([x[mask], x[int(mask.sum()) :]]))
    ref = x.flip(0)
    ops.store_scatter(ref, [ref], ref)
    assert torch.equal(ref, x)
    ops.addupdate(ref[::2], ref[1::2])
    assert ref[:4].tolist() == [1, 1, 5, 3]


def test_more_true_lanes_than_room_raise_on_the_cpu_and_are_dropped_by_the_kernel(interpreter):
    ref, x, mask = ints([8, 9], [8, 9]), ints([1, 2, 3], [4, 5, 6]), flags([1, 1, 1], [0, 0, 1])
    with pytest.raises(ValueError, match="3 true lanes but ref has room for 2"):
        ops.store_compressed(ref, x, mask)
    (stored,) = interpreter.call(op_worker.launch, "store_compressed", [ref, x, mask])
    (loaded,) = interpreter.call(op_worker.launch, "load_expanded", [ref, mask])
    assert (stored.tolist(), loaded.tolist()) == ([[1, 2], [6, 9]], [[8, 9, 0], [0, 0, 8]])


def test_an_op_with_a_list_refuses_a_gradient_by_name():
    gathered = ops.load_gather(torch.ones(3, requires_grad=True), [ints(1)])
    with pytest.raises(NotImplementedError, match="load_gather has no gradient"):
        gathered.sum().backward()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cumsum", [ints(1, 2), ints(1, 0)], "mask is torch.int32 but must be torch.bool"),
        ("cummax", [ints(1, 2), flags(1)], r"mask has shape \[1\] but must have that of x, \[2\]"),
        ("cumsum", [torch.tensor(1)], "x has no axes"),
        ("cumsum", [ints(1).expand(2**31)], "2147483648 lanes but may have 2147483647"),
        ("load_expanded", [ints([1], [2]), flags(1)], "differ only in their last axis"),
        ("store_compressed", [ints(1), torch.ones(1), flags(1)], "x is torch.float32"),
        ("addupdate", [flags(1), flags(1)], "ref is torch.bool"),
        ("load_gather", [ints([1]), [ints(0)]], r"1 tensors and ref has shape \[1, 1\]"),
        ("load_gather", [ints([1]), [ints(0), ints(0, 0)]], r"indices\[1\] has shape \[2\]"),
        ("sort_key_val", [ints(1, 2), ints(1)], r"values has shape \[1\]"),
        ("bitcast", [ints(1, 2, 3), torch.int64], "3 lanes of torch.int32.*multiple of 2"),
        ("pack", [ints(1), ints(1), "tight"], "format is 'tight'"),
        ("pack", [ints(1), ints(1), "compressed", torch.int8], "must be torch.int16"),
        ("unpack", [ints(1, 2, 3), "interleaved"], "3 lanes but must have an even number"),
        ("unpack", [ints(1, 2), "compressed"], r"must be \[..., N, 2\]"),
        ("all_reduce_ffs", [flags(1, 0, 1), 2], "reduce is 2 but must divide the 3 lanes"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(*arguments)
