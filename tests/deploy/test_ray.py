"""`serve run` on the documented config, with a real local cluster."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from support.generation import expected_tokens
from support.servers.generating import chat_engine, chat_model, chat_tokenizer
from support.servers.ray_cluster import SCRIPTS, cluster, descendants, free_port, running
from support.servers.serving import assert_error, engine_from_text, json_request

from serrate.server.core.errors import ServeError

CONFIG = Path(__file__).parents[2] / "deploy" / "ray-serve.yaml"
CLIENTS = 4
DOUBLING = "g (float[batch, 2] x) => (float[batch, 2] y) { y = Add(x, x) }"


def wait_until(condition):
    """Ray's processes are slow to start on a busy machine."""
    end = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < end, "still waiting after three minutes"
        time.sleep(0.2)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return engine_from_text(
        tmp_path_factory.mktemp("ray"), "model", DOUBLING, backend="onnxruntime"
    )


@pytest.fixture
def deployed(engine, tmp_path):
    config, log = yaml.safe_load(CONFIG.read_text()), tmp_path / "log"
    assert config["http_options"]["host"] == "127.0.0.1"
    config["http_options"]["port"] = port = free_port()
    config["applications"][0]["args"]["engines"] = [str(engine), str(chat_engine(tmp_path))]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with cluster(log) as (head, environment):
        wait_until(lambda: "Ray runtime started" in log.read_text() or head.poll() is not None)
        assert head.poll() is None, log.read_text()
        command = [SCRIPTS / "serve", "run", tmp_path / "config.yaml"]
        with (
            running(command, log, env=environment),
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
        ):
            yield head, http
    # Shown if the test failed.
    print(log.read_text())


def assert_streams(http):
    asked = {"prompt": "Köln", "max_tokens": 20, "stream": True}
    *events, done = http.post("/v1/completions", json=asked).text.split("data: ")[1:]
    tokens = expected_tokens(chat_model(), chat_tokenizer()("Köln")["input_ids"], 1, 20)
    text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
    assert (text, done) == (chat_tokenizer().decode(tokens, True), "[DONE]\n\n")

    def metrics_have(*lines):
        text = http.get("/metrics").text
        return all(line in text for line in lines)

    # Tokens arrive while most of these prompts still wait, and leaving cancels them. Ray asks the
    # idler replica for metrics, so each gets a stream.
    asked |= {"prompt": ["a"] * 200, "max_tokens": 250, "ignore_eos": True}
    with ExitStack() as streams:
        replicas = set()
        while len(replicas) < 2:
            reply = streams.enter_context(http.stream("POST", "/v1/completions", json=asked))
            lines = streams.enter_context(closing(reply.iter_lines()))
            assert next(lines).startswith("data: {")
            replicas.add(reply.headers["serrate-replica"])
        assert not metrics_have('waiting_requests{model="chat"} 0.0')
    freed = 'pages_in_use{model="chat"} 0.0', 'requests_total{model="chat",status="499"}'
    wait_until(lambda: metrics_have(*freed))


def test_two_replicas_serve_and_stream_and_one_goes_on_when_the_other_is_killed(deployed):
    head, http = deployed
    # For each request, the replica that answered it or the status that it failed with.
    outcomes, stop = [], threading.Event()

    def ready():
        with suppress(httpx.TransportError):
            return http.get("/v2/health/ready").headers.get("serrate-replica")

    def load(client):
        for number in count():
            x = np.array([[client, number]], np.float32)
            reply = http.post("/v2/models/model/infer", json=json_request({"x": x}))
            if reply.status_code == 200:
                assert reply.json()["outputs"][0]["data"] == [2 * client, 2 * number]
                outcomes.append(reply.headers["serrate-replica"])
            else:
                outcomes.append(reply.status_code)
            if stop.is_set():
                return

    both = set()
    wait_until(lambda: both.add(ready()) or len(both - {None}) == 2)
    replicas = [pid for pid, line in descendants(head.pid).items() if "ray::ServeReplica" in line]
    assert len(replicas) == 2
    assert_streams(http)
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load, client) for client in range(CLIENTS)]
        try:
            wait_until(lambda: len(set(outcomes)) > 1 or any(c.done() for c in clients))
            assert set(outcomes) == both - {None}
            os.kill(replicas[0], signal.SIGKILL)
            before = len(outcomes)
            wait_until(lambda: len(outcomes) > before + 60 or any(c.done() for c in clients))
        finally:
            stop.set()
        for client in clients:
            client.result()
    # Only requests that were sent to the dying replica are lost.
    assert {outcome for outcome in outcomes if isinstance(outcome, int)} <= {500}
    assert all(isinstance(outcome, str) for outcome in outcomes[-20:])
    assert_error(http.post("/v2/repository/models/model/load"), 400, "only one replica")
    assert_error(http.post("/v2/models/model/infer", content="{"), 400)
    assert http.get("/v2", headers={"x-request-id": "a"}).headers["x-request-id"] == "a"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"engines": ""}, "give engines=FOLDER"),
        ({"engines": "missing.engine"}, "does not exist"),
        ({"replica": 2}, "'replica' is not an argument"),
        ({"replicas": "0"}, "at least 1"),
        ({"no_merging": "maybe"}, "no_merging is 'maybe'"),
        ({"timeout": "soon"}, "is not a time"),
        ({"device": "cuda:1"}, "Ray chooses"),
    ],
)
def test_a_bad_argument_is_refused(engine, args, words):
    from serrate.server.replicas import build

    with pytest.raises(ServeError, match=words):
        build({"engines": [engine]} | args)


def test_a_replica_can_keep_requests_apart(engine):
    from serrate.server.replicas import build

    for given, expected in (({}, False), ({"no_merging": "True", "device": "CPU"}, True)):
        _, settings = build({"engines": [engine], **given})._bound_deployment.init_args
        assert settings.no_merging is expected


def test_a_replica_takes_the_flags_for_texts_logs_and_threads(engine):
    from serrate.server.replicas import build

    given = {"auto_truncate": True, "sigmoid_scores": True, "default_prompt_name": "query"}
    given |= {"threads": 2, "log_level": "info", "access_log": True}
    _, settings = build({"engines": [engine], **given})._bound_deployment.init_args
    assert {name: getattr(settings, name) for name in given} == given


def test_a_replica_asks_for_a_gpu_unless_it_has_no_use_for_one(engine, tmp_path):
    from serrate.server.replicas import build

    def gpus(folder, **args):
        deployment = build({"engines": [folder], **args})._bound_deployment
        return deployment.ray_actor_options["num_gpus"]

    on_torch = engine_from_text(tmp_path, "model", DOUBLING, backend="torch")
    assert [gpus(on_torch), gpus(on_torch, device="cpu"), gpus(engine)] == [1, 0, 0]
