"""Each family's tokens against transformers', alone and among other requests."""

import pytest
from support.generation import (
    VARIED,
    assert_generates_as_transformers,
    assert_logprobs_are_close,
    expected_tokens,
    prompts_of,
    search,
    tokens_of,
)
from support.models.decoders import DECODERS, MAX_DISTANCE, decoder_model, export_forward
from support.models.text import cached_onnx

from serrate.engine_builder import build_engine, load_engine

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
NEW = MAX_DISTANCE + 4


@pytest.mark.parametrize("kind", DECODERS)
def test_greedy_and_beams(folder_of, kind):
    with load_engine(folder_of(kind)) as engine:
        prompts = prompts_of(37, 1)
        results = assert_generates_as_transformers(
            engine, decoder_model(kind), prompts, NEW, **VARIED
        )
    assert max(map(len, tokens_of(results))) > MAX_DISTANCE


def test_logprobs_in_fp16_are_as_close_as_pytorchs(folder_of, kind):
    params = [search(beams, NEW, logprobs=0, **VARIED) for beams in (1, 4, 1)]
    with load_engine(folder_of(kind, backend="torch", precision="fp16"), "cpu") as engine:
        results = engine.generate(prompts_of(37, 1, 5), params)
    assert_logprobs_are_close(results, decoder_model(kind), "fp16")


def test_a_decoder_prompt_follows_the_start_token(folder_of):
    model, (prompt, start) = decoder_model("bart"), prompts_of(9, 20)
    with load_engine(folder_of("bart")) as engine:
        for beams in (1, 4):
            results = engine.generate([prompt], search(beams, 8, **VARIED), decoder_prompts=[start])
            assert tokens_of(results) == [expected_tokens(model, prompt, beams, 8, start, **VARIED)]


TEXTS = [
    "translate English to German: The old lighthouse keeper climbed the stairs every night.",
    "Once upon a time",
]


@pytest.mark.hub
def test_flan_t5_small(tmp_path):
    import transformers as hf

    name = "google/flan-t5-small"
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager")
    # PyTorch's older exporter is many times quicker, and the next test builds from a name.
    file = cached_onnx(f"decoder-{name}", lambda path: export_forward(model, path))
    options = {"task": "generate", "tokenizer": name, "max_beam_width": 4, "precision": "fp32"}
    with load_engine(build_engine(file, tmp_path / "e", **options)) as engine:
        prompts = hf.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
        assert_generates_as_transformers(engine, model, prompts, 12)
        (long,) = engine.generate(TEXTS[1], search(1, 132, min_tokens=132))
        (short,) = engine.generate("translate English to German: The house is wonderful.")
    assert tokens_of([long]) == [expected_tokens(model, prompts[1], 1, 132, min_new_tokens=132)]
    assert (short.outputs[0].text, short.outputs[0].finish_reason) == (
        "Das Haus ist schön.",
        "stop",
    )


@pytest.mark.hub
def test_distilgpt2(tmp_path):
    import transformers as hf

    name = "distilbert/distilgpt2"
    model, tokenizer = (
        auto.from_pretrained(name) for auto in (hf.AutoModelForCausalLM, hf.AutoTokenizer)
    )
    with load_engine(build_engine(name, tmp_path / "e", max_beam_width=4)) as engine:
        prompts = tokenizer(TEXTS)["input_ids"]
        greedy = assert_generates_as_transformers(engine, model, prompts, 12)[2].outputs[0]
        streamed = [part.outputs[0].text for part in engine.stream(TEXTS[1], search(1, 12))]
    assert "".join(streamed) == greedy.text == tokenizer.decode(greedy.token_ids)
