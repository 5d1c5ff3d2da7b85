"""The part `broadcast`: each pattern against a copy of as many bytes, and eager PyTorch."""

import operator
from collections.abc import Iterator, Sequence

import torch

from ..harness.job import Bench, Job
from ..harness.measure import graphed, timed
from .calls import copy_call, plugin_ops

_OPERATORS = {"add": operator.add, "div": operator.truediv}

Work = tuple[str, str, torch.Tensor, torch.Tensor]


def workloads(shape: Sequence[int], odd: Sequence[int], device: str) -> Iterator[Work]:
    def floats(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    (m, n, k), x = shape, floats(*shape)
    sizes = {"m": m, "n": n, "k": k, "1": 1}
    for pattern in ("mnk", "1nk", "m1k", "mn1", "1n1", "m11", "k", "1"):
        yield (
            f"(m, n, k) + ({', '.join(pattern)})",
            "add",
            x,
            floats(*map(sizes.__getitem__, pattern)),
        )
    yield "(m, n, k) + transposed", "add", x, floats(m, k, n).mT
    yield "(m, 1, k) + (m, n, k)", "add", floats(m, 1, k), x
    yield "(m, n, k) / (m, n, 1)", "div", x, floats(m, n, 1)
    yield "(m, n, k) + (k) in fp32", "add", x, floats(k).float()
    yield "(m, 2, n / 2, k) + (m, 1, n / 2, 1)", "add", x.view(m, 2, -1, k), floats(m, 1, n // 2, 1)
    yield "(6144, 289, 96) + (289, 1)", "add", floats(*odd), floats(odd[1], 1)


def patterns(bench: Bench, shape: Sequence[int], odd: Sequence[int]) -> None:
    contenders, copies = [], {}
    for name, operation, a, b in workloads(shape, odd, bench.device):
        exact = _OPERATORS[operation](a.float(), b.float()).to(torch.result_type(a, b))
        moved = a.nbytes + b.nbytes + exact.nbytes
        # Patterns whose sizes are within a thousandth of each other share one copy.
        copies.setdefault(round(moved / exact.nbytes, 3) * exact.nbytes, moved)
        ours = getattr(plugin_ops(), f"broadcast_{operation}")
        for contender, function in (("serrate", ours), ("eager", _OPERATORS[operation])):
            replay = graphed(lambda f=function, a=a, b=b: f(a, b), bench.device)
            row = {"workload": name, "contender": contender, "bytes": moved}
            contenders.append((row | {"agrees": torch.equal(replay(), exact)}, replay))
    for size in copies.values():
        row = {"workload": str(size), "contender": "copy", "bytes": size}
        contenders.append((row, graphed(copy_call(size, bench.device), bench.device)))
    with bench.alone():
        for row, replay in contenders:
            bench.record(**row, **timed(replay, bench.device))


def broadcast_jobs(tiny: bool) -> list[Job]:
    sizes = ((2, 4, 8), (2, 3, 5)) if tiny else ((64, 1024, 1024), (6144, 289, 96))
    return [Job("broadcast", patterns, sizes)]
