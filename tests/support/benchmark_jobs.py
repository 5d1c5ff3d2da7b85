"""Jobs for the benchmark runner's tests."""

import os
import time


def writes(bench):
    (bench.folder / "note").write_text("hello")


def reads(bench, job):
    bench.need(job)
    bench.record(text=(bench.folder / "note").read_text())


def raises(bench):
    bench.record(before=True)
    raise ValueError("bad luck")


def dies(bench):
    os._exit(3)


def hangs_alone(bench):
    with bench.alone():
        time.sleep(600)


def ticks(bench):
    with open(bench.folder / "ticks", "wb", buffering=0) as file:
        while not (bench.folder / "watched").exists():
            file.write(b".")
            time.sleep(0.001)


def watches(bench):
    ticks = bench.folder / "ticks"
    while not ticks.exists():
        time.sleep(0.01)
    with bench.alone():
        before = ticks.stat().st_size
        time.sleep(0.1)
        bench.record(ticks=ticks.stat().st_size - before)
    (bench.folder / "watched").touch()
