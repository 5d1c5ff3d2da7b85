"""Each task beside embedding, built and served, against the library that defines it."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import InferenceClient
from support.models import text_tasks as tiny
from support.models.sentence import LIMIT, TEXTS, bert_tokenizer
from support.models.text import tiny_model, tiny_onnx
from support.servers.serving import serving

from serrate.engine_builder import BuildError, build_engine
from serrate.engine_builder.cli import main
from serrate.engine_builder.format.folder import read_config
from serrate.engine_builder.options import BuildOptions
from serrate.engine_builder.sources.text import heads
from serrate.engine_builder.sources.text.classifier import label_fields
from serrate.engine_builder.sources.text.read import load_text_model
from serrate.engine_builder.sources.text.vetting import vet

CLOSE = dict(atol=2e-5, rtol=0)
# Combining marks, a joined emoji, and characters that the vocabulary lacks.
SPANS = [*TEXTS, "cafe\u0301 e\u0301te\u0301 ok", "a 👩\u200d👩\u200d👧 b🙂c", "\u00a0x\u200by  z"]
LONG = "far too long, " * 7 + "the end"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    tiny.save_headed_bert(folder / "mood", "SequenceClassification", ["sad", "calm", "glad"])
    tiny.save_headed_bert(folder / "names", "TokenClassification", tiny.TAGS)
    tiny.save_splade(folder / "splade")
    tiny.save_causal_reranker(folder / "qwen")
    tiny.save_mono_t5(folder / "mono")
    bert_tokenizer().save_pretrained(folder / "vocabulary")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    small = dict(max_batch_size=4, backend="onnxruntime")
    with pytest.MonkeyPatch.context() as patch:
        # The tiny vocabulary then takes several steps, the last a short one.
        patch.setattr(heads, "_VOCABULARY_STEP", 40)
        for name in ("mood", "names", "splade", "qwen"):
            build_engine(folder / name, **small)
    template = tiny.T5_TEMPLATE.replace(" d:", r"\nd:")
    flags = ["--template", template, "--score-tokens", "the, quick", "--backend=onnxruntime"]
    assert main([str(folder / "mono"), *flags, "--quiet"]) == 0
    for name, pooling in (("tokens", "none"), ("pooled", "mean")):
        options = dict(tokenizer=folder / "vocabulary", pooling=pooling, **small)
        build_engine(tiny_onnx("bert"), folder / f"{name}.engine", **options)
    with serving(*sorted(folder.glob("*.engine"))) as running:
        yield running


@pytest.fixture
def client_of(server, monkeypatch):
    # The offline switch would also block the tests' own server.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    url = f"http://{server.address}/models/"
    return lambda name: InferenceClient(url + name, provider="hf-inference", api_key="none")


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def assert_same(found, expected):
    """Lists of entities or labels."""
    found = [{key: value for key, value in dict(e).items() if value is not None} for e in found]
    assert found == [each | {"score": pytest.approx(each["score"], abs=2e-5)} for each in expected]


def ranked(server, model, texts, **fields):
    found = post(server, f"/models/{model}/rerank", query="the fox?", texts=texts, **fields)
    return [each["score"] for each in sorted(found, key=lambda each: each["index"])]


def test_every_engine_is_fused_packed_and_merges_requests(server, folder):
    for engine in folder.glob("*.engine"):
        config = read_config(engine)
        assert config.plugins and config.limits.counts_packed_tokens, config.notes
        assert config.check.batchable_across_lengths, config.notes


def test_labels_are_those_of_the_pipeline(server, client_of, folder):
    pipeline = hf.pipeline("text-classification", str(folder / "mood"), device="cpu", top_k=None)
    for options in ({}, {"top_k": 2, "function_to_apply": "sigmoid"}):
        expected = pipeline(TEXTS, **{"top_k": None} | options)
        for text, labels in zip(TEXTS, expected, strict=True):
            assert_same(client_of("mood").text_classification(text, **options), labels)
    pair = {"text": "the fox", "text_pair": LONG}
    one, two = pipeline(["a", pair], truncation=True)
    path, cut = "/models/mood/predict", {"truncate": True}
    assert_same(post(server, path, inputs="a"), one)
    assert_same(post(server, path, inputs=[*pair.values()], **cut), two)
    for form in (
        {"inputs": [["a"], [*pair.values()]]},
        {"inputs": ["a", pair], "parameters": {}},
    ):
        for found, expected in zip(post(server, path, **form, **cut), (one, two), strict=True):
            assert_same(found, expected)
    (logits,) = pipeline(["a"], function_to_apply="none")
    assert_same(post(server, path, inputs="a", raw_scores=True), logits)


@pytest.mark.parametrize(
    ("config", "count", "activation"),
    [
        ({"problem_type": "multi_label_classification"}, 3, (True, False)),
        ({"problem_type": "regression"}, 1, (False, False)),
        ({}, 1, (True, False)),
    ],
)
def test_the_activation_follows_the_problem(tmp_path, config, count, activation):
    saved = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(saved | config))
    fields = label_fields(vet(str(tmp_path), BuildOptions(task="classify"))[0], "classify", count)
    assert (fields["sigmoid"], fields["softmax"]) == activation


@pytest.mark.parametrize("strategy", ["none", "simple", "first", "average", "max"])
def test_entities_are_those_of_the_pipeline(server, client_of, folder, strategy):
    pipeline = hf.pipeline("token-classification", str(folder / "names"), device="cpu")
    client, options = client_of("names"), {"aggregation_strategy": strategy}
    expected = pipeline(SPANS, **options)
    assert any(expected)
    for text, entities in zip(SPANS, expected, strict=True):
        assert_same(client.token_classification(text, **options), entities)
    options["ignore_labels"] = ["PER", "B-LOC"]
    found = post(
        server, "/models/names/predict", inputs=[LONG, *SPANS], parameters=options, truncate=True
    )
    for ours, theirs in zip(found, pipeline([LONG, *SPANS], **options), strict=True):
        assert_same(ours, theirs)
    for stride in (0, 9) if strategy != "none" else ():
        found = client.token_classification(LONG, stride=stride, **options)
        assert_same(found, pipeline(LONG, stride=stride, **options))


def test_a_stride_reads_to_the_end_even_where_cutting_is_allowed(server, folder):
    pipeline = hf.pipeline("token-classification", str(folder / "names"), device="cpu")
    text, options = LONG * 25, {"stride": 2, "aggregation_strategy": "simple"}
    found = post(server, "/models/names", inputs=text, parameters=options, truncate=True)
    assert_same(found, pipeline(text, **options))


def test_spans_count_from_the_start_of_a_text_that_is_cut_on_the_left(server, folder):
    pipeline = hf.pipeline("token-classification", str(folder / "names"), device="cpu")
    pipeline.tokenizer.truncation_side, text = "left", "🙂 " + LONG * 40
    cut = {"truncate": True, "truncation_direction": "left"}
    found = post(server, "/models/names", inputs=text, **cut)
    assert_same(found, pipeline(text, aggregation_strategy="simple"))


def test_sparse_embeddings_are_those_of_the_sparse_encoder(server, folder):
    from sentence_transformers import SparseEncoder

    texts = [*TEXTS, LONG]
    expected = SparseEncoder(str(folder / "splade"), device="cpu").encode(texts).to_dense()
    found = np.zeros(expected.shape)
    for row, entries in enumerate(post(server, "/embed_sparse", inputs=texts, truncate=True)):
        assert all(entry["value"] > 0 for entry in entries)
        found[row, [entry["index"] for entry in entries]] = [entry["value"] for entry in entries]
    np.testing.assert_allclose(found, expected, **CLOSE)


@pytest.mark.parametrize("strategy", ["max", "sum"])
@pytest.mark.parametrize("activation", ["relu", "log1p_relu"])
def test_every_splade_pooling_is_that_of_sentence_transformers(strategy, activation):
    from sentence_transformers.sparse_encoder.modules import SpladePooling

    logits = torch.randn(3, 6, 9, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < torch.tensor([[6], [1], [4]])).long()
    theirs = SpladePooling(strategy, activation)
    expected = theirs({"token_embeddings": logits, "attention_mask": mask})["sentence_embedding"]
    torch.testing.assert_close(heads.splade_pool(logits, mask, theirs), expected)


@pytest.mark.parametrize("prompt_name", [None, "strict"])
def test_a_chat_template_and_its_tokens_come_from_the_models_files(server, folder, prompt_name):
    from sentence_transformers import CrossEncoder

    model, texts = CrossEncoder(str(folder / "qwen"), device="cpu"), [*TEXTS, "{query}", LONG]
    expected = model.predict([("the fox?", t) for t in texts], prompt_name=prompt_name)
    found = ranked(server, "qwen", texts, prompt_name=prompt_name, truncate=True)
    np.testing.assert_allclose(found, expected, **CLOSE)


def test_an_encoder_decoder_scores_its_first_token(server, folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "mono")
    model = hf.T5ForConditionalGeneration.from_pretrained(folder / "mono")
    filled = [f"q: the fox?\nd: {text} ok:" for text in TEXTS]
    first = dict(max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    (logits,) = model.generate(
        **tokenizer(filled, padding=True, return_tensors="pt"), **first
    ).logits
    expected = logits[:, tokenizer.convert_tokens_to_ids(["▁the", "▁quick"])].softmax(1)[:, 0]
    np.testing.assert_allclose(ranked(server, "mono", TEXTS), expected, **CLOSE)


def test_a_cut_keeps_the_templates_end(server):
    # Each letter is a token, and the filled template has 23 others.
    for fields, kept in (
        ({"max_tokens_per_doc": 3}, "abc"),
        ({"truncate_prompt_tokens": 27}, "abcd"),
        ({"truncate_prompt_tokens": 27, "truncation_direction": "left"}, "ijkl"),
    ):
        found = ranked(server, "qwen", ["abcdefghijkl"], **fields)
        assert found == pytest.approx(ranked(server, "qwen", [kept]), abs=1e-6), fields


def test_an_onnx_file_embeds_with_a_tokenizer(server, client_of):
    model, tokenizer = tiny_model("bert"), bert_tokenizer()
    with torch.no_grad():
        states = [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in TEXTS]
    found = client_of("pooled").feature_extraction(TEXTS, normalize=False)
    np.testing.assert_allclose(found, [each.mean(0) for each in states], **CLOSE)
    for ours, theirs in zip(post(server, "/embed_all", inputs=TEXTS), states, strict=True):
        np.testing.assert_allclose(ours, theirs, **CLOSE)


def test_info_gives_each_models_type(client_of):
    def model_type(name):
        return client_of(name).get_endpoint_info()["model_type"]

    assert model_type("mood")["classifier"]["label2id"] == {"sad": 0, "calm": 1, "glad": 2}
    assert model_type("names")["token_classifier"]["id2label"]["1"] == "B-PER"
    assert model_type("splade") == {"embedding": {"pooling": "splade"}}
    assert model_type("pooled") == {"embedding": {"pooling": "mean"}}
    assert list(model_type("qwen")) == ["reranker"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("mood/predict", {"inputs": ["a", "b", "c"]}, 400, "a list of its own"),
        ("mood/predict", {"inputs": []}, 400, "0 entries"),
        ("mood/predict", {"inputs": [["a"], [1]]}, 400, "'inputs.1' is [1]"),
        ("mood/predict", {"inputs": [["a"], ["a", LONG]]}, 400, f"at most {LIMIT} tokens"),
        ("mood", {"inputs": "a", "parameters": {"stride": 1}}, 400, "'stride' is not a field"),
        ("mood/embed", {"inputs": "a"}, 404, "not an embedding model"),
        ("names", {"inputs": LONG}, 400, "'stride' in 'parameters'"),
        ("names", {"inputs": "a", "parameters": {"stride": 30}}, 400, "at most 29"),
        ("names", {"inputs": LONG * 9, "parameters": {"stride": 29}}, 400, "the limit is 256"),
        ("names", {"inputs": LONG * 700, "parameters": {"stride": 1}}, 400, "at most 65536"),
        ("names", {"inputs": "a", "prompt_name": "query"}, 400, "no prompt 'query'"),
        ("pooled/embed_all", {"inputs": "a"}, 404, "--pooling none"),
        ("pooled/predict", {"inputs": "a"}, 404, "not a classifier"),
        ("qwen/predict", {"inputs": "a"}, 400, "send a pair"),
        ("qwen", {"query": "a", "texts": [LONG]}, 400, "with the query and template"),
        ("qwen", {"query": "a", "texts": ["b"], "truncate_prompt_tokens": 5}, 400, "no room"),
    ],
)
def test_a_bad_request_names_its_cause(server, path, body, status, words):
    reply = server.http.post(f"/models/{path}", json=body)
    assert reply.status_code == status and words in reply.json()["error"], reply.text


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("names", {"task": "classify"}, "its files say --task token-classify"),
        ("mood", {"task": "sparse", "pooling": "cls"}, "--pooling is for the task embed"),
        ("splade-bare", {}, "--task sparse"),
        ("qwen-bare", {"task": "rerank"}, "give --template and --score-tokens"),
        ("mono", {"score_tokens": "the"}, "needs --template"),
        ("mono", {"template": "{query}"}, "must hold {query} and {document}"),
        ("mono", {"template": tiny.T5_TEMPLATE}, "give --template and --score-tokens"),
        ("mono", {"template": tiny.T5_TEMPLATE, "score_tokens": "yes"}, "one known token"),
        ("mono", {"template": tiny.T5_TEMPLATE, "score_tokens": "the,▁the"}, "every score"),
        ("mono", {"template": "{query}{document}</s>", "score_tokens": "the"}, "read it twice"),
        ("mood", {"tokenizer": "vocabulary"}, "has its own"),
        (None, {"task": "classify"}, "give an ONNX file its --tokenizer"),
        (None, {"tokenizer": "vocabulary"}, "give --task"),
        (None, {"tokenizer": "vocabulary", "task": "embed"}, "give --pooling"),
        (None, {"tokenizer": "names"}, "a token classifier needs one output of its own"),
        (None, {"tokenizer": "vocabulary/tokenizer.json"}, "the folder that holds it"),
    ],
)
def test_a_build_that_cannot_be_right_is_refused(folder, monkeypatch, model, options, words):
    monkeypatch.chdir(folder)
    with pytest.raises(BuildError, match=words):
        build_engine(model or tiny_onnx("bert"), folder / "refused", **options)


def test_a_template_takes_its_tokens_from_the_models_files(folder, tmp_path):
    options = BuildOptions(template="{document}/{query}=")
    model = load_text_model(str(folder / "qwen"), options, tmp_path / "copy")
    assert "the logit of 'y'" in model.parts and "that of 'n'" in model.parts
