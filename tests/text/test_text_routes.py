"""A real server and the real `openai` client, against sentence-transformers."""

import gzip
import json
import re
import shutil

import numpy as np
import openai
import pytest
import torch
from support.models.sentence import LIMIT, TEXTS
from support.servers.serving import assert_error, serving

from serrate.engine_builder.format.folder import read_config, write_config

MODEL = "t5-v1.5"
# Unit vectors in fp32. Far stricter than a cosine of 0.9999, which allows 1.4e-2.
CLOSE = dict(atol=1e-5, rtol=0)


@pytest.fixture
def client(server):
    with server.openai_client() as made:
        yield made


def embed(client, texts, model=MODEL, **options):
    reply = client.embeddings.create(model=model, input=texts, **options)
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


# With no format, the client asks for base64 and decodes it.
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_those_of_sentence_transformers(client, sentence_transformer, options):
    expected = sentence_transformer.encode(TEXTS * 3)
    np.testing.assert_allclose(embed(client, TEXTS * 3, **options), expected, **CLOSE)
    np.testing.assert_allclose(embed(client, "", **options), expected[:1], **CLOSE)


def test_prompts_dimensions_and_cutting(client, sentence_transformer):
    texts = [*TEXTS, "far too long " * 9, "past the characters " * 999]
    fields = {"prompt_name": "query", "truncate": True}
    expected = sentence_transformer.encode(
        texts, prompt_name="query", truncate_dim=8, normalize_embeddings=True
    )
    found = embed(client, texts, dimensions=8, extra_body=fields)
    np.testing.assert_allclose(found, expected, **CLOSE)


def test_models_and_usage(client, sentence_transformer):
    assert [model.id for model in client.models.list()] == [MODEL, "ranker"]
    assert client.models.retrieve(f"owner/{MODEL}").id == MODEL
    reply = client.embeddings.create(model=f"owner/{MODEL}", input=TEXTS)
    tokens = sentence_transformer.preprocess(TEXTS, prompt="doc: ")["attention_mask"].sum()
    assert (reply.model, reply.usage.prompt_tokens) == (MODEL, tokens)


def test_requests_share_runs_and_keep_their_answers(server, sentence_transformer, monkeypatch):
    def send(model, text, connection):
        body = json.dumps({"input": text}).encode()
        head = b"POST /v1/embeddings HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)

    monkeypatch.setattr(server, "send", send)
    texts, before = TEXTS * 8, server.runs(MODEL)
    replies = server.at_once(MODEL, texts)
    found = [reply.json()["data"][0]["embedding"] for reply in replies]
    np.testing.assert_allclose(found, sentence_transformer.encode(texts), **CLOSE)
    assert server.runs(MODEL) - before < len(texts) / 2


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"input": ["a"] * 20 + ["b" * 40]}, 400, f"text 20 has 47 tokens.*at most {LIMIT}"),
        ({"input": "b" * 10**6}, 400, "has 1000005 characters"),
        ({"input": []}, 400, "0 entries"),
        ({"input": ["a"] * 2049}, 400, "1 to 2048"),
        ({"input": ["a", None]}, 400, "a text or a list of texts"),
        ({"input": [5, 6]}, 400, "--allow-token-arrays"),
        ({"input": [[5, 6]]}, 400, "--allow-token-arrays"),
        ({"dimensions": 25}, 400, "have 24"),
        ({"dimensions": 0}, 400, "greater than or equal to 1"),
        ({"encoding_format": "int8"}, 400, "'float' or 'base64'"),
        ({"extra_body": {"prompt_name": "q"}}, 400, "'query', 'document'"),
        ({"extra_body": {"trunc": True}}, 400, "'trunc' is not a field"),
        ({"model": "ranker"}, 404, f"choose from '{MODEL}'"),
    ],
)
def test_a_bad_request_gets_openais_error(client, fields, status, words):
    with pytest.raises(openai.APIStatusError) as caught:
        client.embeddings.create(**{"model": MODEL, "input": "a"} | fields)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert re.search(words, caught.value.body["message"]), caught.value.body


def test_token_arrays_if_allowed_and_an_embedding_that_is_not_finite(
    embedder_engine, sentence_transformer, tmp_path
):
    broken = shutil.copytree(embedder_engine, tmp_path / "broken.engine")
    weights = broken / "weights.bin"
    weights.write_bytes(b"\xff" * weights.stat().st_size)
    write_config(broken, read_config(broken))
    ids = sentence_transformer.tokenizer(TEXTS)["input_ids"]
    with serving(embedder_engine, broken, "--allow-token-arrays") as server:
        client = server.openai_client()
        expected = sentence_transformer.encode(TEXTS, prompt="")
        np.testing.assert_allclose(embed(client, ids), expected, **CLOSE)
        for bad, words in (([999], "holds 999"), ([[1.5]], "holds 1.5"), ([3] * 33, "has 33 ids")):
            with pytest.raises(openai.BadRequestError, match=words):
                embed(client, bad)
        with pytest.raises(openai.InternalServerError, match="text 0 has NaN or infinity"):
            embed(client, "a", model="broken")
        assert_error(server.http.post("/rerank", json={"query": "a", "texts": ["b"]}), 404)


def test_rerank_gives_the_cross_encoders_scores_in_both_forms(server, cross_encoder):
    query, texts = "where is 駅", [*TEXTS, "far too long " * 9]
    request = {"query": query, "truncate": True}
    expected = cross_encoder.rank(query, texts, top_k=3)
    fields = {"documents": texts, "top_n": 3, "return_documents": True}
    assert server.http.post("/rerank", json=request | fields).json()["results"] == [
        {
            "index": each["corpus_id"],
            "relevance_score": pytest.approx(each["score"], abs=1e-5),
            "document": {"text": texts[each["corpus_id"]]},
        }
        for each in expected
    ]
    expected = cross_encoder.rank(query, texts, activation_fn=torch.nn.Identity())
    body = gzip.compress(json.dumps(request | {"texts": texts, "raw_scores": True}).encode())
    reply = server.http.post("/rerank", content=body, headers={"Content-Encoding": "gzip"})
    assert reply.json() == [
        {"index": each["corpus_id"], "score": pytest.approx(each["score"], abs=1e-5)}
        for each in expected
    ]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_rerank_answers_at_the_paths_of_coheres_clients(server, cross_encoder, path):
    results = server.http.post(path, json={"query": "fox", "documents": TEXTS}).json()["results"]
    expected = [each["score"] for each in cross_encoder.rank("fox", TEXTS)]
    assert [each["relevance_score"] for each in results] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"query": "a " * 20, "texts": ["b", "b " * 20]}, "text 1 has 43 tokens with the query"),
        ({"query": "a"}, "either 'documents' or 'texts'"),
        ({"texts": ["a"]}, "has no 'query'"),
        ({"query": "a", "texts": ["a", 1]}, "'texts.1' is 1"),
        ({"query": "\ud800", "texts": ["a"]}, "not valid JSON"),
        ([], "must be a JSON object"),
    ],
)
def test_a_bad_rerank_is_refused(server, body, words):
    assert_error(server.http.post("/rerank", content=json.dumps(body)), 400, words)


def test_text_requests_as_people_type_them(server):
    embedding = {"model": MODEL, "input": TEXTS, "dimensions": 8, "encoding_format": "base64"}
    ranking = {"query": "a", "documents": ["b", "c", "d"], "top_n": 2}
    for route, clean, typed in (
        ("/v1/embeddings", embedding, {"dimensions": 8.0, "encoding_format": "Base64"}),
        ("/rerank", ranking, {"top_n": 2.0}),
    ):
        reply = server.http.post(route, content=json.dumps(clean | typed).encode("utf-8-sig"))
        assert (reply.status_code, reply.json()) == (
            200,
            server.http.post(route, json=clean).json(),
        )


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_a_reply_that_is_written_in_pieces(client, sentence_transformer, options):
    count = 2048 // len(TEXTS)
    expected = np.tile(sentence_transformer.encode(TEXTS), (count, 1))
    np.testing.assert_allclose(embed(client, TEXTS * count, **options), expected, **CLOSE)


def test_long_documents_come_back_whole_and_swelling_json_is_refused(server):
    texts = [f'{index} [", é\\' * 30_000 for index in range(5)]
    fields = {"query": "a", "texts": texts, "truncate": True, "return_text": True}
    results = server.http.post("/rerank", json=fields).json()
    assert {entry["index"]: entry["text"] for entry in results} == dict(enumerate(texts))
    assert_error(server.http.post("/rerank", json=fields | {"texts": [[]] * 10**5}), 413, "65536")
