"""Lacking weights, models with code or of another task, and files as people save them."""

import json
import logging
import shutil
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support.models.sentence import bert_tokenizer, save, save_bert

from serrate.engine_builder import BuildError, build_engine, load_engine
from serrate.engine_builder.cli import main
from serrate.engine_builder.options import BuildOptions
from serrate.engine_builder.sources.text.export import unloaded_weights
from serrate.engine_builder.sources.text.read import load_text_model


def copied(source, tmp_path):
    return shutil.copytree(source, tmp_path / "model")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def drop(folder, *parts):
    weights = load_file(path := folder / "model.safetensors")
    kept = {name: w for name, w in weights.items() if not any(part in name for part in parts)}
    save_file(kept, path, {"format": "pt"})


def loaded(folder):
    """What would be exported. An export takes seconds."""
    return load_text_model(str(folder), BuildOptions(), folder.with_name("copy"))


def test_every_lacking_or_misshapen_weight_that_is_read_is_named(reranker, tmp_path, capfd):
    model = copied(reranker, tmp_path)
    drop(model, "classifier.weight", "pooler.dense.bias", "attention.output.LayerNorm.weight")
    edit(model / "config.json", type_vocab_size=3)
    assert main([str(model), "--quiet"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.partition("shape: ")[2].partition("; ")[0] == (
        "bert.embeddings.token_type_embeddings.weight [3, 32], "
        "bert.encoder.layer.0.attention.output.LayerNorm.weight [32], "
        "bert.pooler.dense.bias [32], classifier.weight [1, 32]"
    )


def test_a_tied_weight_is_lacking_only_if_no_copy_is_there(embedder, tmp_path):
    model = copied(embedder, tmp_path)
    assert not unloaded_weights(loaded(model).network)
    drop(model, "shared", "embed_tokens")
    with pytest.raises(BuildError, match=r"embed_tokens.weight \[96, 32\]"):
        build_engine(model)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda m: drop(m / "2_Dense", "bias"), "Dense.*linear.bias"),
        (lambda m: edit(m / "2_Dense/config.json", out_features=5), "mismatch for linear.weight"),
        (lambda m: (m / "2_Dense/model.safetensors").unlink(), "no 2_Dense/model.safetensors"),
        (lambda m: edit(m / "1_Pooling/config.json", pooling_mode="avg"), "'1_Pooling'.*'avg'"),
        (lambda m: edit(m / "tokenizer_config.json", model_max_length="32"), "length as '32'"),
        (lambda m: shutil.rmtree(m / "1_Pooling"), "no 1_Pooling/config.json"),
        (lambda m: (m / "model.safetensors").write_text("version 1"), "read model.safetensors"),
        (lambda m: (m / "tokenizer.json").write_text('{"a": 1,}'), "read tokenizer.json.*line 1"),
        (lambda m: (m / "1_Pooling/config.json").write_text("[]"), "read 1_Pooling/config.json"),
        (lambda m: (m / "vocab.txt").write_bytes(b"caf\xe9"), "read vocab.txt.*not UTF-8"),
        (lambda m: (m / "added_tokens.json").symlink_to("gone"), "read added_tokens.json.*No such"),
    ],
)
def test_a_damaged_part_is_named(embedder, tmp_path, spoil, words):
    spoil(model := copied(embedder, tmp_path))
    with pytest.raises(BuildError, match=words):
        build_engine(model)


def with_code(folder, name):
    (folder / "trap.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    names = {"AutoTokenizer": ["trap.T", "trap.T"]} if "tokenizer" in name else {}
    edit(folder / name, auto_map=names or {"AutoConfig": "trap.C", "AutoModel": "trap.M"})


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_an_auto_map_is_refused_and_the_flag_offered(reranker, tmp_path, name):
    with_code(model := copied(reranker, tmp_path), name)
    with pytest.raises(BuildError, match=f"'auto_map' of {name}.*give --ignore-auto-map"):
        build_engine(model)


@pytest.mark.parametrize("ignore", [False, True])
def test_the_flag_is_not_offered_without_a_native_architecture(reranker, tmp_path, ignore):
    with_code(model := copied(reranker, tmp_path), "config.json")
    edit(model / "config.json", model_type="home-made")
    with pytest.raises(BuildError, match="no native 'home-made'") as refusal:
        build_engine(model, ignore_auto_map=ignore)
    assert "--ignore" not in str(refusal.value)


def test_the_native_model_builds_with_a_warning_and_without_its_unused_pooler(tmp_path, caplog):
    model = save_bert(tmp_path / "model")
    inputs = bert_tokenizer()(["the fox"], return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(model)(**inputs).last_hidden_state.mean(1)
    drop(model, "pooler")
    for name in ("config.json", "tokenizer_config.json"):
        with_code(model, name)
    with caplog.at_level(logging.WARNING, "serrate"):
        path = build_engine(model, pooling="mean", ignore_auto_map=True, max_batch_size=2)
    warning = "the auto_map of config.json and tokenizer_config.json is ignored"
    with load_engine(path) as engine:
        assert warning in caplog.text and any(warning in note for note in engine.config.notes)
        torch.testing.assert_close(engine.run(dict(inputs))["sentence_embedding"].cpu(), expected)
    assert not (model / "ran").exists()


@pytest.mark.parametrize("pooling", [None, "mean"])
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "whisper"}, "not a text model.*takes audio"),
        ({"model_type": "vit"}, "not a text model.*takes image"),
        (
            {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForSequenceClassification"]},
            "not a text model.*takes audio",
        ),
        (
            {
                "model_type": "vision-encoder-decoder",
                "architectures": ["VisionEncoderDecoderModel"],
            },
            "not a text model.*pixel_values",
        ),
        ({"model_type": "clip"}, "no vector for each token"),
        ({"model_type": "vits"}, "no vector for each token"),
        ({"architecture": "resnet18"}, "no text model"),
    ],
)
def test_a_model_of_another_task_is_told_so(tmp_path, config, words, pooling):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BuildError, match=words) as refusal:
        build_engine(tmp_path, pooling=pooling)
    assert "--pooling" not in str(refusal.value)


def test_a_text_model_with_another_head_is_told_both_ways_on(tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForQuestionAnswering"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BuildError, match=r"give --pooling.*another task.*export it to ONNX"):
        build_engine(tmp_path)


def test_a_hub_name_without_the_extra_names_it(monkeypatch):
    for package in ("huggingface_hub", "sentence_transformers"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(BuildError, match=r"'owner/name' is not a file.*install 'serrate\[text\]'"):
        build_engine("owner/name")


def test_a_failed_export_prints_one_line(tmp_path, capfd):
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    config = hf.LongformerConfig(vocab_size=96, attention_window=16, pad_token_id=0, **sizes)
    model = save(tmp_path / "model", hf.LongformerModel(config), bert_tokenizer())
    capfd.readouterr()
    assert main([str(model), "--pooling", "mean", "--quiet"]) == 1
    (line,) = "".join(capfd.readouterr()).splitlines()
    assert line.startswith("error: PyTorch cannot export")


@pytest.mark.parametrize(
    ("encoding", "numbers"),
    [
        ("utf-8-sig", {"parse_int": float}),
        ("utf-16", {"parse_float": lambda text: int(x) if (x := float(text)) % 1 == 0 else x}),
    ],
)
def test_configs_as_other_tools_save_them(
    embedder, sentence_transformer, tmp_path, encoding, numbers
):
    model = copied(embedder, tmp_path)
    for path in model.rglob("*.json"):
        text = json.dumps(json.loads(path.read_bytes(), **numbers), indent=1)
        path.write_text(text, encoding, newline="\r\n")
    (model / "notes.json").write_text("not JSON, and not read")
    found, texts = loaded(model), ["the quick fox", "駅 " * 50]
    torch.testing.assert_close(found.loaded.encode(texts), sentence_transformer.encode(texts))
    clean = load_text_model(str(embedder), BuildOptions(), tmp_path / "clean")
    assert repr(found.config) == repr(clean.config)


def test_a_vocabulary_with_a_byte_order_mark_keeps_its_first_token(reranker, tmp_path):
    model, vocabulary = copied(reranker, tmp_path), bert_tokenizer().get_vocab()
    (model / "tokenizer.json").unlink()
    lines = "".join(token + "\r\n" for token in sorted(vocabulary, key=vocabulary.get))
    (model / "vocab.txt").write_bytes(lines.encode("utf-8-sig"))
    assert loaded(model).tokenizer.get_vocab() == vocabulary
