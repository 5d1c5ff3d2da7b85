"""What a front end and the engines' process say to each other, over a pair of sockets."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np

from ...engine_builder.batching.plan import Arrays, Load
from ...engine_builder.format.config import TensorInfo
from ..core.service import Description

_LENGTH_BYTES = 8
# The reader stops taking bytes when it holds twice this, unless one frame is larger.
_BUFFER_BYTES = 2**22

# Each tensor's shape and bytes, in the order of the engine's config, which has names and types.
Packed = list[tuple[list[int], bytearray]]


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """`call` numbers a question and its answer, and `engine` one load of a model."""


class Run(Message):
    call: int
    engine: int
    inputs: Packed
    load: Load
    key: tuple[int, ...] | None
    priority: int
    is_admitted: bool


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


ToEngines = Run | Cancel | Ask | Finished | NonFinite | Listening | Holding | Released


class Outputs(Message):
    call: int
    outputs: Packed
    non_finite: dict[str, int]
    waited: float
    computed: float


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


ToFrontEnd = Outputs | Answer | Failed | Loaded | Start | Stop

_Incoming = TypeVar("_Incoming")


class Link(Generic[_Incoming]):
    """What is sent in one turn of the event loop goes as one frame, and wakes the peer once."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._outbox: list[Message] = []
        self._encode, self._loop = msgspec.msgpack.Encoder().encode, asyncio.get_running_loop()

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end, limit=_BUFFER_BYTES))

    def send(self, message: Message) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    async def frames(self, kind: Any) -> AsyncIterator[list[_Incoming]]:
        """The lists of messages, of type `kind`, that arrive until the peer's process ends."""
        decode, read = msgspec.msgpack.Decoder(kind).decode, self._reader.readexactly
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                yield decode(await read(int.from_bytes(await read(_LENGTH_BYTES))))
        self._writer.close()

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if not self._writer.is_closing():
            frame = self._encode(messages)
            self._writer.writelines([len(frame).to_bytes(_LENGTH_BYTES), frame])


class Packer:
    """Packs an engine's inputs, or its outputs."""

    def __init__(self, tensors: Iterable[TensorInfo]) -> None:
        self._dtypes = {info.name: np.dtype(info.dtype) for info in tensors}

    def pack(self, arrays: Arrays) -> Any:
        return [(arrays[name].shape, arrays[name].tobytes()) for name in self._dtypes]

    def unpack(self, packed: Packed) -> Arrays:
        return {
            name: np.ndarray(shape, dtype, values)
            for (name, dtype), (shape, values) in zip(self._dtypes.items(), packed, strict=True)
        }
