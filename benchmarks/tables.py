"""Writes the tables of docs/benchmarks*.md from result files, each figure beside its target."""

import re
from collections import defaultdict
from pathlib import Path

from .broadcast import broadcast_table
from .cells import Lines, Parts, best_us, error_of, field, judged, number, workloads_in
from .figures import fastest, floor_us, median_us, ratio
from .jagged_tables import JAGGED_TABLES
from .lanes import lanes_table
from .models import WORKLOADS
from .results import Results, is_wrong
from .server_tables import SERVER_TABLES
from .sparse_parts import SPARSE_TABLES

TORCH_ENGINE = "serrate torch bf16"
_OVER_FLOOR = {"32 x 512": 1.7, "64 x 512 skewed": 2.0, "4 x 4096": 1.8}
_OVER_COMPILE = {"1 x 128": 1.3, "32 x 512": 2.1, "64 x 512 skewed": 8, "4 x 4096": 5.8}
_OVER_TENSORRT = {"1 x 128": 1, "32 x 512": 1, "64 x 512 skewed": 4, "4 x 4096": 1.4}
_OVER_CUDNN = {"32 x 512": 1.25, "8 x 2048": 1.45, "2 x 8192": 1.65}
_OF_FILL_RATE = 0.8
_OVER_ONNXRUNTIME = {"skewed": 2.5, "full": 0.9}
_BASE_SECONDS = {"build": 60, "load": 15}
_MODELS = {"t5-base": "Flan-T5-base", "mpnet-base": "MPNet-base", "t5-xxl": "T5-XXL"}
_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _encoder(parts: Parts) -> Lines:
    yield [
        *("Batch x length", "Eager", "`torch.compile`", "Serrate", "Floor", "Time over floor"),
        *("Speed over `torch.compile`", "Error", "Eager's error"),
    ]
    results = parts["encoder"]
    for workload in WORKLOADS:
        name, floor = workload.name, floor_us(results, "t5-base", workload)
        contenders = ("eager", "torch.compile", TORCH_ENGINE)
        eager, compiled, ours = (median_us(results, name, each) for each in contenders)
        yield [
            name,
            *map(number, (eager, compiled, ours, floor)),
            judged(ratio(ours, floor), most=_OVER_FLOOR.get(name)),
            judged(ratio(compiled, ours), _OVER_COMPILE[name]),
            *(error_of(fastest(results, name, each)) for each in (TORCH_ENGINE, "eager")),
        ]


def _headline(parts: Parts) -> Lines:
    yield ["Batch x length", "`torch.compile` + CUDA graphs", "Serrate", "Speed-up", "Floor"]
    results = parts["encoder"]
    for workload in WORKLOADS:
        peer, ours = (median_us(results, workload.name, c) for c in ("torch.compile", TORCH_ENGINE))
        speed, floor = judged(ratio(peer, ours), digits=1), floor_us(results, "t5-base", workload)
        yield [workload.name, number(peer), number(ours), speed, number(floor)]


def _tensorrt(parts: Parts) -> Lines:
    yield [
        *("Batch x length", "Stock file, fp16", "Serrate, fp16", "Speed over stock"),
        *("Serrate, bf16", "Speed over stock", "bf16 time over floor"),
    ]
    results = parts["tensorrt"]
    for workload in WORKLOADS:
        name, ours = workload.name, None
        stock = median_us(results, name, "stock tensorrt")
        cells = [name, number(stock)]
        for precision in ("fp16", "bf16"):
            ours = median_us(results, name, f"serrate tensorrt {precision}")
            cells += [number(ours), judged(ratio(stock, ours), _OVER_TENSORRT[name])]
        yield [*cells, judged(ratio(ours, floor_us(results, "t5-base", workload)))]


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
        *("Size", "Batch x length", "Eager", "Serrate", "Floor", "Time over floor", "Error"),
        "Eager's error",
    ]
    for model, results in (("mpnet-base", parts["mpnet"]), ("t5-xxl", parts["xxl"])):
        for workload in (w for w in WORKLOADS if results.where(workload=w.name)):
            eager, ours = (fastest(results, workload.name, c) for c in ("eager", TORCH_ENGINE))
            floor = floor_us(results, model, workload)
            yield [
                *(_MODELS[model], workload.name),
                *(field(eager, "median_us"), field(ours, "median_us"), number(floor)),
                judged(ratio(ours["median_us"] if ours else None, floor)),
                *(error_of(ours), error_of(eager)),
            ]


def _builds(parts: Parts) -> Lines:
    yield [
        *("Size", "Engine", "Build, s", "Load, s", "On disk, GB", "Host peak in build, GB"),
        *("Host peak in load, GB", "GPU peak, GB"),
    ]
    for part in ("encoder", "tensorrt", "mpnet", "xxl"):
        limits = _BASE_SECONDS if part == "encoder" else {}
        for build in parts[part].where(stage="build"):
            load = next(iter(parts[part].where(stage="load", engine=build["engine"])), {})
            model, backend, precision = str(build["engine"]).split()[:3]
            flag = "" if build["checked"] else ", `--no-check`"
            alone = ", built alone" if build.get("alone") else ""
            # An engine that is built alone is never loaded, so it has no load to miss.
            load_limit = None if alone else limits.get("load")
            yield [
                *(_MODELS.get(model, model), f"`{backend}`, {precision}{flag}{alone}"),
                judged(build["seconds"], most=limits.get("build"), digits=1),
                judged(load.get("seconds"), most=load_limit, digits=1),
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


def _attention(parts: Parts) -> Lines:
    yield [
        *("Batch x length", "cuDNN, no bias", "cuDNN, stored bias", "`jagged_attention`"),
        *("Speed over stored bias", "Called from Python"),
    ]
    results = parts["attention"]
    for name in workloads_in(results.where(job="attention")):
        plain, stored = (
            best_us(fastest(results, name, f"cudnn, {x} bias")) for x in ("no", "stored")
        )
        ours = median_us(results, name, "serrate")
        yield [
            *(name, *map(number, (plain, stored, ours))),
            judged(ratio(stored, ours), _OVER_CUDNN.get(name)),
            field(fastest(results, name, "serrate"), "called_us"),
        ]


def _long_attention(parts: Parts) -> Lines:
    yield ["Tokens", "cuDNN, no bias", "`jagged_attention`", "Its peak, MB", "Per token, kB"]
    results = parts["attention"]
    for row in results.where(job="long attention", contender="serrate"):
        yield [
            field(row, "tokens"),
            number(best_us(fastest(results, row["workload"], "cudnn, no bias"))),
            number(median_us(results, row["workload"], "serrate")),
            *(field(row, "peak_bytes", 1e6), field(row, "peak_bytes", 1e3 * row["tokens"], 2)),
        ]


def _stored_bias(parts: Parts) -> Lines:
    ops, results = ("relative_position_bias", "relative_attention_bias"), parts["attention"]
    yield ["Side", "Hugging Face", "Fill", *(x for op in ops for x in (f"`{op}`", "Of fill rate"))]
    for side in workloads_in(results.where(job="stored bias")):
        theirs, fill = (best_us(fastest(results, side, name)) for name in ("hugging face", "fill"))
        cells = [side, number(theirs), number(fill)]
        for ours in (median_us(results, side, op) for op in ops):
            cells += [number(ours), judged(ratio(fill, ours), _OF_FILL_RATE)]
        yield cells


def _cpu(parts: Parts) -> Lines:
    yield [
        *("Batch x length", "Filled", "Stock file, ms", "Default engine, ms", "Speed over stock"),
        *("`torch` backend, ms", "Speed over stock"),
    ]
    results = parts["cpu"]
    for row in results.where(contender="stock onnxruntime"):
        name, stock = row["workload"], row["median_us"]
        target = _OVER_ONNXRUNTIME["skewed" if name.endswith("skewed") else "full"]
        default, other = (
            median_us(results, name, f"serrate {b}") for b in ("onnxruntime", "torch")
        )
        yield [
            *(name, f"{row['filled']:.0%}", number(stock, 1e3)),
            *(number(default, 1e3), judged(ratio(stock, default), target)),
            *(number(other, 1e3), judged(ratio(stock, other))),
        ]


def _machines(parts: Parts) -> Lines:
    yield ["Parts", "Date", "Hardware", "Versions", "Ceilings"]
    runs: dict[tuple[str, ...], list[str]] = defaultdict(list)
    units = {"copy": "TB/s", "fill": "TB/s", "matrix": "TFLOP/s"}
    for part, results in parts.items():
        if machine := results.machine:
            hardware = [machine["gpu"], f"{machine['cores']} cores of {machine['cpu']}"]
            versions = [f"{name} {version}" for name, version in machine["versions"].items()]
            rates = [
                f"{name} {row['per_second'] / 1e12:.3g} {unit}"
                for name, unit in units.items()
                for row in results.where(ceiling=name)
            ]
            lists = (", ".join(filter(None, items)) for items in (hardware, versions, rates))
            runs[machine["date"], *lists].append(f"`{part}`")
    for run, names in runs.items():
        yield [", ".join(names), *run]


def _problems(parts: Parts) -> Lines:
    yield ["Job", "What went wrong"]
    found = {}
    for row in (row for results in parts.values() for row in results.rows):
        if "failed" in row:
            found[row["job"], row["failed"]] = None
        elif is_wrong(row):
            what = f"{row.get('contender', 'the engine')} at {row['workload']}"
            found[row["job"], f"wrong output from {what}; error {error_of(row)}"] = None
    for job, text in found:
        # An exception's text must not become markup.
        yield [job, "`" + text.replace("`", "'").replace("|", r"\|") + "`"]


TABLES = {
    "headline": _headline,
    "encoder": _encoder,
    "tensorrt": _tensorrt,
    "served": _served,
    "other_models": _other_models,
    "builds": _builds,
    "memory": _memory,
    "attention": _attention,
    "long_attention": _long_attention,
    "stored_bias": _stored_bias,
    **JAGGED_TABLES,
    "broadcast": broadcast_table,
    "lanes": lanes_table,
    **SPARSE_TABLES,
    "cpu": _cpu,
    **SERVER_TABLES,
    "machines": _machines,
    "problems": _problems,
}


def _markdown(name: str, parts: Parts) -> str:
    header, *body = TABLES[name](parts)
    if not body:
        return (
            "No recorded job failed or gave a wrong output.\n"
            if name == "problems"
            else "Not run.\n"
        )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *body))


def page_with_tables(page: str, parts: Parts) -> str:
    filled = defaultdict(lambda: Results({}, []), parts)
    return _BLOCK.sub(lambda block: block[1] + _markdown(block[2], filled) + block[3], page)


def read_parts(folder: Path) -> dict[str, Results]:
    return {path.stem: Results.read(path) for path in sorted(folder.glob("*.json"))}
