"""The 2:4 tile op against PyTorch's, and the sparse matmuls against the dense one."""

from collections.abc import Sequence

import torch

from ..harness.job import Bench, Row
from ..harness.measure import agreement, graphed, relative_error, timed
from .calls import Call, plugin_ops

ALGORITHMS = ("largest_values_greedy", "largest_abs_values_greedy", "causal1122")


def _without_ties(side: int, device: str) -> torch.Tensor:
    """PyTorch's op breaks ties in another way."""
    ranks = torch.rand(side // 4, side // 4, 16, device=device).argsort(-1) + 1
    ranks *= torch.randint(2, ranks.shape, device=device) * 2 - 1
    return ranks.half().unflatten(-1, (4, 4)).transpose(1, 2).reshape(side, side)


def _time(bench: Bench, contenders: Sequence[tuple[Row, Call]]) -> None:
    with bench.alone():
        for row, call in contenders:
            bench.record(**row, **timed(call, bench.device))


def tiles(bench: Bench, side: int, algorithm: str) -> None:
    x, ours = _without_ties(side, bench.device), plugin_ops().sparse_semi_structured_tile
    # PyTorch has the op on CUDA only.
    theirs = torch._sparse_semi_structured_tile if x.is_cuda else ours
    same = all(map(torch.equal, ours(x, algorithm)[::2], theirs(x, algorithm)[::2]))
    _time(
        bench,
        [
            (
                {"workload": algorithm, "contender": name, "agrees": same or op is theirs},
                graphed(lambda op=op: op(x, algorithm)[0], bench.device),
            )
            for name, op in (("tile", ours), ("pytorch tile", theirs))
        ],
    )


def _engine_steps(x: torch.Tensor, weight: torch.Tensor) -> dict[str, Call]:
    """The sparse matmul as the torch backend prepares and runs it."""
    from serrate.engine_builder.backends.pytorch.fusion import nodes as fused_nodes
    from serrate.engine_builder.backends.pytorch.linear import sparse_matmuls

    sparse = sparse_matmuls.SparseWeight(weight, None)
    few = len(x) <= sparse_matmuls.KERNEL_ROWS[-1]
    algorithm = None if few else sparse.searched(x[: sparse_matmuls.MOST_ROWS_SEARCHED])
    steps = {}
    for name, column_major in (("engine step", True), ("engine step, row-major", False))[: 2 - few]:
        plan = fused_nodes.Linear([], column_major=column_major)
        matmul = sparse_matmuls.sparse_matmul(plan, sparse, len(x), algorithm)
        steps[name] = lambda matmul=matmul: matmul(x)
    return steps


def matmuls(bench: Bench, rows: int, width: int, depth: int) -> None:
    ops, device = plugin_ops(), bench.device
    x = torch.randn(rows, depth, dtype=torch.bfloat16, device=device)
    weight = ops.sparse_prune(torch.randn(width, depth, dtype=x.dtype, device=device) / depth**0.5)
    packed, exact = ops.sparse_pack(weight), x.float() @ weight.float().T
    calls = {"dense": lambda: x @ weight.T, "sparse_linear": lambda: ops.sparse_linear(x, *packed)}
    calls |= _engine_steps(x, weight) if x.is_cuda else {}
    own, contenders = relative_error(calls["dense"](), exact), []
    for name, call in calls.items():
        replay = graphed(call, device)
        row = {"workload": f"{rows} x {width} x {depth}", "contender": name, "rows": rows}
        contenders.append((row | agreement(replay(), exact, own), replay))
    _time(bench, contenders)
