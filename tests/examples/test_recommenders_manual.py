"""The code and the command of docs/recommenders.md."""

import re
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "recommenders.md").read_text()


def test_the_scorer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,), names = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), {}
    exec(code, names)
    items = names["model"].items.weight.detach()
    expected = torch.cat([items[1:3] @ items[7:10].mean(0), items[3:7] @ items[4]])
    torch.testing.assert_close(names["scores"], expected[:, None])
    config = names["engine"].config
    assert config.check.batchable and config.rows_are_independent


def test_the_ranker_example_leaves_the_engine_that_the_page_serves(tmp_path):
    script, engine = re.search(r"```sh\npython (\S+)\nserve-engine (\S+)\n", PAGE).groups()
    small = ["--layers", "1", "--width", "16", "--head-size", "16", "--max-rows", "256"]
    done = subprocess.run(
        [sys.executable, ROOT / script, *small], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(f"Serve it with: serve-engine {engine}\n")
    assert (tmp_path / engine / "config.json").is_file()
