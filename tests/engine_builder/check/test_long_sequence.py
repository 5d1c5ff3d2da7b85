"""The check's one long sequence: how long it is, what it catches, and what is stored of it."""

import json

import numpy as np
import pytest
from support.graphs.small import write_model

from serrate.engine_builder import CheckError, EngineError, build_engine, load_engine
from serrate.engine_builder.backends.pytorch.operators.table import OPERATORS, Operator
from serrate.engine_builder.check import long
from serrate.engine_builder.report import report_lines

SINE = "g (float[n, length, 96] x) => (float[n, length, 96] y) { y = Sin(x) }"
SQUARE = """g (float[n, length, 1] x) => (float[n, length, 1] y) {
    row = Transpose<perm = [0, 2, 1]>(x)  gaps = Sub(x, row)  near = Cos(gaps)
    y = MatMul(near, x) }"""


def config_of(model, **options):
    return load_engine(build_engine(model, **options), "cpu").config


def spoil_sine_from(monkeypatch, position):
    def sine(x):
        y = x.sin()
        y[:, position:] *= 1.2
        return y

    monkeypatch.setitem(OPERATORS, "Sin", Operator(sine))


@pytest.mark.parametrize("samples", [None, {"x": np.ones((2, 5, 96), np.float32)}])
def test_a_fault_in_the_last_positions_fails_the_build(tmp_path, monkeypatch, samples):
    spoil_sine_from(monkeypatch, 4090)
    with pytest.raises(CheckError, match=r"length 4096, output 'y' .* differs"):
        build_engine(write_model(tmp_path, SINE), backend="torch", samples=samples)


def test_little_is_stored_and_another_device_checks_it(tmp_path, monkeypatch):
    path = build_engine(write_model(tmp_path, SINE), backend="torch", max_seq_len=16000)
    with np.load(path / "check.npz") as stored:
        assert sum(stored[key].nbytes for key in stored if key.startswith("long")) < 300_000
    config = json.loads((path / "config.json").read_text())
    config["check"]["device"] = "another GPU"
    (path / "config.json").write_text(json.dumps(config))
    line = report_lines(load_engine(path, "cpu").config)[-1]
    assert line.startswith("longest sequence compared: n 1, length 16000, the limit; error")
    spoil_sine_from(monkeypatch, 15000)
    with pytest.raises(EngineError, match="length 16000"):
        load_engine(path, "cpu")


@pytest.mark.parametrize(
    ("short_of", "budget"), [("memory", {"memory": 2**24}), ("time", {"work": 2 * 10**8})]
)
def test_a_costly_source_is_compared_as_far_as_it_can_be(tmp_path, monkeypatch, short_of, budget):
    monkeypatch.setattr(long, "BUDGET", long.BUDGET._replace(**budget))
    record = config_of(write_model(tmp_path, SQUARE), max_seq_len=3000).check.long
    assert record.sizes == {"n": 1, "length": 1024}
    assert record.reason == f"the source would take too much {short_of} at 2048"


def test_a_limit_that_the_small_cases_reach_needs_no_other_run(tmp_path):
    config = config_of(write_model(tmp_path, SINE), max_seq_len=100)
    assert report_lines(config)[-1].endswith("length 100, the limit")


def test_samples_stand_alone_where_the_source_refuses_drawn_inputs(tmp_path):
    body = """g (float[n, length] x) => (float[n, length] y) <float low = {50}> {
        above = Sub(x, low)  y = Log(above) }"""
    samples = {"x": np.full((2, 5), 60, np.float32)}
    record = config_of(write_model(tmp_path, body), samples=samples).check.long
    assert record.sizes == {"n": 2, "length": 5}
    assert "the source fails on inputs drawn at 8" in record.reason


def test_a_jagged_model_gets_one_sequence_of_all_the_rows(tmp_path):
    body = "g (float[rows, 4] x, int64[ends] offsets) => (float[rows, 4] y) { y = Sin(x) }"
    record = config_of(write_model(tmp_path, body), jagged="offsets:x").check.long
    assert (record.sizes, record.reason) == ({"rows": 16384, "ends": 2}, "the limit")
