"""`launch_kernel` keeps compiled kernels under a key of its own, which must agree with Triton's."""

import pytest
import torch

from serrate.plugins.compat import TESTED_TRITON

pytest.importorskip("triton", reason="needs Triton")
from support.kernels.launches import launched

# Every small count is here, so that a new rule such as "divisible by 8" would show.
COUNTS = [
    *range(-17, 66),
    *(sign * 2**power + step for sign in (1, -1) for power in (31, 32, 62) for step in (-1, 0, 1)),
    2**31 - 16,
]
CALLS = [
    *({"count": count} for count in COUNTS),
    *({"scale": scale} for scale in (0.0, 1.0, 16.0, 1e10, 1e300, float("inf"), float("nan"))),
    *({"dtype": torch.uint8, "size": 256, "skip": skip} for skip in range(130)),
    *({"dtype": dtype} for dtype in (None, torch.bool, torch.float16, torch.bfloat16, torch.int32)),
    {"size": 0},
    {"skip": 1},
    {"block": 32},
    {"num_warps": 2},
    {"num_warps": 8},
    {"num_stages": 2},
]


def test_a_kept_kernel_is_the_one_that_triton_would_choose(compiler):
    """This checks the installed Triton, whether or not `TESTED_TRITON` lists it yet."""
    results = compiler.call(launched, CALLS * 2, f"{TESTED_TRITON[-1]}.0")
    for call, (_, ran, chosen, _) in zip(CALLS * 2, results, strict=True):
        assert ran == chosen, call
    assert {path for path, *_ in results[len(CALLS) :]} == {"direct"}
    assert len({ran for _, ran, *_ in results}) > 10


@pytest.mark.parametrize(
    ("version", "later"),
    [
        ("3.6.0", "direct"),
        ("3.7.1+git1234", "direct"),
        ("3.5.1", "public"),
        ("3.60.0", "public"),
        ("4.0.0", "public"),
    ],
)
def test_an_untested_triton_always_takes_the_public_path(compiler, version, later):
    results = compiler.call(launched, [{}] * 3, version)
    assert [path for path, *_ in results] == ["public", later, later]
    assert all(ran == chosen for _, ran, chosen, _ in results)


def test_fp_fusion_is_on_whatever_the_default_unless_the_caller_refuses_it(compiler):
    results = compiler.call(launched, [{}, {"enable_fp_fusion": False}] * 2, "3.7.0")
    assert [fused for *_, fused in results] == [True, False] * 2
