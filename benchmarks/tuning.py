"""Times some kernels at other tile sizes than their own, to choose those for a GPU.

Run `python -m benchmarks.tuning [FAMILY ...]`. It prints a line for each choice, and keeps nothing.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from .harness.job import Bench, Job
from .harness.measure import graphed, quantiles
from .harness.preload import has_gpu, preload
from .harness.runner import Runner
from .models.encoders import Workload
from .ops.attention import QWEN3, Operands
from .ops.calls import Call, plugin_ops
from .ops.jagged_matmuls import BMM
from .parts import MATMULS

# Each choice is timed for as long as a benchmark, because a matmul slows under sustained load.
_MILLISECONDS, _CHOICES_A_JOB = 100, 4


def _attention() -> dict[str, Call]:
    def call(operands: Operands) -> torch.Tensor:
        # The launcher remembers its tiles.
        import_module("serrate.plugins.attention.attention_kernel")._configure.cache_clear()
        return operands.serrate()

    workloads = (Workload(32, 512), Workload(64, 512, True), Workload(2, 8192))
    return {w.name: partial(call, Operands(QWEN3, w, "cuda")) for w in workloads}


def _broadcast(transposed: bool) -> dict[str, Call]:
    x, y = torch.randn(2, 64, 1024, 1024, dtype=torch.bfloat16, device="cuda")
    others = {"transposed": y.mT} if transposed else {"same": y, "column": y[..., :1].contiguous()}
    return {name: lambda y=y: plugin_ops().broadcast_add(x, y) for name, y in others.items()}


def _bmm() -> dict[str, Call]:
    op = getattr(plugin_ops(), BMM)
    return {work.name: partial(op, work.longest, *work.operands("cuda")[:4]) for work in MATMULS}


def _scan(name: str) -> dict[str, Call]:
    ops, x = plugin_ops(), torch.randint(-9, 10, (2**26,), dtype=torch.int32, device="cuda")
    mask, ref = x % 2 == 0, torch.zeros_like(x)
    calls = {
        "cumsum": lambda: ops.cumsum(x, mask),
        "cummax": lambda: ops.cummax(x),
        "store_compressed": lambda: ops.store_compressed(ref, x, mask) or ref,
    }
    # As floats, which `graphed` fills with NaN.
    return {name: lambda: calls[name]().view(torch.float32)}


def _tile() -> dict[str, Call]:
    x = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
    return {"tile": lambda: plugin_ops().sparse_semi_structured_tile(x)[0]}


def _linear() -> dict[str, Call]:
    ops, weight = plugin_ops(), torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    packed, x = ops.sparse_pack(ops.sparse_prune(weight)), weight[:16].clone()
    return {"sparse_linear": lambda: ops.sparse_linear(x, *packed)}


_SCAN_PLANS = [
    (plan,)
    for plan in (
        *((4096, 4, 128, 96), (4096, 8, 256, 80), (4096, 4, 128, 128), (4096, 4, 512, 168)),
        *((8192, 8, 256, 128), (8192, 4, 256, 255), (8192, 16, 512, 64), (2048, 4, 256, 96)),
    )
]
# The module under serrate.plugins, its constants, their values, and the calls that they affect.
_SWEEPS: list[tuple[str, str, list[tuple], Callable[[], dict[str, Call]]]] = [
    (
        *("attention.tuning", "PAIRED"),
        [
            (tuning,)
            for tuning in (
                *((64, 64, 8, 3, None, 2), (64, 64, 8, 4, None, 2), (64, 128, 8, 3, None, 2)),
                *((64, 32, 8, 4, 128, 2), (64, 64, 4, 3, None, 1), (128, 64, 8, 3, None, 1)),
            )
        ],
        _attention,
    ),
    (
        "broadcast.broadcast_kernel",
        "FLAT_TILE FLAT_WARPS",
        [(1024, 4), (2048, 4), (4096, 4), (4096, 8)],
        lambda: _broadcast(False),
    ),
    (
        "broadcast.broadcast_kernel",
        "TURNED_SIDE TURNED_WARPS",
        [(64, 4), (64, 8), (128, 8), (128, 16)],
        lambda: _broadcast(True),
    ),
    (
        *("jagged.bmm_kernel", "TMA_TILE TMA_WARPS TMA_STAGES TMA_RESIDENTS"),
        # Each fits that many programs on a Hopper multiprocessor, and spills no register.
        [
            *(((128, 128, 64), 4, 3, 2), ((128, 128, 64), 8, 3, 2), ((128, 128, 32), 4, 6, 2)),
            *(((128, 256, 64), 8, 3, 1), ((128, 256, 64), 8, 4, 1), ((256, 128, 64), 8, 4, 1)),
            *(((64, 256, 32), 4, 4, 2), ((64, 128, 32), 4, 4, 3)),
        ],
        _bmm,
    ),
    ("lanes.common", "SUMS", _SCAN_PLANS, lambda: _scan("cumsum")),
    ("lanes.common", "MAXIMA", _SCAN_PLANS, lambda: _scan("cummax")),
    ("lanes.common", "RANKS", _SCAN_PLANS, lambda: _scan("store_compressed")),
    (
        "sparse.semi_structured_kernel",
        "DOWN ACROSS WARPS",
        [(16, 16, 8), (16, 16, 4), (8, 16, 4), (16, 32, 8), (16, 16, 2)],
        _tile,
    ),
    (
        *("sparse.linear_kernel", "BLOCK_N STAGES FEW_ROWS"),
        [
            *((64, 3, (256, 256)), (64, 4, (256, 256)), (64, 6, (256, 128)), (64, 2, (256, 512))),
            *((64, 3, (128, 512)), (64, 4, (512, 128)), (128, 3, (128, 256)), (128, 4, (256, 128))),
        ],
        _linear,
    ),
]


def _sweep(bench: Bench, index: int, choices: Sequence[tuple]) -> None:
    from triton.testing import do_bench

    module, names, _, make_calls = _SWEEPS[index]
    calls, replays = make_calls(), []
    for values in choices:
        constants = dict(zip(names.split(), values, strict=True))
        with patch.multiple(import_module(f"serrate.plugins.{module}"), **constants):
            replays += [({"call": n, **constants}, graphed(c, "cuda")) for n, c in calls.items()]
    with bench.alone():
        for row, replay in replays:
            times: Any = do_bench(replay, warmup=2, rep=_MILLISECONDS, return_mode="all")
            bench.record(**row, **quantiles([ms / 1e3 for ms in times]))


def _jobs(families: Sequence[str]) -> Iterator[Job]:
    for index, (module, names, choices, _) in enumerate(_SWEEPS):
        if module.partition(".")[0] not in families:
            continue
        for start in range(0, len(choices), _CHOICES_A_JOB):
            some = choices[start : start + _CHOICES_A_JOB]
            yield Job(f"{names} from {some[0]}", _sweep, (index, some))


def main(arguments: Sequence[str] | None = None) -> str | None:
    known = sorted({module.partition(".")[0] for module, *_ in _SWEEPS})
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning")
    parser.add_argument("families", nargs="*", default=known, help=f"of {', '.join(known)}")
    families = parser.parse_args(arguments).families
    if unknown := sorted(set(families) - set(known)):
        return f"{unknown[0]!r} is not a family of kernels; choose from {', '.join(known)}"
    if not has_gpu():
        return "tuning needs a CUDA GPU"
    preload()
    with tempfile.TemporaryDirectory(prefix="serrate-tuning-") as folder:
        cores = len(os.sched_getaffinity(0))
        runner = Runner(list(_jobs(families)), Path(folder), "cuda", cores, lambda row: None)
        return None if runner.run(seconds=600, seconds_alone=10) else "a job failed"


if __name__ == "__main__":
    sys.exit(main())
