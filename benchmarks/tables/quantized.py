"""The tables of the parts on FP8 and INT8."""

from collections.abc import Callable

from ..models.quantized import BF16, BY_TOKEN, FIXED, OURS, OURS_FORCED, OURS_WIDE, PEERS
from .cells import Lines, Parts, error_of, fastest, median_us, number, quotient, workloads_in


def _fp8(parts: Parts) -> Lines:
    yield ["Size", "Batch x length", "Scales", "bf16", "FP8", "Speed-up", "Error of FP8"]
    for results in (parts["fp8"], parts["fp8-xxl"]):
        cases = {(row["model"], row["workload"]) for row in results.rows if "workload" in row}
        for model, name in sorted(cases):
            for kind, scales in ((BY_TOKEN, "By token"), (FIXED, "Fixed")):
                wide, ours = (
                    median_us(results, name, key, model=model, beside=kind) for key in (BF16, kind)
                )
                error = error_of(fastest(results, name, kind, model=model))
                yield [model, name, scales, number(wide), number(ours), quotient(wide, ours), error]


def _int8(parts: Parts) -> Lines:
    yield [
        *("Batch x length", "ONNX Runtime, int8", "Serrate, fp32", "Serrate, INT8", "Speed-up"),
        *("With every layer", "Speed-up"),
    ]
    results = parts["int8"]
    for name in workloads_in(results.rows):
        peer = min(filter(None, (median_us(results, name, key) for key in PEERS)), default=None)
        wide, ours, forced = (median_us(results, name, k) for k in (OURS_WIDE, OURS, OURS_FORCED))
        yield [
            *(name, number(peer), number(wide), number(ours), quotient(peer, ours)),
            *(number(forced), quotient(peer, forced)),
        ]


def _cosines(parts: Parts) -> Lines:
    yield ["Model", "Quantization", "Runs on", "Layers", "Mean", "Least", "Texts below 0.99"]
    rows = [row for part in ("cosines", "fp8-cosines") for row in parts[part].rows if "mean" in row]
    for row in sorted(rows, key=lambda row: row["model"]):
        simulated = ", simulated" * row["contender"].startswith("fp8")
        place = "GPU" if row["device"] == "cuda" else f"CPU{simulated}"
        yield [
            *(row["model"], row["contender"], place, row["layers"]),
            *(f"{row['mean']:.4f}", f"{row['least']:.4f}", f"{row['below']} of {row['texts']}"),
        ]


QUANTIZED_TABLES: dict[str, Callable[[Parts], Lines]] = {
    "fp8": _fp8,
    "int8": _int8,
    "cosines": _cosines,
}
