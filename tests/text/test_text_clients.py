"""What the clients of TEI and Cohere send, and the flags that stand in for fields they lack."""

import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from support.models.sentence import LIMIT, TEXTS, save_bert
from support.servers.serving import assert_error, serving

from serrate.engine_builder import build_engine
from serrate.engine_builder.format.folder import read_config, write_config
from serrate.server.cli import setup_from_flags
from serrate.server.core.engines import Engines
from serrate.server.core.errors import ServeError

MODEL = "t5-v1.5"
CLOSE = dict(atol=1e-5, rtol=0)
LONG = "far too long " * 9 + "end"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An encoder with no prompts, whose embeddings are not normalised."""
    return save_bert(tmp_path_factory.mktemp("text") / "plain")


@pytest.fixture(scope="module")
def flagged(embedder_engine, reranker_engine, plain):
    logits = shutil.copytree(reranker_engine, plain.parent / "logits.engine")
    config = read_config(logits)
    config.text.sigmoid = False
    write_config(logits, config)
    engines = embedder_engine, logits, build_engine(plain, pooling="mean", no_check=True)
    flags = "--auto-truncate", "--default-prompt-name=query", "--sigmoid-scores"
    with serving(*engines, *flags) as running:
        yield running


@pytest.fixture(autouse=True)
def loopback_is_online(monkeypatch):
    # The offline switch would also block the tests' own server.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def hub_client(server, path=""):
    url = f"http://{server.address}{path}"
    return InferenceClient(url, provider="hf-inference", api_key="none")


def scores(server, path, **fields):
    reply = server.http.post(path, json={"query": "fox"} | fields)
    assert reply.status_code == 200, reply.text
    return [each["relevance_score"] for each in sorted(reply.json()["results"], key=by_index)]


def by_index(entry):
    return entry["index"]


def predicted(cross_encoder, texts):
    return pytest.approx(cross_encoder.predict([("fox", text) for text in texts]), abs=1e-5)


@pytest.mark.parametrize("path", ["", "/embed", f"/models/{MODEL}"])
def test_inference_client_embeds(server, sentence_transformer, path):
    client, expected = hub_client(server, path), sentence_transformer.encode(TEXTS)
    np.testing.assert_allclose(client.feature_extraction(TEXTS), expected, **CLOSE)
    np.testing.assert_allclose(client.feature_extraction(TEXTS[1]), expected[1:2], **CLOSE)


def test_a_large_embed_reply_is_whole(server, sentence_transformer):
    found = hub_client(server).feature_extraction(TEXTS * 200)
    expected = np.tile(sentence_transformer.encode(TEXTS), (200, 1))
    np.testing.assert_allclose(found, expected, **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_inference_clients_options(server, sentence_transformer, monkeypatch, side):
    texts, client = [*TEXTS, LONG, LONG * 99], hub_client(server)
    monkeypatch.setattr(sentence_transformer.tokenizer, "truncation_side", side)
    expected = sentence_transformer.encode(
        texts, prompt_name="query", truncate_dim=8, normalize_embeddings=True
    )
    options = dict(prompt_name="query", dimensions=8, normalize=True, encoding_format="float")
    found = client.feature_extraction(texts, truncate=True, truncation_direction=side, **options)
    np.testing.assert_allclose(found, expected, **CLOSE)
    with pytest.raises(BadRequestError, match=f"text 7 has .* at most {LIMIT}"):
        client.feature_extraction(texts[:-1], truncation_direction=side)


def test_only_teis_routes_normalise_a_model_that_does_not(flagged, plain):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(plain), device="cpu", local_files_only=True)
    raw, unit = model.encode(TEXTS), model.encode(TEXTS, normalize_embeddings=True)
    assert abs(raw - unit).max() > 0.1
    client = hub_client(flagged, "/models/plain")
    np.testing.assert_allclose(client.feature_extraction(TEXTS), unit, **CLOSE)
    np.testing.assert_allclose(client.feature_extraction(TEXTS, normalize=False), raw, **CLOSE)
    data = flagged.http.post("/embeddings", json={"model": "plain", "input": TEXTS}).json()["data"]
    np.testing.assert_allclose([each["embedding"] for each in data], raw, **CLOSE)
    cosines = model.similarity(raw[1], raw)[0]
    np.testing.assert_allclose(client.sentence_similarity(TEXTS[1], TEXTS), cosines, **CLOSE)


def test_similarity_takes_parameters(server, sentence_transformer):
    vectors = sentence_transformer.encode([LONG, *TEXTS], prompt_name="query")
    parameters = {"truncate": True, "prompt_name": "query", "truncation_direction": None}
    body = {"inputs": {"source_sentence": LONG, "sentences": TEXTS}, "parameters": parameters}
    found = server.http.post("/similarity", json=body).json()
    np.testing.assert_allclose(found, vectors[1:] @ vectors[0], **CLOSE)


def test_info_and_health(server):
    info = hub_client(server).get_endpoint_info()
    assert (info["model_id"], info["model_dtype"]) == (MODEL, "float32")
    assert (info["max_input_length"], info["max_batch_tokens"]) == (LIMIT, 100)
    ranker = hub_client(server, "/models/ranker")
    assert list(ranker.get_endpoint_info()["model_type"]) == ["reranker"]
    assert hub_client(server).health_check() and ranker.health_check()
    assert not hub_client(server, "/models/absent").health_check()


@pytest.mark.parametrize("special", [True, False])
def test_tokenize_and_decode_agree_with_transformers(server, cross_encoder, special):
    texts, tokenizer = [*TEXTS, "é," * 1024], cross_encoder.tokenizer
    body = {"inputs": texts, "add_special_tokens": special}
    found = server.http.post("/models/ranker/tokenize", json=body).json()
    expected = tokenizer(texts, add_special_tokens=special, return_offsets_mapping=True)
    for text, tokens, each in zip(texts, found, expected.encodings, strict=True):
        assert [token["id"] for token in tokens] == each.ids
        assert [token["special"] for token in tokens] == each.special_tokens_mask
        for token, spelling, (start, stop) in zip(tokens, each.tokens, each.offsets, strict=True):
            in_bytes = text[start:stop], len(text[:start].encode()), len(text[:stop].encode())
            right = (spelling, None, None) if token["special"] else in_bytes
            assert (token["text"], token["start"], token["stop"]) == right
    ids = expected["input_ids"][:-1]
    options = {"skip_special_tokens": special}
    decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False, **options)
    for given, right in ((ids, decoded), (ids[1], decoded[1:2]), ([], [""])):
        reply = server.http.post("/decode", json={"model": "ranker", "ids": given} | options)
        assert reply.json() == right


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/embed", {"inputs": "a", "normalize": False}, 400, "last step normalises"),
        ("/embed", {"inputs": [[5, 6]]}, 400, "--allow-token-arrays"),
        ("/embed", {"inputs": None}, 400, "has no 'inputs'"),
        ("/embed", {"inputs": "a", "truncation_direction": "up"}, 400, "'left' or 'right'"),
        ("/embed", {"inputs": "a", "truncate_prompt_tokens": 1}, 400, "at least 2"),
        ("/", {"inputs": {"source_sentence": "a"}}, 400, "has no 'inputs.sentences'"),
        ("/similarity", {"inputs": {"source": "a"}}, 400, "'source' is not a field"),
        ("/similarity", {"inputs": "a"}, 400, "should be an object"),
        ("/tokenize", {"inputs": "a"}, 400, f"choose from '{MODEL}', 'ranker'"),
        ("/models/ranker/tokenize", {"inputs": ["a", "b" * 9999]}, 400, "text 1 has 9999"),
        ("/models/ranker/tokenize", {"inputs": "a", "model": MODEL}, 400, "path names 'ranker'"),
        ("/models/ranker/decode", {"ids": [1, 2**40]}, 400, f"holds {2**40}"),
        ("/models/ranker/decode", {"ids": 0}, 400, "a list of ids"),
        ("/models/ranker/embed", {"inputs": "a"}, 404, "not an embedding model"),
    ],
)
def test_a_bad_request_gets_teis_error(server, path, body, status, words):
    reply = server.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error_type"]) == (status, "validation")
    assert words in reply.json()["error"]


def test_the_base_url_reranks(server, cross_encoder):
    body = {"query": "fox", "texts": TEXTS, "truncation_direction": "Right"}
    for path in ("/", "/models/ranker/rerank"):
        found = sorted(server.http.post(path, json=body).json(), key=by_index)
        assert [each["score"] for each in found] == predicted(cross_encoder, TEXTS)


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(["max_tokens_per_doc", "return_documents", "top_n", "truncate", "texts"]),
        {"max_tokens_per_doc": 4096, "max_chunks_per_doc": 10, "priority": 0},
        {"documents": [{"text": text, "title": "a"} for text in TEXTS]},
        {"documents": [{"text": "a", "body": text} for text in TEXTS], "rank_fields": ["body"]},
    ],
)
def test_coheres_fields_that_change_no_score(server, cross_encoder, fields):
    found = scores(server, "/v1/rerank", **{"documents": TEXTS} | fields)
    assert found == predicted(cross_encoder, TEXTS)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_coheres_routes_cut_long_documents(server, cross_encoder, path):
    assert scores(server, path, documents=["a", LONG]) == predicted(cross_encoder, ["a", LONG])
    for fields, words in (
        ({"truncate": False}, "text 0 has"),
        ({"max_chunks_per_doc": 2}, "never split"),
        ({"documents": [{"a": "b"}]}, "a text under 'text'"),
        ({"documents": [{"a": "b"}], "rank_fields": ["a", "b"]}, "name one field"),
    ):
        reply = server.http.post(path, json={"query": "a", "documents": [LONG]} | fields)
        assert_error(reply, 400, words)


def test_limits_on_tokens_are_honoured(server, cross_encoder):
    # Each letter is a token. The query has 3, and a pair 3 special ones.
    texts = ["a b c d e f g " * 999, "h"]
    for fields, kept in (
        ({"max_tokens_per_doc": 4}, "a b c d"),
        ({"truncate_prompt_tokens": 11}, "a b c d e"),
        ({"truncate_prompt_tokens": 11, "truncation_direction": "Left"}, "c d e f g"),
        ({"truncate_prompt_tokens": -1}, texts[0]),
    ):
        found = scores(server, "/rerank", documents=texts, **fields)
        assert found == predicted(cross_encoder, [kept, "h"])


def test_the_flags_are_defaults_that_a_request_overrides(flagged, sentence_transformer):
    client = hub_client(flagged, f"/models/{MODEL}")
    for asked, used in ((None, "query"), ("document", "document")):
        expected = sentence_transformer.encode(["a", LONG], prompt_name=used)
        found = client.feature_extraction(["a", LONG], prompt_name=asked)
        np.testing.assert_allclose(found, expected, **CLOSE)
    with pytest.raises(BadRequestError, match="text 0 has"):
        client.feature_extraction(LONG, truncate=False)
    assert "'logits' has no prompt 'query'" in flagged.log.read_text()


def test_sigmoid_scores(flagged, cross_encoder):
    assert scores(flagged, "/rerank", documents=TEXTS) == predicted(cross_encoder, TEXTS)
    pairs = [("fox", text) for text in TEXTS]
    logits = cross_encoder.predict(pairs, activation_fn=torch.nn.Identity())
    found = scores(flagged, "/rerank", documents=TEXTS, raw_scores=True)
    assert found == pytest.approx(logits, abs=1e-5)
    assert "--sigmoid-scores" not in flagged.log.read_text()


def test_the_start_suggests_the_sigmoid_and_refuses_an_unknown_prompt(
    flagged, plain, caplog, monkeypatch
):
    monkeypatch.setattr("gc.freeze", lambda: None)
    flags = [str(plain.parent / "logits.engine"), "--default-prompt-name=qery"]
    repository = Engines(*setup_from_flags(flags))
    with pytest.raises(ServeError, match="'qery' but no model has that prompt"):
        repository.load_all()
    repository.close()
    assert "'logits' scores with logits" in caplog.text and "--sigmoid-scores" in caplog.text
