"""The GPU's peak copy, fill and matmul rates, measured in the same way as everything else."""

import torch

from .job import Bench
from .measure import timed


def ceilings(bench: Bench, side: int, elements: int) -> None:
    left, right, result = torch.randn(3, side, side, dtype=torch.bfloat16, device=bench.device)
    source, target = torch.randn(2, elements, dtype=torch.bfloat16, device=bench.device)
    work = {
        "copy": (lambda: target.copy_(source), 2 * source.nbytes),
        "fill": (lambda: target.fill_(1.5), target.nbytes),
        "matrix": (lambda: torch.mm(left, right.T, out=result), 2 * side**3),
    }
    for function, _ in work.values():
        function()
    with bench.alone():
        for name, (function, amount) in work.items():
            time = timed(function, bench.device)
            bench.record(ceiling=name, per_second=round(amount / time["median_us"] * 1e6), **time)
