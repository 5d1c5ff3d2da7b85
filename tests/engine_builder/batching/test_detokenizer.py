import random

import pytest
import torch
from support.decoding import Loop
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from serrate.engine_builder import InputError, SamplingParams
from serrate.engine_builder.batching.detokenizer import Detokenizer, TextStream

TEXT = "a café  in 東京, 🙂🙂 and a nap"


def byte_level():
    """As GPT-2's. One token ends a character and begins the next."""
    vocab = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "¬æ"]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(vocab)}, [("Ġ", "a"), ("¬", "æ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def byte_fallback():
    """As Llama 2's, which drops the space before the first word."""
    vocab = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "n", "▁a"]
    vocab = {token: index for index, token in enumerate(vocab)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


@pytest.fixture(params=[byte_level, byte_fallback])
def tokenizer(request):
    return request.param()


def pieces(tokenizer, tokens, prompt=(), stop=()):
    stream, found = TextStream(Detokenizer(tokenizer), prompt, stop), []
    for token in tokens:
        if not stream.stopped:
            found.append(stream.add(token))
    return [*found, stream.finish()]


@pytest.mark.parametrize("text", [TEXT, "東京" * 60, "a" + " " * 50 + "a"])
def test_no_character_is_split(tokenizer, text):
    tokens = tokenizer.encode(text).ids
    # A special token, and one that the model has but the tokenizer lacks.
    tokens[5:5] = [tokenizer.token_to_id("</s>"), 9999]
    assert "".join(pieces(tokenizer, tokens)) == text


def test_a_long_run_of_tokens_that_each_end_inside_a_character():
    vocab = {"ä": 0, "º¬ä": 1, "º¬": 2}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert "".join(pieces(tokenizer, [0, *[1] * 100, 2])) == "京" * 101


def test_text_continues_its_prompt(tokenizer):
    tokens = tokenizer.encode(TEXT).ids
    for cut in range(len(tokens)):
        if "\ufffd" not in (prompt := tokenizer.decode(tokens[:cut])):
            assert prompt + "".join(pieces(tokenizer, tokens[cut:], tokens[:cut])) == TEXT


def test_stray_bytes_give_what_the_library_gives():
    tokenizer, rng = byte_level(), random.Random(0)
    high = [t for t in range(256) if tokenizer.decode([t]) == "\ufffd"]
    for count in range(0, 200, 2):
        tokens = rng.choices(rng.choice([high, range(259)]), k=count)
        assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_a_stray_byte_takes_back_no_text():
    tokenizer = byte_fallback()
    tokens = [*"東".encode(), 0xFF, *tokenizer.encode("a nap").ids]
    assert "".join(pieces(tokenizer, tokens)) == "東\ufffd a nap"


def test_little_waits_however_long_the_bytes_stay_invalid(tokenizer):
    stray = next(t for t in range(256) if tokenizer.decode([t]) == "\ufffd")
    found = pieces(tokenizer, [stray] * 1000)
    assert "".join(found) == "\ufffd" * 1000 and max(map(len, found)) < 100


def test_stop_strings_are_cut_and_only_their_beginnings_wait():
    tokenizer, rng = byte_level(), random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("bé", k=12))
        stops = ["".join(rng.choices("bé", k=rng.randint(2, 6))) for _ in range(2)]
        met = next((text[:n] for n in range(13) if text[:n].endswith(tuple(stops))), text)
        cut = max((len(stop) for stop in stops if met.endswith(stop)), default=0)
        assert (
            "".join(pieces(tokenizer, tokenizer.encode(text).ids, stop=stops))
            == met[: -cut or None]
        )
    found = pieces(tokenizer, tokenizer.encode("xxyxzx").ids, stop=["xyz"])
    assert found == ["", "x", "", "xy", "xz", "", "x"]


@pytest.mark.parametrize("asked", [{}, {"use_beam_search": True, "best_of": 2}])
@pytest.mark.parametrize(
    ("stop", "text", "reason"), [("京,", "a café  in 東", "stop"), ("nap!", TEXT, "length")]
)
def test_a_request_streams_what_it_returns(asked, stop, text, reason):
    tokenizer = byte_level()
    tokens, size = tokenizer.encode(TEXT).ids, tokenizer.get_vocab_size()
    parts = []

    class Streaming(Loop):
        def _step(self, live, requests, started, rows):
            parts.extend(started[0].deltas())
            return super()._step(live, requests, started, rows)

    def model(rows):
        return 20 * torch.eye(size)[[tokens[(len(row) - 1) % len(tokens)] for row in rows]]

    request = (
        SamplingParams(max_tokens=len(tokens), stop=stop, logprobs=0, **asked),
        [size - 1],
        model,
    )
    (search,) = Streaming(size, detokenizer=Detokenizer(tokenizer)).run([request])
    parts += search.deltas()
    (output,) = search.outputs()
    assert (output.text, output.finish_reason) == (text, reason)
    assert "".join(part.text for part in parts) == text
    assert [token for part in parts for token in part.token_ids] == output.token_ids
    assert [each for part in parts for each in part.logprobs] == output.logprobs
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [reason]
    assert len(parts) == (1 if asked else len(output.token_ids))
    with pytest.raises(InputError, match="stop needs a tokenizer"):
        Loop(size).run([request])
