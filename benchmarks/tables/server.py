"""The tables of the parts `server`, `overhead` and `soak`."""

from statistics import median

from ..harness.results import is_wrong
from .cells import Lines, Parts, error_of, field, number, quotient

_MODELS = {"encoder": ("Encoder", "text"), "ranker": ("Ranker", "user")}


def _server_load(parts: Parts) -> Lines:
    yield [
        *("Model", "Request", "Requests/s", "Requests per run", "Tokens/s"),
        *("Share of the engine's rate", "Share of the trivial model's rate"),
        *("p50 at half load, ms", "p99, ms", "Error"),
    ]
    results = parts["server"]
    for model, (title, unit) in _MODELS.items():
        rows = {
            (row["workload"], row["stage"]): row
            for row in results.where(model=model, contender="serrate")
            if not is_wrong(row)
        }
        own = [row["tokens_per_second"] for row in results.where(model=model, stage="engine")]
        trivial = rows.get(("trivial", "full"), {}).get("per_second")
        for size, request in (("16", f"16 {unit}s"), ("1", f"1 {unit}")):
            if (full := rows.get((size, "full"))) is None:
                continue
            of_engine = quotient(full["tokens_per_second"], max(own))
            yield [
                *(title, request, field(full, "per_second")),
                *(field(full, "requests_a_run", digits=1), field(full, "tokens_per_second")),
                of_engine,
                quotient(full["per_second"], trivial),
                *(field(rows.get((size, "half")), key, 1e3, 1) for key in ("p50_us", "p99_us")),
                error_of(full),
            ]


def _overhead(parts: Parts) -> Lines:
    yield [
        *("Connections", "Triton, requests/s", "Serrate", "Speed-up over Triton"),
        *("Triton's median, ms", "Serrate's median, ms", "Load average"),
    ]
    results = parts["overhead"]

    def middle(key: str, connections: int, contender: str, instances: int = 1) -> float | None:
        rows = results.where(connections=connections, contender=contender, instances=instances)
        values = [row[key] for row in rows if not is_wrong(row)]
        return median(values) if values else None

    for count in sorted({row["connections"] for row in results.where(contender="serrate")}):
        best = max((1, 2), key=lambda n: middle("per_second", count, "triton", n) or 0)
        theirs, ours = (
            middle("per_second", count, *who) for who in (("triton", best), ("serrate", 1))
        )
        yield [
            *(str(count), number(theirs), number(ours)),
            quotient(ours, theirs),
            number(middle("p50_us", count, "triton", best), 1e3, 2),
            number(middle("p50_us", count, "serrate"), 1e3, 2),
            number(middle("load_average", count, "serrate"), digits=1),
        ]


def _soak(parts: Parts) -> Lines:
    yield [
        *("Right answers", "Refused with 400", "Dropped", "Wrong or misrouted", "Requests per run"),
        "Resident MB, at the start and after each tenth",
    ]
    for row in parts["soak"].where(workload="soak"):
        yield [
            *(field(row, key) for key in ("right", "refused", "dropped", "wrong")),
            field(row, "requests_a_run", digits=1),
            ", ".join(number(size, 1e6) for size in row["resident_bytes"]),
        ]


def _overload(parts: Parts) -> Lines:
    yield [
        *("Capacity, requests/s", "Replies/s", "Of those, 200", "Of those, 429", "Lost"),
        *("Resident MB before", "Peak"),
    ]
    for row in parts["soak"].where(workload="overload"):
        yield [
            *(field(row, "capacity"), field(row, "replies", row["seconds"])),
            *(field(row, "per_second"), field(row, "refused", row["seconds"]), field(row, "lost")),
            *(number(size, 1e6) for size in row["resident_bytes"]),
        ]


SERVER_TABLES = {
    "server_load": _server_load,
    "overhead": _overhead,
    "soak": _soak,
    "overload": _overload,
}
