"""Engines of the tiny decoders, and what transformers generates."""

import copy
import random
import shutil
from types import SimpleNamespace

import torch
from support.models.decoders import decoder_model, decoder_onnx
from support.models.text import VOCABULARY

from serrate.engine_builder import SamplingParams, build_engine

# A prompt of more than 16 tokens is taken in parts.
LIMITS = dict(max_input_len=40, max_seq_len=64, max_beam_width=4, max_batch_size=12)
LIMITS |= dict(max_num_tokens=16, backend="onnxruntime")
# A model with random weights repeats itself, which would hide a wrong key.
VARIED = dict(no_repeat_ngram_size=2)


def built(kind, folder, **options):
    """From an ONNX file with a generation_config.json beside it."""
    shutil.copytree(decoder_onnx(kind).parent, folder, dirs_exist_ok=True)
    decoder_model(kind).generation_config.save_pretrained(folder)
    return build_engine(folder / "model.onnx", task="generate", **LIMITS | options)


def prompts_of(*lengths):
    draw = random.Random(sum(lengths))
    return [[draw.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def search(beams, max_tokens, **more):
    return SamplingParams(max_tokens=max_tokens, use_beam_search=beams > 1, best_of=beams, **more)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def expected_tokens(model, prompt, beams, max_tokens, decoder_prompt=None, **more):
    """The new tokens that transformers gives one prompt alone."""
    start = 1 if model.config.is_encoder_decoder else len(prompt)
    if decoder_prompt:
        more["decoder_input_ids"], start = torch.tensor([decoder_prompt]), 1 + len(decoder_prompt)
    ids = torch.tensor([prompt])
    more |= dict(attention_mask=torch.ones_like(ids), do_sample=False)
    return model.generate(ids, max_new_tokens=max_tokens, num_beams=beams, **more)[
        0, start:
    ].tolist()


@torch.no_grad()
def expected_logprobs(model, prompt, tokens):
    """Of each new token, from the model's plain forward pass."""
    if model.config.is_encoder_decoder:
        target = [model.generation_config.decoder_start_token_id, *tokens[:-1]]
        logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([target])).logits[0]
    else:
        logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(1)[range(len(tokens)), tokens]


def _logprobs_of(output):
    pairs = zip(output.logprobs, output.token_ids, strict=True)
    return torch.tensor([each[token] for each, token in pairs])


def assert_generates_as_transformers(engine, model, prompts, max_tokens, **more):
    cases = [(prompt, beams) for prompt in prompts for beams in (1, 4)]
    expected = [expected_tokens(model, *case, max_tokens, **more) for case in cases]
    params = [search(beams, max_tokens, **more) for _, beams in cases]
    results = engine.generate([prompt for prompt, _ in cases], params)
    assert tokens_of(results) == expected
    for index in (0, 1):
        assert tokens_of(engine.generate(prompts[0], params[index])) == [expected[index]]
    return results


def assert_logprobs_are_close(results, model, precision):
    """As close to the model's in fp32 as its own are in that precision."""
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    cases = [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]
    exact, own = (
        torch.cat([expected_logprobs(each, *case) for case in cases])
        for each in (model, copy.deepcopy(model).to(dtype))
    )
    found = torch.cat([_logprobs_of(result.outputs[0]) for result in results])
    # The last term is the least that the build's check allows.
    assert (found - exact).norm() <= 3 * (own - exact).norm() + 5e-5 * exact.norm()


class _PaddedSteps:
    """In place of CUDA graphs: it runs each step at its bucket's sizes, after a capture's run."""

    def __init__(self, runner):
        self._runner, self._met = runner, set()

    def find(self, sizes):
        program, buckets = self._runner.program, self._runner.buckets
        inputs = buckets.inputs(bucket := buckets.bucket(sizes), ())
        if (key := tuple(bucket.values())) not in self._met:
            self._met.add(key)
            program(*inputs)
        return SimpleNamespace(bucket=bucket, replay=lambda: program(*inputs))


def pad_steps(engine):
    for runner in filter(None, (engine.generator.model.encoder, engine.generator.model.decoder)):
        runner.graphs = _PaddedSteps(runner)
