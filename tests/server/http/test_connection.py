"""`Connection` extends uvicorn's protocol through internals that no release promises to keep.

These tests drive the installed uvicorn. Run them before raising its cap in pyproject.toml.
"""

import asyncio
import inspect
from functools import partial

import pytest
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from serrate.server.http.connection import DISCONNECTED, Connection, _PipelineFlowControl

POST = b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi"
OURS = partial(Connection, timeout=60)


class Wire(asyncio.Transport):
    """Records what a protocol does to its socket."""

    def __init__(self):
        super().__init__()
        self.writes, self.reading, self.closed = [], True, False

    def write(self, data):
        self.writes.append(data)

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def close(self):
        self.closed = True

    abort = close

    def is_closing(self):
        return self.closed


class Peer:
    """A protocol on a `Wire`, whose application answers one request for each `answer`."""

    def __init__(self, kind, loop):
        self.loop, self.wire, self.scopes = loop, Wire(), []
        self._permits = asyncio.Semaphore(0)
        config = uvicorn.Config(self._app, interface="asgi3", log_config=None, ws="none")
        self.protocol = kind(config=config, server_state=ServerState(), app_state={}, _loop=loop)
        self.protocol.connection_made(self.wire)

    async def _app(self, scope, receive, send):
        self.scopes.append(scope)
        await self._permits.acquire()
        headers = [(b"content-length", b"4")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"body"})

    def send(self, data):
        self.protocol.data_received(data)
        self._settle()

    def answer(self):
        self._permits.release()
        self._settle()

    def _settle(self):
        for _ in range(5):
            self.loop.run_until_complete(asyncio.sleep(0))


@pytest.fixture
def connect():
    with asyncio.Runner() as runner:
        yield partial(Peer, loop=runner.get_loop())


@pytest.mark.parametrize(
    ("ours", "theirs"), [(Connection, HttpToolsProtocol), (_PipelineFlowControl, FlowControl)]
)
def test_each_public_method_overrides_one_with_the_same_parameters(ours, theirs):
    def parameters(kind, name):
        return list(inspect.signature(getattr(kind, name)).parameters)

    public = [name for name in vars(ours) if not name.startswith("_")]
    assert public
    for name in public:
        assert name in vars(theirs), name
        assert parameters(ours, name) == parameters(theirs, name), name


def test_our_private_names_replace_none_of_uvicorns(connect):
    plain = connect(HttpToolsProtocol).protocol
    for kind, theirs in ((Connection, plain), (_PipelineFlowControl, plain.flow)):
        used = {
            name
            for method in vars(kind).values()
            if inspect.isfunction(method)
            for name in method.__code__.co_names
            if name.startswith("_") and not name.startswith("__")
        }
        assert used and used.isdisjoint(dir(theirs))


def test_uvicorn_keeps_its_state_where_we_read_it(connect):
    peer = connect(HttpToolsProtocol)
    protocol, pipeline = peer.protocol, peer.protocol.pipeline
    assert protocol.loop is peer.loop and protocol.transport is peer.wire
    assert type(protocol.flow) is FlowControl and protocol.cycle is None
    peer.send(POST)
    first = protocol.cycle
    assert peer.scopes[0] is protocol.scope and protocol.scope["method"] == "POST"
    assert first.transport is peer.wire and first.flow is protocol.flow
    assert first.response_complete is False and first.disconnected is False
    peer.send(POST)
    assert protocol.cycle is not first and len(pipeline) == 1
    peer.answer()
    assert first.response_complete is True
    assert protocol.pipeline is pipeline and len(pipeline) == 0


def test_uvicorn_writes_the_headers_and_the_body_apart_and_we_write_them_together(connect):
    plain, ours = connect(HttpToolsProtocol), connect(OURS)
    for peer in (plain, ours):
        peer.send(POST)
        peer.answer()
    head, body = plain.wire.writes
    assert head.startswith(STATUS_LINE[200]) and body == b"body"
    assert ours.wire.writes == [head + body]


def test_reading_stays_paused_until_no_pipelined_request_waits(connect):
    peer = connect(OURS)
    peer.send(POST * 3)
    for _ in range(2):
        peer.answer()
        assert not peer.wire.reading
    peer.answer()
    assert peer.wire.reading and len(peer.wire.writes) == 3


def test_reading_goes_on_after_a_large_body_so_that_a_client_is_seen_to_leave(connect):
    peer = connect(OURS)
    peer.send(b"POST / HTTP/1.1\r\nContent-Length: 100000\r\n\r\n" + b" " * 100_000)
    assert peer.wire.reading


def test_a_closed_connection_tells_every_request_and_is_not_written_to(connect):
    peer = connect(OURS)
    peer.send(POST * 2)
    assert not peer.scopes[0][DISCONNECTED].done()
    peer.protocol.connection_lost(None)
    peer.answer()
    assert peer.scopes[0][DISCONNECTED].done() and peer.wire.writes == []


def test_uvicorn_hands_us_what_it_cannot_parse(connect):
    peer = connect(OURS)
    peer.send(b"\x16\x03\x01 hello")
    (reply,) = peer.wire.writes
    assert reply.startswith(b"HTTP/1.1 400 ") and peer.wire.closed
    assert reply.endswith(b'{"error":"the request is not valid HTTP/1.1"}')


@pytest.mark.parametrize(
    ("sent", "stalled"), [(b"", True), (POST[:9], True), (POST[:-1], True), (POST, False)]
)
def test_the_parsers_callbacks_tell_a_stalled_request_from_a_whole_one(connect, sent, stalled):
    # With the second of grace, this limit expires at once.
    peer = connect(partial(Connection, timeout=-1))
    peer.send(sent)
    assert peer.wire.closed == stalled
