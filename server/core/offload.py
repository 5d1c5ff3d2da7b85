"""Keeps long work from holding up the event loop, and short work on it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_Result = TypeVar("_Result")

# A cost is the number of bytes that could be copied in the same time. Work up to this cost is too
# short to be worth handing to another thread.
_MAX_INLINE_COST = 2**20
# This is the cost of compressing one byte.
CODEC_COST = 16
# Steps run back to back until they have taken this long.
_TURN_SECONDS = 0.003
# After a turn this long, the loop gets half that time to finish the short requests that waited.
_LONG_TURN_SECONDS = 0.05


class _Turns(asyncio.Lock):
    # This is the time that steps have taken since the loop last got its turn.
    seconds = 0.0


_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, _Turns] = WeakKeyDictionary()


async def offload_if_slow(cost: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """For work that releases the GIL."""
    if cost <= _MAX_INLINE_COST:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


async def in_turn(step: Callable[..., _Result], *arguments: Any) -> _Result:
    """Runs one short step of work that holds the GIL, for which a thread would be no help.

    All requests take turns, so the loop waits for one step however many are at work, and only one
    step's temporary objects exist at a time.
    """
    loop = asyncio.get_running_loop()
    async with (turns := _turns.get(loop) or _turns.setdefault(loop, _Turns())):
        start = time.perf_counter()
        try:
            return step(*arguments)
        finally:
            turns.seconds = seconds = turns.seconds + time.perf_counter() - start
            if seconds > _TURN_SECONDS:
                turns.seconds = 0.0
                await asyncio.sleep(seconds / 2 if seconds > _LONG_TURN_SECONDS else 0)
