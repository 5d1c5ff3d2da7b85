"""NVIDIA's gRPC client, and its own messages, against one `serve-engine` process."""

import json
import shutil
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc import StatusCode
from support.servers.serving import datatype_of, holding, serving, wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

from serrate.server.core.errors import RequestError
from serrate.server.core.memory import MemoryBudget, Reservation
from serrate.server.core.metadata import Signature, TensorSpec
from serrate.server.grpc.protocol import request_from_message
from serrate.server.grpc.schema import MESSAGES

KEY = {"authorization": "Bearer sesame"}
METADATA = tuple(KEY.items())
INFER = "/inference.GRPCInferenceService/ModelInfer"
X = np.array([[1, 2, 4, 8]], np.float32)
QUEUE, BODY_BYTES = 2, 2**20


@pytest.fixture(scope="module")
def controls(tmp_path_factory):
    return tmp_path_factory.mktemp("controls")


@pytest.fixture(scope="module")
def server(pair_engine, types_engine, dense_engine, controls):
    dense = shutil.copytree(dense_engine, controls / "dense.engine")
    flags = ["--grpc-port", 0, "--api-key", "sesame", "--access-log", "--device", "cpu"]
    flags += ["--max-queue-size", QUEUE, "--max-body-size", BODY_BYTES]
    with serving(pair_engine, types_engine, dense, *flags, wait=False, controls=controls) as server:
        server.http.headers.update(KEY)
        server.grpc = server.process.stdout.readline().split()[-1]
        with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as server.channel:
            server.stub = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
            wait_until(lambda: server.stub.ServerReady(service_pb2.ServerReadyRequest()).ready)
            yield server


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.grpc) as client:
        yield client


def inputs(**arrays):
    return [
        triton.InferInput(name, array.shape, datatype_of(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def message(model="pair", x=X, entry=(), **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, **dict(entry)}
    fields = {"inputs": [tensor], "raw_input_contents": [x.tobytes()], **fields}
    return service_pb2.ModelInferRequest(model_name=model, **fields)


def send(server, request, **options):
    return server.stub.ModelInfer.future(request, metadata=METADATA, **options)


def assert_refused(call, code, *words):
    assert call.code() == code, call.details()
    assert all(word in call.details() for word in words), call.details()


@contextmanager
def held(server, controls):
    """Keeps a run of `dense` under way, so that what is sent meanwhile has to wait."""
    with holding(controls, lambda: send(server, message("dense"))) as first:
        yield
    assert first.result().raw_output_contents == [(2 * X).tobytes()]


def log_entry(server, request_id):
    wait_until(lambda: f'"{request_id}"' in server.log.read_text())
    (line,) = [line for line in server.log.read_text().splitlines() if f'"{request_id}"' in line]
    return json.loads(line[line.index("{") :])


def test_only_health_needs_no_key(server, client):
    assert client.is_server_live() and client.is_server_ready()
    for metadata in ((), [("authorization", "Bearer sesam")]):
        call = server.stub.ModelInfer.future(message(), metadata=metadata)
        assert_refused(call, StatusCode.UNAUTHENTICATED, "Bearer KEY")
    with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
        client.get_model_repository_index()


def test_it_describes_itself_as_http_does(server, client):
    def as_http(value):
        """Protocol Buffers' JSON has 64-bit integers as strings, and leaves out zeros."""
        if isinstance(value, dict):
            return {key: as_http(item) for key, item in value.items() if item not in (0, [])}
        return list(map(as_http, value)) if isinstance(value, list) else str(value)

    client.infer("pair", inputs(x=X), headers=KEY)
    calls = {"/v2": (client.get_server_metadata,)}
    calls["/v2/models/stats"] = (client.get_inference_statistics,)
    for name in ("pair", "types", "dense"):
        calls[f"/v2/models/{name}"] = client.get_model_metadata, name, "1"
        calls[f"/v2/models/{name}/config"] = client.get_model_config, name
        calls[f"/v2/models/{name}/stats"] = client.get_inference_statistics, name
    for path, (call, *arguments) in calls.items():
        reply = call(*arguments, headers=KEY, as_json=True)
        assert as_http(reply.get("config", reply)) == as_http(server.http.get(path).json()), path
    index = client.get_model_repository_index(KEY, as_json=True)["models"]
    assert index == server.http.post("/v2/repository/index").json()
    assert client.is_model_ready("pair", headers=KEY)
    assert not client.is_model_ready("absent", headers=KEY)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_every_datatype_comes_back_bit_for_bit(client, extremes, compression):
    result = client.infer(
        "types", inputs(**extremes), headers=KEY, compression_algorithm=compression
    )
    for name, array in extremes.items():
        found = result.as_numpy(name.replace("in_", "out_"))
        assert (found.dtype, found.shape) == (array.dtype, (2, 3))
        assert found.tobytes() == array.T.tobytes()


def test_typed_contents_give_the_same_arrays(extremes):
    """In this process, as the model `types` also needs FP16, which cannot be typed."""

    def read(datatype, field, values, shape):
        specs = {"x": TensorSpec("x", datatype, [-1] * len(shape))}
        entry = {"datatype": datatype, "shape": shape, "contents": {f"{field}_contents": values}}
        fields = {"raw_input_contents": [], "parameters": {"priority": {"uint64_param": 3}}}
        parsed = MESSAGES["Request"].FromString(message(entry=entry, **fields).SerializeToString())
        memory = Reservation(MemoryBudget(1))
        request = request_from_message(Signature("m", specs, {}, 0, False), parsed, memory)
        assert request.priority == 3
        return request.inputs["x"]

    for array in extremes.values():
        if (datatype := datatype_of(array.dtype)) in ("FP16", "BF16"):
            with pytest.raises(RequestError, match="go in raw_input_contents"):
                read(datatype, "fp32", [1], [1])
            continue
        is_narrow = array.dtype.kind in "iu" and array.itemsize < 8
        field = datatype.lower().rstrip("0123456789" if is_narrow else "")
        for part in (array, array[:0], array[0, 0]):
            found = read(datatype, field, part.reshape(-1).tolist(), part.shape)
            assert (found.dtype, found.shape) == (part.dtype, part.shape)
            assert found.tobytes() == part.tobytes()
    with pytest.raises(RequestError, match="holds 128 but INT8 takes integers from -128 to 127"):
        read("INT8", "int", [1, 128], [2])


def test_typed_contents_are_answered(server):
    typed = message(entry={"contents": {"fp32_contents": X[0]}}, raw_input_contents=[])
    assert send(server, typed).result().raw_output_contents == [
        (2 * X).tobytes(),
        (1 / X).tobytes(),
    ]


def test_chosen_outputs_the_id_and_values_that_are_not_finite(client):
    outputs = [triton.InferRequestedOutput("inverse")]
    options = dict(request_id="é", priority=1, timeout=10**7, headers=KEY)
    result = client.infer("pair", inputs(x=X - 1), "1", outputs, **options)
    reply = result.get_response()
    assert (reply.model_name, reply.model_version, reply.id) == ("pair", "1", "é")
    (output,) = reply.outputs
    assert output.parameters["non_finite_count"].int64_param == 1
    np.testing.assert_array_equal(result.as_numpy("inverse")[0, :2], [np.inf, 1])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"entry": {"name": "y"}}, "no input 'y'"),
        ({"entry": {"datatype": "INT32"}}, "takes FP32"),
        ({"entry": {"shape": [1, -4]}}, "none negative"),
        ({"entry": {"shape": [1, 4, 1]}}, "needs 2 sizes"),
        ({"entry": {"shape": [2, 4]}}, "needs 32"),
        ({"entry": {"shape": [2, 2]}}, "'x'"),
        ({"entry": {"contents": {"fp32_contents": [1]}}}, "one of the two forms"),
        ({"entry": {"contents": {"int_contents": [1]}}, "raw_input_contents": []}, "fp32_contents"),
        ({"entry": {"parameters": {"shared_memory_region": {"string_param": "a"}}}}, "shared_"),
        ({"raw_input_contents": []}, "has 0 values"),
        ({"raw_input_contents": [b"", b""]}, "1 inputs but 2"),
        ({"inputs": []}, "'x' is missing"),
        ({"outputs": [{"name": "inverse"}] * 2}, "listed twice"),
        (
            {
                "outputs": [
                    {"name": "inverse", "parameters": {"classification": {"int64_param": 2}}}
                ]
            },
            "classification",
        ),
        ({"parameters": {"sequence_id": {"int64_param": 7}}}, "sequence_id"),
        ({"parameters": {"timeout": {"int64_param": -1}}}, "microseconds"),
        ({"parameters": {str(n): {} for n in range(1025)}}, "1025 parameters"),
    ],
)
def test_a_bad_request_is_explained(server, changes, words):
    assert_refused(send(server, message(**changes)), StatusCode.INVALID_ARGUMENT, words)


def test_what_does_not_exist_is_named(server):
    assert_refused(send(server, message("駅" * 9000)), StatusCode.NOT_FOUND, "駅", "'pair'")
    assert_refused(send(server, message(model_version="2")), StatusCode.NOT_FOUND, "version '2'")
    call = server.stub.ModelStreamInfer(iter([message()]), metadata=METADATA)
    assert_refused(call, StatusCode.UNIMPLEMENTED, "ModelInfer")
    call = server.channel.unary_unary(INFER).future(b"\xff", metadata=METADATA)
    assert_refused(call, StatusCode.INVALID_ARGUMENT, "Protocol Buffers")


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_the_limit_on_a_body_holds(server, compression):
    rows = np.ones((BODY_BYTES // 16, 4), np.float32)
    call = send(server, message(x=rows), compression=compression)
    assert_refused(call, StatusCode.RESOURCE_EXHAUSTED, str(BODY_BYTES))
    reply = send(server, message(x=rows[8:]), compression=compression).result()
    assert reply.raw_output_contents[1] == rows[8:].tobytes()


def test_large_replies_give_their_memory_back(server):
    # Together these are past the budget, which is 256 MiB.
    request = message(x=np.ones((BODY_BYTES // 16 - 8, 4), np.float32))
    assert all(send(server, request).code() == StatusCode.OK for _ in range(140))


def test_a_full_queue_refuses_and_a_call_that_ends_leaves_it(server, controls):
    def waiting():
        return server.metric("waiting_requests", model="dense")

    with held(server, controls):
        call = send(server, message("dense", parameters={"timeout": {"int64_param": 50_000}}))
        assert_refused(call, StatusCode.DEADLINE_EXCEEDED, "0.05 s")
        late = send(server, message("dense", 3 * X), timeout=1)
        cancelled = send(server, message("dense", 5 * X))
        wait_until(lambda: waiting() == QUEUE)
        assert_refused(send(server, message("dense")), StatusCode.RESOURCE_EXHAUSTED, "try again")
        assert cancelled.cancel() and late.code() == StatusCode.DEADLINE_EXCEEDED
        wait_until(lambda: waiting() == 0)
    assert (controls / "runs").read_text().split() == ["1.0"]
    for status, count in {"504": 1, "429": 1, "499": 2}.items():
        assert server.metric("requests_total", model="dense", status=status) == count


def test_a_request_id_comes_back_and_the_log_holds_no_text(server):
    for model, status in (("pair", 200), ("private", 404)):
        given = ("x-request-id", f"id {status}")
        call = server.stub.ModelInfer.future(message(model), metadata=[*METADATA, given])
        assert given in call.initial_metadata()
        size = call.result().ByteSize() if status == 200 else 0
        expected = {"client": "127.0.0.1", "path": INFER, "status": status, "reply_bytes": size}
        assert log_entry(server, given[1]).items() >= expected.items()
    server.channel.unary_unary("/private/x").future(b"", metadata=[("x-request-id", "odd")]).code()
    assert log_entry(server, "odd")["path"] == "*"
    assert "private" not in server.log.read_text()


def test_a_load_reads_the_folder_again(client, controls):
    with pytest.raises(triton.InferenceServerException, match=r"\['config'\] but takes none"):
        client.load_model("dense", KEY, config="{}")
    graph = controls / "dense.engine" / "graph.onnx"
    moved = graph.rename(controls / "moved")
    with pytest.raises(triton.InferenceServerException, match="keeps its old engine"):
        client.load_model("dense", KEY)
    moved.rename(graph)
    client.load_model("dense", KEY)
    assert (client.infer("dense", inputs(x=X), headers=KEY).as_numpy("y") == 2 * X).all()
