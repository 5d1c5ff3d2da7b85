"""The tables of single ops, and of 2:4 sparsity."""

from collections.abc import Iterable
from dataclasses import replace

from ..harness.job import Row
from ..harness.results import Results
from ..ops.attention import FORMS
from ..ops.sparse import ALGORITHMS
from .cells import (
    Lines,
    Parts,
    best_us,
    fastest,
    field,
    median_us,
    number,
    quotient,
    workloads_in,
)

_MOVES = ("concat_2D_jagged", "split_2D_jagged", "jagged_to_padded_dense", "dense_to_jagged")


def _workloads_of(results: Results, contenders: Iterable[str]) -> list[str]:
    """Sorted, because jobs end in any order."""
    return sorted(workloads_in(r for name in contenders for r in results.where(contender=name)))


def _moves(parts: Parts) -> Lines:
    yield ["Sequences", "Op", "Copy", "Serrate", "Share of copy rate", "Called from Python"]
    results = parts["jagged"]
    for name in _workloads_of(results, _MOVES):
        for op in _MOVES:
            row = fastest(results, name, op)
            copy = best_us(row and fastest(results, name, "copy", bytes=row["bytes"]))
            yield [
                *(name, f"`{op}`", number(copy), field(row, "median_us")),
                quotient(copy, median_us(results, name, op)),
                field(row, "called_us"),
            ]


def _floor_us(results: Results, row: Row | None) -> float | None:
    rates = {r["ceiling"]: r["per_second"] for r in results.rows if "ceiling" in r}
    if row is None or not {"matrix", "copy"} <= rates.keys():
        return None
    return 1e6 * max(row["flops"] / rates["matrix"], row["bytes"] / rates["copy"])


def _bmm(parts: Parts) -> Lines:
    yield [
        *(
            "Sequences",
            "Serrate",
            "Floor",
            "Time / floor",
            "`_grouped_mm`",
            "Speed-up over `_grouped_mm`",
        ),
        *("Called from Python", "Backward", "Backward time / floor"),
    ]
    results, passes = parts["jagged"], ("serrate", "serrate backward")
    for name in _workloads_of(results, passes):
        forward, backward = (fastest(results, name, each) for each in passes)
        ours, ours_back = (median_us(results, name, each) for each in passes)
        floor, theirs = _floor_us(results, forward), best_us(fastest(results, name, "_grouped_mm"))
        refused = any("refused" in row for row in results.where(workload=name))
        yield [
            *(name, number(ours), number(floor), quotient(ours, floor)),
            "refuses it" if refused else number(theirs),
            quotient(theirs, ours),
            *(field(forward, "called_us"), number(ours_back)),
            quotient(ours_back, _floor_us(results, backward)),
        ]


def _hstu(parts: Parts) -> Lines:
    yield ["Sequences", "`hstu_mha`", "TFLOP/s", "Called from Python"]
    results = parts["jagged"]
    for name in _workloads_of(results, ["hstu_mha"]):
        row = fastest(results, name, "hstu_mha")
        rate = row["flops"] / row["median_us"] / 1e6 if row else None
        yield [
            name,
            field(row, "median_us"),
            number(rate),
            field(row, "called_us"),
        ]


def _bags(parts: Parts) -> Lines:
    yield ["Bags", "PyTorch", "Serrate", "Speed-up over PyTorch", "Called from Python"]
    results, op = parts["jagged"], "jagged_embedding_bag"
    for name in _workloads_of(results, [op]):
        theirs, ours = (
            best_us(fastest(results, name, "embedding_bag")),
            median_us(results, name, op),
        )
        yield [
            *(name, number(theirs), number(ours), quotient(theirs, ours)),
            field(fastest(results, name, op), "called_us"),
        ]


def _attention(parts: Parts) -> Lines:
    yield [
        *("Batch x length", "cuDNN, no bias", "cuDNN, stored bias", "`jagged_attention`"),
        *("Speed-up over stored bias", "Called from Python"),
    ]
    results = parts["attention"]
    for name in workloads_in(results.where(job="attention")):
        plain, stored = (
            best_us(fastest(results, name, f"cudnn, {x} bias")) for x in ("no", "stored")
        )
        ours = median_us(results, name, "serrate")
        yield [
            *(name, *map(number, (plain, stored, ours))),
            quotient(stored, ours),
            field(fastest(results, name, "serrate"), "called_us"),
        ]


def _long_attention(parts: Parts) -> Lines:
    yield ["Tokens", "cuDNN, no bias", "`jagged_attention`", "Peak memory, MB", "Per token, kB"]
    results = parts["attention"]
    for row in results.where(job="long attention", contender="serrate"):
        yield [
            field(row, "tokens"),
            number(best_us(fastest(results, row["workload"], "cudnn, no bias"))),
            number(median_us(results, row["workload"], "serrate")),
            *(field(row, "peak_bytes", 1e6), field(row, "peak_bytes", 1e3 * row["tokens"], 2)),
        ]


def _variants(parts: Parts) -> Lines:
    yield ["Layer", "Batch x length", "FlashAttention-2", "Serrate", "Speed-up"]
    for form in FORMS:
        results = replace(parts["variants"], rows=parts["variants"].where(job=form.name))
        for name in workloads_in(results.rows):
            ours, theirs = median_us(results, name, "serrate"), fastest(results, name, form.peer)
            title = form.name + (f", with {form.term}" if form.term else "")
            yield [
                title,
                name,
                *map(number, (best_us(theirs), ours)),
                quotient(best_us(theirs), ours),
            ]


def _stored_bias(parts: Parts) -> Lines:
    ops, results = ("relative_position_bias", "relative_attention_bias"), parts["attention"]
    yield [
        "Side",
        "Hugging Face",
        "Fill",
        *(x for op in ops for x in (f"`{op}`", "Share of fill rate")),
    ]
    for side in workloads_in(results.where(job="stored bias")):
        theirs, fill = (best_us(fastest(results, side, name)) for name in ("hugging face", "fill"))
        cells = [side, number(theirs), number(fill)]
        for ours in (median_us(results, side, op) for op in ops):
            cells += [number(ours), quotient(fill, ours)]
        yield cells


def _copy_us(results: Results, moved: int) -> float | None:
    """Takes the best rate of any copy that is no larger, as some sizes copy a third slower."""
    copies = (row for row in results.where(contender="copy") if row["bytes"] <= 1.001 * moved)
    return min((moved * row["median_us"] / row["bytes"] for row in copies), default=None)


def _broadcast(parts: Parts) -> Lines:
    yield ["Operands", "Copy", "Eager", "Serrate", "Share of copy rate", "Speed-up over eager"]
    results = parts["broadcast"]
    for name in workloads_in(results.where(contender="serrate")):
        row = fastest(results, name, "serrate")
        copy = row and _copy_us(results, row["bytes"])
        eager, ours = (median_us(results, name, each) for each in ("eager", "serrate"))
        yield [
            *(name, number(copy), number(eager), number(ours)),
            quotient(copy, ours),
            quotient(eager, ours),
        ]


def _lanes(parts: Parts) -> Lines:
    yield ["Op", "Copy", "PyTorch", "Serrate", "Speed-up over PyTorch", "Share of copy rate"]
    results = parts["lanes"]
    for name in workloads_in(results.where(contender="serrate")):
        row = fastest(results, name, "serrate")
        copy = row and median_us(results, str(row["bytes"]), "copy")
        theirs, ours = (median_us(results, name, each) for each in ("pytorch", "serrate"))
        yield [
            *(name, number(copy), number(theirs), number(ours)),
            quotient(theirs, ours),
            quotient(copy, ours),
        ]


def _tiles(parts: Parts) -> Lines:
    yield ["Algorithm", "PyTorch", "Serrate", "Speed-up over PyTorch"]
    results = parts["sparsity"]
    for name in sorted(workloads_in(results.where(contender="tile")), key=ALGORITHMS.index):
        theirs, ours = (median_us(results, name, each) for each in ("pytorch tile", "tile"))
        speed = quotient(theirs, ours)
        yield [f"`{name}`", number(theirs), number(ours), speed]


def _sparse_matmuls(parts: Parts) -> Lines:
    yield [
        *("M x N x K", "Dense", "Engine step", "Speed-up over dense", "With a row-major result"),
        *("`sparse_linear`", "Speed-up over dense"),
    ]
    results = parts["sparsity"]
    names = workloads_in(results.where(contender="dense"))
    for name in sorted(names, key=lambda name: [*map(int, name.split(" x "))]):
        contenders = ("dense", "engine step", "engine step, row-major", "sparse_linear")
        dense, step, row_major, op = (median_us(results, name, each) for each in contenders)
        yield [
            *(name, number(dense), number(step)),
            *(quotient(dense, step), number(row_major or step)),
            *(number(op), quotient(dense, op)),
        ]


def _pruned(parts: Parts) -> Lines:
    yield ["Batch x length", "`--sparsity off`", "`--sparsity auto`", "Speed-up over `off`"]
    results = parts["pruned"]
    for name in workloads_in(results.rows):
        off, auto = (median_us(results, name, f"sparsity {each}") for each in ("off", "auto"))
        yield [name, number(off), number(auto), quotient(off, auto)]


OP_TABLES = {
    "attention": _attention,
    "long_attention": _long_attention,
    "variants": _variants,
    "stored_bias": _stored_bias,
    "moves": _moves,
    "bmm": _bmm,
    "hstu": _hstu,
    "bags": _bags,
    "broadcast": _broadcast,
    "lanes": _lanes,
    "tiles": _tiles,
    "sparse_matmuls": _sparse_matmuls,
    "pruned": _pruned,
}
