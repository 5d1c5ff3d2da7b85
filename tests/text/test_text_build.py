import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from packaging.version import Version
from support.models.sentence import LIMIT, PROMPTS, save_bert

from serrate.engine_builder import BuildError, CheckError, build_engine, load_engine
from serrate.engine_builder.batching.tokenizer import TextTokenizer
from serrate.engine_builder.format.folder import read_config
from serrate.engine_builder.options import BuildOptions
from serrate.engine_builder.sources.names import default_target, is_text_model
from serrate.engine_builder.sources.text.heads import pool
from serrate.engine_builder.sources.text.read import load_text_model
from serrate.engine_builder.sources.text.vetting import vet


def changed(source, folder, name, change):
    copy = Path(shutil.copytree(source, folder / "copy"))
    document = json.loads((copy / name).read_text())
    change(document)
    (copy / name).write_text(json.dumps(document))
    return copy


def test_the_engine_is_fused_packed_and_holds_only_data(embedder, embedder_engine):
    config = read_config(embedder_engine)
    assert embedder_engine == embedder.with_name("t5-v1.5.engine")
    assert set(config.files) == {"check.npz", "graph.onnx", "tokenizer.json", "weights.bin"}
    assert config.plugins == {"jagged_attention": 1} and config.limits.counts_packed_tokens
    assert config.check.batchable_across_lengths
    assert config.text.max_length == config.limits.dims["length"].max == LIMIT
    assert config.text.prompts == PROMPTS


@pytest.mark.parametrize("left_out", [0, 2])
def test_every_pooling_is_that_of_sentence_transformers(left_out):
    from sentence_transformers.sentence_transformer.modules import Pooling

    hidden = torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < torch.tensor([[6], [3], [4]])).long()
    counted = mask * (torch.arange(6) >= left_out) if left_out else None
    theirs = Pooling(4, Pooling.POOLING_MODES, include_prompt=False)
    features = {"token_embeddings": hidden, "attention_mask": mask, "prompt_length": left_out}
    torch.testing.assert_close(
        pool(hidden, mask, counted, Pooling.POOLING_MODES), theirs(features)["sentence_embedding"]
    )


@pytest.mark.skipif(
    Version(tokenizers.__version__) < Version("0.23.3"),
    reason="tokenizers before 0.23.3 may give a pair's odd token to the other text",
)
def test_a_pair_is_cut_as_transformers_cuts_it(reranker_engine, cross_encoder):
    tokenizer = TextTokenizer(reranker_engine, read_config(reranker_engine))
    texts = ["d " * length for length in range(LIMIT + 8)]
    for query in ("q " * length for length in range(LIMIT + 8)):
        rows = tokenizer.rows(texts, query, truncate=True)
        expected = cross_encoder.tokenizer([query] * len(texts), texts, truncation=True)
        assert [row.ids.tolist() for row in rows] == expected["input_ids"]
        assert [row.types.tolist() for row in rows] == expected["token_type_ids"]


def test_a_model_with_no_pooling_asks_for_one_and_takes_it(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    bare = save_bert(tmp_path / "bare")
    with pytest.raises(BuildError, match="give --pooling with one of mean, cls, max, last"):
        build_engine(bare)
    inputs = AutoTokenizer.from_pretrained(bare)(
        ["the fox", "a"], padding=True, return_tensors="pt"
    )
    hidden = AutoModel.from_pretrained(bare)(**inputs).last_hidden_state.detach()
    last = hidden[[0, 1], inputs["attention_mask"].sum(1) - 1]
    # What would be exported. An export takes seconds, and the other tests cover it.
    model = load_text_model(str(bare), BuildOptions(pooling="last"), tmp_path / "copy")
    torch.testing.assert_close(model.forward(dict(inputs)), last)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("modules.json", lambda d: d[2].update(type="trap.Dense"), "module 'trap.Dense'"),
        ("modules.json", lambda d: d[2].update(type="sentence_transformers.models.LSTM"), "LSTM"),
        ("modules.json", lambda d: d[2].update(path="../other"), "outside its folder"),
        ("modules.json", lambda d: d[2].pop("type"), "is damaged"),
        ("config.json", lambda d: d.update(auto_map={"AutoModel": "trap.M"}), "never runs"),
        ("2_Dense/config.json", lambda d: d.update(activation_function="trap.F"), "never runs"),
        (
            "config_sentence_transformers.json",
            lambda d: d.update(model_type="MultiVectorEncoder"),
            "MultiVectorEncoder",
        ),
    ],
)
def test_what_is_unknown_is_refused_and_no_code_runs(embedder, tmp_path, name, change, words):
    model = changed(embedder, tmp_path, name, change)
    (model / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BuildError, match=words):
        build_engine(model)
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pooling": "cls"}, "has its own"),
        ({"max_seq_len": LIMIT + 1}, f"ask for at most {LIMIT}"),
        ({"max_shapes": "input_ids:1x8"}, "does not apply to a text model"),
    ],
)
def test_a_flag_that_contradicts_the_model_is_refused(embedder, tmp_path, options, words):
    with pytest.raises(BuildError, match=words):
        build_engine(embedder, tmp_path / "out", **options)


@pytest.mark.parametrize("source", ["embedder", "reranker"])
def test_a_folder_without_its_tokenizer_is_refused(source, request, tmp_path):
    skipped = shutil.ignore_patterns("tokenizer*", "vocab*")
    model = shutil.copytree(request.getfixturevalue(source), tmp_path / "copy", ignore=skipped)
    with pytest.raises(BuildError, match="only special tokens"):
        build_engine(model)


def test_a_classifier_is_not_a_reranker(tmp_path):
    with pytest.raises(BuildError, match="gives 3 scores"):
        build_engine(save_bert(tmp_path / "three", labels=3), task="rerank")


def test_the_text_check_sees_other_tokens_and_other_answers(embedder, embedder_engine, tmp_path):
    from serrate.engine_builder.check.text import check_text

    model = load_text_model(str(embedder), BuildOptions(), tmp_path / "copy")
    config = read_config(embedder_engine)
    model.loaded[2].linear.bias.data += 0.01
    with pytest.raises(CheckError, match="differs from sentence-transformers"):
        check_text(model, embedder_engine, config, answers=True)
    model.loaded[0].processing_kwargs = {"text": {"add_special_tokens": False}}
    with pytest.raises(CheckError, match="its stored tokenizer does not"):
        check_text(model, embedder_engine, config, answers=False)


def test_a_mistyped_path_is_not_a_hub_name(tmp_path, monkeypatch, embedder_engine):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    paths = ["model", "a/model.onnx", "models/bert", "./a", "a/b/c", Path("a/b"), embedder_engine]
    assert list(filter(is_text_model, paths)) == []
    assert is_text_model("owner/small-v1.5")
    assert default_target("owner/small-v1.5") == Path("small-v1.5.engine")


def test_a_file_that_is_not_cached_is_not_taken_for_absent(embedder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--owner--small", "0" * 40
    files = Path(shutil.copytree(embedder, cached / "snapshots" / commit))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    assert vet("owner/small", BuildOptions())[0].modules
    for name in ("sentence_bert_config.json", "modules.json"):
        (files / name).unlink()
        with pytest.raises(BuildError, match=f"cache lacks {name}"):
            vet("owner/small", BuildOptions(pooling="mean"))
    (cached / ".no_exist" / commit).mkdir(parents=True)
    (cached / ".no_exist" / commit / "modules.json").touch()
    assert not vet("owner/small", BuildOptions(pooling="mean"))[0].modules


@pytest.mark.hub
def test_a_hub_name_gives_the_models_own_modules_and_limit(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["", "Crème brûlée, 東京 🙂"]
    path = build_engine(name, tmp_path / "e", max_num_tokens=256, no_check=True)
    with load_engine(path) as engine:
        assert engine.config.text.max_length == 256
        tokenizer = TextTokenizer(path, engine.config)
        for text, wanted in zip(texts, SentenceTransformer(name).encode(texts), strict=True):
            ((_, inputs),) = tokenizer.runs(tokenizer.rows([text]))
            ((found,),) = engine.run(inputs).values()
            assert np.linalg.norm(found - wanted) < 1e-4
    assert vet("cross-encoder/ms-marco-MiniLM-L6-v2", BuildOptions())[1] == "rerank"


def test_runs_stay_within_the_limits_and_hold_each_row_once(embedder_engine):
    tokenizer = TextTokenizer(embedder_engine, read_config(embedder_engine))
    lengths = np.random.default_rng(0).integers(0, 20, 50)
    runs = list(tokenizer.runs(tokenizer.rows(["a" * length for length in lengths])))
    assert sorted(index for indices, _ in runs for index in indices) == list(range(50))
    assert all(len(indices) <= 8 and run["attention_mask"].sum() <= 100 for indices, run in runs)
