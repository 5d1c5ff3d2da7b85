"""Runs the benchmarks, keeps the results as data, and writes the tables and the chart."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from .harness.job import Job
from .harness.preload import has_gpu, preload
from .harness.results import Recorder, is_wrong
from .harness.runner import Runner
from .harness.spells import calibrate
from .parts import jobs_by_part
from .tables.chart import draw_chart
from .tables.pages import page_with_tables, read_parts

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
_SECONDS_ALONE = 180
_CPU_PARTS = ["cpu", "overhead", "soak", "generate-cpu", "streaming-soak", "agreement"]
_CPU_PARTS += ["int8", "cosines"]


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    known = list(jobs_by_part(tiny=False))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"of {', '.join(known)}; default: all that this machine can run")
    add("--results", type=Path, help="write the results here and leave the docs alone")
    add("--docs-only", action="store_true", help="run nothing; rewrite the tables and the chart")
    add("--tiny", action="store_true", help="a dry run at toy sizes; needs --results")
    add("--seconds", type=float, default=3600, help="end unfinished jobs after this (%(default)s)")
    cores = len(os.sched_getaffinity(0))
    add("--processes", type=int, default=cores, help="jobs that prepare at once (%(default)s)")
    options = parser.parse_args(argv)
    possible = known if options.tiny or has_gpu() else _CPU_PARTS
    for part in options.parts:
        if part not in known:
            parser.error(f"there is no part {part!r}; choose from {', '.join(known)}")
        if part not in possible:
            parser.error(f"part {part!r} needs a CUDA GPU; run `cpu`, or dry-run it with --tiny")
    for flag in ("seconds", "processes"):
        if not getattr(options, flag) > 0:
            parser.error(f"--{flag} is {getattr(options, flag)} but must be above 0")
    if options.tiny and options.results is None:
        parser.error("--tiny would overwrite the real results; name a folder with --results")
    if options.docs_only and (options.parts or options.results):
        parser.error("--docs-only reads all of benchmarks/results; leave out parts and --results")
    options.parts = options.parts or possible
    return options


def _run(options: argparse.Namespace) -> bool:
    parts = {part: jobs_by_part(options.tiny)[part] for part in options.parts}
    jobs: dict[str, Job] = {job.name: job for group in parts.values() for job in group}
    names = {part: [job.name for job in group] for part, group in parts.items()}
    recorder = Recorder(options.results or RESULTS, names)
    device = "cuda" if has_gpu() else "cpu"
    preload()
    if device == "cuda":
        calibrate()
    with tempfile.TemporaryDirectory(prefix="serrate-benchmarks-") as folder:
        runner = Runner(list(jobs.values()), Path(folder), device, options.processes, recorder.add)
        finished = runner.run(options.seconds, _SECONDS_ALONE)
    rows = (row for results in recorder.results.values() for row in results.rows)
    return finished and not any(map(is_wrong, rows))


def _write_docs() -> None:
    parts = read_parts(RESULTS)
    for page in (*DOCS.glob("benchmarks*.md"), DOCS.parent / "README.md"):
        page.write_text(page_with_tables(page.read_text("utf-8"), parts), "utf-8")
    if "encoder" in parts:
        draw_chart(parts, DOCS / "encoder.svg")


def main(argv: list[str] | None = None) -> int:
    options = _arguments(argv)
    right = options.docs_only or _run(options)
    if options.results is None:
        _write_docs()
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
