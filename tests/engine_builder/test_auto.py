"""`--backend auto`, with two backends that run on the CPU in place of those of a GPU."""

import logging
import math
import re

import numpy as np
import pytest
from support.failing_backends import Failing
from support.graphs.small import write_model

from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.backends.registry import BACKENDS
from serrate.engine_builder.compiling import fastest

TANH = "g (float[batch, length] x) => (float[batch, length] y) { y = Tanh(x) }"


def build_with(first, folder, monkeypatch):
    backends = [first, BACKENDS["torch"]]
    monkeypatch.setattr("serrate.engine_builder.build.backends_to_try", lambda _: backends)
    x = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
    with load_engine(path := build_engine(write_model(folder, TANH))) as engine:
        np.testing.assert_allclose(engine.run({"x": x})["y"], np.tanh(x), atol=1e-6)
    assert {file.name for file in path.iterdir()} == {"config.json", *engine.config.files}
    assert len(engine.config.files) == 3 and engine.config.check.status == "passed"
    return engine.config


def test_it_reports_both_times_at_both_shapes_and_keeps_the_less(tmp_path, monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "serrate"):
        config = build_with(BACKENDS["onnxruntime"], tmp_path, monkeypatch)
    assert "loading the onnxruntime engine" in caplog.text
    report = "\n".join(config.notes).replace(",", "")
    found = re.findall(r"microseconds at (.*): onnxruntime (\d+) torch (\d+)", report)
    sizes, *times = zip(*found, strict=True)
    assert sizes == ("batch 8 length 512", "batch 1 length 1")
    kept, other = times if config.backend == "onnxruntime" else times[::-1]
    # The report rounds.
    assert math.prod(int(t) - 1 for t in kept) < math.prod(int(t) + 1 for t in other)
    assert f"backend: {config.backend} the faster" in report


@pytest.mark.parametrize(
    ("usual", "smallest", "best"), [(1300, 70, "a"), (1600, 70, "b"), (900, 150, "b")]
)
def test_both_shapes_count_alike(usual, smallest, best):
    times = {"a": {"usual": usual, "smallest": smallest}, "b": {"usual": 1000, "smallest": 100}}
    assert fastest(times)[0] == best


def test_with_nothing_to_time_it_keeps_the_second():
    assert fastest({"a": {}, "b": {}}) == ("b", ["backend: b, as drawn inputs cannot be timed"])


@pytest.mark.parametrize(
    ("error", "words"),
    [(None, "ended (Aborted): terminate called"), (ValueError("odd"), "ValueError: odd")],
)
def test_any_failure_of_the_first_falls_back(error, words, tmp_path, monkeypatch, caplog):
    config = build_with(Failing(error), tmp_path, monkeypatch)
    assert config.backend == "torch" and words in config.notes[-1]
    assert [r.levelname for r in caplog.records if words in r.getMessage()] == ["WARNING"]
