"""The tables of whole models."""

from ..models.encoders import WORKLOADS
from .cells import (
    Lines,
    Parts,
    error_of,
    fastest,
    field,
    floor_us,
    median_us,
    number,
    quotient,
    workloads_in,
)
from .contests import TORCH_ENGINE

_MODELS = {"t5-base": "Flan-T5-base", "mpnet-base": "MPNet-base", "t5-xxl": "T5-XXL"}


def _encoder(parts: Parts) -> Lines:
    yield [
        *("Batch x length", "Eager", "`torch.compile`", "Serrate", "Floor", "Time / floor"),
        *("Speed-up over `torch.compile`", "Error", "Eager's error"),
    ]
    results = parts["encoder"]
    for workload in WORKLOADS:
        name, floor = workload.name, floor_us(results, "t5-base", workload)
        contenders = ("eager", "torch.compile", TORCH_ENGINE)
        eager, compiled, ours = (median_us(results, name, each) for each in contenders)
        yield [
            name,
            *map(number, (eager, compiled, ours, floor)),
            quotient(ours, floor),
            quotient(compiled, ours),
            *(error_of(fastest(results, name, each)) for each in (TORCH_ENGINE, "eager")),
        ]


def _tensorrt(parts: Parts) -> Lines:
    yield [
        *("Batch x length", "Stock file, fp16", "Serrate, fp16", "Speed-up over stock"),
        *("Serrate, bf16", "Speed-up over stock", "bf16 time / floor"),
    ]
    results = parts["tensorrt"]
    for workload in WORKLOADS:
        name, ours = workload.name, None
        stock = median_us(results, name, "stock tensorrt")
        cells = [name, number(stock)]
        for precision in ("fp16", "bf16"):
            ours = median_us(results, name, f"serrate tensorrt {precision}")
            cells += [number(ours), quotient(stock, ours)]
        yield [*cells, quotient(ours, floor_us(results, "t5-base", workload))]


def _served(parts: Parts) -> Lines:
    yield ["Backend", "Batch x length", "Reply, MB", "Request, ms", "Difference from `engine.run`"]
    for row in (r for part in ("encoder", "tensorrt") for r in parts[part].where(stage="serve")):
        yield [
            *(f"`{row['contender'].split()[1]}`", row["workload"]),
            *(field(row, "reply_bytes", 1e6, 1), field(row, "median_us", 1e3, 1)),
            f"{row['error_from_run']:.2g}",
        ]


def _other_models(parts: Parts) -> Lines:
    yield [
        *("Size", "Batch x length", "Eager", "Serrate", "Floor", "Time / floor", "Error"),
        "Eager's error",
    ]
    for model, results in (("mpnet-base", parts["mpnet"]), ("t5-xxl", parts["xxl"])):
        for workload in (w for w in WORKLOADS if results.where(workload=w.name)):
            eager, ours = (fastest(results, workload.name, c) for c in ("eager", TORCH_ENGINE))
            floor = floor_us(results, model, workload)
            yield [
                *(_MODELS[model], workload.name),
                *(field(eager, "median_us"), field(ours, "median_us"), number(floor)),
                quotient(ours["median_us"] if ours else None, floor),
                *(error_of(ours), error_of(eager)),
            ]


def _builds(parts: Parts) -> Lines:
    yield [
        *("Size", "Engine", "Build, s", "Load, s", "On disk, GB", "Host peak in build, GB"),
        *("Host peak in load, GB", "GPU peak, GB"),
    ]
    for part in ("encoder", "tensorrt", "mpnet", "xxl"):
        for build in parts[part].where(stage="build"):
            if build["engine"].endswith("beside"):
                continue
            load = next(iter(parts[part].where(stage="load", engine=build["engine"])), {})
            model, backend, precision = str(build["engine"]).split()[:3]
            flag = "" if build["checked"] else ", `--no-check`"
            alone = ", built alone" if build.get("alone") else ""
            yield [
                *(_MODELS.get(model, model), f"`{backend}`, {precision}{flag}{alone}"),
                number(build["seconds"], digits=1),
                number(load.get("seconds"), digits=1),
                *(field(build, key, 1e9, 1) for key in ("disk_bytes", "host_bytes")),
                *(field(load, key, 1e9, 1) for key in ("host_bytes", "gpu_bytes")),
            ]


def _memory(parts: Parts) -> Lines:
    yield ["Tokens", "Peak, MB", "Per added token, kB"]
    last = None
    for row in sorted(parts["memory"].where(finite=True), key=lambda row: row["tokens"]):
        slope = None
        if last and row["peak_bytes"]:
            slope = (row["peak_bytes"] - last["peak_bytes"]) / (row["tokens"] - last["tokens"])
        yield [field(row, "tokens"), field(row, "peak_bytes", 1e6), number(slope, 1e3, 1)]
        last = row


def _ranker(parts: Parts) -> Lines:
    yield [
        *("Users x history + candidates", "Filled", "Padded, `torch.compile`", "Serrate"),
        *("Speed-up over `torch.compile`", "Error", "`torch.compile`'s error"),
    ]
    results, contenders = parts["ranker"], ("torch.compile", TORCH_ENGINE)
    for name in workloads_in(results.rows):
        their_row, row = (fastest(results, name, each) for each in contenders)
        theirs, ours = (median_us(results, name, each) for each in contenders)
        yield [
            *(name, field(row, "filled", 0.01) + "%" * bool(row), number(theirs), number(ours)),
            quotient(theirs, ours),
            *(error_of(row), error_of(their_row)),
        ]


def _media(parts: Parts) -> Lines:
    yield [
        *("Size", "Eager", "`torch.compile`", "Serrate", "Speed-up over eager"),
        *("Over `torch.compile`", "Error", "Eager's error"),
    ]
    results, contenders = parts["media"], ("eager", "torch.compile", TORCH_ENGINE)
    for name in sorted(workloads_in(results.rows)):
        *peers, ours = times = [median_us(results, name, each) for each in contenders]
        yield [
            *(name, *map(number, times), *(quotient(peer, ours) for peer in peers)),
            *(error_of(fastest(results, name, each)) for each in (TORCH_ENGINE, "eager")),
        ]


def _cpu(parts: Parts) -> Lines:
    yield [
        *(
            "Batch x length",
            "Filled",
            "Stock file, ms",
            "Default engine, ms",
            "Speed-up over stock",
        ),
        *("`torch` backend, ms", "Speed-up over stock"),
    ]
    results = parts["cpu"]
    for row in results.where(contender="stock onnxruntime"):
        name, stock = row["workload"], row["median_us"]
        default, other = (
            median_us(results, name, f"serrate {b}") for b in ("onnxruntime", "torch")
        )
        yield [
            *(name, f"{row['filled']:.0%}", number(stock, 1e3)),
            *(number(default, 1e3), quotient(stock, default)),
            *(number(other, 1e3), quotient(stock, other)),
        ]


MODEL_TABLES = {
    "encoder": _encoder,
    "tensorrt": _tensorrt,
    "served": _served,
    "other_models": _other_models,
    "builds": _builds,
    "memory": _memory,
    "media": _media,
    "ranker": _ranker,
    "cpu": _cpu,
}
