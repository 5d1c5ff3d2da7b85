"""What happens to requests that wait: a full queue, time limits, reloads, signals, a lost GPU."""

import json
import select
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import numpy as np
import pytest
from support.servers.serving import (
    EMBEDDER,
    assert_error,
    binary_outputs,
    engine_from_text,
    holding,
    json_request,
    reply_on,
    serving,
    wait_until,
)


def x(value, width=2):
    return {"x": np.full((1, width), value, np.float32)}


def answer_on(connection):
    return binary_outputs(reply_on(connection))["y"][0, 0]


def waiting(server):
    return server.metric("waiting_requests", model="dense")


def held(server, controls):
    """Inside, the engine is busy with a request for the value 1, whose connection is given."""
    return holding(controls, lambda: server.send("dense", x(1)))


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two front ends"])
def workers(request):
    return f"--workers={request.param}"


@pytest.fixture(scope="module")
def controls(tmp_path_factory, workers):
    return tmp_path_factory.mktemp("controls")


@pytest.fixture(scope="module")
def small(controls, dense_engine, workers):
    """A server with small limits, on a folder that its tests may rebuild."""
    engine = shutil.copytree(dense_engine, controls / "dense.engine")
    flags = ["--max-queue-size", "3", "--max-body-size", "16K", workers]
    with serving(engine, EMBEDDER, *flags, controls=controls) as server:
        yield server


def test_the_body_limit_is_exact(small):
    body = json.dumps(json_request(x(1))).encode().ljust(16384)
    assert small.infer("dense", content=body).status_code == 200
    assert_error(small.infer("dense", content=body + b" "), 413, "16385", "16384")
    assert_error(small.infer("dense", content=iter([body, b" "])), 413, "16384")


def test_a_full_queue_refuses_at_once_and_the_waiting_requests_share_a_run(small, controls):
    with held(small, controls) as running:
        queued = [small.send("dense", x(2)) for _ in range(3)]
        wait_until(lambda: waiting(small) == 3)
        assert_error(small.infer("dense", json_request(x(9))), 429, "3", "--max-queue-size")
        assert small.http.get("/v2/health/ready").status_code == 200
    assert [answer_on(each) for each in (running, *queued)] == [2, 4, 4, 4]
    assert (controls / "runs").read_text() == "1.0\n2.0 2.0 2.0\n"


# Two front ends could pass the requests on in another order.
@pytest.mark.parametrize("workers", [1], indirect=True)
def test_a_full_batch_leaves_the_queue_to_be_prepared_during_the_run_before(small, controls):
    def rows(value):
        return {"x": np.full((5, 2), value, np.float32)}

    with held(small, controls) as running:
        full = small.send("dense", rows(2))
        wait_until(lambda: waiting(small) == 1)
        growing = [small.send("dense", request) for request in (rows(3), x(4), x(4))]
        # With the first still queued there would be no room for the last.
        wait_until(lambda: waiting(small) == 3)
    assert [answer_on(each) for each in (running, full, *growing)] == [2, 4, 6, 8, 8]


def runs_after(server, controls, requests):
    """The first value of each run, for requests that queue in this order behind another."""
    with held(server, controls) as running:
        queued = []
        for arrays, parameters in requests:
            queued.append(server.send("dense", arrays, **parameters))
            wait_until(lambda: waiting(server) == len(queued))
        # The batcher takes a run this slow as a reason to keep the next ones short.
        time.sleep(0.3)
    assert answer_on(running) == 2
    for (arrays, _), connection in zip(requests, queued, strict=True):
        np.testing.assert_array_equal(binary_outputs(reply_on(connection))["y"], 2 * arrays["x"])
    return (controls / "runs").read_text().splitlines()[1:]


def test_requests_go_by_priority(small, controls):
    # The last to come goes first, and nothing is prepared behind a batch that can still grow.
    requests = [(x(2), {}), (x(3), {"priority": 7}), (x(4), {"priority": 1})]
    assert runs_after(small, controls, requests) == ["4.0", "3.0", "2.0"]


def test_texts_go_by_priority(small, controls):
    def send(text, **fields):
        body = json.dumps({"inputs": text} | fields).encode()
        connection = small.connect()
        connection.sendall(
            b"POST /embed HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        return connection

    (controls / "runs").write_text("")
    (controls / "hold").touch()
    sent = [send("a")]
    wait_until((controls / "runs").read_text)
    # A run's line has an entry for each of its texts.
    for count, priority in enumerate((2**40, None, -1), 1):
        sent.append(send(["a"] * count, priority=priority))
        wait_until(lambda: small.metric("waiting_requests", model="embedder") == len(sent) - 1)
    (controls / "hold").unlink()
    assert [reply_on(each).status_code for each in sent] == [200] * 4
    assert [len(run.split()) for run in (controls / "runs").read_text().splitlines()] == [
        1,
        3,
        2,
        1,
    ]


def test_on_a_slow_engine_a_query_waits_for_one_short_run_of_bulk_requests(small, controls):
    runs_after(small, controls, [])
    first, second = ({"x": np.full((6, 400), value, np.float32)} for value in (5, 6))
    runs = runs_after(small, controls, [(first, {}), (second, {}), (x(7), {})])
    assert runs[:3] == ["5.0", "7.0", "6.0"]


@pytest.mark.parametrize("workers", [1], indirect=True)
def test_a_query_passes_requests_that_are_quick_but_take_most_of_a_batch(small, controls):
    with held(small, controls) as running:
        queued = []
        for value, count in ((2, 1), (3, 1), (4, 2)):
            queued.append(small.send("dense", {"x": np.full((5, 2), value, np.float32)}))
            # The first leaves the queue when the second comes, to be prepared.
            wait_until(lambda count=count: waiting(small) == count)
        queued.append(small.send("dense", x(7)))
        wait_until(lambda: waiting(small) == 3)
    assert [answer_on(each) for each in (running, *queued)] == [2, 4, 6, 8, 14]
    assert (controls / "runs").read_text().splitlines()[2] == "7.0"


def test_abandoned_and_expired_requests_never_run(small, controls):
    with held(small, controls) as running:
        kept = small.send("dense", x(2))
        with small.send("dense", x(3)):
            wait_until(lambda: waiting(small) == 2)
        wait_until(lambda: waiting(small) == 1)
        late = reply_on(small.send("dense", x(4), timeout=1000))
        assert_error(late, 504, "0.001 s", "parameters.timeout")
        # One that leaves in the middle of its run harms no other.
        running.close()
        wait_until(lambda: small.metric("requests_total", model="dense", status="499") == 2)
    assert answer_on(kept) == 4
    assert (controls / "runs").read_text() == "1.0\n2.0\n"


def test_a_rebuilt_folder_is_swapped_in_without_losing_a_request(small, controls, dense_engine):
    def load():
        return small.http.post("/v2/repository/models/dense/load")

    folder, negate = controls / "dense.engine", "g (float[b, n] x) => (float[b, n] y) {y = Neg(x)}"
    engine_from_text(controls, "dense", negate, backend="onnxruntime", no_check=True)
    assert small.run("dense", x(3))["y"][0, 0] == 6

    with small.connect() as loading:
        with held(small, controls) as running:
            queued = small.send("dense", x(2))
            wait_until(lambda: waiting(small) == 1)
            loading.sendall(b"POST /v2/repository/models/dense/load HTTP/1.1\r\n\r\n")
            # The new engine is unchecked, so it does not batch.
            wait_until(lambda: "batching" not in small.http.get("/v2/models/dense/config").text)
            later = small.send("dense", x(5))
        assert [answer_on(each) for each in (running, queued, later)] == [2, 4, -5]
        assert reply_on(loading).status_code == 200

    (folder / "graph.onnx").write_bytes(b"damaged")
    assert_error(load(), 400, "'dense'", "old engine", "graph.onnx")
    shutil.rmtree(folder)
    assert_error(load(), 400, "'dense'", "old engine")
    assert small.run("dense", x(3))["y"][0, 0] == -3
    shutil.copytree(dense_engine, folder)
    assert load().status_code == 200
    assert small.run("dense", x(3))["y"][0, 0] == 6


def refuses_connections(server):
    with suppress(ConnectionError), server.connect():
        return False
    return True


def test_sigterm_answers_what_was_accepted(dense_engine, tmp_path, workers):
    with serving(dense_engine, workers, controls=tmp_path) as server:
        front_ends = server.front_ends()
        body, uploading = json.dumps(json_request(x(3))).encode(), server.connect()
        uploading.sendall(server.head("dense", len(body)) + body[:9])
        with held(server, tmp_path) as running:
            queued = server.send("dense", x(2))
            wait_until(lambda: waiting(server) == 1)
            server.process.terminate()
            wait_until(lambda: refuses_connections(server))
            uploading.sendall(body[9:])
        assert [answer_on(running), answer_on(queued)] == [2, 4]
        assert reply_on(uploading).json()["outputs"][0]["data"] == [6, 6]
        assert server.process.wait(60) == 0
        assert not any(each.is_running() for each in front_ends)


def assert_a_fault_ends_it(server, controls):
    with held(server, controls) as running:
        (controls / "fault").touch()
    assert_error(reply_on(running), 503, "the GPU has failed")
    with suppress(httpx.TransportError):
        assert server.http.get("/v2/health/ready").status_code == 503
    assert server.process.wait(60) != 0
    assert "serve-engine: error: the GPU has failed" in server.log.read_text()


def is_closed(connection):
    with connection, suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def test_the_key_the_time_limits_and_a_lost_device(
    dense_engine, pair_engine, tmp_path, monkeypatch, workers
):
    """One process for all three, as starting one takes seconds."""
    monkeypatch.setenv("SERRATE_API_KEY", "s3cret")
    with serving(dense_engine, pair_engine, "--timeout=2", workers, controls=tmp_path) as server:
        for path in ("/v2/health/live", "/v2/health/ready"):
            assert server.http.get(path).status_code == 200
        for key in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "s3cret"}):
            assert_error(server.infer("dense", json_request(x(1)), headers=key), 401, "Bearer")
        for path in ("/v2", "/metrics", "/docs", "/openapi.json", "/v2/models/dense", "/absent"):
            assert_error(server.http.get(path), 401)
        assert_error(server.http.post("/v2/repository/models/dense/load"), 401)
        server.http.headers["Authorization"] = "Bearer s3cret"
        assert server.http.get("/metrics").status_code == 200

        silent, slow_head, slow_body = (server.connect() for _ in range(3))
        slow_head.sendall(b"POST /v2/models/dense/infer HTTP/1.1\r\nHost")
        slow_body.sendall(server.head("dense", 100) + b"{")
        # This client never reads, so its replies fill the sockets.
        with server.connect() as deaf, pytest.raises(ConnectionError):
            for _ in range(100):
                server.send("pair", {"x": np.ones((100_000, 4), np.float32)}, deaf)
        with held(server, tmp_path) as running:
            assert_error(reply_on(running), 504, "2 s", "--timeout")
        assert_error(reply_on(slow_body), 408, "2 s", "--timeout")
        assert is_closed(silent) and is_closed(slow_head)
        assert server.run("dense", x(3))["y"][0, 0] == 6

        assert_a_fault_ends_it(server, tmp_path)
        assert "s3cret" not in server.log.read_text()


@pytest.mark.gpu
def test_a_real_device_fault_ends_the_process(tmp_path, workers):
    text = "g (float[batch, n] x) => (float[batch, n] y) { y = Add(x, x) }"
    engine = engine_from_text(tmp_path, "dense", text, backend="torch", no_check=True)
    with serving(engine, "--device=cuda", workers, controls=tmp_path) as server:
        assert server.run("dense", x(3))["y"][0, 0] == 6
        assert_a_fault_ends_it(server, tmp_path)


def test_health_and_other_models_answer_during_a_long_run(server):
    # The outer product of this with itself is a projection, so all its powers sum to 1,024.
    slow = server.send("slow", {"x": np.full((1024, 1), 1 / 32, np.float32)})
    for _ in range(5):
        assert server.http.get("/v2/health/ready").status_code == 200
        assert server.run("dense", x(3))["y"][0, 0] == 6
    assert select.select([slow], [], [], 0)[0] == []
    assert binary_outputs(reply_on(slow))["y"] == 1024


def test_no_object_stays_frozen_at_exit():
    code = """
import atexit, gc
from serrate.server.core.engines import Engines
from serrate.server.core.settings import Settings
atexit.register(lambda: print(gc.get_freeze_count()))
Engines({}, Settings("cpu", 2**20, 4, 60, None)).load_all()
print(gc.get_freeze_count())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    serving, at_exit = map(int, done.stdout.split())
    assert serving > 0 and at_exit == 0
