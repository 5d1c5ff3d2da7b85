"""Writes the tables of the README and docs/benchmarks*.md from result files."""

import re
from collections import defaultdict
from pathlib import Path

from ..harness.results import Results, is_wrong
from .cells import Lines, Parts, error_of
from .contests import CONTEST_TABLES
from .generation import GENERATION_TABLES
from .models import MODEL_TABLES
from .ops import OP_TABLES
from .quantized import QUANTIZED_TABLES
from .recommenders import RECOMMENDER_TABLES
from .server import SERVER_TABLES

_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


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
    **CONTEST_TABLES,
    **GENERATION_TABLES,
    **MODEL_TABLES,
    **OP_TABLES,
    **QUANTIZED_TABLES,
    **RECOMMENDER_TABLES,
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
