"""Keeps long work off the event loop, and short work on it."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# A cost is the number of bytes that could be copied in the same time. Work up to this cost is too
# short to be worth handing to another thread.
_MAX_INLINE_COST = 2**20
# This is the cost of parsing, writing or compressing one byte.
CODEC_COST = 16


async def offload_if_slow(cost: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
    if cost <= _MAX_INLINE_COST:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)
