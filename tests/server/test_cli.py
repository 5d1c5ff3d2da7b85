"""Starting `serve-engine`."""

import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from support.servers.serving import SERVE_ENGINE, assert_error, binary_outputs, serving

from serrate.server.cli import setup_from_flags


def refusal(*arguments, port=0):
    command = [SERVE_ENGINE, *map(str, arguments), "--port", str(port)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1, done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("serve-engine: error: ")
    return line


def test_help_gives_the_defaults_and_imports_nothing_heavy():
    code = "from serrate.server.cli import main; main(['--help'])"
    command = [sys.executable, "-X", "importtime", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "127.0.0.1" in done.stdout and "8000" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "onnx", "fastapi", "uvicorn"}


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--port", "70000"),
        ("--max-body-size", "big"),
        ("--max-queue-size", "0"),
        ("--timeout", "nan"),
        ("--threads", "99999"),
    ],
)
def test_a_bad_flag_is_named(flag, value):
    done = subprocess.run([SERVE_ENGINE, "x", flag, value], capture_output=True, text=True)
    assert done.returncode == 2
    assert f"{flag}: {value!r}" in done.stderr.splitlines()[-1]


def test_an_empty_key_does_not_mean_no_key(monkeypatch):
    monkeypatch.setenv("SERRATE_API_KEY", "")
    done = subprocess.run([SERVE_ENGINE, "x"], capture_output=True, text=True)
    assert done.returncode == 2 and "SERRATE_API_KEY" in done.stderr.splitlines()[-1]


def test_the_flags_key_wins_over_the_variables(pair_engine, monkeypatch):
    monkeypatch.setenv("SERRATE_API_KEY", "variable")
    assert setup_from_flags([str(pair_engine)])[1].api_key == "variable"
    assert setup_from_flags([str(pair_engine), "--api-key", "flag"])[1].api_key == "flag"


def test_what_is_not_an_engine_is_refused(tmp_path):
    assert "absent.engine' does not exist" in refusal(tmp_path / "absent.engine")
    assert "not an engine folder" in refusal(tmp_path)


def test_a_damaged_engine_is_refused(pair_engine, tmp_path):
    damaged = shutil.copytree(pair_engine, tmp_path / "damaged.engine")
    (damaged / "config.json").write_text("{")
    line = refusal(damaged)
    assert "'damaged'" in line and "config.json" in line


def test_two_engines_of_one_name_are_refused(pair_engine, tmp_path):
    (tmp_path / "pair").symlink_to(pair_engine)
    assert "both be the model 'pair'" in refusal(pair_engine, f"{tmp_path}/pair/")


def test_a_busy_port_is_refused(pair_engine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(pair_engine, port=port)
    assert str(port) in line and "--port" in line


def test_it_is_live_but_not_ready_while_loading_and_stops_on_ctrl_c(pair_engine):
    with serving(pair_engine, wait=False) as server:
        assert_error(server.http.get("/v2/health/ready"), 503, "'pair'", "loading")
        assert server.http.get("/v2/health/live").status_code == 200
        server.wait_until_ready()
        assert server.http.get("/v2/health/ready").status_code == 200
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0


def test_flags_as_people_type_them(dense_engine):
    typed = ["--max_body_size=1m", "--device", "CPU", "--no_merging", "--api_key=a_B"]
    clean = ["--max-body-size=1M", "--device", "cpu", "--no-merging", "--api-key=a_B"]
    _, settings = setup_from_flags([*typed, str(dense_engine)])
    assert settings == setup_from_flags([*clean, str(dense_engine)])[1]
    assert (settings.device, settings.no_merging, settings.api_key) == ("cpu", True, "a_B")


def test_no_merging_runs_requests_alone_and_still_cuts_large_ones(dense_engine):
    requests = [{"x": np.full((rows, 2), rows, np.float32)} for rows in (1, 1, 2, 20)]
    with serving(dense_engine, "--no-merging") as server:
        for request, reply in zip(requests, server.at_once("dense", requests), strict=True):
            np.testing.assert_array_equal(binary_outputs(reply)["y"], 2 * request["x"])
        # A run takes 8 rows.
        assert server.runs("dense") == 3 + 3
        assert "dynamic_batching" not in server.http.get("/v2/models/dense/config").json()
