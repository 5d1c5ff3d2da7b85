"""JSON that is read in pieces gives what the standard library reads, or a clear refusal."""

import asyncio
import gzip
import json
import random
import tracemalloc
import zlib
from codecs import BOM_UTF8

import numpy as np
import pytest
from support.servers.serving import assert_error, framed, json_request, tensor

from serrate.server.core.errors import RequestError, TooLargeError
from serrate.server.core.memory import MemoryBudget, Reservation
from serrate.server.core.metadata import Signature, TensorSpec
from serrate.server.http import json_body, json_tensors
from serrate.server.http.protocol import RequestDecoder

X = np.random.default_rng(0).standard_normal((30_000, 4), np.float32)


def decode(body, rank, memory=None):
    inputs = {"x": TensorSpec("x", "INT64", [-1] * rank)}
    decoder = RequestDecoder(Signature("m", inputs, {}, 0, False))
    memory = memory or Reservation(MemoryBudget(2**26))
    return asyncio.run(decoder.decode(body, None, memory))


def body_with(shape, data, more=b""):
    head = b'{"inputs":[{"name":"x","datatype":"INT64","shape":%s,"data":' % str(shape).encode()
    return head + data + b"}]" + more + b"}"


@pytest.mark.parametrize("seed", range(40))
def test_pieces_give_the_whole_wherever_they_are_cut(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(json_tensors, "STEP_BYTES", rng.randint(60, 300))
    shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randint(0, 3))]
    shape.insert(rng.randint(0, len(shape)), 300)
    x = np.random.default_rng(seed).integers(-999, 999, shape)
    data = x.tolist() if seed % 4 else x.ravel().tolist()
    text = json.dumps(data, indent=rng.choice([None, 1])).encode()
    padding = b" " * json_body.SMALL_JSON_BYTES
    np.testing.assert_array_equal(decode(body_with(shape, text, padding), x.ndim).inputs["x"], x)

    # The count of values stays right when a bracket is moved, added or lost.
    at = rng.choice([index for index, byte in enumerate(text) if byte in b"[]"])
    moved = rng.choice([index for index, byte in enumerate(text) if byte == ord(",")])
    for broken in (text[:at] + text[at + 1 :], text[:moved] + b"],[" + text[moved + 1 :]):
        with pytest.raises(RequestError):
            decode(body_with(shape, broken, padding), x.ndim)


def test_rows_of_the_wrong_length_are_refused_though_the_count_is_right():
    with pytest.raises(RequestError, match=r"'x'.*(nested|axis)"):
        decode(body_with([30_000, 2], json.dumps([[1, 2, 3]] * 20_000).encode()), 2)


@pytest.mark.parametrize("seed", range(10))
def test_what_a_string_holds_is_not_counted(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(json_body, "STEP_BYTES", rng.randint(200, 999))
    monkeypatch.setattr(json_body, "_MAX_OBJECTS", 20)
    text = "".join(rng.choices(["\\", '"', "[", "{", '"data":[1,', "é"], k=40_000))
    body = body_with([1], b"[5]", b',"id":' + json.dumps(text).encode())
    assert decode(body, 1).id == text


N = 2**20


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (lambda: body_with([1, 1], b"[" + b"[1]," * N + b"[1]]"), RequestError, f"{N + 1} values"),
        (lambda: body_with([2, 1], b"[" * N + b"1,1" + b"]" * N), RequestError, "two commas"),
        (lambda: body_with([1, 1], b"[" * N + b"1" + b"]" * N), RequestError, "1024 levels"),
        (lambda: body_with([N, 1], b"[" + b"{}," * N + b"{}]"), TooLargeError, "65536"),
        (lambda: b'{"parameters":{"a":[' + b"[]," * N + b"[]]}}", TooLargeError, "65536"),
        (lambda: b'{"unknown":[' + b"1," * 4 * N + b"1]}", TooLargeError, "2097152 values"),
    ],
)
def test_a_body_that_would_swell_is_refused_before_it_is_parsed(body, error, words):
    body = body()
    tracemalloc.start()
    try:
        with pytest.raises(error, match=words):
            decode(body, 2)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(body)
    finally:
        tracemalloc.stop()


def test_a_valid_body_takes_little_more_than_its_reservation():
    body = body_with([N // 2, 1], b"[" + b"[1]," * (N // 2 - 1) + b"[1]]")
    memory = Reservation(MemoryBudget(2**26))
    tracemalloc.start()
    try:
        assert decode(body, 2, memory).inputs["x"].sum() == N // 2
        # The rest is one step's lists.
        assert tracemalloc.get_traced_memory()[1] < memory.size + 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("encoding", "pack"), [("identity", bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_large_request_and_its_reply_keep_every_value(server, nested, encoding, pack):
    x = X.copy()
    x[-1] = 0
    entry = tensor("x", x, **{"data": x.tolist()} if nested else {})
    body = pack(
        BOM_UTF8 + json.dumps({"inputs": [dict(sorted(entry.items()))], "id": "\0"}).encode()
    )
    headers = {"Content-Encoding": encoding, "Accept-Encoding": encoding}
    reply = server.infer("pair", content=body, headers=headers).json()
    double, inverse = (np.array(out["data"], "f").reshape(out["shape"]) for out in reply["outputs"])
    np.testing.assert_array_equal(double, x + x)
    assert reply["id"] == "\0" and np.isposinf(inverse[-1]).all()


def test_a_large_list_beside_a_binary_tensor(server):
    ids = np.arange(20_000).reshape(200, 100) % 90 + 5
    arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    document = json_request(arrays, parameters={"binary_data_output": True})
    document["inputs"][1] |= {"data": None, "parameters": {"binary_data_size": ids.nbytes}}
    body, headers = framed(document, arrays["attention_mask"].tobytes())
    found = server.infer("text", content=body, headers=headers).content
    assert found.endswith(server.run("text", arrays)["last_hidden_state"].tobytes())


def test_a_bad_value_far_into_a_list_is_named(server):
    entry = tensor("x", X)
    entry["data"][-5] = "one"
    assert_error(server.infer("pair", {"inputs": [entry]}), 400, "'x'", "'one'")


def test_a_repository_body_that_would_swell(server):
    body = b'{"parameters":[' + b"[]," * N + b"[]]}"
    for route in ("index", "models/pair/load"):
        assert_error(server.http.post(f"/v2/repository/{route}", content=body), 413, "65536")


@pytest.mark.parametrize("spell", [str.lower, str.title])
def test_a_request_as_people_type_it(server, extremes, spell):
    clean = json_request(extremes | {"in_int64": np.arange(6).reshape(3, 2)})
    typed = json.loads(json.dumps(clean)) | {"parameters": {"timeout": 6e7}}
    for entry in typed["inputs"]:
        if entry["datatype"] in ("INT8", "UINT32", "INT64"):
            entry["data"] = list(map(float, entry["data"]))
        datatype = entry["datatype"].replace("FP32", "float32")
        entry |= {"datatype": spell(datatype), "shape": [3.0, 2.0]}
    reply = server.infer("types", content=BOM_UTF8 + json.dumps(typed).encode())
    assert (reply.status_code, reply.content) == (200, server.infer("types", clean).content)


def test_a_float_too_large_to_be_an_exact_integer_is_refused():
    with pytest.raises(RequestError, match="integers"):
        decode(body_with([1], b"[9007199254740993.0]"), 1)


@pytest.mark.parametrize("count", [2, 50_000])
@pytest.mark.parametrize(
    ("value", "words"), [(b"NaN", "strings"), (b"-Infinity", "strings"), (b"None", "'None")]
)
def test_what_python_writes_but_is_not_json_is_named(count, value, words):
    with pytest.raises(RequestError, match=words):
        decode(body_with([count + 1], b"[" + b"1," * count + value + b"]"), 1)
