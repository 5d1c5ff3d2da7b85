"""A TorchScript module and an ONNX file that call the ops, as releases saved them."""

import pytest
import torch
from release.fixtures import DEVICES, assert_answers, cases_of, each_release

import serrate.plugins  # noqa: F401
from serrate.engine_builder import build_engine, load_engine

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")


def assert_builds(path, folder, device, backend):
    cases = cases_of(path)
    built = build_engine(path, folder / "engine", backend=backend, samples=cases[0].inputs)
    with load_engine(built, device) as engine:
        for case in cases:
            assert_answers(engine.run(case.inputs).values(), case)


@needs_torchscript
@pytest.mark.parametrize("device", DEVICES)
@each_release("path", "ops.pt")
def test_a_saved_module_runs(path, device):
    module = torch.jit.load(path, map_location=device)
    for case in cases_of(path):
        outputs = module(
            **{name: torch.tensor(a, device=device) for name, a in case.inputs.items()}
        )
        assert_answers([output.cpu().numpy() for output in outputs], case)


@needs_torchscript
@pytest.mark.parametrize("device", DEVICES)
@each_release("path", "ops.pt")
def test_a_saved_module_builds(path, device, tmp_path):
    assert_builds(path, tmp_path, device, "torch")


@pytest.mark.parametrize("device", DEVICES)
@each_release("path", "ops.onnx")
def test_an_exported_file_builds(path, device, tmp_path):
    assert_builds(path, tmp_path, device, "onnxruntime" if device == "cpu" else "torch")
