"""Reserving the port, and serving it from several front ends. No model is ever loaded."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import grpc
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.grpc.aio import InferenceServerClient

from serrate.server.core.engines import Engines
from serrate.server.core.errors import ServeError
from serrate.server.core.settings import Settings
from serrate.server.grpc.port import reserve_port
from serrate.server.grpc.server import serving_grpc

HOST = "127.0.0.1"


@pytest.fixture
def port():
    with reserve_port(HOST, 0) as reserved:
        yield reserved.getsockname()[1]


def front_end(port, timeout=60):
    repository = Engines({"model": None}, Settings("cpu", 2**20, 8, timeout, None))
    return serving_grpc(repository, HOST, port)


@asynccontextmanager
async def accepted_call(port):
    """A `ServerLive` that has not sent its message yet."""
    async with grpc.aio.insecure_channel(f"{HOST}:{port}") as channel:
        method = channel.stream_unary("/inference.GRPCInferenceService/ServerLive")
        call = method(metadata=[("x-request-id", "1")])
        await call.initial_metadata()
        yield call


def assert_taken(port):
    with pytest.raises(ServeError, match=f"port {port}: .* --grpc-port"):
        reserve_port(HOST, port)


def test_front_ends_share_a_port_that_another_server_cannot_take(port):
    async def check():
        async with front_end(port):
            async with front_end(port):
                assert_taken(port)
            async with InferenceServerClient(f"{HOST}:{port}") as client:
                assert await client.is_server_live() and not await client.is_server_ready()
                with pytest.raises(Exception, match=r"UNAVAILABLE.* still loading"):
                    await client.get_model_metadata("model")

    assert_taken(port)
    asyncio.run(check())
    assert_taken(port)


def test_leaving_finishes_accepted_calls_and_takes_no_more(port):
    async def check():
        await (served := front_end(port)).__aenter__()
        async with accepted_call(port) as call:
            leaving = asyncio.create_task(served.__aexit__(None, None, None))
            async with InferenceServerClient(f"{HOST}:{port}") as client:
                with pytest.raises(Exception, match=r"UNAVAILABLE|CANCELLED"):
                    while await client.is_server_live():
                        pass
            assert not leaving.done()
            await call.write(b"")
            assert service_pb2.ServerLiveResponse.FromString(await call).live
        await leaving

    asyncio.run(check())


def test_the_time_limit_covers_the_upload(port):
    async def check():
        async with front_end(port, timeout=0.1), accepted_call(port) as call:
            assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            assert "did not arrive within 0.1 s" in await call.details()

    asyncio.run(check())


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(ServeError, match=r"serrate\[grpc\]"):
        reserve_port(HOST, 0)


def test_a_front_end_needs_no_torch():
    code = "import sys, serrate.server.grpc.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
