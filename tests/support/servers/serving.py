"""Starts real `serve-engine` processes, and writes requests without the server's own code."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path

import httpx
import numpy as np
import onnx
import psutil
from prometheus_client.parser import text_string_to_metric_families

SERVE_ENGINE = shutil.which("serve-engine", path=sysconfig.get_path("scripts")) or "serve-engine"
JSON_LENGTH = "Inference-Header-Content-Length"
EMBEDDER = Path(__file__).parents[2] / "release" / "formats" / "a33959d" / "embedder"
# A test's own --workers comes later, and wins.
WORKERS = os.environ.get("SERRATE_TEST_WORKERS", "1")


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    http: httpx.Client
    log: Path

    def wait_until_ready(self):
        assert any(line.startswith("Ready: ") for line in self.process.stdout), self.log.read_text()

    def front_ends(self):
        return psutil.Process(self.process.pid).children()

    def infer(self, model, document=None, **options):
        return self.http.post(f"/v2/models/{model}/infer", json=document, **options)

    def run(self, model, arrays):
        """Binary both ways."""
        body, headers = binary_request(arrays, parameters={"binary_data_output": True})
        return binary_outputs(self.infer(model, content=body, headers=headers))

    def openai_client(self):
        import openai

        http, url = openai.DefaultHttpxClient(trust_env=False), f"http://{self.address}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=http)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.http.base_url.port), timeout=60)

    def send(self, model, arrays, connection=None, **parameters):
        """Sends a binary request and returns its connection, for `reply_on`."""
        body, headers = binary_request(arrays, parameters={"binary_data_output": True} | parameters)
        connection = connection or self.connect()
        connection.sendall(self.head(model, len(body), headers) + body)
        return connection

    def head(self, model, length, headers=()):
        fields = {**self.http.headers, "Content-Length": length, **dict(headers)}
        lines = [
            f"POST /v2/models/{model}/infer HTTP/1.1",
            *(f"{k}: {v}" for k, v in fields.items()),
        ]
        return "\r\n".join([*lines, "", ""]).encode()

    def at_once(self, model, requests):
        """The replies to requests that arrive together, because the process stood still."""
        with ExitStack() as stack:
            connections = [stack.enter_context(self.connect()) for _ in requests]
            # Connections are accepted in order, so after this one's reply all are.
            with self.connect() as last:
                last.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
                reply_on(last)
            self.process.send_signal(signal.SIGSTOP)
            try:
                os.waitpid(self.process.pid, os.WUNTRACED)
                for connection, arrays in zip(connections, requests, strict=True):
                    self.send(model, arrays, connection)
            finally:
                self.process.send_signal(signal.SIGCONT)
            return list(map(reply_on, connections))

    def runs(self, model):
        return self.http.get(f"/v2/models/{model}/stats").json()["model_stats"][0][
            "execution_count"
        ]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"serrate_{name}", labels))


def reply_on(connection):
    """Reads one reply, and closes the connection."""
    with connection, HTTPResponse(connection) as reply:
        reply.begin()
        return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end, "still waiting after a minute"
        time.sleep(0.005)


@contextmanager
def serving(*arguments, wait=True, controls=None):
    """A server on a free loopback port. Leaving checks that it logged no traceback.

    `controls` is a folder for held_server.py.
    """
    held = [sys.executable, Path(__file__).with_name("held_server.py"), controls]
    program = held if controls else [SERVE_ENGINE]
    with tempfile.NamedTemporaryFile() as file:
        command, log = (
            [*map(str, [*program, f"--workers={WORKERS}", *arguments]), "--port", "0"],
            Path(file.name),
        )
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True) as process:
            try:
                line = process.stdout.readline()
                assert line.startswith("Listening on http://127.0.0.1:"), log.read_text()
                url = line.split()[-1]
                plain = {"Accept-Encoding": "identity"}
                with httpx.Client(
                    base_url=url, headers=plain, timeout=120, trust_env=False
                ) as client:
                    server = Server(process, url.removeprefix("http://"), client, log)
                    if wait:
                        server.wait_until_ready()
                    yield server
            finally:
                process.kill()
        assert "Traceback" not in log.read_text(), log.read_text()


@contextmanager
def holding(controls, send):
    """Inside, the engine is busy with the request that `send` makes. Gives what that returns."""
    (controls / "runs").write_text("")
    (controls / "hold").touch()
    try:
        sent = send()
        wait_until((controls / "runs").read_text)
        yield sent
    finally:
        (controls / "hold").unlink()


def engine_from_text(folder, name, text, **options):
    from serrate.engine_builder import build_engine

    header = '<ir_version: 10, opset_import: ["" : 20]>'
    onnx.save(onnx.parser.parse_model(header + text), folder / f"{name}.onnx")
    return build_engine(folder / f"{name}.onnx", **options)


def datatype_of(dtype):
    return np.dtype(dtype).name.replace("bfloat", "bf").replace("float", "fp").upper()


def tensor(name, array, **changes):
    """An entry of `inputs`, with flat JSON data."""
    entry = {"name": name, "datatype": datatype_of(array.dtype), "shape": list(array.shape)}
    return entry | {"data": array.reshape(-1).tolist()} | changes


def json_request(arrays, **fields):
    return {"inputs": [tensor(name, array) for name, array in arrays.items()], **fields}


def binary_request(arrays, **fields):
    """The body and the headers."""
    entries = [
        {"name": name, "datatype": datatype_of(array.dtype), "shape": list(array.shape)}
        | {"parameters": {"binary_data_size": array.nbytes}}
        for name, array in arrays.items()
    ]
    return framed({"inputs": entries, **fields}, b"".join(a.tobytes() for a in arrays.values()))


def framed(document, tail):
    text = json.dumps(document).encode()
    return text + tail, {JSON_LENGTH: str(len(text))}


def binary_outputs(reply):
    assert reply.status_code == 200, reply.text
    start, arrays = int(reply.headers[JSON_LENGTH]), {}
    for entry in json.loads(reply.content[:start])["outputs"]:
        end = start + entry["parameters"]["binary_data_size"]
        dtype = entry["datatype"].replace("BF", "bfloat").replace("FP", "float").lower()
        values = np.frombuffer(reply.content[start:end], dtype)
        arrays[entry["name"]], start = values.reshape(entry["shape"]), end
    assert start == len(reply.content)
    return arrays


def assert_error(reply, status, *words):
    assert reply.status_code == status, reply.text[:500]
    assert reply.headers["content-type"] == "application/json"
    assert list(reply.json()) == ["error"]
    message = reply.json()["error"]
    assert "\n" not in message and len(message) < 1000
    for word in words:
        assert word in message, message
