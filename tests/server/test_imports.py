import subprocess
import sys

import pytest

TRANSPORTS = {"fastapi", "starlette", "uvicorn", "serrate.server.http", "serrate.server.cli"}
BUILD = {f"serrate.engine_builder.{name}" for name in ("build", "check", "passes", "sources")}


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (["core.admission", "core.engines", "core.text_tasks"], TRANSPORTS),
        # Health must answer during the seconds that PyTorch takes to import.
        (["process", "workers.front_end", "workers.remote"], {"torch", "serrate.server.cli"}),
        (["cli", "process", "core.engine_host"], BUILD),
    ],
    ids=["the core knows no transport", "listening needs no torch", "serving needs no build"],
)
def test_imports(modules, absent):
    names = [f"serrate.server.{module}" for module in modules]
    code = f"import sys, {', '.join(names)}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    imported = set(done.stdout.split())
    assert imported >= set(names) and imported.isdisjoint(absent)
