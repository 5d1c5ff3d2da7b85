"""Each family's tokens against transformers', alone and among other requests."""

import pytest
import torch
from support.generation import (
    VARIED,
    expected_logprobs,
    expected_tokens,
    logprobs_of,
    prompts_of,
    search,
    tokens_of,
)
from support.models.decoders import DECODERS, MAX_DISTANCE, decoder_model, export_forward
from support.models.text import cached_onnx

from serrate.engine_builder import build_engine, load_engine

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
NEW = MAX_DISTANCE + 4


def assert_generates_as_transformers(engine, model, prompts, max_tokens, **more):
    cases = [(prompt, beams) for prompt in prompts for beams in (1, 4)]
    expected = [expected_tokens(model, *case, max_tokens, **more) for case in cases]
    params = [search(beams, max_tokens, **more) for _, beams in cases]
    results = engine.generate([prompt for prompt, _ in cases], params)
    assert tokens_of(results) == expected
    for index in (0, 1):
        assert tokens_of(engine.generate(prompts[0], params[index])) == [expected[index]]
    return results


@pytest.mark.parametrize("kind", DECODERS)
def test_greedy_and_beams(folder_of, kind):
    with load_engine(folder_of(kind)) as engine:
        prompts = prompts_of(37, 1)
        results = assert_generates_as_transformers(
            engine, decoder_model(kind), prompts, NEW, **VARIED
        )
    assert max(map(len, tokens_of(results))) > MAX_DISTANCE


@pytest.mark.parametrize(
    ("device", "precision", "backend"),
    [
        ("cpu", "fp16", "torch"),
        *(
            pytest.param("cuda", precision, backend, marks=pytest.mark.gpu)
            for precision in ("fp32", "fp16", "bf16")
            for backend in ("torch", "tensorrt")
        ),
    ],
)
def test_logprobs_are_as_close_as_pytorchs(folder_of, kind, device, precision, backend):
    if backend == "tensorrt":
        pytest.importorskip("tensorrt_rtx")
    exact, prompts = decoder_model(kind), prompts_of(37, 1, 5)
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    narrow, errors, own = decoder_model(kind).to(dtype), [], []
    with load_engine(folder_of(kind, backend=backend, precision=precision), device) as engine:
        params = [search(beams, NEW, logprobs=0, **VARIED) for beams in (1, 4, 1)]
        for prompt, result in zip(prompts, engine.generate(prompts, params), strict=True):
            (output,) = result.outputs
            wanted = expected_logprobs(exact, prompt, output.token_ids)
            errors.append(logprobs_of(output) - wanted)
            own.append(expected_logprobs(narrow, prompt, output.token_ids) - wanted)
    assert torch.cat(errors).norm() <= 3 * torch.cat(own).norm() + 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", DECODERS)
def test_on_a_gpu_steps_replay_graphs_and_never_wait(folder_of, kind):
    model, prompts = decoder_model(kind), prompts_of(37, 1, 9)
    with load_engine(folder_of(kind, backend="torch"), "cuda") as engine:
        at_load = engine.graph_count
        assert at_load and not engine.slow_steps()
        assert_generates_as_transformers(engine, model, prompts, NEW)
        # Other work than greedy decoding gets its graphs as it recurs.
        assert_generates_as_transformers(engine, model, prompts, NEW, **VARIED)
        assert engine.graph_count > at_load
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.generate(prompts, [search(beams, NEW, **VARIED) for beams in (1, 4, 1)])
        finally:
            torch.cuda.set_sync_debug_mode("default")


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
