"""The examples in docs/http-api.md, sent to the tests' own server and model."""

import re
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[3] / "docs" / "http-api.md").read_text()


def test_the_python_example(server):
    pytest.importorskip("tritonclient.http", reason="tritonclient[http] is not installed")
    (code,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    code, replaced = re.subn(r'Client\(".*"\)', f"Client({server.address!r})", code)
    assert replaced == 1
    names = {}
    exec(code.replace('"model"', '"text"'), names)
    assert names["hidden"].shape == (1, 3, 32)


def test_the_json_example(server):
    (body,) = re.findall(r"curl \S+/infer -d '(.*?)'", MANUAL, re.DOTALL)
    # What curl sends with -d.
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = server.infer("text", content=body, headers=headers)
    assert reply.json()["outputs"][0]["shape"] == [1, 3, 32]
