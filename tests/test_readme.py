import re
import shutil
from pathlib import Path

import pytest
from support.models.text import tiny_onnx

ROOT = Path(__file__).parents[1]


def test_the_code_runs(tmp_path, monkeypatch):
    shutil.copy(tiny_onnx("flan"), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["outputs"]["last_hidden_state"].shape[:2] == (2, 5)
    assert names["out"].shape == (8, 12, 64)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_every_link_leads_to_a_file(page):
    text = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
