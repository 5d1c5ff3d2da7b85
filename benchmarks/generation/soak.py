"""Many streams from a tiny model, a fifth of them dropped midway. No page or memory may leak."""

import asyncio
import time
from dataclasses import replace

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench
from ..server.process import serrate_server
from .prompts import Asked, draw_requests, engine_with_words, generated, metric, stream
from .seeded import Work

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


def streaming_soak(bench: Bench, count: int, clients: int, workers: int) -> None:
    """On the CPU in fp32, where a request's text is the same in any batch."""
    work = Work("flan-t5-base", tiny=True)
    path = engine_with_words(replace(bench, device="cpu"), work, "soak")
    requests = draw_requests(work, _DISTINCT)
    with engine_builder.load_engine(path) as engine:
        cases = [*zip(requests, generated(engine, requests), strict=True)]
    with serrate_server(path, _CACHE, f"--workers={workers}") as server:
        server.wait_until_ready()
        processes, wrong, resident = [server.process.pid, *server.front_ends()], 0, []
        for tenth in range(10):
            numbers = range(count * tenth // 10, count * (tenth + 1) // 10)
            wrong += asyncio.run(_count_wrong(server.port, cases, numbers, clients))
            resident.append(sum(server.resident_bytes(of=pid) for pid in processes))
        # The last clients to leave may not have been noticed yet.
        time.sleep(1)
        held = {name: metric(server, name) for name in _HELD}
        bench.record(
            workload="soak",
            requests=count,
            # One that leaves as its last token is written counts as answered.
            answered=metric(server, "requests_total", status="200"),
            cancelled=metric(server, "requests_total", status="499"),
            wrong=wrong,
            kv_cache_pages=metric(server, "kv_cache_pages"),
            **held,
            resident_bytes=resident,
            agrees=not wrong and not any(held.values()),
        )
