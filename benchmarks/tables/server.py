"""The tables of the parts `server`, `overhead` and `soak`."""

from statistics import median

from ..harness.job import Row
from ..harness.results import is_wrong
from .cells import Lines, Parts, error_of, field, number, quotient, workloads_in

_MODELS = {
    "minilm": ("MiniLM", "text"),
    "bert": ("BERT-base size", "text"),
    "encoder": ("T5 encoder", "text"),
    "ranker": ("Ranker", "user"),
}


def _row(parts: Parts, model: str, stage: str, **fields: str) -> Row:
    rows = parts["server"].where(model=model, stage=stage, **fields)
    return next((row for row in rows if not is_wrong(row)), {})


def _server_load(parts: Parts) -> Lines:
    yield [
        *("Model", "Request", "Texts or users/s", "Share of the engine's rate", "`a33959d`"),
        *("Speed-up", "Requests per run", "p50 at half load, ms", "p99, ms", "Error"),
    ]
    key = "sequences_per_second"
    for model, (title, unit) in _MODELS.items():
        own = [row[key] for row in parts["server"].where(model=model, stage="engine")]
        for kind in sorted(workloads_in(parts["server"].where(model=model)), reverse=True):
            full, half, earlier = (
                _row(parts, model, stage, workload=kind, contender=who)
                for stage, who in (("full", "serrate"), ("half", "serrate"), ("full", "earlier"))
            )
            size, comma, encoding = kind.partition(",")
            yield [
                *(title, f"{size} {unit}{'s' * (size != '1')}{comma}{encoding}", field(full, key)),
                *(quotient(full.get(key), max(own)), field(earlier, key)),
                *(quotient(full.get(key), earlier.get(key)), field(full, "requests_a_run", 1, 1)),
                *(field(half, quantile, 1e3, 1) for quantile in ("p50_us", "p99_us")),
                error_of(full),
            ]


def _server_alone(parts: Parts) -> Lines:
    yield [
        *("Model", "Median, ms", "`a33959d`", "Front ends", "Largest front end, MB"),
        "Engines' process, MB",
    ]
    for model, (title, _) in _MODELS.items():
        if sizes := _row(parts, model, "memory").get("resident_bytes"):
            rows = (_row(parts, model, "alone", contender=who) for who in ("serrate", "earlier"))
            yield [
                *(title, *(field(row, "p50_us", 1e3, 2) for row in rows), str(len(sizes) - 1)),
                *(number(size, 1e6) for size in (max(sizes[1:], default=None), sizes[0])),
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
        *("Device", "Front ends", "Right answers", "Refused with 400", "Dropped"),
        *("Lost with the killed front end", "Wrong or misrouted", "Requests per run"),
        "Resident MB, at the start and after each tenth",
    ]
    for part, row in ((p, r) for p in ("soak", "server") for r in parts[p].where(workload="soak")):
        counts = ("workers", "right", "refused", "dropped", "lost", "wrong")
        yield [
            *(parts[part].machine["gpu"] or "CPU", *(field(row, key) for key in counts)),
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
    "server_alone": _server_alone,
    "overhead": _overhead,
    "soak": _soak,
    "overload": _overload,
}
