"""Requests that share a run, or need several, get the answers that they would get alone."""

import numpy as np
import pytest
from support.graphs.small import hugging_face, padded_batch, unmasked_error
from support.models.jagged import assert_two_sides, two_sides_inputs
from support.models.text import tiny_model
from support.servers.serving import (
    JSON_LENGTH,
    assert_error,
    binary_outputs,
    binary_request,
    engine_from_text,
    reply_on,
    serving,
)


def in_runs(server, model, requests):
    """The outputs of requests that arrive together, and how many runs they took."""
    before = server.runs(model)
    outputs = list(map(binary_outputs, server.at_once(model, requests)))
    return outputs, server.runs(model) - before


def dense(*shapes):
    random = np.random.default_rng(0)
    return [{"x": random.standard_normal(shape, np.float32)} for shape in shapes]


def column(*values):
    return [{"x": np.array([value], np.float32).reshape(1, -1)} for value in values]


@pytest.mark.parametrize(
    ("shapes", "runs"),
    [
        ([(1, 3), (2, 3), (5, 3)], 1),
        ([(3, 3)] * 5, 3),
        ([(1, 3), (2, 4), (1, 3), (2, 4)], 2),
        ([(27, 2)], 4),
    ],
    ids=["up to the limit", "past it", "two widths", "one past it"],
)
def test_dense(server, shapes, runs):
    requests = dense(*shapes)
    answers, taken = in_runs(server, "dense", requests)
    assert taken == runs
    for request, answer in zip(requests, answers, strict=True):
        np.testing.assert_array_equal(answer["y"], 2 * request["x"], strict=True)


@pytest.mark.parametrize(
    ("lengths", "runs"),
    [
        ([[1], [17, 3, 9], [140], [66, 30], [5]], 1),
        ([[400], [150], [100]], 2),
        ([[400, 2, 3, 1]], 1),
        ([[7, 3, 5] * 7], 3),
        ([[250, 250, 250]], 2),
    ],
    ids=["lengths", "token limit", "padding is free", "many texts", "many tokens"],
)
def test_padded(server, lengths, runs):
    requests = [padded_batch(each, seed=seed) for seed, each in enumerate(lengths)]
    if lengths == [[400, 2, 3, 1]]:
        # The server counts up to a row's last token, so keep this padding on the right.
        requests[0]["attention_mask"] = (np.arange(400) < np.c_[lengths[0]]).astype(np.int64)
    answers, taken = in_runs(server, "text", requests)
    assert taken == runs
    model = tiny_model("mpnet")
    for request, answer in zip(requests, answers, strict=True):
        found, alone = answer["last_hidden_state"], server.run("text", request)["last_hidden_state"]
        expected = hugging_face(model, request)
        own = unmasked_error(expected, hugging_face(tiny_model("mpnet").double(), request), request)
        assert found.shape == expected.shape
        assert unmasked_error(found, expected, request) < 4 * own + 1e-6
        assert np.linalg.norm(found - alone) <= (4 * own + 1e-6) * np.linalg.norm(alone)


@pytest.mark.parametrize(
    ("lengths", "runs"),
    [
        ([([2, 0, 5], [1, 4, 0]), ([0], [0]), ([7, 1], [0, 9])], 1),
        ([([25], [1]), ([1], [30]), ([15], [1])], 2),
        ([([1, 2, 0, 3] * 4, [2, 0, 1, 1] * 4)], 3),
        ([([30, 30, 0, 5], [0, 1, 39, 2])], 3),
    ],
    ids=["empty sequences", "row limit", "many sequences", "many rows"],
)
def test_jagged(server, lengths, runs):
    requests = [two_sides_inputs(*sides, seed=seed) for seed, sides in enumerate(lengths)]
    answers, taken = in_runs(server, "jagged", requests)
    assert taken == runs
    for request, answer in zip(requests, answers, strict=True):
        assert_two_sides(answer, request)
        for name, alone in server.run("jagged", request).items():
            np.testing.assert_array_equal(answer[name], alone, name, strict=True)


def test_a_model_whose_rows_mix_is_neither_merged_nor_cut(server):
    answers, taken = in_runs(server, "mixing", dense((1, 2), (1, 2), (1, 2)))
    assert taken == 3 and all((answer["y"] == 1).all() for answer in answers)
    assert "dynamic_batching" not in server.http.get("/v2/models/mixing/config").json()
    body, headers = binary_request(*dense((65, 2)))
    assert_error(server.infer("mixing", content=body, headers=headers), 400, "'x'", "65", "64")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"offsets": [0, 6, 5]}, ["'offsets'"]),
        ({"offsets": [1, 2, 5]}, ["'offsets'"]),
        ({"offsets": [0, 2, 4]}, ["'offsets'", "4", "5"]),
        ({"lengths": [5, -1]}, ["'lengths'"]),
        ({"lengths": [1, 2]}, ["'lengths'", "3", "4"]),
        ({"ids": [0, 1, 2, 3, 20]}, ["'ids'", "20", "19"]),
        ({"ids": [0, -1, 2, 3, 4]}, ["'ids'", "-1"]),
        ({"ids": [0] * 41, "offsets": [0, 0, 41]}, ["'ids'", "sequence 1", "41", "40"]),
    ],
)
def test_a_bad_request_never_runs_and_its_batch_mates_succeed(server, changes, words):
    good, before = two_sides_inputs([2, 3], [4, 0]), server.runs("jagged")
    bad = good | {name: np.array(values) for name, values in changes.items()}
    first, refusal, last = server.at_once("jagged", [good, bad, good])
    assert_error(refusal, 400, *words)
    assert server.runs("jagged") == before + 1
    for reply in (first, last):
        assert_two_sides(binary_outputs(reply), good)


def test_two_faults_that_would_cancel_when_merged_are_both_refused(server):
    good = two_sides_inputs([2], [4])
    for reply in server.at_once("jagged", [good | {"lengths": np.array([n])} for n in (3, 5)]):
        assert_error(reply, 400, "'lengths'")


def test_inputs_that_disagree_on_the_number_of_sequences_are_refused(server):
    requests = [two_sides_inputs([2, 1], [4]), two_sides_inputs([2], [1, 4])]
    for reply in server.at_once("jagged", requests):
        assert_error(reply, 400)


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1000.0], ids=["nan", "infinity", "overflow"])
def test_what_is_not_finite_stays_in_its_own_request(server, poison):
    requests = column([0, 1], [poison, 0], [2, 3])
    first, _, last = in_runs(server, "leaky", requests)[0]
    for request, answer in ((requests[0], first), (requests[2], last)):
        np.testing.assert_allclose(answer["y"], np.exp(request["x"]), rtol=1e-6)


def test_a_reply_that_is_not_finite_is_flagged_counted_and_logged(server):
    before = server.metric("non_finite_replies_total", model="dense")
    clean, flagged = server.at_once("dense", column([1, 2], [3e38, np.nan]))
    assert b"non_finite_count" not in clean.content
    assert b'"non_finite_count":2' in flagged.content[: int(flagged.headers[JSON_LENGTH])]
    np.testing.assert_array_equal(binary_outputs(flagged)["y"], [[np.inf, np.nan]])
    assert server.metric("non_finite_replies_total", model="dense") == before + 1
    assert "model 'dense' gave values that are not finite" in server.log.read_text()


def test_running_out_of_memory_fails_only_the_request_that_needs_it(
    hungry_engine, dense_engine, tmp_path
):
    """A model whose values size a tensor never merges, so the one that merges is made hungry."""
    (tmp_path / "allocate").touch()
    # Not on the shared server, where a fuzzer's values would choose how much to allocate.
    with serving(hungry_engine, dense_engine, controls=tmp_path) as server:
        assert in_runs(server, "dense", column(1, 2, 3))[1] == 1
        values = (1, 2, 1e15, 4, 5)
        for name, factor in (("hungry", 1), ("dense", 2)):
            for value, reply in zip(values, server.at_once(name, column(*values)), strict=True):
                if value == 1e15:
                    assert_error(reply, 500, "allocate memory")
                else:
                    assert binary_outputs(reply)["y"] == factor * value
            assert f"/{name}/infer' failed" in server.log.read_text()
        assert server.http.get("/v2/health/ready").status_code == 200


@pytest.mark.gpu
def test_running_out_of_gpu_memory_fails_only_the_request_that_needs_it(tmp_path):
    text = """g (float[batch, n] x) => (float[batch, n] y) <int64[1] a = {1}, int64[1] b = {2}> {
        row = Unsqueeze(x, a)  column = Unsqueeze(x, b)  all = MatMul(column, row)
        y = ReduceMax<keepdims = 0>(all, b) }"""
    # The samples keep the build from running the largest size, which takes 4 TiB.
    small, huge = ({"x": np.full(shape, 2, np.float32)} for shape in ((2, 8), (1, 2**20)))
    limits = {"max_shapes": f"x:4x{2**20}", "max_num_tokens": 2**22, "samples": small}
    with serving(engine_from_text(tmp_path, "outer", text, backend="torch", **limits)) as server:
        # The later rounds reach the small shape's CUDA graph.
        for _ in range(3):
            sent = [server.send("outer", inputs) for inputs in (small, huge, small)]
            first, refusal, last = map(reply_on, sent)
            assert_error(refusal, 500, "out of memory")
            assert all((binary_outputs(reply)["y"] == 4).all() for reply in (first, last))
        assert server.http.get("/v2/health/ready").status_code == 200


def test_the_metrics_count_requests_runs_sequences_and_tokens(server):
    names = ("queue_seconds_count", "compute_seconds_count", "batch_size_sum", "batch_tokens_sum")

    def read():
        statuses = [server.metric("requests_total", model="text", status=s) for s in ("200", "400")]
        return np.array([*statuses, *(server.metric(name, model="text") for name in names)])

    before, good = read(), padded_batch([9])
    server.at_once("text", [good, padded_batch([4, 4]), good | {"input_ids": -good["input_ids"]}])
    assert (read() - before).tolist() == [2, 1, 2, 1, 3, 17]
