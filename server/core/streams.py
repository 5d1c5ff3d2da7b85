"""How tokens get from a generator's thread to the requests that wait on the event loop."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from ...engine_builder.batching.outputs import CompletionOutput, RequestOutput
from ...engine_builder.batching.prompts import CheckedRequest
from ...engine_builder.errors import SerrateError
from .gauges import Gauges
from .statistics import GenerationStatistics

if TYPE_CHECKING:
    from ...engine_builder.runtime.generation.generator import Generator
    from ...engine_builder.runtime.generation.request import Request

# The generator does not say when it admits a request, so a queue is counted this often.
_RECOUNT_SECONDS = 0.01
# Tokens that come within this time share a part. No reader can tell, and a part costs the engines'
# process several times what a token does.
_PART_SECONDS = 0.01


class Part(NamedTuple):
    """What one of a request's prompts has gained. Its last part is `finished`."""

    prompt: int
    outputs: list[CompletionOutput]
    finished: bool


Listener = Callable[[Part | SerrateError], None]
# Ends a stream, whose listener hears no more. Whoever starts a stream must call it.
Close = Callable[[], None]


class Inbox:
    """Keeps a request's tokens until it reads them, so that the engine never waits for a client."""

    def __init__(self, prompts: int) -> None:
        self.unfinished = prompts
        # By prompt and sequence. A slow reader's tokens join up, as an object each would take
        # many times the memory that the request has reserved.
        self._unread: dict[tuple[int, int], CompletionOutput] = {}
        self._finished = 0
        self._error: SerrateError | None = None
        self._arrived = asyncio.Event()

    def put(self, outcome: Part | SerrateError) -> None:
        if isinstance(outcome, SerrateError):
            self._error = self._error or outcome
        else:
            self._add(outcome)
        self._arrived.set()

    async def take(self) -> list[tuple[int, CompletionOutput]]:
        """Waits for a part. Then gives all that each sequence has gained, with its prompt."""
        await self._arrived.wait()
        self._arrived.clear()
        if self._error is not None:
            # The error that is kept must not get a traceback, which would form a cycle.
            raise type(self._error)(*self._error.args)
        unread, self._unread = self._unread, {}
        self.unfinished, self._finished = self.unfinished - self._finished, 0
        return [(prompt, output) for (prompt, _), output in unread.items()]

    def _add(self, part: Part) -> None:
        self._finished += part.finished
        for output in part.outputs:
            if (kept := self._unread.setdefault((part.prompt, output.index), output)) is output:
                continue
            kept.token_ids += output.token_ids
            kept.finish_reason = output.finish_reason
            if kept.logprobs is not None:
                kept.logprobs += output.logprobs or ()


class _Stream:
    __slots__ = ("has_tokens", "last_time", "listener", "prompt")

    def __init__(self, prompt: int, listener: Listener, now: float) -> None:
        self.prompt, self.listener = prompt, listener
        # When it was queued, and later when it last had a token.
        self.last_time, self.has_tokens = now, False


class Streams:
    """The requests of one generator. Only `_on_outcome` runs off the event loop's thread."""

    def __init__(
        self,
        generator: "Generator",
        gauges: Gauges,
        statistics: GenerationStatistics,
        device_error: Callable[[], SerrateError | None],
    ) -> None:
        """`device_error` is asked after a failure, on the generator's thread."""
        self._generator, self._gauges, self._statistics = generator, gauges, statistics
        self._device_error = device_error
        self._open: dict[Request, _Stream] = {}
        self._outcomes: SimpleQueue[tuple[Request, RequestOutput | SerrateError]] = SimpleQueue()
        self._is_woken = self._will_recount = False
        self._waiting = 0
        statistics.generators.add(generator)

    def start(self, checked: Sequence[CheckedRequest], listener: Listener) -> Close:
        """All the prompts are queued, or none. The caller makes the text."""
        self._count_waiting()
        self._gauges.require_room()
        requests = [self._generator.prepare_checked(each, with_text=False) for each in checked]
        on_outcome = partial(self._on_outcome, asyncio.get_running_loop())
        self._generator.submit(requests, on_outcome, stream=True, interval=_PART_SECONDS)
        now = time.perf_counter()
        self._open |= {each: _Stream(index, listener, now) for index, each in enumerate(requests)}
        self._count_waiting()
        return partial(self._cancel, requests)

    def close(self) -> None:
        self._statistics.generators.discard(self._generator)

    def _cancel(self, requests: "list[Request]") -> None:
        for request in requests:
            if self._open.pop(request, None) is not None:
                self._generator.cancel(request)

    def _on_outcome(
        self,
        loop: asyncio.AbstractEventLoop,
        request: "Request",
        outcome: RequestOutput | SerrateError,
    ) -> None:
        if isinstance(outcome, SerrateError):
            outcome = self._device_error() or outcome
        self._outcomes.put((request, outcome))
        # A step wakes the loop once, however many requests it served.
        if not self._is_woken:
            self._is_woken = True
            loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_woken = False
        now, gaps, tokens = time.perf_counter(), set[float](), 0
        for _ in range(self._outcomes.qsize()):
            request, outcome = self._outcomes.get()
            if (stream := self._open.get(request)) is None:
                continue
            if isinstance(outcome, SerrateError):
                stream.listener(outcome)
                continue
            steps = 1
            for output in outcome.outputs:
                tokens += (count := len(output.token_ids))
                steps = max(steps, count)
            if stream.has_tokens:
                gaps.add((now - stream.last_time) / steps)
            else:
                self._statistics.first_token.observe(now - stream.last_time)
            stream.last_time, stream.has_tokens = now, True
            if outcome.finished:
                del self._open[request]
            stream.listener(Part(stream.prompt, outcome.outputs, outcome.finished))
        self._statistics.record_step(gaps, tokens)

    def _count_waiting(self) -> None:
        """During a reload two generators share the gauge, so each adds only its own change."""
        waiting = self._generator.usage().waiting
        self._gauges.waiting += waiting - self._waiting
        self._waiting = waiting
        if waiting and not self._will_recount:
            self._will_recount = True
            asyncio.get_running_loop().call_later(_RECOUNT_SECONDS, self._recount)

    def _recount(self) -> None:
        self._will_recount = False
        self._count_waiting()
