"""The repository of a front end, whose engines and statistics are in another process."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ...engine_builder.batching.plan import Piece
from ...engine_builder.batching.prompts import CheckedRequest
from ...engine_builder.errors import SerrateError
from ..core.executor import Result
from ..core.gauges import Board
from ..core.repository import Repository
from ..core.service import Description
from ..core.settings import Settings
from ..core.streams import Close, Listener
from . import link as said
from .link import Link, Message, Packer, ToFrontEnd


class _Calls:
    """Pairs each answer with its question."""

    def __init__(self, link: Link) -> None:
        self.link, self.new = link, count().__next__
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._listeners: dict[int, Listener] = {}
        self._future = asyncio.get_running_loop().create_future

    async def ask(self, question: said.Run | said.Ask) -> Any:
        answer = self._waiting[question.call] = self._future()
        self.link.send(question)
        call = question.call
        # It holds a copy of the inputs.
        del question
        try:
            found = await answer
        finally:
            if self._waiting.pop(call, None) is not None:
                self.link.send(said.Cancel(call))
        if isinstance(found, said.Failed):
            raise _error_of(found)
        return found

    def stream(self, question: said.Generate, listener: Listener) -> Close:
        self._listeners[question.call] = listener
        self.link.send(question)
        return partial(self._close, question.call)

    def receive(self, answer: said.Outputs | said.Answer | said.Failed) -> None:
        if (waiting := self._waiting.pop(answer.call, None)) and not waiting.cancelled():
            waiting.set_result(answer)
        elif isinstance(answer, said.Failed) and answer.call in self._listeners:
            self._listeners[answer.call](_error_of(answer))

    def receive_tokens(self, tokens: said.Tokens) -> None:
        if listener := self._listeners.get(tokens.call):
            listener(tokens.part)

    def _close(self, call: int) -> None:
        del self._listeners[call]
        self.link.send(said.Cancel(call))


def _error_of(failed: said.Failed) -> SerrateError:
    kinds = {kind.__name__: kind for kind in _with_subclasses(SerrateError)}
    return kinds.get(failed.kind, SerrateError)(failed.message)


def _with_subclasses(kind: type[SerrateError]) -> Iterator[type[SerrateError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _with_subclasses(child)


class RemoteHost:
    def __init__(self, engine: int, description: Description, calls: _Calls) -> None:
        self.description, self._engine, self._calls = description, engine, calls
        config = description.config
        self._inputs, self._outputs = Packer(config.inputs), Packer(config.outputs)

    async def run(self, piece: Piece, priority: int, is_admitted: bool) -> Result:
        key: Any = piece.key
        inputs, how = piece.inputs, (piece.load, key, priority, is_admitted)
        found: said.Outputs = await self._calls.ask(
            said.Run(self._calls.new(), self._engine, self._inputs.pack(inputs), *how)
        )
        outputs = self._outputs.unpack(found.outputs)
        return Result(outputs, found.non_finite, found.waited, found.computed)

    def stream(self, requests: Sequence[CheckedRequest], listener: Listener) -> Close:
        question = said.Generate(self._calls.new(), self._engine, [*requests])
        return self._calls.stream(question, listener)

    async def close(self) -> None:
        self._calls.link.send(said.Released(self._engine))


class _RemoteRecorder:
    def __init__(self, model: str, send: Callable[[Message], None]) -> None:
        self._model, self._send = model, send

    def record_request(self, status: int, seconds: float) -> None:
        self._send(said.Finished(self._model, status, seconds))

    def record_non_finite(self, counts: Mapping[str, int]) -> None:
        self._send(said.NonFinite(self._model, dict(counts)))


class RemoteEngines(Repository[RemoteHost]):
    def __init__(
        self, folders: Mapping[str, Path], settings: Settings, board: Board, index: int
    ) -> None:
        self.link = Link(list[ToFrontEnd], self._receive)
        recorders = {name: _RemoteRecorder(name, self.link.send) for name in folders}
        super().__init__(folders, settings, board, recorders, index)
        self._calls = _Calls(self.link)
        # `started` is set once it has every engine that was loaded before it began.
        self.started, self.on_stop = asyncio.Event(), lambda: None
        self._retiring: set[asyncio.Task[None]] = set()

    async def reload(self, name: str) -> None:
        self.service(name)
        await self._ask("reload", name)

    async def metrics_page(self, accept: str) -> tuple[bytes, str]:
        return await self._ask("metrics_page", accept)

    async def triton_statistics(self) -> dict[str, dict[str, Any]]:
        return await self._ask("triton_statistics")

    async def _ask(self, method: str, *arguments: str) -> Any:
        return (await self._calls.ask(said.Ask(self._calls.new(), method, [*arguments]))).value

    def _receive(self, message: ToFrontEnd) -> None:
        match message:
            case said.Outputs() | said.Answer() | said.Failed():
                self._calls.receive(message)
            case said.Tokens():
                self._calls.receive_tokens(message)
            case said.Loaded():
                self._take(message)
            case said.Start():
                self.started.set()
            case said.Stop():
                self.device_fault = message.device_fault
                self.on_stop()

    def _take(self, loaded: said.Loaded) -> None:
        name, host = loaded.model, RemoteHost(loaded.engine, loaded.description, self._calls)
        old, self.loaded[name] = self.loaded.get(name), self.service_for(name, host)
        self.link.send(said.Holding(loaded.engine))
        if old is not None:
            self._retiring.add(task := asyncio.create_task(old.retire()))
            task.add_done_callback(self._retiring.remove)
