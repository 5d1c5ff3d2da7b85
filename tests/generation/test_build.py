"""What a build takes and refuses, and what it stores."""

import json
import shutil
from itertools import product

import onnx
import pytest
import torch
from support.generation import LIMITS, VARIED, expected_tokens, prompts_of, search, tokens_of
from support.models.decoders import decoder_model, decoder_onnx, export_forward
from support.models.sentence import bert_tokenizer
from support.models.text import export

from serrate.engine_builder import (
    BuildError,
    CheckError,
    EngineError,
    InputError,
    SamplingParams,
    build_engine,
    load_engine,
)
from serrate.engine_builder.cli import main
from serrate.engine_builder.inspection.cli import main as inspect
from serrate.engine_builder.options import BuildOptions
from serrate.engine_builder.runtime.generation.cache import KVCache
from serrate.engine_builder.sources.generation.read import generates

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_a_folder_generates_by_its_own_settings(tmp_path, capsys):
    model, tokenizer = decoder_model("bart", encoder_layers=1, decoder_layers=1), bert_tokenizer()
    settings = dict(num_beams=3, max_length=14, min_length=6, forced_bos_token_id=7, typical_p=0.5)
    settings |= dict(forced_eos_token_id=2, bad_words_ids=[[7, 7]], no_repeat_ngram_size=2)
    tokenizer.chat_template = "{{ messages[0].content }}{{ sep_token }}"
    for each in (model, tokenizer):
        each.save_pretrained(folder := tmp_path / "bart")
    stored = json.loads((folder / "generation_config.json").read_text()) | settings
    (folder / "generation_config.json").write_text(json.dumps(stored))
    assert main([str(folder), "--precision", "fp32"]) == 0
    assert inspect([f"{folder}.engine"]) == 0
    assert not generates(folder, BuildOptions(pooling="mean"))
    report = capsys.readouterr().out
    assert "is not followed in typical_p=0.5" in report and "encoder:" in report
    ids = tokenizer("the cat", return_tensors="pt")["input_ids"]
    with load_engine(f"{folder}.engine") as engine:
        config, (result,) = engine.config.generation, engine.generate("the cat")
        with pytest.raises(InputError, match="this engine generates"):
            engine.run({"input_ids": ids, "decoder_input_ids": ids})
    assert (config.max_input_len, config.max_seq_len, config.max_beam_width) == (32, 32, 3)
    assert config.chat_template == tokenizer.chat_template and config.special_tokens["sep_token"]
    assert result.prompt_token_ids == ids[0].tolist()
    assert result.outputs[0].token_ids == model.generate(ids, **settings)[0, 1:].tolist()


class _Half(torch.nn.Module):
    """The encoder or the decoder, with the inputs that Optimum gives it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, first, second, states=None):
        if states is None:
            return self.model.get_encoder()(first, second).last_hidden_state
        given = dict(attention_mask=first, decoder_input_ids=second, encoder_outputs=(states,))
        return self.model(**given, use_cache=False).logits


def test_a_folder_of_optimums(tmp_path):
    model, ids = decoder_model("t5"), torch.arange(3, 21).reshape(2, 9)
    mask, states = (ids < 19).long(), torch.randn(2, 9, 32)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder := tmp_path / "t5")
    export(
        _Half(model), folder / "encoder_model.onnx", inputs=dict(input_ids=ids, attention_mask=mask)
    )
    with pytest.raises(BuildError, match=r"but no decoder_model\.onnx"):
        build_engine(folder)
    inputs = dict(encoder_attention_mask=mask, input_ids=ids[:, :5], encoder_hidden_states=states)
    export(_Half(model), folder / "decoder_model.onnx", inputs=inputs, output_names=["logits"])
    with load_engine(build_engine(folder, **LIMITS)) as engine:
        assert any("takes only token ids" in note for note in engine.config.notes)
        (prompt,) = prompts_of(11)
        results = engine.generate(prompt, search(1, 10, **VARIED))
    assert tokens_of(results) == [expected_tokens(model, prompt, 1, 10, **VARIED)]


def test_beams_follow_a_catalog(folder_of, tmp_path):
    items = [list(item) for item in product((5, 9, 70), (3, 44), (8, 21, 90))]
    (path := tmp_path / "items.json").write_text(json.dumps(items))
    model, (prompt,) = decoder_model("flan"), prompts_of(9)

    def allowed(_, ids):
        return sorted({item[len(ids) - 1] for item in items if item[: len(ids) - 1] == [*ids[1:]]})

    search = dict(num_beams=4, num_return_sequences=4, prefix_allowed_tokens_fn=allowed)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=3, **search)[:, 1:].tolist()
    with load_engine(folder_of("flan", catalog=path)) as engine:
        (result,) = engine.generate(prompt, SamplingParams(use_beam_search=True, n=4))
    assert [output.token_ids for output in result.outputs] == expected


def test_the_check_sees_a_wrong_cache(tmp_path, monkeypatch):
    write = KVCache.write_tables

    def with_two_pages_as_one(cache, requests):
        write(cache, requests)
        cache.table[:, 16:32] = cache.table[:, :16]

    monkeypatch.setattr(KVCache, "write_tables", with_two_pages_as_one)
    with pytest.raises(CheckError, match=r"at seq_len 63, output 'logits' .* differs"):
        build_engine(decoder_onnx("gpt2"), tmp_path / "e", task="generate")


def test_fp16_holds_values_past_its_range(tmp_path):
    model, (prompt,) = decoder_model("t5"), prompts_of(9)
    model.decoder.block[0].layer[2].DenseReluDense.wo.weight.data *= 3e4
    model.generation_config.save_pretrained(tmp_path)
    options = LIMITS | dict(task="generate", backend="torch", precision="fp16")
    with load_engine(build_engine(export_forward(model, tmp_path / "m.onnx"), **options)) as engine:
        # PyTorch overflows.
        assert (engine.config.check.errors["logits"].own or 1) > 0.1
        assert tokens_of(engine.generate(prompt, search(1, 3))) == [
            expected_tokens(model, prompt, 1, 3)
        ]


def test_tensorrt_builds_plans_around_the_cache(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    options = LIMITS | dict(task="generate", backend="tensorrt", precision="bf16")
    path = build_engine(decoder_onnx("gpt2"), tmp_path / "e", **options)
    steps = json.loads((path / "plans.json").read_text())
    assert [step["kind"] for step in steps] == ["plan", "torch", "plan", "torch", "plan"]
    assert all("cache_" not in str(step["inputs"]) for step in steps[::2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_seq_len=65), "position table ends at 64"),
        (dict(max_input_len=64), "no room for a new one after a prompt of 64"),
        (dict(max_beam_width=8, max_batch_size=4), "each beam is one sequence"),
        (dict(max_beam_width=0), "must be a whole number of at least 1"),
        (dict(no_fusion=True), "--no-fusion does not apply"),
        (dict(pooling="mean"), "--pooling is for the task embed"),
        (dict(catalog="absent.json"), "cannot read the catalog"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(BuildError, match=message):
        build_engine(decoder_onnx("gpt2"), tmp_path / "e", task="generate", **options)


def test_a_file_with_a_past_is_refused(tmp_path):
    model = onnx.load(decoder_onnx("gpt2"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("past_key_values.0.key", 1, [1]))
    onnx.save(model, file := tmp_path / "m.onnx")
    with pytest.raises(BuildError, match=r"no value for input 'past_key_values\.0\.key'.*no past"):
        build_engine(file, task="generate")


def test_a_raised_limit_is_refused(folder_of, tmp_path):
    path = shutil.copytree(folder_of("qwen3"), tmp_path / "e")
    config = json.loads((path / "config.json").read_text())
    config["generation"]["max_seq_len"] = 128
    (path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match="its max_seq_len is 128 but the graph's is 64"):
        load_engine(path)
