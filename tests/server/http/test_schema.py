"""Schemathesis on the server's own OpenAPI document."""

import subprocess
import sys

import pytest


def test_no_generated_request_gives_500_or_a_reply_outside_the_schema(server, tmp_path):
    pytest.importorskip("schemathesis", reason="schemathesis is not installed")
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    options = {"checks": checks, "seed": 0, "max-examples": 12, "request-timeout": 60}
    command = [sys.executable, "-m", "schemathesis.cli", "run"]
    command += [f"http://{server.address}/openapi.json", "--generation-database=none"]
    command += [f"--{name}={value}" for name, value in options.items()]
    command += ["--phases=examples,coverage,fuzzing", "--suppress-health-check=all"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in server.log.read_text()
