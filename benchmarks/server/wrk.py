"""Puts load on a server with wrk."""

import json
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from ..harness.job import Row, SkippedError
from .process import Server

_SCRIPT = Path(__file__).with_suffix(".lua")


def require_wrk() -> None:
    if shutil.which("wrk") is None:
        raise SkippedError("wrk is not on PATH; install it from Debian or conda-forge")


def write_requests(path: Path, requests: Iterable[bytes]) -> Path:
    """The file that `load` sends from, in a cycle."""
    with open(path, "wb") as file:
        for request in requests:
            file.write(b"%d\n%b" % (len(request), request))
    return path


def load(
    server: Server, requests: Path, connections: int, seconds: int, rate: float | None = None
) -> Row:
    """With no `rate`, each connection sends again as soon as it has its reply."""
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", _SCRIPT]
    command = ["wrk", *options, f"http://127.0.0.1:{server.port}", "--", requests]
    command += [] if rate is None else [str(rate)]
    row = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    answered = (row["replies"] - row["refused"]) / row["seconds"]
    return {"connections": connections, "per_second": round(answered, 1), **row}
