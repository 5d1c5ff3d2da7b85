"""NVIDIA's load tool can drive the server and read its statistics. No test looks at a time."""

import csv
import json
import shutil
import subprocess

import pytest
from support.models.jagged import two_sides_inputs

pytestmark = pytest.mark.skipif(
    shutil.which("perf_analyzer") is None, reason="perf_analyzer is not on PATH"
)


@pytest.mark.parametrize("model", ["dense", "jagged"])
def test_it_measures(server, model, tmp_path):
    data = {
        name: {"content": array.reshape(-1).tolist(), "shape": array.shape}
        for name, array in two_sides_inputs([2, 3], [4, 0]).items()
    }
    (tmp_path / "data.json").write_text(json.dumps({"data": [data]}))
    own = {"dense": "-b 2 --shape x:5 --input-data zero", "jagged": "--input-data data.json"}
    options = f"-u {server.address} -m {model} -p 200 -s 999 -f report.csv {own[model]}"
    before = server.runs(model)
    done = subprocess.run(["perf_analyzer", *options.split()], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Server Compute Infer"]) > 0 and server.runs(model) > before
