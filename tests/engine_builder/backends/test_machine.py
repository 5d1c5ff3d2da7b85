"""Machines on which the kernels cannot run."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.graphs.small import write_model
from support.servers.serving import serving

from serrate.engine_builder import BackendError, EngineError, build_engine, load_engine
from serrate.engine_builder.backends import machine
from serrate.engine_builder.backends.program import Step

triton = pytest.importorskip("triton", reason="needs Triton")
TANH = "g (float[n] x) => (float[n] y) { y = Tanh(x) }"
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture
def gpu(monkeypatch):
    def pretend(name, capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    return pretend


@pytest.fixture
def unread(tmp_path):
    (model := tmp_path / "model.onnx").write_text("the build ends before it reads this")
    return model


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_gpu_before_ampere_is_refused_at_once(gpu, unread, backend):
    gpu("Tesla T4", (7, 5))
    with pytest.raises(BackendError, match=r"Tesla T4.* 7\.5.* 8\.0 .*--backend onnxruntime"):
        build_engine(unread, backend=backend)


@pytest.mark.parametrize(
    ("compiler", "words"), [("/nowhere/cc", "no '/nowhere/cc'; install gcc"), ("sh", "Python.h")]
)
def test_what_triton_lacks_is_named(gpu, unread, compiler, words, monkeypatch, tmp_path):
    def fail():
        raise subprocess.CalledProcessError(1, [compiler])

    gpu("NVIDIA A10", (8, 6))
    monkeypatch.setattr(machine, "triton_architecture", fail)
    monkeypatch.setattr(machine.sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(BackendError, match=words):
        build_engine(unread)


@pytest.mark.gpu
def test_a_missing_compiler_is_named_on_a_real_gpu(unread, tmp_path):
    command = [sys.executable, "-m", "serrate.engine_builder.cli", unread]
    bare = os.environ | {"CC": "/nowhere/cc", "TRITON_CACHE_DIR": str(tmp_path / "empty")}
    done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert done.returncode == 1 and "error: Triton cannot start: it needs a C" in done.stderr


def test_a_kernel_that_is_too_large_gives_both_sizes(tmp_path):
    def launch(x):
        raise triton.OutOfResources(131072, 101376, "shared memory")

    with load_engine(build_engine(write_model(tmp_path, TANH), backend="torch"), "cpu") as engine:
        (program,) = engine.programs
        step = program.steps[0]
        program.steps[0] = Step(step.label, step.inputs, step.outputs, launch)
        with pytest.raises(EngineError, match="131072 of shared memory but this GPU has 101376"):
            engine.run({"x": np.ones(3, np.float32)})


@without_gpu
def test_an_engine_for_a_gpu_warns_on_the_cpu_unless_that_was_asked(tmp_path, caplog):
    model = write_model(tmp_path, TANH)
    path, for_cpu = (build_engine(model, tmp_path / name, backend="torch") for name in "ab")
    config = path / "config.json"
    config.write_text(config.read_text().replace('"device": "CPU"', '"device": "NVIDIA A10"'))
    load_engine(path, "cpu"), load_engine(for_cpu)
    assert all(record.levelno < logging.WARNING for record in caplog.records)
    with serving(path, wait=False) as server:
        assert server.process.stdout.readline().endswith("/v2/models/a/infer on CPU\n")
        assert "was built for a GPU but PyTorch finds none" in server.log.read_text()
