"""However a request ends, it is counted once and gives back what it held."""

import asyncio
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

from serrate.server.core.admission import Admission
from serrate.server.core.engines import Engines
from serrate.server.core.errors import DeadlineError, DisconnectedError, RequestError
from serrate.server.core.settings import Settings


@pytest.fixture
def repository(dense_engine, monkeypatch):
    # Freezing would keep this whole test process's objects for ever.
    monkeypatch.setattr("gc.freeze", lambda: None)
    repository = Engines({"dense": dense_engine}, Settings("cpu", 2**20, 4, 60, None))
    repository.load_all()
    yield repository
    repository.close()


async def succeeds(admission, service, disconnected):
    result = await service.infer({"x": np.ones((1, 2), np.float32)}, admission.memory)
    assert result.outputs["y"].tolist() == [[2, 2]]


async def fails(admission, service, disconnected):
    raise RequestError("bad")


async def expires(admission, service, disconnected):
    admission.shorten_deadline(0.001)
    await asyncio.Event().wait()


async def leaves(admission, service, disconnected):
    disconnected.set_result(None)
    await asyncio.Event().wait()


async def encodes_past_its_deadline(admission, service, disconnected):
    admission.shorten_deadline(0.001)
    admission.lift_deadline()
    disconnected.set_result(None)
    await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("work", "error", "status"),
    [
        (succeeds, None, "200"),
        (fails, RequestError, "400"),
        (expires, DeadlineError, "504"),
        (leaves, DisconnectedError, "499"),
        (encodes_past_its_deadline, None, "200"),
    ],
)
def test_a_request_is_counted_and_released(repository, work, error, status):
    service = repository.service("dense")

    async def request():
        disconnected = asyncio.get_running_loop().create_future()
        async with Admission(repository, disconnected) as admission:
            admission.select("dense")
            admission.memory.resize(2**20)
            admission.uploaded = True
            assert admission.acquire() is service
            assert (repository.budget.taken, service.in_flight) == (2**20, 1)
            await work(admission, service, disconnected)

    with pytest.raises(error) if error else nullcontext():
        asyncio.run(request())
    assert (repository.budget.taken, service.in_flight) == (0, 0)
    labels = {"model": "dense", "status": status}
    assert repository.metrics.registry.get_sample_value("serrate_requests_total", labels) == 1


def test_a_reload_frees_the_old_engine_while_a_reply_is_still_being_sent(repository):
    async def request_then_reload():
        disconnected = asyncio.get_running_loop().create_future()
        async with Admission(repository, disconnected) as admission:
            admission.select("dense")
            old = weakref.ref(admission.acquire())
        await repository.reload("dense")
        assert old() is None

    asyncio.run(request_then_reload())
