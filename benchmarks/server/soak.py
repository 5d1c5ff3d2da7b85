"""Many clients, some of them broken, and far more load than a model can take.

`python -m benchmarks.server.soak REQUESTS` runs the soak alone, at any length.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Row
from .overhead import engine_from_text, trivial
from .process import (
    JSON_LENGTH,
    Arrays,
    Server,
    binary_body,
    http_request,
    only_output,
    serrate_server,
)
from .traffic import Texts
from .wrk import load, require_wrk, write_requests

_TEXTS = Texts("t5-tiny", 64, 256, 16, 512, precision="fp32")
# Whole numbers, so that a sum is exact in any order.
_TABLE = np.random.default_rng(0).integers(-99, 99, (1000, 8)).astype(np.float32)
_MALFORMED = ("cut JSON", "cut tensor", "bad value", "large and bad", "not HTTP")
_DROPPED = ("left in the headers", "left in the body", "left before the reply", "left in the reply")
_HANG_SECONDS = 60


class _Bag(torch.nn.Module):
    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return torch.ops.tensorrt_llm.jagged_embedding_bag(torch.tensor(_TABLE), ids, offsets)


def _backend(bench: Bench) -> dict[str, Any]:
    return {"backend": "onnxruntime" if bench.device == "cpu" else "torch"}


def _bag_engine(bench: Bench, folder: Path) -> Path:
    axes = {"ids": {0: "rows"}, "offsets": {0: "offset_count"}}
    example, path = (torch.arange(5), torch.tensor([0, 2, 5])), folder / "bag.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Bag(), example, path, input_names=list(axes), dynamic_axes=axes, dynamo=False
        )
    return engine_builder.build_engine(path, max_batch_size=16, **_backend(bench))


@dataclass
class _Clients:
    server: Server
    embeddings: np.ndarray
    numbers: Iterator[int]
    outcomes: Counter[str] = field(default_factory=Counter)
    resident: list[int] = field(default_factory=list)
    has_killed: bool = False

    def sample_memory(self) -> None:
        processes = None, *self.server.front_ends()
        self.resident.append(sum(self.server.resident_bytes(of=each) for each in processes))

    def _drawn(self, number: int) -> tuple[str, dict[str, np.ndarray], np.ndarray]:
        """A model, its inputs and the right answer. One request in fifty must be split."""
        draw = np.random.default_rng(number)
        count = 20 if draw.random() < 0.02 else int(draw.integers(1, 4))
        if number % 3 == 0:
            x = draw.standard_normal((count, 256), np.float32)
            return "trivial", {"x": x}, 2 * x
        if number % 3 == 1:
            start = int(draw.integers(_TEXTS.count - count))
            inputs = dict(_TEXTS.request(start, start + count))
            return "encoder", inputs, self.embeddings[start : start + count]
        offsets = np.append(0, draw.integers(0, 30, count).cumsum())
        ids = draw.integers(len(_TABLE), size=offsets[-1])
        sums = [rows.sum(0) for rows in np.split(_TABLE[ids], offsets[1:-1])]
        return "bag", {"ids": ids, "offsets": offsets}, np.stack(sums)

    async def run(self, requests: int) -> None:
        """Midway, one front end is killed. Only connections made before that may then be lost."""
        streams, may_be_lost = None, False
        for number in self.numbers:
            if number % (requests // 10) == 0:
                self.sample_memory()
            if number == requests // 2 + 1 and (front_ends := self.server.front_ends()):
                os.kill(front_ends[0], signal.SIGKILL)
                self.has_killed = True
            if streams is None:
                may_be_lost = not self.has_killed
                streams = await asyncio.open_connection("127.0.0.1", self.server.port)
            fault = random.Random(number).choice(_MALFORMED + _DROPPED) if number % 10 == 9 else ""
            try:
                async with asyncio.timeout(_HANG_SECONDS):
                    outcome = await self._exchange(*streams, number, fault)
            except (ConnectionError, asyncio.IncompleteReadError):
                outcome, fault = "lost" if may_be_lost and self.has_killed else "wrong", "not HTTP"
            self.outcomes[outcome] += 1
            if fault in (*_DROPPED, "not HTTP"):
                streams[1].transport.abort()
                streams = None
        if streams:
            streams[1].close()

    async def _exchange(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, number: int, fault: str
    ) -> str:
        model, inputs, expected = self._drawn(number)
        writer.write(_request(model, inputs, number, fault))
        await writer.drain()
        if fault in _DROPPED:
            await (reader.read(9) if fault == "left in the reply" else asyncio.sleep(0.002))
            return "dropped"
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        status, body = first.split()[1], await reader.readexactly(int(headers["content-length"]))
        if fault:
            return "refused" if status == "400" and "error" in json.loads(body) else "wrong"
        if status != "200":
            return "wrong"
        length = int(headers[JSON_LENGTH.lower()])
        found, allowed = only_output(body, length), 1e-4 if model == "encoder" else 0
        if json.loads(body[:length])["id"] != str(number) or found.shape != expected.shape:
            return "wrong"
        errors, sizes = (np.linalg.norm(rows, axis=1) for rows in (found - expected, expected))
        return "right" if (errors <= allowed * sizes).all() else "wrong"


def _request(model: str, inputs: Arrays, number: int, fault: str) -> bytes:
    if fault == "bad value":
        name = list(inputs)[-1]
        inputs = {**inputs, name: inputs[name][:, 1:] if model == "trivial" else -1 - inputs[name]}
    body, length = binary_body(inputs, id=str(number))
    # Past 1 MiB a body is read on another thread, and counts towards the memory budget.
    body = {"cut tensor": body[:-3], "large and bad": body + bytes(2**21)}.get(fault, body)
    whole = http_request(model, body, length - 5 * (fault == "cut JSON"))
    parts = {"not HTTP": body, "left in the headers": whole[:60], "left in the body": whole[:-9]}
    return parts.get(fault, whole)


def soak(bench: Bench, requests: int, clients: int, workers: int) -> None:
    folder = bench.folder / "soak"
    folder.mkdir()
    source, options = _TEXTS.source(bench, folder)
    engine_builder.build_engine(source, **options | _backend(bench))
    engines = (
        trivial(folder, **_backend(bench))[0],
        folder / "encoder.engine",
        _bag_engine(bench, folder),
    )
    texts = {k: torch.tensor(v, device=bench.device) for k, v in _TEXTS.request(0, 256).items()}
    embeddings = _TEXTS.answers(bench, texts)[0].cpu().numpy()

    async def run_all(shared: _Clients) -> None:
        await asyncio.gather(*(shared.run(requests) for _ in range(clients)))

    with serrate_server(*engines, f"--workers={workers}", f"--device={bench.device}") as server:
        server.wait_until_ready()
        shared, start = _Clients(server, embeddings, iter(range(requests))), time.monotonic()
        asyncio.run(run_all(shared))
        shared.sample_memory()
        answered, runs = np.sum([server.counts(engine.stem) for engine in engines], 0).tolist()
        bench.record(
            workload="soak",
            clients=clients,
            workers=workers,
            **{
                key: shared.outcomes[key]
                for key in ("right", "refused", "dropped", "lost", "wrong")
            },
            agrees=not shared.outcomes["wrong"] and len(server.front_ends()) in (0, workers),
            requests_a_run=round(answered / runs, 1),
            seconds=round(time.monotonic() - start),
            resident_bytes=shared.resident,
        )


def overload(bench: Bench, seconds: int) -> None:
    require_wrk()
    matmuls = "\n".join(f"m{i + 1} = MatMul(m{i}, m0)" for i in range(40))
    graph = f"""g (float[batch, 256, 1] x) => (float[batch, 256, 1] y) {{
        t = Transpose<perm = [0, 2, 1]>(x)
        outer = MatMul(x, t)
        m0 = Softmax(outer)
        {matmuls}
        y = MatMul(m40, x)
    }}"""
    engine = engine_from_text(bench.folder, "heavy", graph, max_batch_size=8)
    x = np.full((1, 256, 1), 0.5, np.float32)
    requests = write_requests(
        bench.folder / "heavy.requests", [http_request("heavy", *binary_body({"x": x}))]
    )
    with serrate_server(engine) as server:
        server.wait_until_ready()
        load(server, requests, 32, 1)
        with bench.alone():
            capacity = load(server, requests, 32, max(1, seconds // 6))["per_second"]
            before = server.resident_bytes()
            # More connections than the queue has places, so that some are always free to send.
            row = load(server, requests, 768, seconds, 10 * capacity)
            peak = server.resident_bytes(peak=True)
        lines = server.client.get("/metrics").text.splitlines()
        statuses = {
            line.split('status="')[1][:3]: int(float(line.split()[-1]))
            for line in lines
            if line.startswith("serrate_requests_total")
        }
        # 499 is for those still waiting when wrk ends.
        only_refusals = statuses.keys() <= {"200", "429", "499"} and not row["lost"]
        bench.record(
            workload="overload",
            capacity=capacity,
            **row,
            statuses=statuses,
            agrees=only_refusals and bool(np.allclose(server.infer("heavy", {"x": x}), x, 1e-4)),
            resident_bytes=[before, peak],
        )


def main() -> int:
    parser = argparse.ArgumentParser(description="Run the soak on the CPU, and print its result.")
    parser.add_argument("requests", type=int)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--workers", type=int, default=3)
    options = parser.parse_args()
    if options.requests < 10 or options.clients < 1:
        parser.error("give at least 10 requests and 1 client")
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="serrate-soak-") as folder, torch.no_grad():
        bench = Bench(Path(folder), "cpu", lambda kind, row: rows.append(row))
        soak(bench, options.requests, options.clients, options.workers)
    print(json.dumps(rows[-1]))
    return 0 if rows[-1]["agrees"] else 1


if __name__ == "__main__":
    sys.exit(main())
