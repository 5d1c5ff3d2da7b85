"""Streaming clients' tokens a second, over those of `generate` on the same requests."""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from multiprocessing import get_context
from multiprocessing.pool import Pool
from pathlib import Path

import numpy as np
import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..generation import MODELS, Work
from ..harness.job import Bench, Row
from .process import serrate_server
from .prompts import Asked, Streamed, draw_requests, engine_with_words, generated, stream

_TURNS = 3
# Each client sends this many requests in a turn, one after another.
_REQUESTS_A_CLIENT = 8


def _send_all(port: int, requests: list[Asked], clients: int) -> list[Streamed]:
    async def send_all() -> list[Streamed]:
        free = asyncio.Semaphore(clients)

        async def send(asked: Asked) -> Streamed:
            async with free:
                return await stream(port, asked)

        return await asyncio.gather(*map(send, requests))

    return asyncio.run(send_all())


def _through_http(pool: Pool, port: int, shares: list[list[Asked]], clients: int) -> list[Streamed]:
    jobs = [(port, share, len(range(at, clients, len(shares)))) for at, share in enumerate(shares)]
    return [each for found in pool.starmap(_send_all, jobs, chunksize=1) for each in found]


def streaming(bench: Bench, work: Work, clients: int, flags: list[str]) -> Row:
    """`generate` and the server take turns, after one each to warm up."""
    processes = min(max(len(os.sched_getaffinity(0)) // 4, 1), clients)
    # These processes begin before this one has threads or a GPU.
    with get_context("fork").Pool(processes) as pool:
        path, drawn = (
            engine_with_words(bench, work),
            draw_requests(work, _REQUESTS_A_CLIENT * clients),
        )
        shares = [drawn[at::processes] for at in range(processes)]
        requests, rates, waits = [each for share in shares for each in share], [], []
        tokens = sum(each.max_tokens for each in requests)
        with (
            engine_builder.load_engine(path) as engine,
            serrate_server(path, "--timeout=3600", f"--max-queue-size={clients}", *flags) as server,
        ):
            server.wait_until_ready()
            for _ in range(1 + _TURNS):
                start = time.monotonic()
                expected, direct = generated(engine, requests), time.monotonic() - start
                found = _through_http(pool, server.port, shares, clients)
                served = max(each.ended for each in found) - min(each.sent for each in found)
                rates.append((tokens / direct, tokens / served))
                waits.append([1e3 * (each.first - each.sent) for each in found])
            front_ends = len(server.front_ends())
    texts, counts = zip(*(each.parsed() for each in found), strict=True)
    direct, served = map(statistics.median, zip(*rates[1:], strict=True))
    median, tail = np.quantile(waits[1:], [0.5, 0.99]).round(1).tolist()
    return {
        "model": work.name,
        "clients": clients,
        "front_ends": front_ends,
        "generate_tokens_per_second": round(direct),
        "http_tokens_per_second": round(served),
        "share": round(served / direct, 3),
        "first_token_median_ms": median,
        "first_token_p99_ms": tail,
        # In bf16 a seeded model's near ties fall differently in other batches.
        "same_texts": round(statistics.mean(map(str.__eq__, texts, expected)), 3),
        "agrees": [*counts] == [each.max_tokens for each in requests],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to serve-engine.")
    parser.add_argument("--model", choices=MODELS, default="flan-t5-base")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tiny", action="store_true", help="a dry run at toy sizes")
    options, flags = parser.parse_known_args()
    if options.clients < 1:
        parser.error("give at least 1 client")
    with tempfile.TemporaryDirectory(prefix="serrate-streaming-") as folder:
        bench = Bench(Path(folder), "cuda" if torch.cuda.device_count() else "cpu", print)
        row = streaming(bench, Work(options.model, options.tiny), options.clients, flags)
    print(json.dumps(row))
    return 0 if row["agrees"] else 1


if __name__ == "__main__":
    sys.exit(main())
