"""Greedy and beam tokens equal those of transformers' `generate`."""

import random

import pytest
import torch
from support.decoding import Loop, TinyModel, token_ids

from serrate.engine_builder import SamplingParams

VOCAB_SIZE = TinyModel.VOCAB_SIZE
SUMMARISER = {
    "eos_token_id": 2,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 2,
    "min_length": 6,
    "max_length": 12,
    "num_beams": 4,
    "length_penalty": 2.0,
    "early_stopping": True,
    "no_repeat_ngram_size": 3,
}
TRANSLATOR = {
    "eos_token_id": [2, 5, 9],
    "bad_words_ids": [[7], [5], [3, 3], [11, 11], [4, 13, 13], [17, 8]],
    "suppress_tokens": [20],
    "renormalize_logits": True,
    "max_new_tokens": 10,
}
MODELS = {
    "plain": ("gpt2", {"eos_token_id": [2, 6, 15], "max_new_tokens": 12}),
    "summariser": ("bart", SUMMARISER),
    "translator": ("bart", TRANSLATOR),
    "bad words": ("gpt2", TRANSLATOR),
}
SOURCE, ENDS = [9, 9], [2, 6, 15]
RENAMED = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "best_of": "num_beams",
    "n": "num_return_sequences",
}


def random_params(rng):
    choices = {
        "max_tokens": [4, 9, 14],
        "min_tokens": [0, 3],
        "repetition_penalty": [0.8, 1.7],
        "no_repeat_ngram_size": [0, 1, 2, 5],
        "stop_token_ids": [[4], [10, 11, 12, 13]],
    }
    asked = {"best_of": rng.choice([1, 1, 2, 3, 5])}
    if asked["best_of"] > 1:
        choices["n"] = [1, asked["best_of"]]
        choices["length_penalty"] = [-1.0, 0.0, 0.6, 2.0]
        choices["early_stopping"] = [True, False, "never"]
    return asked | {name: rng.choice(each) for name, each in choices.items() if rng.random() < 0.6}


def in_transformers_words(asked, settings):
    settings = settings | {RENAMED.get(name, name): value for name, value in asked.items()}
    ends = torch.tensor(settings["eos_token_id"]).reshape(-1).tolist()
    return settings | {"eos_token_id": ends + settings.pop("stop_token_ids", [])}


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize("name", MODELS)
def test_random_requests_alone_and_mixed(tiny, name):
    (kind, settings), rng = MODELS[name], random.Random(name)
    asked = [{}, *(random_params(rng) for _ in range(11))]
    sources = [rng.choices(range(3, VOCAB_SIZE), k=rng.randint(1, 6)) for _ in asked]
    requests = [
        tiny[kind].request(SamplingParams(use_beam_search=bool(each) or None, **each), source)
        for each, source in zip(asked, sources, strict=True)
    ]
    alone = [Loop(VOCAB_SIZE, settings).run([request])[0] for request in requests]
    mixed = Loop(VOCAB_SIZE, settings).run(requests)
    for each, source, *searches in zip(asked, sources, alone, mixed, strict=True):
        theirs = in_transformers_words(each, settings)
        expected, scores = tiny[kind].generate(source, **theirs)
        for search in searches:
            assert token_ids(search) == expected, each
            if scores is not None:
                penalty = theirs.get("length_penalty", 1)
                ours = [
                    o.cumulative_logprob / len(o.token_ids) ** penalty for o in search.outputs()
                ]
                torch.testing.assert_close(torch.tensor(ours), scores.float())


def test_each_way_of_stopping_early(tiny):
    model, results = tiny["gpt2"], set()
    for early_stopping in True, False, "never":
        common = {"early_stopping": early_stopping, "length_penalty": 1.0}
        params = SamplingParams(use_beam_search=True, n=3, max_tokens=24, **common)
        (search,) = Loop(VOCAB_SIZE, {"eos_token_id": ENDS}).run([model.request(params, SOURCE)])
        expected, _ = model.generate(
            SOURCE,
            eos_token_id=ENDS,
            num_beams=3,
            num_return_sequences=3,
            max_new_tokens=24,
            **common,
        )
        assert token_ids(search) == expected
        results.add(str(expected))
    assert len(results) == 3


@pytest.mark.parametrize("asked", [{}, {"use_beam_search": True, "n": 3}, {"temperature": 0.7}])
def test_logprobs_are_the_models_own(tiny, asked):
    params = SamplingParams(max_tokens=5, logprobs=3, repetition_penalty=2, seed=0, **asked)
    _, prompt, model = request = tiny["gpt2"].request(params, [4, 9])
    for output in Loop(VOCAB_SIZE).run([request])[0].outputs():
        assert len(output.logprobs) == 5
        for step, (token, found) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
            expected = model([prompt + output.token_ids[:step]])[0].log_softmax(0)
            assert list(found) == list(dict.fromkeys([*expected.topk(3).indices.tolist(), token]))
            torch.testing.assert_close(torch.tensor([*found.values()]), expected[list(found)])
