"""The tables of the parts `recommenders` and `dlrm`."""

from collections.abc import Callable

from ..harness.job import Row
from ..harness.results import Results
from ..models.dlrm import COMPILED, COMPILED_APART, ENGINE
from ..ops.meta_hstu import META
from ..ops.recommenders import ROW_OPS, ROW_TYPES
from .cells import (
    Lines,
    Parts,
    best_us,
    error_of,
    fastest,
    field,
    median_us,
    number,
    quotient,
    workloads_in,
)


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


def _hstu_bias(parts: Parts) -> Lines:
    yield [
        *("Sequences", "No bias", "Both biases", "Share of the rate"),
        *("Meta's Triton, no bias", "Speed-up over Meta's"),
    ]
    results = parts["recommenders"]
    for name in sorted(workloads_in(results.where(contender="bias"))):
        plain, biased = (median_us(results, name, contender) for contender in ("no bias", "bias"))
        theirs = best_us(fastest(results, name, META))
        yield [
            *(name, number(plain), number(biased), quotient(plain, biased)),
            *(number(theirs), quotient(theirs, plain)),
        ]


def _delta_hstu(parts: Parts) -> Lines:
    yield ["Users x rows", "`hstu_mha`", "`delta_hstu_mha`", "Speed-up"]
    results = parts["recommenders"]
    for name in sorted(workloads_in(results.where(contender="delta_hstu_mha"))):
        whole, new = (median_us(results, name, op) for op in ("hstu_mha", "delta_hstu_mha"))
        yield [name, number(whole), number(new), quotient(whole, new)]


def _dlrm(parts: Parts) -> Lines:
    yield [
        *("Batch", "`torch.compile`", "Split beforehand, CUDA graph", "Serrate"),
        *("Speed-up over `torch.compile`", "Over the graph", "Error", "`torch.compile`'s error"),
    ]
    results = parts["dlrm"]
    for name in workloads_in(results.rows):
        plain, apart, ours = (
            median_us(results, name, contender) for contender in (COMPILED, COMPILED_APART, ENGINE)
        )
        yield [
            *(name, number(plain), number(apart), number(ours)),
            *(quotient(plain, ours), quotient(apart, ours)),
            *(error_of(fastest(results, name, contender)) for contender in (ENGINE, COMPILED)),
        ]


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
    "hstu_bias": _hstu_bias,
    "delta_hstu": _delta_hstu,
    "row_ops": _row_ops,
    "dlrm": _dlrm,
}
