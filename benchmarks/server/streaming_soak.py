"""Many streams from a tiny model, a fifth of them dropped midway. No page or memory may leak."""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..generation import MODELS, Work
from ..harness.job import Bench, Row
from .process import serrate_server
from .prompts import Asked, draw_requests, engine_with_words, generated, metric, stream

# A prime, so that each request is sometimes among the dropped.
_DISTINCT = 499
_DROP_EVERY = 5
# It has room for fewer requests than there are clients, so some always wait.
_CACHE = "--kv-cache-size=2M"
_HELD = ("kv_cache_pages_in_use", "running_requests", "waiting_requests")


async def _count_wrong(
    port: int, cases: list[tuple[Asked, str]], numbers: range, clients: int
) -> int:
    unsent = iter(numbers)

    async def client() -> int:
        wrong = 0
        for number in unsent:
            (asked, text), leaves = cases[number % len(cases)], number % _DROP_EVERY == 0
            found = await stream(port, asked, leaves)
            wrong += not leaves and found.parsed() != (text, asked.max_tokens)
        return wrong

    return sum(await asyncio.gather(*(client() for _ in range(clients))))


def streaming_soak(bench: Bench, work: Work, count: int, clients: int, workers: int) -> Row:
    path, requests = engine_with_words(bench, work), draw_requests(work, _DISTINCT)
    with engine_builder.load_engine(path) as engine:
        cases = [*zip(requests, generated(engine, requests), strict=True)]
    with serrate_server(path, _CACHE, f"--workers={workers}") as server:
        server.wait_until_ready()
        processes, wrong, resident = [server.process.pid, *server.front_ends()], 0, []
        for tenth in range(10):
            numbers = range(count * tenth // 10, count * (tenth + 1) // 10)
            wrong += asyncio.run(_count_wrong(server.port, cases, numbers, clients))
            resident.append(round(sum(server.resident_bytes(of=pid) for pid in processes) / 1e6))
        # The last clients to leave may not have been noticed yet.
        time.sleep(1)
        held = {name: metric(server, name) for name in _HELD}
        return {
            "requests": count,
            # One that leaves as its last token is written counts as answered.
            "answered": metric(server, "requests_total", status="200"),
            "cancelled": metric(server, "requests_total", status="499"),
            "wrong": wrong,
            "kv_cache_pages": metric(server, "kv_cache_pages"),
            **held,
            "resident_mb_after_each_tenth": resident,
            "agrees": not wrong and not any(held.values()),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int)
    parser.add_argument("--model", choices=MODELS, default="flan-t5-base", help="at toy sizes")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    if options.requests < 10 or options.clients < 1:
        parser.error("give at least 10 requests and 1 client")
    with tempfile.TemporaryDirectory(prefix="serrate-soak-") as folder:
        bench, work = Bench(Path(folder), "cpu", print), Work(options.model, tiny=True)
        row = streaming_soak(bench, work, options.requests, options.clients, options.workers)
    print(json.dumps(row))
    return 0 if row["agrees"] else 1


if __name__ == "__main__":
    sys.exit(main())
