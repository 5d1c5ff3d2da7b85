"""Several front ends are one server. core/test_lifecycle.py runs its tests on them too."""

import select
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import psutil
import pytest
from support.servers.serving import (
    EMBEDDER,
    binary_outputs,
    reply_on,
    serving,
    wait_until,
)

from serrate.engine_builder import load_engine
from serrate.engine_builder.batching.tokenizer import TextTokenizer
from serrate.server.core import process_setup
from serrate.server.core.errors import ServeError
from serrate.server.core.sockets import listen_together

ONES = {"x": np.ones((1, 2), np.float32)}


@pytest.fixture(scope="module")
def collector():
    """An OTLP receiver. Its `spans` has all that it was sent, and `bodies` their bytes."""
    pytest.importorskip("opentelemetry.exporter.otlp", reason="the extra otel is not installed")
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            receiver.bodies.append(body := self.rfile.read(int(self.headers["content-length"])))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                receiver.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.spans, receiver.bodies = [], []
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def pool(dense_engine, types_engine, collector):
    flags = ["--workers=3", "--device=cpu", "--max-body-size=16M"]
    flags.append(f"--otlp-endpoint=http://127.0.0.1:{collector.server_port}/")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        with serving(dense_engine, types_engine, EMBEDDER, *flags) as running:
            yield running


def owner(server, connection):
    """The front end that has accepted it."""

    def owners():
        port = connection.getsockname()[1]
        return [
            each
            for each in server.front_ends()
            if any(found.raddr and found.raddr.port == port for found in each.net_connections())
        ]

    wait_until(owners)
    return owners()[0]


def one_to_each(server, stack):
    connections = {}
    while len(connections) < 3:
        connection = stack.enter_context(server.connect())
        connections[owner(server, connection)] = connection
    return connections


def test_every_front_end_answers_and_the_metrics_add_up(pool):
    def count():
        return pool.metric("requests_total", model="dense", status="200")

    before = count()
    with ExitStack() as stack:
        for value, connection in enumerate(one_to_each(pool, stack).values()):
            pool.send("dense", {"x": np.full((20, 3), value, np.float32)}, connection)
            assert (binary_outputs(reply_on(connection))["y"] == 2 * value).all()
    wait_until(lambda: count() == before + 3)
    for front_end in pool.front_ends():
        assert not any("libtorch" in each.path for each in front_end.memory_maps())


def test_every_type_crosses_unchanged(pool, extremes):
    for (name, sent), found in zip(
        extremes.items(), pool.run("types", extremes).values(), strict=True
    ):
        np.testing.assert_array_equal(found, sent.T, name, strict=True)


def test_texts_get_the_engines_own_answers(pool):
    texts = ["ab " * count for count in range(1, 9)]
    with ThreadPoolExecutor(8) as threads, load_engine(EMBEDDER, "cpu") as engine:
        replies = threads.map(lambda text: pool.http.post("/embed", json={"inputs": text}), texts)
        tokenizer = TextTokenizer(EMBEDDER, engine.config)
        for text, reply in zip(texts, replies, strict=True):
            ((_, inputs),) = tokenizer.runs(tokenizer.rows([text]))
            np.testing.assert_allclose(reply.json(), *engine.run(inputs).values(), atol=1e-5)


def test_a_trace_has_each_stage_and_none_of_the_text(pool, collector):
    trace, parent = "ab" * 16, "cd" * 8
    headers = {"traceparent": f"00-{trace}-{parent}-01"}
    for body, status in (({}, 200), ({"prompt_name": "confidential"}, 400)):
        sent = {"inputs": "confidential"} | body
        assert pool.http.post("/embed", json=sent, headers=headers).status_code == status

    def spans(name):
        return [s for s in collector.spans if (s.trace_id.hex(), s.name) == (trace, name)]

    wait_until(lambda: len(spans("request")) == 2)
    request, refused = sorted(spans("request"), key=lambda span: span.start_time_unix_nano)
    assert request.parent_span_id.hex() == parent
    assert [each.value.int_value for each in refused.attributes][-1] == 400
    stages = [spans(name)[0] for name in ("tokenize", "queue", "compute")]
    assert all(stage.parent_span_id == request.span_id for stage in stages)
    times = [time for s in stages for time in (s.start_time_unix_nano, s.end_time_unix_nano)]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)
    assert not any(b"confidential" in body for body in collector.bodies)


def test_a_killed_front_end_loses_only_its_own_requests_and_gives_back_its_memory(pool):
    large = {"x": np.ones((8, 4000), np.float32)}
    # Eight uploads that never end fill the budget of the whole server.
    endless, uploads = pool.head("dense", 16 * 2**20) + bytes(16 * 2**20 - 1), []
    with ExitStack() as stack:
        (victim, own), *others = one_to_each(pool, stack).items()

        def connection_to(is_victim):
            connections = (stack.enter_context(pool.connect()) for _ in range(999))
            return next(each for each in connections if (owner(pool, each) == victim) == is_victim)

        def is_full():
            # An upload is refused if the last try held memory just then.
            for _ in range(8 - len(uploads) + len(select.select(uploads, [], [], 0)[0])):
                uploads.append(connection_to(True))
                uploads[-1].sendall(endless)
            reply = reply_on(pool.send("dense", large, connection_to(False)))
            return reply.status_code == 429 and "under way" in reply.text

        wait_until(is_full)
        victim.kill()
        with suppress(ConnectionError):
            assert own.recv(1) == b""
        assert (binary_outputs(reply_on(pool.send("dense", ONES, others[1][1])))["y"] == 2).all()
    wait_until(lambda: "ended on signal 9, and is being replaced" in pool.log.read_text())
    with ExitStack() as stack:
        connections = one_to_each(pool, stack)
        assert victim not in connections
        for connection in connections.values():
            pool.send("dense", large, connection)
            assert (binary_outputs(reply_on(connection))["y"] == 2).all()


def test_the_front_ends_end_with_the_engines_process(dense_engine):
    with serving(dense_engine, "--workers=2", wait=False) as server:
        assert server.http.get("/v2/health/live").status_code == 200
        wait_until(lambda: len(server.front_ends()) == 2)
        front_ends = server.front_ends()
        server.process.kill()
        assert server.process.wait() == -signal.SIGKILL

        def is_gone(process):
            with suppress(psutil.NoSuchProcess):
                return process.status() == psutil.STATUS_ZOMBIE
            return True

        wait_until(lambda: all(map(is_gone, front_ends)))


def test_ctrl_c_as_the_front_ends_start_is_quiet(dense_engine):
    with serving(dense_engine, "--workers=2", wait=False) as server:
        wait_until(lambda: len(server.front_ends()) == 2)
        for process in (*server.front_ends(), server.process):
            process.send_signal(signal.SIGINT)
        assert server.process.wait() == 0


def test_another_server_cannot_join_the_port():
    listeners = listen_together("127.0.0.1", 0, 3)
    with ExitStack() as stack:
        (port,) = {stack.enter_context(each).getsockname()[1] for each in listeners}
        with pytest.raises(ServeError, match=f"port {port}: .* --port"):
            listen_together("127.0.0.1", port, 3)


@pytest.mark.parametrize(
    ("cores", "quota", "on_gpu", "expected"),
    [
        (2, "max", True, 1),
        (8, "max", True, 6),
        (96, "max", True, 14),
        (96, "5", True, 3),
        (8, "max", False, 1),
        (64, "max", False, 4),
    ],
)
def test_the_default_follows_the_cores(monkeypatch, tmp_path, cores, quota, on_gpu, expected):
    (tmp_path / "cpu.max").write_text(f"{quota} 1\n")
    monkeypatch.setattr(process_setup, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    assert process_setup.default_workers(on_gpu) == expected
