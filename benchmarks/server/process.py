"""Starts a server on loopback and talks to it, with none of the server's own code."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np

Arrays = Mapping[str, np.ndarray]

JSON_LENGTH = "Inference-Header-Content-Length"
_DATATYPES = {"int64": "INT64", "float32": "FP32"}
# What the `serve-engine` script runs, in this interpreter whatever PATH holds.
SERVE = "import sys; from serrate.server.cli import main; sys.exit(main())"
_BUILD = SERVE.replace("server.cli", "engine_builder.cli")


def binary_body(inputs: Arrays, **fields: Any) -> tuple[bytes, int]:
    """A request that asks for binary outputs, and the length of its JSON."""
    described = [
        {"name": name, "shape": array.shape, "datatype": _DATATYPES[array.dtype.name]}
        | {"parameters": {"binary_data_size": array.nbytes}}
        for name, array in inputs.items()
    ]
    document = {"inputs": described, "parameters": {"binary_data_output": True}, **fields}
    text = json.dumps(document, separators=(",", ":")).encode()
    return b"".join([text, *(array.tobytes() for array in inputs.values())]), len(text)


def http_request(model: str, body: bytes, json_length: int) -> bytes:
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Content-Length: {len(body)}\r\n{JSON_LENGTH}: {json_length}\r\n\r\n"
    )
    return head.encode() + body


def only_output(body: bytes, json_length: int) -> np.ndarray:
    (output,) = json.loads(body[:json_length])["outputs"]
    return np.frombuffer(body, np.float32, offset=json_length).reshape(output["shape"])


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    client: httpx.Client

    def wait_until_ready(self, path: str = "/v2/health/ready") -> None:
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if self.client.get(path).status_code == 200:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"the server ended with code {self.process.returncode} as it started")

    def infer(self, model: str, inputs: Arrays) -> np.ndarray:
        body, length = binary_body(inputs)
        headers = {JSON_LENGTH: str(length)}
        reply = self.client.post(f"/v2/models/{model}/infer", content=body, headers=headers)
        if reply.status_code != 200:
            raise RuntimeError(f"the server answered {reply.status_code}: {reply.text}")
        return only_output(reply.content, int(reply.headers[JSON_LENGTH]))

    def counts(self, model: str) -> np.ndarray:
        """The requests that it has answered, and the runs that they took."""
        (found,) = self.client.get(f"/v2/models/{model}/stats").json()["model_stats"]
        return np.array([found["inference_stats"]["success"]["count"], found["execution_count"]])

    def front_ends(self) -> list[int]:
        """The ids of its other processes."""
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(child) for path in lists for child in path.read_text().split()]

    def resident_bytes(self, peak: bool = False, of: int | None = None) -> int:
        """That of the engines' process, or of a front end."""
        lines = Path(f"/proc/{of or self.process.pid}/status").read_text().splitlines()
        key = "VmHWM:" if peak else "VmRSS:"
        return 1024 * next((int(line.split()[1]) for line in lines if line.startswith(key)), 0)


@contextmanager
def started(*command: object, site: str | None = None) -> Iterator[Server]:
    """Runs `command --port PORT`. It may still be loading."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    url, plain = f"http://127.0.0.1:{port}", {"Accept-Encoding": "identity"}
    with (
        subprocess.Popen(arguments, stdout=subprocess.DEVNULL, env=_environment(site)) as process,
        httpx.Client(base_url=url, headers=plain, timeout=None, trust_env=False) as client,
    ):
        try:
            yield Server(process, port, client)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def serrate_server(*arguments: object, site: str | None = None) -> AbstractContextManager[Server]:
    """`site` is a folder that holds another commit's Serrate."""
    return started(sys.executable, "-c", SERVE, *arguments, site=site)


def build(
    source: object, output: Path, options: Mapping[str, Any], site: str | None = None
) -> None:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-c", _BUILD, str(source), f"--output={output}", *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=_environment(site))


def _environment(site: str | None) -> dict[str, str]:
    paths = filter(None, (site, os.environ.get("PYTHONPATH")))
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
