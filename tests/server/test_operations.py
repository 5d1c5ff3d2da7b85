"""Logs, request ids and threads."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support.servers.serving import json_request, reply_on, serving, wait_until

from serrate.engine_builder import load_engine
from serrate.engine_builder.graph import evaluate
from serrate.server.core import process_setup

SECRET = "confidential"
RERANKER = Path(__file__).parents[1] / "release" / "formats" / "a33959d" / "reranker"
ONES = json_request({"x": np.ones((1, 2), np.float32)})
needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux's /proc")


@pytest.fixture(scope="module")
def logged(dense_engine):
    flags = "--access-log", "--log-level=DEBUG", "--threads=3", "--api-key=key", "--device=cpu"
    with serving(dense_engine, RERANKER, *flags) as running:
        running.http.headers["Authorization"] = "Bearer key"
        yield running


def entry_of(server, request_id):
    """A line is written after its reply is sent."""

    def entries():
        lines = server.log.read_text().split("\n")[:-1]
        found = [json.loads(line.split(" ", 3)[3]) for line in lines if " INFO {" in line]
        return [entry for entry in found if entry["request_id"] == request_id]

    wait_until(entries)
    (entry,) = entries()
    return entry


@pytest.mark.parametrize(
    ("path", "body", "key", "status", "shown"),
    [
        ("/v2/models/dense/versions/1/infer", ONES | {"id": SECRET}, "key", 200, None),
        ("/v2/models/dense/infer", {SECRET: 1}, "key", 400, None),
        ("/rerank", {"query": SECRET, "texts": [SECRET], "return_text": True}, "key", 200, None),
        ("/rerank", {"query": SECRET}, SECRET, 401, None),
        (f"/models/{SECRET}/embed?q={SECRET}", {"inputs": "a"}, "key", 404, "/models/*/embed"),
    ],
)
def test_a_request_is_logged_without_its_text(logged, request, path, body, key, status, shown):
    request_id = f"request-{request.node.callspec.indices['path']}"
    headers = {"X-Request-Id": request_id, "Authorization": f"Bearer {key}"}
    reply = logged.http.post(path, json=body, headers=headers)
    assert (reply.status_code, reply.headers["x-request-id"]) == (status, request_id)
    entry = entry_of(logged, request_id)
    assert entry.pop("ms") > 0
    assert entry == {
        "client": "127.0.0.1",
        "method": "POST",
        "path": shown or path,
        "status": status,
        "reply_bytes": len(reply.content),
        "request_id": request_id,
    }
    assert SECRET not in logged.log.read_text()


def test_an_odd_id_comes_back_whole_and_stays_text_in_the_log(logged):
    odd = b'%s "}\t\\n\x85\xff' + b"a" * 999
    connection = logged.connect()
    connection.sendall(b"GET /health HTTP/1.1\r\nX-Request-Id: " + odd + b" \r\n\r\n")
    with connection.makefile("rb") as reply, connection:
        assert b"x-request-id: " + odd + b"\r\n" in list(iter(reply.readline, b"\r\n"))
    assert entry_of(logged, odd[:128].decode("latin-1"))["status"] == 200


def test_only_teis_health_routes_need_no_key(logged):
    for line, status in (
        ("GET /health", 200),
        ("GET /ping", 200),
        ("POST /", 401),
        ("GET /info", 401),
    ):
        connection = logged.connect()
        connection.sendall(f"{line} HTTP/1.1\r\n\r\n".encode())
        assert reply_on(connection).status_code == status


def test_by_default_an_id_is_echoed_and_nothing_is_logged(server):
    assert server.infer("dense", ONES, headers={"x-request-id": "a"}).headers["x-request-id"] == "a"
    assert "x-request-id" not in server.infer("dense", ONES).headers
    assert " INFO " not in server.log.read_text()


def test_the_log_level_shows_the_threads(logged):
    assert "INFO engines compute on 3 CPU threads" in logged.log.read_text()


@pytest.fixture
def threads_restored(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(os, "environ", dict(os.environ))
    yield
    torch.set_num_threads(before)


@needs_proc
@pytest.mark.parametrize("threads", [1, 3])
def test_onnx_runtime_keeps_to_the_threads(dense_engine, threads_restored, threads):
    process_setup.limit_threads(threads)
    with load_engine(dense_engine, "cpu"):
        before = set(os.listdir("/proc/self/task"))
        with load_engine(dense_engine, "cpu"):
            # The thread that calls is one of them.
            assert len(set(os.listdir("/proc/self/task")) - before) == threads - 1


@needs_proc
@pytest.mark.parametrize(("threads", "usable", "size"), [(4, 8, 0), (2, 8, 2), (4, 4, 4)])
def test_onnx_runtime_pins_its_threads_only_on_a_whole_machine(monkeypatch, threads, usable, size):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(usable))
    monkeypatch.setattr(evaluate.psutil, "cpu_count", lambda logical: 4)
    assert evaluate._pool_size.__wrapped__(threads) == size


@pytest.mark.parametrize(
    ("quota", "variable", "expected"),
    [("150000 100000\n", None, 2), ("max 100000\n", None, 4), ("100000 100000\n", "4", 4)],
)
def test_the_default_threads_follow_a_containers_quota(
    threads_restored, monkeypatch, tmp_path, quota, variable, expected
):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(process_setup, "_CPU_QUOTA", tmp_path / "cpu.max")
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update({"OMP_NUM_THREADS": variable} if variable else {})
    torch.set_num_threads(4)
    assert process_setup.limit_threads(None) == torch.get_num_threads() == expected
