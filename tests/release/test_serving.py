"""Engine folders that releases wrote still merge requests and take text."""

import json

import pytest
from release.fixtures import (
    DEVICES,
    FLOORS,
    FORMATS,
    assert_answers,
    cases_of,
    each_release,
    relative_error,
)
from support.servers.serving import binary_outputs, serving

MERGED = ("bf16", "jagged", "sparse")
# docs/text.md allows three times the check's allowance.
TEXT_ERROR = 3 * FLOORS["fp32"]


def name_of(path):
    return f"{path.parent.name}-{path.name}"


@pytest.fixture(scope="module", params=DEVICES)
def server(request, tmp_path_factory):
    links = tmp_path_factory.mktemp("released")
    for name in (*MERGED, "control_flow", "embedder", "reranker"):
        for path in FORMATS.glob(f"*/{name}"):
            (links / name_of(path)).symlink_to(path)
    # With no flag, each engine that can use the GPU does.
    flags = ["--device", "cpu"] if request.param == "cpu" else []
    with serving(*links.iterdir(), *flags) as running:
        yield running


@each_release("path", *MERGED, "control_flow")
def test_requests_share_runs_if_they_did_and_keep_their_answers(path, server):
    name, cases = name_of(path), cases_of(path) * 3
    precision = json.loads((path / "config.json").read_bytes())["precision"]
    replies = server.at_once(name, [case.inputs for case in cases])
    for reply, case in zip(replies, cases, strict=True):
        assert_answers(binary_outputs(reply).values(), case, precision)
    merges = "dynamic_batching" in server.http.get(f"/v2/models/{name}/config").json()
    assert merges == (server.runs(name) < len(cases)) == (path.name in MERGED)


def exchanges(server, route, path):
    for stored in json.loads(path.with_suffix(".json").read_bytes()):
        reply = server.http.post(route, json=stored["request"] | {"model": name_of(path)})
        assert reply.status_code == 200, reply.text
        yield reply.json(), stored["expected"]


@each_release("path", "embedder")
def test_embeddings_are_those_of_sentence_transformers(path, server):
    for reply, expected in exchanges(server, "/v1/embeddings", path):
        for entry, vector in zip(reply["data"], expected, strict=True):
            assert relative_error(entry["embedding"], vector) <= TEXT_ERROR


@each_release("path", "reranker")
def test_scores_are_those_of_the_cross_encoder(path, server):
    for reply, expected in exchanges(server, "/rerank", path):
        scores = {entry["index"]: entry["relevance_score"] for entry in reply["results"]}
        assert relative_error([scores[i] for i in range(len(expected))], expected) <= TEXT_ERROR
