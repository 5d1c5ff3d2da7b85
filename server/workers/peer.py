"""One front end as the engines' process sees it: the engines that it holds, and its calls."""

import asyncio
import logging
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ...engine_builder.batching.plan import Piece
from ...engine_builder.errors import EngineError, SerrateError
from ..core.batcher import Batcher
from ..core.engines import Engines
from ..core.errors import OverloadedError, internal_message
from ..core.executor import Job, Result
from ..core.service import ModelService
from ..core.streams import Close, Part
from . import link as said
from .link import Link, Packer, ToEngines

if TYPE_CHECKING:
    from ..core.engine_host import EngineHost

logger = logging.getLogger("serrate")


class _Held(NamedTuple):
    service: "ModelService[EngineHost]"
    inputs: Packer
    outputs: Packer


class Peer:
    def __init__(self, engines: Engines) -> None:
        self._engines, self.link = engines, Link(list[ToEngines], self._answer)
        self._held: dict[int, _Held] = {}
        self._offered: set[int] = set()
        self.is_listening = False
        self._jobs: dict[int, tuple[Batcher, Job]] = {}
        self._streams: dict[int, Close] = {}
        # The loop keeps only a weak reference to a task.
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_behind(self) -> bool:
        """Whether it has yet to listen, or to take an engine that it was offered."""
        return bool(self._offered) or not self.is_listening

    def offer_loaded(self) -> None:
        """A replaced engine then stays open until the front end releases it, or ends."""
        for name, service in dict(self._engines.loaded).items():
            if (engine := id(service)) not in self._held:
                config = service.config
                self._held[engine] = _Held(service, Packer(config.inputs), Packer(config.outputs))
                service.in_flight += 1
                self._offered.add(engine)
                self.link.send(said.Loaded(engine, name, service.host.description))

    def release_all(self) -> None:
        """Call this when its process has ended."""
        for call in [*self._jobs, *self._streams]:
            self._answer(said.Cancel(call))
        for engine in list(self._held):
            self._answer(said.Released(engine))

    def _answer(self, message: ToEngines) -> None:
        statistics = self._engines.statistics
        match message:
            case said.Run():
                self._enqueue(message)
            case said.Finished():
                statistics[message.model].record_request(message.status, message.seconds)
            case said.NonFinite():
                statistics[message.model].record_non_finite(message.counts)
            case said.Cancel() if message.call in self._jobs:
                batcher, job = self._jobs.pop(message.call)
                batcher.withdraw(job)
            case said.Generate():
                self._generate(message)
            case said.Cancel() if message.call in self._streams:
                self._streams.pop(message.call)()
            case said.Ask():
                method = getattr(self._engines, message.method)
                self._tasks.add(task := asyncio.create_task(method(*message.arguments)))
                task.add_done_callback(partial(self._send_answer, message.call))
            case said.Listening():
                self.is_listening = True
            case said.Holding():
                self._offered.remove(message.engine)
            case said.Released():
                self._held.pop(message.engine).service.in_flight -= 1

    def _enqueue(self, run: said.Run) -> None:
        service, inputs, outputs = self._held[run.engine]
        batcher, piece = service.host.batcher, Piece(inputs.unpack(run.inputs), run.load, run.key)
        try:
            job = batcher.enqueue(piece, run.priority, run.is_admitted)
        except OverloadedError as error:
            self._send_error(run.call, error)
            return
        self._jobs[run.call] = batcher, job
        job.future.add_done_callback(partial(self._send_outputs, run.call, outputs))

    def _generate(self, asked: said.Generate) -> None:
        service, listener = self._held[asked.engine].service, partial(self._send_part, asked.call)
        try:
            self._streams[asked.call] = service.stream(asked.requests, listener)
        except Exception as error:
            self._send_error(asked.call, error)

    def _send_part(self, call: int, outcome: Part | SerrateError) -> None:
        if isinstance(outcome, SerrateError):
            self._send_error(call, outcome)
        else:
            self.link.send(said.Tokens(call, outcome))

    def _send_outputs(self, call: int, packer: Packer, done: asyncio.Future[Result]) -> None:
        self._jobs.pop(call, None)
        if self._succeeded(call, done):
            outputs, non_finite, waited, computed = done.result()
            self.link.send(said.Outputs(call, packer.pack(outputs), non_finite, waited, computed))

    def _send_answer(self, call: int, done: asyncio.Task[Any]) -> None:
        self._tasks.remove(done)
        if self._succeeded(call, done):
            self.link.send(said.Answer(call, done.result()))

    def _succeeded(self, call: int, done: asyncio.Future[Any]) -> bool:
        """If it failed, this tells the front end."""
        if not done.cancelled() and (error := done.exception()) is not None:
            self._send_error(call, error)
        return not (done.cancelled() or done.exception())

    def _send_error(self, call: int, error: BaseException) -> None:
        if not isinstance(error, SerrateError):
            logger.error("a front end's call failed", exc_info=error)
            error = EngineError(internal_message(error))
        self.link.send(said.Failed(call, type(error).__name__, str(error)))
