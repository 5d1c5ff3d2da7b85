"""Meta's own DlrmHSTU, against its scores in PyTorch."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from serrate.engine_builder import load_engine
from serrate.engine_builder.batching.plan import Planner

sys.path.append(str(Path(__file__).parents[2] / "examples"))
pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_example_is_fused_and_merges(tmp_path):
    reason = "needs a checkout of Meta's generative-recommenders on the path"
    pytest.importorskip("generative_recommenders", reason=reason)
    example = importlib.import_module("meta_dlrm_hstu")
    example.main(["--layers", "2", "--folder", str(tmp_path)])
    torch.manual_seed(0)
    model = example.FlatHSTU(2).eval().requires_grad_(False)
    requests = [example.made_up_users([90, 0], [1, 7]), example.made_up_users([33], [20])]
    arrays = [{name: tensor.numpy() for name, tensor in request.items()} for request in requests]
    with load_engine(tmp_path / "dlrm_hstu.engine") as engine:
        assert engine.config.plugins["hstu_mha"] == 2 and engine.config.check.batchable
        merger = Planner(engine.config).merger
        shares = merger.split(engine.run(merger.merge(arrays)), [*map(merger.layout.sizes, arrays)])
    for share, request in zip(shares, requests, strict=True):
        torch.testing.assert_close(torch.from_numpy(share["scores"]), model(*request.values()))
