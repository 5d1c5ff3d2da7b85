"""The tables of generation's parts."""

from ..harness.job import Row
from ..harness.results import Results, is_wrong
from .cells import Lines, Parts, error_of, field, number, quotient, workloads_in

_MODELS = {"flan-t5-base": "Flan-T5-base", "qwen3-0.6b": "Qwen3-0.6B"}


def _right(results: Results, **fields: object) -> list[Row]:
    return [row for row in results.where(**fields) if "workload" in row and not is_wrong(row)]


def _one(results: Results, **fields: object) -> Row:
    return next(iter(_right(results, **fields)), {})


def _generate(parts: Parts) -> Lines:
    yield [
        *("Size", "Batch", "transformers, ms", "Serrate, ms", "Speed-up", "First token, ms"),
        *("Step, us", "Floor, us", "Step / floor", "Error"),
    ]
    results = parts["generate"]
    rate = next((row["per_second"] for row in results.where(ceiling="copy")), None)
    for ours in _right(results, contender="serrate"):
        model, workload = ours["model"], ours["workload"]
        theirs = _one(results, model=model, workload=workload, contender="transformers")
        floor = rate and 1e6 * ours["step_bytes"] / rate
        yield [
            *(_MODELS[model], workload.removeprefix("batch ")),
            *(field(row, "median_us", 1e3, 1) for row in (theirs, ours)),
            quotient(theirs.get("median_us"), ours["median_us"]),
            *(field(ours, "first_token_us", 1e3, 1), field(ours, "step_us"), number(floor)),
            *(quotient(ours["step_us"], floor), error_of(ours)),
        ]


def _beams(parts: Parts) -> Lines:
    yield ["Size", "Beams", "Items in the catalog", "Call, ms"]
    for row in _right(parts["beams"]):
        sizes = field(row, "beams"), field(row, "items")
        yield [_MODELS[row["model"]], *sizes, field(row, "median_us", 1e3, 1)]


def _streaming(parts: Parts) -> Lines:
    yield [
        *("Size", "Load", "Front ends", "`generate`, tokens/s", "HTTP, tokens/s", "Share"),
        *("First token, p50, ms", "p99, ms"),
    ]
    for row in _right(parts["streaming"]):
        direct, served = (row[f"{way}_tokens_per_second"] for way in ("generate", "http"))
        yield [
            *(_MODELS[row["model"]], row["workload"], field(row, "front_ends")),
            *(number(direct), number(served), quotient(served, direct)),
            *(field(row, f"first_token_{quantile}_us", 1e3, 1) for quantile in ("p50", "p99")),
        ]


def _generate_cpu(parts: Parts) -> Lines:
    yield [
        *("Input", "transformers, ms", "CTranslate2, ms", "Serrate, ms"),
        *("Speed-up over transformers", "Over CTranslate2"),
    ]
    results = parts["generate-cpu"]
    for workload in workloads_in(results.rows):
        *peers, ours = times = [
            _one(results, workload=workload, contender=name).get("median_us")
            for name in ("transformers", "ctranslate2", "serrate")
        ]
        speed_ups = (quotient(peer, ours) for peer in peers)
        yield [workload, *(number(time, 1e3) for time in times), *speed_ups]


def _streaming_soak(parts: Parts) -> Lines:
    yield [
        *("Requests", "Answered", "Cancelled", "Wrong", "Pages", "In use at the end"),
        "Resident MB, after each tenth",
    ]
    counts = "requests", "answered", "cancelled", "wrong", "kv_cache_pages", "kv_cache_pages_in_use"
    for row in parts["streaming-soak"].where(workload="soak"):
        resident = ", ".join(number(size, 1e6) for size in row["resident_bytes"])
        yield [*(field(row, key) for key in counts), resident]


def _agreement(parts: Parts) -> Lines:
    yield ["Model", "Requests run", "Outputs equal to transformers'", "Longest output, tokens"]
    for row in (row for row in parts["agreement"].rows if "workload" in row):
        equal = f"{row['equal']} of {row['requests']}"
        yield [f"`{row['model']}`", row["workload"], equal, field(row, "longest")]


GENERATION_TABLES = {
    "generate": _generate,
    "beams": _beams,
    "streaming": _streaming,
    "generate_cpu": _generate_cpu,
    "streaming_soak": _streaming_soak,
    "agreement": _agreement,
}
