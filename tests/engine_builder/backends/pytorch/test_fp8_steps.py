"""The torch backend's FP8 matmuls and fused casts, against ml_dtypes' rounding in fp64."""

import pytest
import torch
from support.kernels.fp8_steps import compile_block, run_block

from serrate.engine_builder.backends.pytorch.linear.fp8_matmuls import (
    LIBRARY,
    WIDENED,
    speed_over_dense,
)

WIDE, NARROW = "tiles of 128 x 256", "tiles of 128 x 128"
# Neither is a whole number of tiles.
SIZES = (48, 272)
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9,
    reason="needs a Hopper GPU",
)


def assert_as_accurate(results):
    """As a whole and in the worst row, where a tile with a wrong scale would show."""
    for found, own, exact in results:
        assert (found.shape, found.dtype) == (own.shape, own.dtype)
        if len(found):
            ours, theirs = ((x - exact).norm(dim=1) for x in (found, own))
            sizes = exact.norm(dim=1).clamp(min=1e-9)
            # The tensor cores add in about 14 bits. One rounding that tips moves a row by 3%.
            assert ours.norm() <= 2 * theirs.norm() + (0.005 + 0.03 / len(found)) * sizes.norm()
            assert (ours / sizes).max() <= 2 * (theirs / sizes).max() + 0.05


@pytest.mark.parametrize(
    ("name", "scale", "target", "matmuls"),
    [
        ("gelu", None, "hopper", [WIDE]),
        ("gate", None, "hopper", [NARROW]),
        ("halves", 0.125, "hopper", [WIDE]),
        ("gate", 0.125, "hopper", [LIBRARY]),
        ("gate", None, "triton", [LIBRARY]),
    ],
)
def test_kernels_in_the_interpreter(interpreter, name, scale, target, matmuls):
    arguments = (name, "float16", scale, SIZES, target, matmuls, (0, 1, 140))
    steps, notes, results = interpreter.call(run_block, "cpu", *arguments)
    assert_as_accurate(results)
    assert notes[0].endswith(matmuls[0]) and WIDENED not in "".join(notes)
    # Only the input of the side layer is cast by a kernel of its own.
    activation = ["Rows"] * (target != "hopper")
    assert steps == ["Rows", "Linear", *activation, "Linear", "Add", "Rows", "Linear"]


@pytest.mark.parametrize(
    ("fault", "matmuls", "used"), [("raises", [WIDE, LIBRARY], LIBRARY), ("wrong", [WIDE], WIDENED)]
)
def test_a_matmul_that_fails_falls_to_the_next(interpreter, fault, matmuls, used):
    arguments = ("gelu", "float16", None, (32, 48), "hopper", matmuls, (9,), fault)
    _, notes, results = interpreter.call(run_block, "cpu", *arguments)
    assert_as_accurate(results)
    assert notes == [f"quantization: 'w0', 'wdown', 'wside': FP8 by {used}"]


def test_kernels_compile_for_hopper_once_and_two_narrow_programs_fit(compiler):
    kernels, recompiled = compiler.call(compile_block, "gelu", None, (768, 768), 90)
    shared = [size for name, _, size in kernels if name == "fp8_matmul_kernel"]
    # A multiprocessor has 228 KiB, and keeps 1 KiB for each program.
    assert len(shared) == 4 and max(shared) <= 227 * 1024 and min(shared) <= 113 * 1024
    assert not recompiled


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize("matmul", [WIDE, NARROW, LIBRARY])
@pytest.mark.parametrize(
    ("name", "kind", "scale", "sizes"),
    [
        ("gelu", "bfloat16", None, (768, 3072)),
        ("gate", "bfloat16", None, SIZES),
        ("halves", "float16", 0.125, (256, 1152)),
    ],
)
def test_kernels_on_a_gpu(name, kind, scale, sizes, matmul):
    _, notes, results = run_block(
        "cuda", name, kind, scale, sizes, "hopper", [matmul], (0, 1, 2301)
    )
    assert_as_accurate(results)
    assert matmul in notes[0] and WIDENED not in "".join(notes), notes


@pytest.mark.gpu
@needs_fp8
def test_the_builds_timing_gives_a_speed():
    for casts_alone in (False, True):
        speed = speed_over_dense(512, 256, 768, casts_alone, torch.bfloat16, torch.device("cuda"))
        assert 0 < speed < float("inf")
