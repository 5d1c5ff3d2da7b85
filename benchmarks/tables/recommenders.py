"""The tables of the part `recommenders`."""

from collections.abc import Callable
from functools import partial

from ..harness.job import Row
from ..harness.results import Results
from ..ops.recommenders import ROW_OPS, ROW_TYPES
from .cells import Lines, Parts, best_us, fastest, field, median_us, number, quotient, workloads_in


def _share_of_copy(results: Results, row: Row | None) -> str:
    copy = best_us(row and fastest(results, row["workload"], "copy", bytes=row["bytes"]))
    return quotient(copy, row["median_us"] if row else None)


def _table_batched(parts: Parts) -> Lines:
    yield [
        *("Bags", "Rows", "PyTorch, fp16", "Serrate", "Speed-up over PyTorch"),
        *("Share of copy rate", "Called from Python"),
    ]
    results = parts["recommenders"]
    for name in sorted(workloads_in(r for r in results.rows if r.get("contender") in ROW_TYPES)):
        theirs = best_us(fastest(results, name, "embedding_bag"))
        for rows in ROW_TYPES:
            row, ours = fastest(results, name, rows), median_us(results, name, rows)
            yield [
                *(name, rows, number(theirs), number(ours), quotient(theirs, ours)),
                *(_share_of_copy(results, row), field(row, "called_us")),
            ]


def _pair(header: list[str], base: str, other: str, parts: Parts) -> Lines:
    yield header
    results = parts["recommenders"]
    for name in sorted(workloads_in(results.where(contender=other))):
        first, second = (median_us(results, name, contender) for contender in (base, other))
        yield [name, number(first), number(second), quotient(first, second)]


def _row_ops(parts: Parts) -> Lines:
    yield ["Sequences", "Op", "Serrate", "Share of copy rate", "Called from Python"]
    results = parts["recommenders"]
    for op in ROW_OPS:
        for name in workloads_in(results.where(contender=op)):
            row = fastest(results, name, op)
            yield [
                *(name, f"`{op}`", field(row, "median_us")),
                *(_share_of_copy(results, row), field(row, "called_us")),
            ]


RECOMMENDER_TABLES: dict[str, Callable[[Parts], Lines]] = {
    "table_batched": _table_batched,
    "hstu_bias": partial(
        _pair, ["Sequences", "No bias", "Both biases", "Share of the rate"], "no bias", "bias"
    ),
    "delta_hstu": partial(
        _pair,
        ["Users x rows", "`hstu_mha`", "`delta_hstu_mha`", "Speed-up"],
        "hstu_mha",
        "delta_hstu_mha",
    ),
    "row_ops": _row_ops,
}
