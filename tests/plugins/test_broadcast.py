"""The broadcast ops against PyTorch's operators."""

import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import op_worker
from support.kernels.patching import with_constants
from support.oracles.attention import moved
from support.tensors import assert_same, floats

ops = torch.ops.tensorrt_llm
OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
every_operation = pytest.mark.parametrize("name", OPERATORS)


def expected(name, a, b):
    """The exact answer, by way of fp32, in the type that PyTorch gives."""
    return OPERATORS[name](a.double(), b.double()).float().to(torch.result_type(a, b))


def partners(m, n, k, dtype):
    shapes = [(m, n, k), (1, n, k), (m, 1, k), (m, n, 1), (1, n, 1), (m, 1, 1), (k,), (1,)]
    return [
        *(floats(*shape, dtype=dtype, seed=1) for shape in shapes),
        floats(m, k, n, dtype=dtype).mT,
        floats(k, n, m, dtype=dtype).permute(2, 1, 0),
        floats(m, n, 2 * k, dtype=dtype)[..., ::2],
        floats(m * n * k + 1, dtype=dtype)[1:].view(m, n, k),
    ]


@pytest.mark.parametrize("shape", [(2, 72, 16), (3, 17, 13)], ids=["vectors", "odd"])
def test_every_pattern_on_either_side(run, shape):
    x = floats(*shape)
    for other in partners(*shape, torch.float16):
        for a, b in ((x, other), (other, x)):
            assert_same(run("broadcast_sub", a, b), a - b)


def test_both_sides_broadcast_or_are_transposed(run):
    pairs = [
        (floats(3, 1, 40, 1), floats(5, 1, 8)),
        (floats(2, 3, 80, 24).mT, floats(2, 1, 80, 24, seed=1).mT),
        (floats(2, 16, 24).mT, floats(24, 1)),
        (floats(4, 3, 50).mT, floats(3)),
        (floats(2, 1, 3, 1, 2, 1), floats(3, 1, 2, 1, 5)),
        (floats(7, 289, 96)[:1], floats(289, 1)),
        (floats(0, 3), floats(1, 3)),
        (floats(), floats(seed=1)),
    ]
    for a, b in pairs:
        assert_same(run("broadcast_sub", a, b), a - b)


@st.composite
def view_of(draw, shape):
    shape = [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, 1)) :]]
    order = draw(st.permutations(range(len(shape))))
    step, start = draw(st.sampled_from([(1, 0), (1, 0), (1, 3), (2, 0)]))
    flat = floats(start + step * math.prod(shape), seed=draw(st.integers(0, 9)))[start::step]
    back = [order.index(axis) for axis in range(len(shape))]
    return flat.view([shape[axis] for axis in order]).permute(back)


def test_any_rank_and_strides(run_kernel):
    shapes = st.lists(st.sampled_from([1, 2, 3, 8, 13, 16]), min_size=1, max_size=5)

    @settings(max_examples=30, deadline=None, derandomize=True, database=None)
    @given(st.data(), shapes.filter(lambda shape: math.prod(shape) < 7000))
    def check(data, shape):
        a, b = data.draw(view_of(shape)), data.draw(view_of(shape))
        assert_same(run_kernel("broadcast_sub", a, b), a - b)

    check()


@every_operation
def test_infinities_nan_zeros_and_subnormals(run, name):
    tiny = torch.finfo(torch.float32).tiny
    values = torch.tensor([0.0, -0.0, 1, -3, math.inf, -math.inf, math.nan, tiny / 4, 3e38, 0.1])
    found, wanted = (
        run(f"broadcast_{name}", values[:, None], values),
        OPERATORS[name](values[:, None], values),
    )
    assert_same(found, wanted)
    assert torch.equal(found.signbit() | found.isnan(), wanted.signbit() | wanted.isnan())


def test_mixed_types_promote_as_in_pytorch(run):
    # The interpreter cuts fp32 down to bf16 where a GPU rounds it.
    wide, half, brain = FLOATS
    pairs = [(half, brain, (8,)), (wide, half, (8,)), (half, wide, ())]
    for first, second, shape in pairs + [(brain, half, ())] * (run.place != "interpreter"):
        x, y = floats(300, 8, dtype=first), floats(*shape, dtype=second, seed=1)
        assert_same(run("broadcast_div", x, y), expected("div", x, y))
        assert_same(run("broadcast_div", y, x), expected("div", y, x))


def test_a_result_too_large_for_one_launch_is_split(interpreter):
    for a, b in ((floats(1, 37, 24), floats(37, 1)), (floats(2, 16, 24).mT, floats(16))):
        limit = {"broadcast.broadcast_kernel.MOST_ELEMENTS": 300}
        (found,) = interpreter.call(
            with_constants, limit, op_worker.launch, "broadcast_sub", [a, b]
        )
        assert_same(found, a - b)


def test_no_shape_stride_or_address_compiles_anything(compiler):
    def kernels(a, b):
        return set(compiler.call(op_worker.compile_kernels, "broadcast_add", [a, b], 90))

    x = floats(2, 2, 2, dtype=torch.bfloat16)
    first = kernels(x, x.mT)
    assert len(first) == 2
    for shape in ((3, 72, 16), (13, 17, 19)):
        for other in partners(*shape, x.dtype):
            assert kernels(floats(*shape, dtype=x.dtype), other) <= first


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    rows, columns = floats(2**16 + 3, 1).cuda(), floats(2**15 + 8, seed=1).cuda()
    found = ops.broadcast_add(rows, columns)
    assert torch.equal(found, rows + columns)
    assert torch.equal(ops.broadcast_mul(found.T, rows[:, 0]), found.T * rows[:, 0])


@pytest.mark.gpu
def test_sizes_that_divide_by_nothing():
    x, y = torch.randn(6144, 289, 96, device="cuda").bfloat16(), floats(289, 1).cuda().bfloat16()
    assert torch.equal(ops.broadcast_div(x, y), x / y)


@every_operation
def test_in_place_keeps_the_type_and_writes_through_a_view(device, name):
    base, other = floats(6, 10).to(device), floats(6, 1, dtype=torch.float32, seed=1).to(device)
    for view in (lambda x: x, lambda x: x[:, 2:7]):
        found, wanted = base.clone(), base.clone()
        assert getattr(ops, f"broadcast_{name}_")(view(found), other) is None
        view(wanted).copy_(expected(name, view(base), other))
        assert_same(found, wanted)


def test_in_place_refuses_only_operands_that_partly_overlap(device):
    x = floats(6, 6).to(device)
    before = x.clone()
    for a, b in ((x, x.T), (x, x[0]), (x[1:], x[:-1]), (x[:, :4], x[:, 2:])):
        with pytest.raises(ValueError, match=r"shares memory with input.*other.clone"):
            ops.broadcast_add_(a, b)
    assert torch.equal(x, before)
    ops.broadcast_add_(x, x[:])
    ops.broadcast_sub_(x[:, :3], x[:, 3:])
    assert torch.equal(x[:, :3], 2 * before[:, :3] - 2 * before[:, 3:])


@every_operation
def test_gradients_equal_pytorchs(device, name):
    operands = moved([floats(3, 1, 5, dtype=torch.float32), floats(4, 1, seed=1) + 4], device)
    operands = [x.requires_grad_() for x in operands]
    grad = floats(3, 4, 5, dtype=torch.float32, seed=2).to(device)
    found = torch.autograd.grad(getattr(ops, f"broadcast_{name}")(*operands), operands, grad)
    wanted = torch.autograd.grad(OPERATORS[name](*operands), operands, grad)
    torch.testing.assert_close(found, wanted)


def test_in_place_has_no_gradient():
    x = floats(3).requires_grad_() * 2
    ops.broadcast_mul_(x, floats(3))
    with pytest.raises(NotImplementedError, match="broadcast_mul_ has no gradient"):
        x.sum().backward()


@pytest.mark.parametrize(
    ("name", "a", "b", "message"),
    [
        ("broadcast_add", floats(2, 3), floats(2), r"\[2, 3\] and other \[2\].*3 meets 2"),
        ("broadcast_mul", floats(2), torch.ones(2, dtype=torch.int32), "other is torch.int32"),
        ("broadcast_add_", floats(1, 3), floats(2, 3), r"input's shape \[1, 3\]"),
        ("broadcast_add_", floats(3), floats(1, 3), r"input's shape \[3\]"),
    ],
)
def test_bad_arguments_are_named(name, a, b, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(a, b)
