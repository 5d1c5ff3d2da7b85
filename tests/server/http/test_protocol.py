"""Valid requests, as plain HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.servers.serving import (
    JSON_LENGTH,
    assert_error,
    binary_outputs,
    binary_request,
    framed,
    json_request,
    tensor,
)

from serrate.server.http.bodies import reply_encoding

X = np.array([[1, 2, 4, 8], [-1, -2, 0.5, 0.25]], np.float32)


@pytest.mark.parametrize("data", [X.reshape(-1).tolist(), X.tolist()], ids=["flat", "nested"])
def test_json_in_gives_json_out(server, data):
    reply = server.infer("pair", {"id": "7", "inputs": [tensor("x", X, data=data)]})
    assert JSON_LENGTH not in reply.headers
    assert reply.headers["content-type"] == "application/json"
    assert reply.json() == {
        "id": "7",
        "model_name": "pair",
        "model_version": "1",
        "outputs": [tensor("double_x", 2 * X), tensor("inverse", 1 / X)],
    }


def test_every_type_as_json(server, extremes):
    outputs = server.infer("types", json_request(extremes)).json()["outputs"]
    for entry, sent in zip(outputs, extremes.values(), strict=True):
        assert np.array(entry["data"], sent.dtype).tobytes() == sent.T.tobytes(), entry


def test_optional_fields_may_be_null_and_pure_json_may_carry_a_length(server):
    body = json.dumps(json_request({"x": X}, id=None, outputs=None, parameters=None))
    reply = server.infer("pair", content=body, headers={JSON_LENGTH: str(len(body))}).json()
    assert "id" not in reply
    assert reply["outputs"][0] == tensor("double_x", 2 * X)


def test_an_outputs_own_choice_of_form_wins_and_order_is_kept(server):
    outputs = [{"name": "inverse", "parameters": {"binary_data": False}}, {"name": "double_x"}]
    request = json_request({"x": X}, outputs=outputs, parameters={"binary_data_output": True})
    reply = server.infer("pair", request)
    split = int(reply.headers[JSON_LENGTH])
    first, second = json.loads(reply.content[:split])["outputs"]
    assert first == tensor("inverse", 1 / X)
    assert second["parameters"] == {"binary_data_size": 32}
    assert reply.content[split:] == (2 * X).tobytes()


def test_a_raw_body_is_the_only_input(server):
    reply = server.infer("pair", content=X.tobytes(), headers={JSON_LENGTH: "0"})
    np.testing.assert_array_equal(binary_outputs(reply)["double_x"], 2 * X)


def test_scalars_and_a_name_that_needs_quoting(server):
    x, model = np.array(1.5, np.float32), "a%20scalar%20%C3%A9"
    reply = server.infer(model, json_request({"x": x})).json()
    assert reply["model_name"] == "a scalar é"
    assert reply["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [], "data": [-1.5]}]
    y = server.run(model, {"x": x})["y"]
    assert y.shape == () and y == -1.5


def test_non_finite_values_are_spelled_out_and_counted_in_strict_json(server):
    entry = tensor("x", X[:1], data=[0.0, -0.0, "NaN", "-Infinity"])
    reply = server.infer("pair", {"inputs": [entry]})
    double_x, inverse = json.loads(reply.text, parse_constant=pytest.fail)["outputs"]
    assert double_x["data"] == [0, 0, "NaN", "-Infinity"]
    assert inverse["data"] == ["Infinity", "-Infinity", "NaN", 0]
    assert inverse["parameters"] == {"non_finite_count": 3}


def test_a_large_json_request_loses_no_bits(server):
    x = np.random.default_rng(0).normal(size=(20_000, 4)).astype(np.float32)
    data = server.infer("pair", json_request({"x": x})).json()["outputs"][0]["data"]
    np.testing.assert_array_equal(np.array(data, np.float32).reshape(x.shape), x + x)


@pytest.mark.parametrize(
    ("accepted", "used"),
    [
        ("gzip, deflate, br", "gzip"),
        ("GZIP;q=0.5, deflate", "deflate"),
        ("gzip;q=0", None),
        ("br", None),
        ("gzip;q=nonsense", None),
    ],
)
def test_replies_follow_accept_encoding(server, accepted, used):
    reply = server.infer("pair", json_request({"x": X}), headers={"Accept-Encoding": accepted})
    assert reply.headers.get("content-encoding") == used
    assert reply.json()["outputs"][0] == tensor("double_x", 2 * X)


def test_a_reply_that_tritonclient_would_refuse_to_expand_is_not_compressed():
    assert reply_encoding("gzip", 32 * 2**20) == "gzip"
    assert reply_encoding("gzip", 32 * 2**20 + 1) is None


def test_the_docs_page_and_its_example_work(server):
    assert "/openapi.json" in server.http.get("/docs").text
    route = server.http.get("/openapi.json").json()["paths"]["/v2/models/{name}/infer"]["post"]
    assert [p["name"] for p in route["parameters"]] == ["name", JSON_LENGTH]
    examples = route["requestBody"]["content"]["application/json"]["examples"]
    assert {"pair", "text", "types", "jagged"} <= examples.keys()
    for name, example in examples.items():
        assert server.infer(name, example["value"]).status_code == 200, name


def test_pipelined_requests_are_answered_in_order(server):
    def send_all():
        for value in range(300):
            server.send("dense", {"x": np.full((1, 500), value, np.float32)}, connection)
        connection.sendall(b"HEAD /docs HTTP/1.1\r\nConnection: close\r\n\r\n")

    with server.connect() as connection, ThreadPoolExecutor() as pool:
        sending = pool.submit(send_all)
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")
        sending.result()
    assert len(replies) == 302
    found = [np.frombuffer(reply[-4:], np.float32)[0] for reply in replies[1:-1]]
    assert found == list(range(0, 600, 2))


def test_a_repeated_json_brings_its_own_values_and_is_checked_again(server):
    for scale in (1, 2, 3):
        assert np.array_equal(server.run("pair", {"x": scale * X})["double_x"], 2 * scale * X)
    body, headers = binary_request({"x": X}, parameters={"binary_data_output": True})
    assert_error(server.infer("pair", content=body[:-1], headers=headers), 400, "31 bytes")
    assert_error(server.infer("pair", content=body + b"0", headers=headers), 400, "ends with 1")


def test_a_repeated_request_keeps_its_id_and_the_values_in_its_json(server):
    with_id = binary_request({"x": X}, id="again")
    for body, headers in [with_id, framed(json_request({"x": X}), b"")] * 2:
        reply = server.infer("pair", content=body, headers=headers).json()
        assert reply.get("id") == ("again" if b"again" in body else None)
        assert reply["outputs"][0] == tensor("double_x", 2 * X)
