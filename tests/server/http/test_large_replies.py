"""Replies count against the budget until they are read. Here it is 256 MiB, and 64 for one."""

import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from support.servers.serving import (
    assert_error,
    binary_outputs,
    binary_request,
    engine_from_text,
    json_request,
    reply_on,
    serving,
    wait_until,
)

MIB = 2**20


@pytest.fixture(scope="module")
def engines(folder):
    wide = """g (float[batch, 1] x) => (float[batch, 262144] y, float[batch, 1] small) {
        shape = Constant<value = int64[2] {1, 262144}>()
        y = Expand(x, shape)
        small = Neg(x)
    }"""
    tiled = "g (float[4] x, int64[1] times) => (float[n] y) { y = Tile(x, times) }"
    options = dict(backend="onnxruntime", no_check=True)
    return (
        engine_from_text(folder, "wide", wide, max_batch_size=512, **options),
        engine_from_text(folder, "tiled", tiled, **options),
    )


@pytest.fixture(scope="module")
def server(engines):
    with serving(*engines, "--max-body-size", "1M") as running:
        yield running


def rows(mebibytes, value=1.0):
    return {"x": np.full((mebibytes, 1), value, np.float32)}


def status_on(connection):
    return int(connection.recv(12, 2)[9:])


def test_an_output_known_to_be_too_large_is_refused_before_the_run(server):
    before = server.runs("wide")
    assert_error(reply_on(server.send("wide", rows(65))), 413, str(64 * MIB), "--max-body-size")
    assert_error(server.infer("wide", json_request(rows(65))), 413, str(64 * MIB))
    only_small = json_request(rows(257), outputs=[{"name": "small"}])
    assert_error(server.infer("wide", only_small), 413, str(256 * MIB))
    assert server.runs("wide") == before


def test_an_output_that_is_not_asked_for_is_no_part_of_the_reply(server):
    reply = server.infer("wide", json_request(rows(65), outputs=[{"name": "small"}]))
    assert reply.json()["outputs"][0]["data"] == [-1] * 65


def test_json_counts_at_its_encoded_size(server):
    inputs = rows(24, -1.2345678e-20)
    assert (server.run("wide", inputs)["y"] == inputs["x"]).all()
    assert_error(server.infer("wide", json_request(inputs)), 413, str(64 * MIB), "binary")


def test_infinities_are_counted_in_a_large_output(server):
    inputs = rows(20)
    inputs["x"][[0, -1]] = np.inf
    reply = reply_on(server.send("wide", inputs))
    assert b'"non_finite_count":524288' in reply.content[:300]


def test_an_output_whose_size_depends_on_values(server):
    x = np.arange(4, dtype=np.float32)
    found = server.run("tiled", {"x": x, "times": np.array([MIB])})["y"]
    np.testing.assert_array_equal(found, np.tile(x, MIB))
    reply = reply_on(server.send("tiled", {"x": x, "times": np.array([5 * MIB])}))
    assert_error(reply, 413, str(80 * MIB))


def test_unread_replies_fill_the_budget_until_they_are_read_or_dropped(server):
    with ExitStack() as stack:
        held = []
        for value in range(4):
            held.append(stack.enter_context(server.send("wide", rows(60, value))))
            assert status_on(held[-1]) == 200
        assert_error(reply_on(server.send("wide", rows(60))), 429, "try again")
        assert server.run("tiled", {"x": np.ones(4, "f"), "times": np.array([2])})["y"].size == 8
        assert (binary_outputs(reply_on(held[3]))["y"] == 3).all()
        wait_until(lambda: reply_on(server.send("wide", rows(60))).status_code == 200)
    body, headers = binary_request(rows(250), outputs=[{"name": "small"}])
    wait_until(lambda: server.infer("wide", content=body, headers=headers).status_code == 200)


def test_a_reader_that_never_stops_but_is_too_slow_is_cut_off(engines):
    with serving(engines[0], "--timeout", "2") as server, server.send("wide", rows(200)) as slow:
        assert status_on(slow) == 200
        received = 0
        with suppress(ConnectionResetError):
            while block := slow.recv(MIB):
                received += len(block)
                time.sleep(0.05)
        assert 0 < received < 200 * MIB
