"""A fault of the source model is never laid on the engine, and the advice can help."""

import signal
import threading

import numpy as np
import pytest
from support.graphs.small import assert_as_onnxruntime, write_model
from support.models.text import tiny_onnx

from serrate.engine_builder import BuildError, CheckError, build_engine, load_engine
from serrate.engine_builder.backends.pytorch.operators.table import OPERATORS, Operator
from serrate.engine_builder.check import drawn
from serrate.engine_builder.graph import watch
from serrate.engine_builder.passes import simplify
from serrate.engine_builder.runtime.verify import remedies

SINE = "g (float[n, 4] x) => (float[n, 4] y) { y = Sin(x) }"
NOISY = """g (float[n, length] x, float[1] level) => (float[n, length] y) {
    noise = RandomUniformLike(x)  scaled = Mul(noise, level)  y = Add(x, scaled) }"""


def loop(start):
    body = """b (int64 i, bool c, float[?] v) => (bool going, float[?] next) {
        going = Identity(c)  next = Tanh(v) }"""
    return f"""g (float[4] x) => (float[4] y)
        <int64 trips = {{1000000000000}}, bool yes = {{1}}, float[4] ones = {{1, 1, 1, 1}}> {{
        last = Loop<body = {body}>(trips, yes, {start})  mean = ReduceMean(last)
        y = Add(x, mean) }}"""


@pytest.mark.parametrize(("window", "fitting"), [(40, 64), (400, 32)])
def test_a_source_that_refuses_short_inputs(tmp_path, window, fitting):
    body = f"""g (float[n, length, 1] x) => (float[n, 1, ?] y)
        <float[1, 1, {window}] w = {{{", ".join("1" * window)}}}> {{
        row = Transpose<perm = [0, 2, 1]>(x)  y = Conv(row, w) }}"""
    engine = assert_as_onnxruntime(write_model(tmp_path, body), {"x": np.ones((2, 500, 1), "f")})
    assert engine.config.check.largest[0]["n"] == fitting
    assert any(sizes["n"] > 1 for sizes in engine.config.check.sizes)


def test_a_limit_that_the_source_refuses_too_is_reported(tmp_path):
    body = """g (float[n, length] x) => (float[n, ?, 3] y) <int64[3] shape = {0, -1, 3}> {
        y = Reshape(x, shape) }"""
    engine = assert_as_onnxruntime(write_model(tmp_path, body), {"x": np.ones((1, 6), "f")})
    assert any("source model itself fails at n 1, length 4096" in n for n in engine.config.notes)


def test_an_engine_that_alone_fails_at_a_limit_is_blamed(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Sin", Operator(lambda x: x.sin() / (len(x) < 64)))
    with pytest.raises(CheckError, match="engine fails at n 64, where the source model runs"):
        build_engine(write_model(tmp_path, SINE), backend="torch")


@pytest.mark.parametrize("op", ["Log", "Sqrt", "Acos"])
def test_positive_floats_are_drawn_for_a_source_that_needs_them(tmp_path, op):
    body = f"g (float[n, length] x) => (float[n, length] y) {{ y = {op}(x) }}"
    engine = assert_as_onnxruntime(write_model(tmp_path, body), {"x": np.full((2, 3), 0.5, "f")})
    record = engine.config.check
    assert (record.positive_floats, len(record.sizes)) == (True, 4)
    assert record.long.sizes["length"] == 4096


def test_a_random_node_is_named_and_its_remedies_work(tmp_path):
    model = write_model(tmp_path, NOISY)
    with pytest.raises(CheckError, match=r"RandomUniformLike .* is random, so output 'y' differs"):
        build_engine(model)
    quiet = {"x": np.ones((2, 3), "f"), "level": np.zeros(1, "f")}
    for options in (
        {"samples": quiet},
        {"no_check": True, "backend": "torch", "precision": "fp16"},
    ):
        engine = load_engine(build_engine(model, **options))
        np.testing.assert_array_equal(engine.run(quiet)["y"], quiet["x"])


def test_only_flags_that_change_the_engine_are_advised(tmp_path):
    def advice(model, **options):
        path = build_engine(model, tmp_path / "e", backend="torch", no_check=True, **options)
        return remedies(load_engine(path).config)

    assert advice(write_model(tmp_path, SINE)) == "another --backend"
    assert advice(tiny_onnx("t5")) == "--keep-padding, --no-fusion or another --backend"
    assert advice(tiny_onnx("t5"), keep_padding=True) == "--no-fusion or another --backend"


def test_an_endless_loop_of_constants_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(simplify, "FOLD_SECONDS", 0.2)
    with pytest.raises(BuildError, match=r"Loop .* only constants.* did not end in 0.2 s"):
        build_engine(write_model(tmp_path, loop("ones")))
    assert not watch.any_left_behind()


def test_a_loop_that_takes_too_much_memory_is_stopped(tmp_path, monkeypatch):
    readings = iter(range(0, 2**60, 2**29))
    monkeypatch.setattr(watch, "_peak_memory", lambda: next(readings))
    with pytest.raises(BuildError, match="took more than 1 GiB"):
        build_engine(write_model(tmp_path, loop("ones")))


def test_a_source_that_does_not_end_on_drawn_inputs_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(drawn, "LOOP_SECONDS", 0.2)
    with pytest.raises(CheckError, match=r"did not end in 0.2 s on drawn inputs, and Loop"):
        build_engine(write_model(tmp_path, loop("x")))


def test_a_long_run_is_announced_and_a_signal_ends_it(tmp_path, monkeypatch):
    def interrupt(message, *_):
        assert "still in" in message
        threading.Thread(target=signal.raise_signal, args=[signal.SIGINT]).start()

    monkeypatch.setattr(watch, "_QUIET_SECONDS", 0.5)
    monkeypatch.setattr(watch.logger, "warning", interrupt)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            build_engine(write_model(tmp_path, loop("x")), samples={"x": np.ones(4, "f")})
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert not watch.any_left_behind()
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
