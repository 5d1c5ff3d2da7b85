"""What a front end and the engines' process say to each other, over a pair of sockets."""

import asyncio
import socket
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from msgspec import Struct, msgpack

from ...engine_builder.batching.plan import Arrays, Load
from ...engine_builder.batching.prompts import CheckedRequest
from ...engine_builder.format.config import TensorInfo
from ..core.service import Description
from ..core.streams import Part

_LENGTH_BYTES = 8
# A tensor up to this size is quicker to copy than to view.
_COPIED_BYTES = 2**16

# Each tensor's shape and bytes, in the order of the engine's config, which has names and types.
Packed = list[tuple[list[int], bytearray]]


class Message(Struct, array_like=True, tag=True, gc=False):
    """`call` numbers a question and its answer, and `engine` one load of a model."""


class Run(Message):
    call: int
    engine: int
    inputs: Packed
    load: Load
    key: tuple[int, ...] | None
    priority: int
    is_admitted: bool


class Generate(Message):
    """`Tokens` answer it, or `Failed`. However it ends, the front end sends `Cancel`."""

    call: int
    engine: int
    requests: list[CheckedRequest]


class Cancel(Message):
    call: int


class Ask(Message):
    """A call of one of `Repository`'s coroutines."""

    call: int
    method: str
    arguments: list[str]


class Finished(Message):
    model: str
    status: int
    seconds: float


class NonFinite(Message):
    model: str
    counts: dict[str, int]


class Listening(Message):
    pass


class Holding(Message):
    engine: int


class Released(Message):
    engine: int


ToEngines = Run | Generate | Cancel | Ask | Finished | NonFinite | Listening | Holding | Released


class Outputs(Message):
    call: int
    outputs: Packed
    non_finite: dict[str, int]
    waited: float
    computed: float


class Tokens(Message):
    call: int
    part: Part


class Answer(Message):
    call: int
    value: Any


class Failed(Message):
    call: int
    kind: str
    message: str


class Loaded(Message):
    engine: int
    model: str
    description: Description


class Start(Message):
    """It follows the models that were loaded before the front end began."""


class Stop(Message):
    device_fault: str | None


ToFrontEnd = Outputs | Tokens | Answer | Failed | Loaded | Start | Stop


class Link(asyncio.BufferedProtocol):
    """What is sent in one turn of the event loop goes as one frame, and wakes the peer once."""

    def __init__(self, kind: Any, receive: Callable[[Any], None]) -> None:
        """`receive` gets each message that arrives. `kind` is the type of a list of them."""
        self._loop, self._receive = asyncio.get_running_loop(), receive
        self._encode, self._decode = msgpack.Encoder().encode, msgpack.Decoder(kind).decode
        self._outbox: list[Message] = []
        self._transport: asyncio.Transport | None = None
        # This is done when the peer's process has ended.
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._expect(_LENGTH_BYTES, is_length=True)

    async def open(self, end: socket.socket) -> None:
        await self._loop.create_connection(lambda: self, sock=end)

    def send(self, message: Message) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._loop.call_soon(self._flush)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled

    def buffer_updated(self, nbytes: int) -> None:
        self._unfilled = self._unfilled[nbytes:]
        if self._unfilled:
            return
        if self._is_length:
            self._expect(int.from_bytes(self._buffer), is_length=False)
            return
        messages = self._decode(self._buffer)
        self._expect(_LENGTH_BYTES, is_length=True)
        for message in messages:
            self._receive(message)

    def _expect(self, size: int, is_length: bool) -> None:
        # The socket fills this directly, so a large frame is not copied as it grows.
        self._buffer = self._unfilled = np.empty(size, np.uint8).data
        self._is_length = is_length

    def _flush(self) -> None:
        if self._transport is None or not self._outbox:
            return
        messages, self._outbox = self._outbox, []
        if not self._transport.is_closing():
            frame = self._encode(messages)
            self._transport.writelines([len(frame).to_bytes(_LENGTH_BYTES), frame])


class Packer:
    """Packs an engine's inputs, or its outputs."""

    def __init__(self, tensors: Iterable[TensorInfo]) -> None:
        self._dtypes = {info.name: np.dtype(info.dtype) for info in tensors}

    def pack(self, arrays: Arrays) -> Any:
        return [(arrays[name].shape, _bytes_of(arrays[name])) for name in self._dtypes]

    def unpack(self, packed: Packed) -> Arrays:
        return {
            name: np.ndarray(shape, dtype, values)
            for (name, dtype), (shape, values) in zip(self._dtypes.items(), packed, strict=True)
        }


def _bytes_of(array: np.ndarray) -> bytes | memoryview:
    return array.tobytes() if array.nbytes <= _COPIED_BYTES else array.ravel().view(np.uint8).data
