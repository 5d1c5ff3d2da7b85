"""NVIDIA's own client, with its defaults unless a test is about an option."""

import numpy as np
import pytest
import torch
from support.models.jagged import assert_two_sides, two_sides_inputs
from support.models.text import Encoder, example_inputs, tiny_model

triton = pytest.importorskip("tritonclient.http", reason="tritonclient[http] is not installed")
utils = pytest.importorskip("tritonclient.utils", reason="tritonclient[http] is not installed")

X = np.arange(1, 9, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connection:
        yield connection


def inputs_from(arrays, binary=lambda name: True):
    return [
        triton.InferInput(name, a.shape, utils.np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary_data=binary(name)
        )
        for name, a in arrays.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("text") and client.is_model_ready("text", "1")
    assert not client.is_model_ready("text", "2") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    ids = {"datatype": "INT64", "shape": [-1, -1]}
    assert client.get_model_metadata("text") == {
        "name": "text",
        "versions": ["1"],
        "platform": "serrate",
        "inputs": [{"name": "input_ids", **ids}, {"name": "attention_mask", **ids}],
        "outputs": [{"name": "last_hidden_state", "datatype": "FP32", "shape": [-1, -1, 32]}],
    }


def test_config_leaves_out_the_batch_dimension_only_where_there_is_one(client):
    text, types = client.get_model_config("text"), client.get_model_config("types", "1")
    assert text["max_batch_size"] == 8
    assert text["input"][0] == {"name": "input_ids", "data_type": "TYPE_INT64", "dims": [-1]}
    assert text["output"][0]["dims"] == [-1, 32]
    assert types["max_batch_size"] == 0
    assert types["input"][0] == {"name": "in_bool", "data_type": "TYPE_BOOL", "dims": [-1, 2]}


def test_a_text_encoder_matches_hugging_face(client):
    inputs = example_inputs(3, 17)
    with torch.no_grad():
        expected = Encoder(tiny_model("mpnet"))(**inputs).numpy()
    result = client.infer("text", inputs_from({k: v.numpy() for k, v in inputs.items()}))
    answer, real = result.as_numpy("last_hidden_state"), inputs["attention_mask"].bool().numpy()
    assert np.linalg.norm((answer - expected)[real]) < 1e-4 * np.linalg.norm(expected[real])


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
def test_every_type_comes_back_bit_for_bit(client, extremes, binary):
    # The client takes BF16 only as binary, so the JSON case also mixes the two forms.
    def as_binary(name):
        return binary or "bfloat16" in name

    names = [name.replace("in_", "out_") for name in extremes]
    outputs = [triton.InferRequestedOutput(name, as_binary(name)) for name in names]
    result = client.infer("types", inputs_from(extremes, as_binary), outputs=outputs)
    for name, sent in zip(names, extremes.values(), strict=True):
        got = result.as_numpy(name)
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, (2, 3), sent.T.tobytes())
        assert ("data" in result.get_output(name)) != as_binary(name)


def test_chosen_outputs_id_version_and_hints(client):
    result = client.infer(
        "pair",
        inputs_from({"x": X}),
        model_version="1",
        outputs=[triton.InferRequestedOutput("inverse")],
        request_id='a "quoted"\r\nid é',
        priority=1,
        parameters={"mine": "ignored"},
    )
    reply = result.get_response()
    assert reply["id"] == 'a "quoted"\r\nid é'
    assert (reply["model_name"], reply["model_version"]) == ("pair", "1")
    assert result.as_numpy("double_x") is None
    np.testing.assert_allclose(result.as_numpy("inverse"), 1 / X, rtol=2e-7)


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
@pytest.mark.parametrize("rows", [2, 50_000])
def test_compression_both_ways(client, encoding, rows):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype(np.float32)
    result = client.infer(
        "pair",
        inputs_from({"x": x}),
        request_compression_algorithm=encoding,
        response_compression_algorithm=encoding,
    )
    np.testing.assert_array_equal(result.as_numpy("double_x"), x + x)


def test_non_finite_values_survive_json(client):
    x = np.array([[0.0, -0.0, np.nan, 4]], np.float32)
    outputs = [triton.InferRequestedOutput("inverse", binary_data=False)]
    result = client.infer("pair", inputs_from({"x": x}), outputs=outputs)
    np.testing.assert_array_equal(result.as_numpy("inverse"), [[np.inf, -np.inf, np.nan, 0.25]])


def test_concurrent_requests_get_their_own_answers(server):
    with triton.InferenceServerClient(server.address, concurrency=16) as client:
        xs = [np.full((i % 7 + 1, 4), i + 1, np.float32) for i in range(48)]
        calls = [client.async_infer("dense", inputs_from({"x": x})) for x in xs]
        for x, call in zip(xs, calls, strict=True):
            np.testing.assert_array_equal(call.get_result().as_numpy("y"), x + x)


def test_errors_reach_the_caller(client):
    with pytest.raises(utils.InferenceServerException, match=r"400.*'x'.*FP64.*FP32"):
        client.infer("pair", inputs_from({"x": X.astype(np.float64)}))
    with pytest.raises(utils.InferenceServerException, match=r"400.*'inverse'.*classification"):
        top = [triton.InferRequestedOutput("inverse", class_count=2)]
        client.infer("pair", inputs_from({"x": X}), outputs=top)
    with pytest.raises(utils.InferenceServerException, match=r"404.*'absent'.*'pair'"):
        client.infer("absent", inputs_from({"x": X}))


def test_statistics_have_every_field_that_perf_analyzer_reads(client):
    def read():
        (found,) = client.get_inference_statistics("dense", "1")["model_stats"]
        return found

    before = read()
    client.infer("dense", inputs_from({"x": X}))
    after = read()
    assert after in client.get_inference_statistics()["model_stats"]
    assert (after["name"], after["version"]) == ("dense", "1")
    assert [after[key] - before[key] for key in ("inference_count", "execution_count")] == [2, 1]
    old, new = before["inference_stats"], after["inference_stats"]
    for kind in ("success", "queue", "compute_input", "compute_infer", "compute_output"):
        assert new[kind]["count"] == old[kind]["count"] + 1 and new[kind]["ns"] > old[kind]["ns"]
    assert new["cache_hit"] == new["cache_miss"] == {"count": 0, "ns": 0}


def test_the_repository(client):
    index = client.get_model_repository_index()
    assert {"name": "text", "version": "1", "state": "READY"} in index
    client.load_model("dense")
    answer = client.infer("dense", inputs_from({"x": X})).as_numpy("y")
    np.testing.assert_array_equal(answer, 2 * X)
    with pytest.raises(utils.InferenceServerException, match=r"404.*'absent'"):
        client.load_model("absent")
    with pytest.raises(utils.InferenceServerException, match=r"400.*config"):
        client.load_model("dense", config="{}")


def test_a_jagged_model(client):
    config, inputs = client.get_model_config("jagged"), two_sides_inputs([3, 0, 2], [0, 0, 0])
    assert config["max_batch_size"] == 0 and "dynamic_batching" in config
    result = client.infer("jagged", inputs_from(inputs))
    assert_two_sides({o["name"]: result.as_numpy(o["name"]) for o in config["output"]}, inputs)
