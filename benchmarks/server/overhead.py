"""What a request costs when its model costs nothing, against NVIDIA's Triton server."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, SkippedError
from .process import Server, binary_body, http_request, serrate_server, started
from .wrk import load, require_wrk, write_requests

PEER_VARIABLE = "PYTRITON_PYTHON"
CONNECTIONS = (1, 32)
_WIDTH, _MOST_ROWS = 256, 512
INPUT = np.arange(_WIDTH, dtype=np.float32)[None]
_PEER_SCRIPT = Path(__file__).with_name("triton_peer.py")


def engine_from_text(
    folder: Path, name: str, graph: str, backend: str = "onnxruntime", **options: object
) -> Path:
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    onnx.save(onnx.parser.parse_model(header + graph), folder / f"{name}.onnx")
    return engine_builder.build_engine(folder / f"{name}.onnx", backend=backend, **options)


def trivial(folder: Path, backend: str = "onnxruntime") -> tuple[Path, Path]:
    """An engine that doubles 1 KiB of floats, and a file with its request."""
    graph = f"g (float[batch, {_WIDTH}] x) => (float[batch, {_WIDTH}] y) {{ y = Add(x, x) }}"
    engine = engine_from_text(folder, "trivial", graph, backend, max_batch_size=_MOST_ROWS)
    request = http_request("trivial", *binary_body({"x": INPUT}))
    return engine, write_requests(folder / "trivial.requests", [request])


def doubles(server: Server) -> bool:
    return np.array_equal(server.infer("trivial", {"x": INPUT}), 2 * INPUT)


def overhead(bench: Bench, rounds: int, seconds: int) -> None:
    require_wrk()
    if not (python := os.environ.get(PEER_VARIABLE)):
        raise SkippedError(f"{PEER_VARIABLE} does not name a Python that has nvidia-pytriton")
    engine, requests = trivial(bench.folder)
    peer = [python, "-P", _PEER_SCRIPT, "--width", _WIDTH, "--max-batch-size", _MOST_ROWS]
    with ExitStack() as stack:
        servers = {}
        # One at a time: Triton's second instance waits only a second for its first.
        for key, starting in (
            (("triton", 2), started(*peer, "--instances", 2)),
            (("triton", 1), started(*peer, "--instances", 1)),
            (("serrate", 1), serrate_server(engine)),
        ):
            server = servers[key] = stack.enter_context(starting)
            server.wait_until_ready("/v2/models/trivial/ready")
            load(server, requests, 32, 1)
        with bench.alone():
            # The servers take turns, so that other load on the machine affects them equally.
            for connections in CONNECTIONS * rounds:
                for (contender, instances), server in servers.items():
                    row = load(server, requests, connections, seconds)
                    bench.record(
                        workload="trivial",
                        contender=contender,
                        instances=instances,
                        **row,
                        agrees=doubles(server) and not row["refused"] + row["lost"],
                        load_average=round(os.getloadavg()[0], 1),
                    )
