"""Streaming clients' tokens a second, over those of `generate` on the same requests."""

import asyncio
import os
import statistics
from multiprocessing import get_context
from multiprocessing.pool import Pool

import numpy as np

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench
from ..harness.measure import seconds_of
from ..server.process import serrate_server
from .prompts import Asked, Streamed, draw_requests, engine_with_words, generated, stream
from .seeded import Work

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


def streaming(bench: Bench, work: Work, clients: int) -> None:
    """`generate` and the server take turns, after one each to warm up."""
    processes = min(max(len(os.sched_getaffinity(0)) // 4, 1), clients)
    # These processes begin before this one has used a GPU.
    with get_context("fork").Pool(processes) as pool:
        path = engine_with_words(bench, work, "streaming")
        drawn = draw_requests(work, _REQUESTS_A_CLIENT * clients)
        shares = [drawn[at::processes] for at in range(processes)]
        requests = [each for share in shares for each in share]
        flags = "--timeout=3600", f"--max-queue-size={clients}"
        with engine_builder.load_engine(path) as engine, serrate_server(path, *flags) as server:

            def turn() -> tuple[float, list[Streamed]]:
                direct = seconds_of(lambda: generated(engine, requests))
                return direct, _through_http(pool, server.port, shares, clients)

            server.wait_until_ready()
            turn()
            with bench.alone():
                directs, turns = zip(*(turn() for _ in range(_TURNS)), strict=True)
            front_ends = len(server.front_ends())
    wanted = [each.max_tokens for each in requests]
    served = [max(each.ended for each in t) - min(each.sent for each in t) for t in turns]
    waits = [1e6 * (each.first - each.sent) for found in turns for each in found]
    bench.record(
        model=work.name,
        workload=f"{clients} clients",
        front_ends=front_ends,
        generate_tokens_per_second=round(sum(wanted) / statistics.median(directs)),
        http_tokens_per_second=round(sum(wanted) / statistics.median(served)),
        first_token_p50_us=round(np.quantile(waits, 0.5)),
        first_token_p99_us=round(np.quantile(waits, 0.99)),
        # In bf16 a seeded model's near ties fall differently in other batches, so texts may differ.
        agrees=all([each.parsed()[1] for each in found] == wanted for found in turns),
    )
