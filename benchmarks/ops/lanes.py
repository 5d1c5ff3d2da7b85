"""The part `lanes`: the scans and compression against their PyTorch equivalents and a copy."""

from collections.abc import Iterator

import torch

from ..harness.job import Bench, Job
from ..harness.measure import timed
from .calls import Call, copy_call, plugin_ops

# PyTorch scans one row's maximum in a single block, which would take seconds to time.
_PEER_NOT_TIMED = "`cummax`, one row"


def lane_calls(count: int, short: int, device: str) -> Iterator[tuple[str, Call, list[Call], int]]:
    """A name, the op, its PyTorch equivalents, and the fewest bytes that any can move."""
    ops = plugin_ops()
    x = torch.randint(-9, 10, (count,), dtype=torch.int32, device=device)
    mask = torch.rand(count, device=device) < 0.5
    # A maximum that keeps rising shows a lost carry.
    rising = x + torch.arange(count, dtype=torch.int32, device=device) // 1024
    ours, theirs = torch.zeros_like(x), torch.zeros_like(x)
    moved = mask.nbytes + x.nbytes + x[mask].nbytes

    def store() -> torch.Tensor:
        ops.store_compressed(ours, x, mask)
        return ours

    def select() -> torch.Tensor:
        kept = x[mask]
        theirs[: len(kept)] = kept
        return theirs

    for name, shape in (("one row", (count,)), (f"rows of {short}", (-1, short))):
        a, m, r = x.view(shape), mask.view(shape), rising.view(shape)
        yield (
            f"`cumsum`, {name}",
            lambda a=a, m=m: ops.cumsum(a, m),
            [
                lambda a=a, m=m: (a * m).cumsum(-1, dtype=torch.int32),
                lambda a=a, m=m: torch.where(m, a, 0).cumsum(-1, dtype=torch.int32),
            ],
            mask.nbytes + 2 * x.nbytes,
        )
        yield (
            f"`cummax`, {name}",
            lambda r=r: ops.cummax(r),
            [lambda r=r: r.cummax(-1)[0]],
            2 * x.nbytes,
        )
    yield "`store_compressed`, one row", store, [select], moved
    yield (
        "`load_expanded`, one row",
        lambda: ops.load_expanded(x, mask),
        [lambda: torch.zeros_like(x).masked_scatter_(mask, x)],
        moved,
    )


def scans(bench: Bench, count: int, short: int) -> None:
    contenders, copies = [], {}
    for name, ours, theirs, moved in lane_calls(count, short, bench.device):
        row = {"workload": name, "bytes": moved, "agrees": torch.equal(ours(), theirs[0]())}
        contenders.append((row | {"contender": "serrate"}, ours))
        if name != _PEER_NOT_TIMED:
            contenders += [(row | {"contender": "pytorch", "agrees": True}, f) for f in theirs]
        if moved not in copies:
            copies[moved] = copy_call(moved, bench.device)
            contenders.append(({"workload": str(moved), "contender": "copy"}, copies[moved]))
    with bench.alone():
        for row, call in contenders:
            bench.record(**row, **timed(call, bench.device))


def lane_jobs(tiny: bool) -> list[Job]:
    return [Job("lanes", scans, (256 if tiny else 2**26, 64))]
