"""Results as data: one JSON file for each part, with the machine and versions that gave them."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from .job import Row

_PACKAGES = (
    "serrate",
    "torch",
    "triton",
    "transformers",
    "onnxruntime",
    "ctranslate2",
    "nvidia-cudnn-cu13",
    "nvidia-cudnn-cu12",
    "tensorrt",
    "tensorrt-rtx",
    "tensorrt-rtx-cu13-bindings",
)


def describe_machine() -> Row:
    machine: Row = {"date": datetime.now(UTC).date().isoformat(), "gpu": None}
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.CalledProcessError):
        first = subprocess.check_output(query, text=True).splitlines()[0]
        machine["gpu"], machine["driver"] = first.split(", ")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    machine |= {"cpu": next(names, platform.machine()), "cores": len(os.sched_getaffinity(0))}
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return machine | {"versions": versions}


@dataclass
class Results:
    machine: Row
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> "Results":
        return cls(**json.loads(path.read_text()))

    def write(self, path: Path) -> None:
        rows = ",\n".join(f"  {json.dumps(row)}" for row in self.rows)
        partial = path.with_suffix(".partial")
        partial.write_text(f'{{"machine": {json.dumps(self.machine)},\n "rows": [\n{rows}\n]}}\n')
        partial.replace(path)

    def where(self, **fields: Any) -> list[Row]:
        return [row for row in self.rows if all(row.get(k) == v for k, v in fields.items())]


def is_wrong(row: Row) -> bool:
    return row.get("agrees") is False or row.get("finite") is False


class Recorder:
    """Rewrites a part's file at every row, so that a run cut short keeps what it measured."""

    def __init__(self, folder: Path, jobs_of_part: dict[str, list[str]]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        machine = describe_machine()
        self.folder, self.jobs_of_part = folder, jobs_of_part
        self.results = {part: Results(machine, []) for part in jobs_of_part}

    def add(self, row: Row) -> None:
        for part, jobs in self.jobs_of_part.items():
            if row["job"] in jobs:
                self.results[part].rows.append(row)
                self.results[part].write(self.folder / f"{part}.json")
