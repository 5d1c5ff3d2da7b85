import gc
import os
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from support.kernels import op_worker

# ONNX Runtime otherwise reports to its makers from every process that imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
            item.add_marker(pytest.mark.skip(reason="downloads a model, and HF_HUB_OFFLINE is set"))


def pytest_collection_finish():
    # Each full garbage collection would otherwise walk all the libraries.
    gc.freeze()
    # Later imports would still be walked often. On a GPU, garbage holds memory that is scarce.
    if not torch.cuda.is_available():
        gc.set_threshold(10_000)


@pytest.fixture(scope="session", autouse=True)
def _torchlib_listed_once():
    """PyTorch's default exporter would parse the source of all its operators for each export."""
    from torch.onnx._internal.exporter._registration import onnxscript_apis

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxscript_apis, "get_torchlib_ops", cache(onnxscript_apis.get_torchlib_ops))
        yield


def _worker(interpret):
    if find_spec("triton") is None:
        pytest.skip("needs Triton")
    with op_worker.Worker(interpret) as worker:
        yield worker


@pytest.fixture(scope="session")
def interpreter():
    yield from _worker(interpret=True)


@pytest.fixture(scope="session")
def compiler():
    yield from _worker(interpret=False)
