"""torchrec's own DLRM, from its package to HTTP, against its answers in PyTorch."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from support.servers.serving import binary_outputs, serving

from serrate.engine_builder import build_engine, load_engine

sys.path.append(str(Path(__file__).parents[2] / "examples"))
pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [100, 200, 300]


def test_the_example_builds_merges_and_serves(tmp_path, capsys):
    reason = "needs the torchrec that `make setup` installs"
    pytest.importorskip("torchrec", reason=reason, exc_type=ImportError)
    example = importlib.import_module("torchrec_dlrm")
    example.main(["--features", "3", "--width", "16", "--folder", str(tmp_path)])
    report = capsys.readouterr().out
    assert "embedding bags: 3 became one table_batched_embedding_bag" in report
    assert "rows are independent" in report and "merging:" not in report
    torch.manual_seed(0)
    model = example.FlatDLRM(ROWS, 16).eval().requires_grad_(False)
    # The last is more than one run holds.
    sizes = [(1, 9), (3, 0), (7, 30), (2, 2), (300, 3)]
    requests = [example.made_up_users(ROWS, *size) for size in sizes]

    def assert_logits(found, request):
        torch.testing.assert_close(torch.tensor(found.tolist()), model(**request))

    path = build_engine(tmp_path / "dlrm.onnx", tmp_path / "torch.engine", backend="torch")
    with load_engine(path) as engine:
        assert engine.slow_steps() == []
        for request in requests[:-1]:
            assert_logits(engine.run(request)["logits"], request)
    arrays = [{name: tensor.numpy() for name, tensor in request.items()} for request in requests]
    with serving(tmp_path / "dlrm.engine") as server:
        for reply, request in zip(server.at_once("dlrm", arrays[:-1]), requests, strict=False):
            assert_logits(binary_outputs(reply)["logits"], request)
        assert server.runs("dlrm") < len(arrays) - 1
        assert_logits(server.run("dlrm", arrays[-1])["logits"], requests[-1])
