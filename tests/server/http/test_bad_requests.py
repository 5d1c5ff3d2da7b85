"""Each bad request gets one clear error, and the server goes on answering."""

import copy
import gzip
import json
import random
import zlib

import numpy as np
import pytest
from support.models.jagged import two_sides_inputs
from support.servers.serving import (
    JSON_LENGTH,
    assert_error,
    binary_request,
    framed,
    json_request,
    reply_on,
    tensor,
)

X = np.arange(1, 9, dtype=np.float32).reshape(2, 4)
GOOD = tensor("x", X)
LIMIT = 64 * 2**20


@pytest.fixture(autouse=True)
def still_answers(server):
    yield
    np.testing.assert_array_equal(server.run("pair", {"x": X})["double_x"], X + X)
    assert "Traceback" not in server.log.read_text()


def text_inputs(batch=1, length=5, token=7, mask=1):
    ids = np.full((batch, length), 5)
    ids[-1, -1] = token
    return {"input_ids": ids, "attention_mask": np.full_like(ids, mask)}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "y"}, ["'y'", "'x'"]),
        ({"name": ["x"]}, ["['x']"]),
        ({"name": "long\n" * 100_000}, ["long\\n"]),
        ({"datatype": "FP16"}, ["'x'", "FP16", "FP32"]),
        ({"datatype": "BYTES"}, ["'x'", "BYTES", "FP32"]),
        ({"datatype": None}, ["'x'", "FP32"]),
        ({"shape": [8]}, ["'x'", "[8]", "[-1, 4]"]),
        ({"shape": [4, 2]}, ["'x'", "4"]),
        ({"shape": [-1, 4]}, ["'x'", "negative"]),
        ({"shape": [2.5, 4]}, ["'x'", "2.5"]),
        ({"shape": [3, 4]}, ["'x'", "8 values", "12"]),
        ({"shape": [2**62, 4]}, ["'x'", "8 values"]),
        ({"shape": [0, 2**63], "data": []}, ["'x'", "impossible"]),
        ({"shape": [0, 4], "data": []}, ["'x'", "0"]),
        ({"data": None}, ["'x'", "data"]),
        ({"data": "12345678"}, ["'x'", "list"]),
        ({"data": [[1, 2, 3], [4, 5, 6, 7, 8]]}, ["'x'", "axis 1", "4 items"]),
        ({"data": [[1, 2], [3, 4], [5, 6], [7, 8]]}, ["'x'", "axis 0", "2 items"]),
        ({"data": [[1, 2, 3, [4]], [5, 6, 7, 8]]}, ["'x'", "[4]"]),
        ({"parameters": {"binary_data_size": 32}}, ["'x'", "exactly one"]),
        ({"parameters": {"shared_memory_region": "r"}}, ["'x'", "shared_memory_region"]),
        ({"dtype": "FP32"}, ["'x'", "'dtype'"]),
    ],
)
def test_a_bad_tensor_is_named(server, changes, words):
    assert_error(server.infer("pair", {"inputs": [GOOD | changes]}), 400, *words)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ([], ["object"]),
        ({}, ["'x'", "missing"]),
        ({"inputs": {"x": 1}}, ["inputs", "list"]),
        ({"inputs": [3]}, ["3", "object"]),
        ({"inputs": [GOOD, GOOD]}, ["'x'", "twice"]),
        ({"inputs": [GOOD], "id": 3}, ["id", "string"]),
        ({"inputs": [GOOD], "output": []}, ["'output'", "outputs"]),
        ({"inputs": [GOOD], "outputs": [{"name": "z"}]}, ["'z'", "'inverse'"]),
        ({"inputs": [GOOD], "outputs": [{"name": "inverse"}] * 2}, ["'inverse'", "twice"]),
        ({"inputs": [GOOD], "parameters": {"binary_data_output": "no"}}, ["true or false"]),
        ({"inputs": [GOOD], "parameters": {"sequence_id": 4}}, ["sequence_id"]),
        ({"inputs": [GOOD], "parameters": {"timeout": -1}}, ["timeout", "-1", "microseconds"]),
    ],
)
def test_a_bad_document(server, document, words):
    assert_error(server.infer("pair", document), 400, *words)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("int64", value) for value in (1.5, 2**63, -(2**63) - 1, True, "1", None, "NaN")],
        *[("int8", 128), ("int8", -129), ("int32", 2**31), ("uint8", -1), ("uint8", 256)],
        *[("int64", 2**64), ("bool", 2), ("bool", "true")],
        *[("float16", 65520), ("bfloat16", 3.4e38), ("float32", -1e39)],
        *[("float32", value) for value in (None, True, "1.5", {})],
    ],
)
def test_a_value_that_does_not_fit_its_type_is_refused(server, extremes, dtype, value):
    request = json_request(extremes)
    entry = next(entry for entry in request["inputs"] if entry["name"] == f"in_{dtype}")
    entry["data"][3] = value
    assert_error(server.infer("types", request), 400, f"'in_{dtype}'", entry["datatype"])


def test_a_binary_bool_is_zero_or_one(server, extremes):
    body, headers = binary_request(extremes | {"in_bool": np.full((3, 2), 2, "u1").view(bool)})
    assert_error(server.infer("types", content=body, headers=headers), 400, "'in_bool'", "2")


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (text_inputs(token=-1), ["input_ids", "-1"]),
        (text_inputs(token=96), ["input_ids", "96"]),
        (text_inputs(token=2**40), ["input_ids", str(2**40)]),
        (text_inputs(length=513), ["input_ids", "513", "512", "position table"]),
        (text_inputs(mask=2), ["attention_mask", "2"]),
        (text_inputs() | {"attention_mask": np.ones((1, 6), int)}, ["attention_mask", "6", "5"]),
        ({"input_ids": np.ones((1, 6), int)}, ["attention_mask", "missing"]),
    ],
)
def test_the_engines_limits_give_400(server, arrays, words):
    body, headers = binary_request(arrays)
    assert_error(server.infer("text", json_request(arrays)), 400, *words)
    assert_error(server.infer("text", content=body, headers=headers), 400, *words)


def test_the_last_token_and_the_last_position_are_accepted(server):
    answer = server.run("text", text_inputs(length=512, token=95))["last_hidden_state"]
    assert answer.shape == (1, 512, 32) and np.isfinite(answer).all()


@pytest.mark.parametrize(
    "length", ["-1", "abc", "", "1e2", "99999", "9" * 5000], ids=lambda s: s[:5]
)
def test_a_bad_length_header(server, length):
    body, _ = binary_request({"x": X})
    reply = server.infer("pair", content=body, headers={JSON_LENGTH: length})
    assert_error(reply, 400, JSON_LENGTH)


@pytest.mark.parametrize(
    ("declared", "sent", "words"),
    [
        (32, 31, ["'x'", "32", "31"]),
        (32, 33, ["1 bytes"]),
        (28, 28, ["'x'", "28", "32"]),
        (-32, 32, ["'x'", "-32"]),
        ("32", 32, ["'x'", "'32'"]),
    ],
)
def test_sizes_that_do_not_add_up(server, declared, sent, words):
    entry = GOOD | {"data": None, "parameters": {"binary_data_size": declared}}
    body, headers = framed({"inputs": [entry]}, bytes(sent))
    assert_error(server.infer("pair", content=body, headers=headers), 400, *words)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"\xff\xfe", b"[" * 100_000, b'{"id": "\\ud800"}', binary_request({"x": X})[0]],
    ids=["empty", "cut", "not text", "deep", "half a character", "binary with no header"],
)
def test_a_body_that_is_not_json(server, body):
    assert_error(server.infer("pair", content=body), 400, "not valid JSON")


def test_a_raw_body_needs_one_input_and_whole_rows(server):
    raw = {"content": bytes(20), "headers": {JSON_LENGTH: "0"}}
    assert_error(server.infer("text", **raw), 400, "one input")
    assert_error(server.infer("pair", **raw), 400, "'x'", "20 bytes")


def test_broken_compression(server):
    plain = json.dumps({"inputs": [GOOD]}).encode()
    packed = gzip.compress(plain)
    for body in (plain, packed[:-3], packed + b"more", zlib.compress(plain)):
        reply = server.infer("pair", content=body, headers={"Content-Encoding": "gzip"})
        assert_error(reply, 400, "gzip")
    reply = server.infer("pair", content=plain, headers={"Content-Encoding": "br"})
    assert_error(reply, 415, "'br'", "gzip")


def test_the_default_limit_counts_bytes_after_decompression(server):
    bomb = gzip.compress(bytes(LIMIT + 1), 1)
    reply = server.infer("pair", content=bomb, headers={"Content-Encoding": "gzip"})
    assert_error(reply, 413, str(LIMIT), "--max-body-size")


def start_upload(server, length):
    connection = server.connect()
    connection.sendall(server.head("pair", length) + b"{")
    return connection


def test_what_is_not_http_and_endless_headers(server):
    for sent, status, word in (
        (b"\x16\x03\x01 hello", 400, "HTTP"),
        (b"GET /v2 HTTP/1.1\r\nName: ".ljust(65537, b"a"), 431, "65536"),
    ):
        connection = server.connect()
        connection.sendall(sent)
        assert_error(reply_on(connection), status, word)


def test_a_declared_length_past_the_limit_is_refused_before_the_upload(server):
    with start_upload(server, LIMIT + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_abandoned_upload_holds_up_no_one(server):
    with start_upload(server, 1000):
        assert server.infer("pair", {"inputs": [GOOD]}).status_code == 200


def test_unknown_models_versions_routes_and_methods(server):
    assert_error(server.infer("ab%0Asent", {}), 404, "'ab\\nsent'", "'pair'")
    assert_error(server.infer("pair/versions/2", {}), 404, "'pair'", "'2'")
    assert_error(server.http.get("/v2/models/%FF/config"), 404, "'pair'")
    assert_error(server.http.get("/v3"), 404, "/v3")
    assert_error(server.http.get("/v2/models/pair/infer"), 405, "GET")


def assert_answered_or_refused(reply):
    if reply.status_code != 200:
        assert_error(reply, 400)
    return reply.status_code


@pytest.mark.parametrize("model", ["text", "jagged"])
def test_fuzzed_bytes_never_give_500(server, model):
    rng, statuses = random.Random(0), set()
    arrays = text_inputs(2, 3) if model == "text" else two_sides_inputs([2, 0, 1], [0, 1, 1])
    original, headers = binary_request(arrays)
    for _ in range(300):
        body, length = bytearray(original), int(headers[JSON_LENGTH])
        at = rng.randrange(len(body))
        match rng.randrange(5):
            case 0:
                del body[at : at + rng.choice([1, 8, 1000])]
            case 1:
                body[at:at] = rng.randbytes(rng.choice([1, 8]))
            case 2:
                length = rng.randrange(len(body) + 9)
            case _:
                body[at] = rng.choice([0, 1, rng.randrange(256), *b'09-"[]{},'])
        reply = server.infer(model, content=bytes(body), headers={JSON_LENGTH: str(length)})
        statuses.add(assert_answered_or_refused(reply))
    assert statuses == {200, 400}


def slots(node):
    """Every (container, key) in a JSON document."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from slots(child)


def test_fuzzed_documents_never_give_500(server):
    odd = [None, True, 0, 1, -1, 2**31, 2**63, 2**70, 0.5, 1e308, "", "INT64", "input_ids", "NaN"]
    odd += [[], [[]], [0, 0], [1, [2]], {}, {"binary_data_size": 0}, {"binary_data": []}]
    output = {"name": "last_hidden_state", "parameters": {"binary_data": True}}
    rng, statuses = random.Random(0), set()
    for _ in range(300):
        document = json_request(text_inputs(2, 2), id="a", parameters={}, outputs=[output])
        document = copy.deepcopy(document)
        document["inputs"][0]["data"] = [[5, 6], [7, 8]]
        for node, key in rng.sample(list(slots(document)), rng.randint(1, 2)):
            node[key] = rng.choice(odd)
        statuses.add(assert_answered_or_refused(server.infer("text", document)))
    assert statuses == {200, 400}
