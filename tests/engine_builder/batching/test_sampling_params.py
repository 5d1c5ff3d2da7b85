import math
from dataclasses import replace

import numpy as np
import pytest

from serrate.engine_builder import BuildError, InputError, SamplingParams
from serrate.engine_builder.batching.resolved_params import DecodingLimits, resolve_params
from serrate.engine_builder.format.generation_defaults import (
    read_generation_defaults,
    unhonoured_settings,
)

LIMITS = DecodingLimits(vocab_size=100, max_seq_len=50, max_beam_width=8, max_sequences=16)
BEAMS = {"num_beams": 4, "min_length": 10, "max_length": 30}
SAMPLES = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def resolve(settings, asked, limits=LIMITS):
    defaults = read_generation_defaults(settings, limits.vocab_size)
    return resolve_params(SamplingParams(**asked), defaults, limits, [5, 6, 7])


@pytest.mark.parametrize(
    ("settings", "asked", "expected"),
    [
        ({}, {}, {"max_tokens": 47, "temperature": 0, "width": 1}),
        ({}, {"top_p": 0.5}, {"temperature": 1, "top_k": 0}),
        ({}, {"top_p": 1, "top_k": -1}, {"temperature": 0}),
        ({}, {"max_tokens": np.int64(47), "stop": "ab"}, {"max_tokens": 47, "stop": ("ab",)}),
        ({"max_length": 512}, {}, {"max_tokens": 47}),
        (BEAMS, {}, {"width": 4, "n": 1, "min_tokens": 7, "max_tokens": 27}),
        (BEAMS, {"n": 1}, {"width": 4, "use_beam_search": True}),
        (BEAMS, {"n": 2, "use_beam_search": True}, {"width": 2, "n": 2}),
        (BEAMS, {"n": 2, "best_of": 6}, {"width": 6, "n": 2, "use_beam_search": True}),
        (BEAMS, {"temperature": 0}, {"width": 1, "use_beam_search": False}),
        (BEAMS, {"temperature": 0.5, "n": 2}, {"width": 2, "use_beam_search": False}),
        (BEAMS, {"min_tokens": 40}, {"min_tokens": 40, "max_tokens": 40}),
        ({"num_beams": 12}, {}, {"width": 8}),
        (SAMPLES, {}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}),
        (SAMPLES, {"temperature": 0}, {"temperature": 0, "top_k": 0, "top_p": 1}),
        (SAMPLES, {"top_k": 0, "seed": 0}, {"top_k": 0, "top_p": 0.95, "seed": 0}),
        (SAMPLES, {"use_beam_search": True}, {"temperature": 0}),
    ],
)
def test_what_a_request_leaves_out(settings, asked, expected):
    resolved = resolve(settings, asked)
    assert {name: getattr(resolved, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"max_tokens": 0}, "max_tokens is 0; give an integer from 1"),
        ({"max_tokens": 2.5}, "max_tokens is 2.5"),
        ({"logprobs": True}, "logprobs is True; give an integer from 0 to 20"),
        ({"temperature": math.nan}, "temperature is nan"),
        ({"temperature": "1"}, "temperature is '1'"),
        ({"top_p": 1.5}, "a number from 0 to 1"),
        ({"early_stopping": "always"}, 'true, false or "never"'),
        ({"ignore_eos": 1}, "true or false"),
        ({"stop": ""}, "a string of 1 to 256"),
        ({"stop": ["a"] * 17}, "17 entries; give at most 16"),
        ({"stop_token_ids": 5}, "give a list"),
        ({"stop_token_ids": [100]}, "token 100 .* 0 to 99"),
        ({"n": 3, "best_of": 2}, "n is 3 but best_of is 2"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens is 3 but max_tokens is 2"),
        ({"use_beam_search": True, "temperature": 0.5}, "does not sample"),
        ({"best_of": 4}, "give use_beam_search or a temperature"),
        ({"max_tokens": 48}, "48 tokens and the prompt has 3, .* takes 50"),
        ({"use_beam_search": True, "best_of": 9}, "9 beams .* at most 8.* --max-beam-width"),
        ({"n": 17}, "n is 17 .* at most 16"),
    ],
)
def test_a_bad_request_is_explained(asked, message):
    with pytest.raises(InputError, match=message):
        resolve({}, asked)


def test_a_prompt_that_leaves_no_room_is_explained():
    with pytest.raises(InputError, match=r"3 tokens .* max_length is 3; give max_tokens"):
        resolve({"max_length": 3}, {})
    with pytest.raises(InputError, match=r"3 tokens .* 1 to 2"):
        resolve({}, {}, replace(LIMITS, max_seq_len=3))


@pytest.mark.parametrize(
    "asked", [{"max_tokens": 3}, {"min_tokens": 1}, {"stop": "a"}, {"no_repeat_ngram_size": 2}]
)
def test_nothing_may_cut_a_catalogs_items(asked):
    with pytest.raises(InputError, match=next(iter(asked))):
        resolve({}, asked, replace(LIMITS, longest_item=4))


@pytest.mark.parametrize(
    "settings", [{"num_beams": "four"}, {"repetition_penalty": 0}, {"bad_words_ids": [[100]]}]
)
def test_a_bad_generation_config_is_explained(settings):
    with pytest.raises(BuildError, match=next(iter(settings))):
        read_generation_defaults(settings, 100)


def test_only_settings_that_would_change_tokens_are_reported():
    from transformers import GenerationConfig

    neutral = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    assert unhonoured_settings(neutral | BEAMS) == []
    odd = {"typical_p": 0.5, "min_p": 0.1, "unheard_of": 3, "forced_eos_token_id": [1, 2]}
    assert unhonoured_settings(neutral | BEAMS | SAMPLES | odd) == [
        "do_sample=True",
        "forced_eos_token_id=[1, 2]",
        "min_p=0.1",
        "typical_p=0.5",
        "unheard_of=3",
    ]
    assert unhonoured_settings(BEAMS, has_catalog=True) == ["max_length=30", "min_length=10"]
