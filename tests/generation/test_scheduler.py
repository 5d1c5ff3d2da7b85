"""Requests share steps and pages, and none changes another's tokens."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.generation import VARIED, expected_tokens, pad_steps, prompts_of, search, tokens_of
from support.models.decoders import decoder_model

from serrate.engine_builder import EngineError, InputError, SamplingParams, load_engine
from serrate.engine_builder.runtime.generation import scheduler as scheduling
from serrate.engine_builder.runtime.generation.cache import PAGE_SIZE
from serrate.engine_builder.runtime.generation.scheduler import Scheduler
from serrate.engine_builder.runtime.generation.steps import StepBuckets

GREEDY = search(1, 12, ignore_eos=True, **VARIED)


def with_pages(folder, pages):
    with load_engine(folder, "cpu") as engine:
        layers = engine.generator.model.cache.layers.values()
        page_bytes = PAGE_SIZE * sum(layer[0].nbytes for layer in layers)
    return load_engine(folder, "cpu", kv_cache_size=pages * page_bytes)


def by_hand(engine, prompts, params=GREEDY, runs_ahead=False):
    """A scheduler on this thread, its requests, and what each has been told."""
    scheduler = Scheduler(engine.generator.model, 16, runs_ahead)
    each = params if isinstance(params, list) else [params] * len(prompts)
    requests = [engine.generator.prepare(*pair) for pair in zip(prompts, each, strict=True)]
    heard = {request: [] for request in requests}
    for request in requests:
        request.listener, request.streams = lambda r, outcome: heard[r].append(outcome), True
        scheduler.waiting[request] = None
    return scheduler, requests, heard


def finish(scheduler):
    while scheduler.is_busy:
        scheduler.step()


def joined(parts, index=0):
    outputs = (output for part in parts for output in part.outputs if output.index == index)
    return [token for output in outputs for token in output.token_ids]


def test_padding_to_buckets_and_running_ahead_change_no_token(engine):
    prompts = prompts_of(37, 1, 9, 20, 3, 5)
    (plain,) = tokens_of(engine.generate(prompts[0], GREEDY))
    params = [
        search(1, 12, stop_token_ids=[plain[4]], **VARIED),
        search(4, 9, n=2, **VARIED),
        SamplingParams(max_tokens=10, temperature=1.0, seed=3, n=3, stop_token_ids=[*range(16)]),
        search(1, 1),
        search(3, 14, **VARIED),
        GREEDY,
    ]
    alone = [engine.generate(*pair)[0].outputs for pair in zip(prompts, params, strict=True)]
    pad_steps(engine)
    scheduler, _, heard = by_hand(engine, prompts, params, runs_ahead=True)
    finish(scheduler)
    for outputs, parts in zip(alone, heard.values(), strict=True):
        assert [joined(parts, each.index) for each in outputs] == [e.token_ids for e in outputs]
        assert [part.finished for part in parts] == [False] * (len(parts) - 1) + [True]


@pytest.mark.parametrize("limit", [76, 8448, 100_000])
def test_every_step_has_a_bucket_from_the_load(limit):
    program = SimpleNamespace(inputs=["tokens", "variant"], graphs_are_costly=False)
    buckets = StepBuckets(program, dict(tokens=limit, sequences=12), 12, torch.device("cpu"), True)
    assert len(buckets.at_load) < buckets.most
    for tokens in (*range(1, limit, 97), limit):
        bucket = buckets.bucket(buckets.at_load[0] | dict(tokens=tokens, sequences=1))
        assert bucket in buckets.at_load and tokens <= bucket["tokens"] <= max(1.25 * tokens, 4096)


def test_a_greedy_request_does_not_inherit_its_lanes_parameters(folder_of):
    (prompt,), sampled = prompts_of(5), SamplingParams(max_tokens=8, temperature=50, seed=1)
    expected = expected_tokens(decoder_model("qwen3"), prompt, 1, 8)
    with load_engine(folder_of("qwen3"), "cpu") as engine:
        assert expected not in tokens_of(engine.generate([prompt] * 2, sampled))
        for _ in range(2):
            results = engine.generate([prompt] * 2, [search(1, 8), sampled])
            assert tokens_of(results)[0] == expected


def test_a_greedy_request_does_not_inherit_the_least_length_of_a_greedy_one(folder_of):
    (long, short), model = prompts_of(30, 2), decoder_model("qwen3")
    first = expected_tokens(model, short, 1, 8)[0]
    greedy, held_open = search(1, 8, stop_token_ids=[first]), search(1, 8, min_tokens=8)
    with load_engine(folder_of("qwen3"), "cpu") as engine:
        # Each takes the lane that the one before it left.
        engine.generate(long, held_open)
        engine.generate(long, greedy)
        assert tokens_of(engine.generate([short] * 2, [greedy, held_open]))[0] == [first]


def test_a_long_prompt_does_not_stall_the_others(folder_of):
    with load_engine(folder_of("qwen3"), "cpu") as engine:
        scheduler, (short, long), heard = by_hand(engine, prompts_of(2, 40))
        for step in (1, 2, 3):
            scheduler.step()
            assert (len(heard[short]), len(heard[long])) == (step, step // 3)


def test_a_full_cache_queues_and_nan_is_not_inherited(folder_of, kind):
    model, prompts = decoder_model(kind), prompts_of(30, 2, 17, 33, 8)
    expected = [expected_tokens(model, p, 1, 12, eos_token_id=None, **VARIED) for p in prompts]
    with with_pages(folder_of(kind), 4) as engine:
        for layer in engine.generator.model.cache.layers.values():
            layer.fill_(torch.nan)
        scheduler, requests, heard = by_hand(engine, prompts)
        scheduler.step()
        assert 0 < len(scheduler.running) < 3
        scheduler.step()
        scheduler.step()
        for layer in engine.generator.model.cache.layers.values():
            layer.unflatten(0, (-1, PAGE_SIZE))[requests[0].pages] = torch.nan
        finish(scheduler)
        assert engine.generator.usage() == (0, 0, 0, 4)
        with pytest.raises(InputError, match=r"room for 7\d tokens but the KV cache has 64"):
            engine.generate(prompts[0], search(4, 12))
    spoiled, *others = heard.values()
    assert isinstance(spoiled[-1], EngineError) and "not finite" in str(spoiled[-1])
    assert [*map(joined, others)] == expected[1:]


def test_beams_share_the_pages_of_their_prompt(engine):
    scheduler, (request,), _ = by_hand(engine, prompts_of(40), search(4, 2))
    scheduler.step()
    assert engine.generator.usage().pages_in_use == len(request.pages) == 3
    finish(scheduler)


def test_cancelling_frees_pages_whether_a_request_runs_or_waits(engine):
    generator, heard, go_on = engine.generator, SimpleQueue(), threading.Event()
    requests = [generator.prepare(prompt, search(1, 20)) for prompt in prompts_of(*[1] * 14)]

    def listen(request, outcome):
        heard.put(request)
        go_on.wait()

    generator.submit(requests, listen, stream=True)
    heard.get()
    assert generator.usage()[:3] == (2, 12, 24)
    for request in requests:
        generator.cancel(request)
    go_on.set()
    generator.close()
    assert heard.qsize() == 11


def test_a_stream_gives_the_same_tokens_and_a_dropped_one_is_cancelled(engine):
    (prompt,) = prompts_of(7)
    assert [joined(engine.stream(prompt, GREEDY))] == tokens_of(engine.generate(prompt, GREEDY))
    request = engine.generator.prepare(prompt, search(1, 56, ignore_eos=True))
    next(engine.generator.stream(request))
    engine.generator.close()
    assert len(request.search.outputs()[0].token_ids) < 56


def test_an_interval_joins_tokens_but_for_the_first_and_the_last(engine, monkeypatch):
    generator, (prompt,), parts = engine.generator, prompts_of(7), []
    expected = tokens_of(engine.generate(prompt, GREEDY))
    # Each step takes a second.
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=count(1).__next__))
    requests = [generator.prepare(prompt, GREEDY)]
    with pytest.raises(InputError, match="interval is -1"):
        generator.submit(requests, print, stream=True, interval=-1)
    generator.submit(requests, lambda _, part: parts.append(part), stream=True, interval=5)
    generator.close()
    assert [len(part.outputs[0].token_ids) for part in parts] == [1, 4, 5, 2]
    assert [joined(parts)] == expected


def test_cancelling_another_engines_request_takes_no_pages(folder_of):
    with load_engine(folder_of("qwen3"), "cpu") as one, load_engine(one.path, "cpu") as other:
        scheduler, (request,), heard = by_hand(one, prompts_of(7))
        scheduler.step()
        by_hand(other, [])[0].remove(request)
        finish(scheduler)
        assert one.generator.usage().pages_in_use == other.generator.usage().pages_in_use == 0
    assert len(joined(heard[request])) == 12


def test_threads_share_steps(engine):
    prompts = prompts_of(*range(1, 17))
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda prompt: engine.generate(prompt, GREEDY)[0], prompts))
    assert tokens_of(results) == tokens_of(engine.generate(prompts, GREEDY))


def test_a_failed_step_or_listener_leaves_the_engine_usable(engine, monkeypatch):
    prompts = prompts_of(5, 9)
    expected = tokens_of(engine.generate(prompts, GREEDY))
    with monkeypatch.context() as patch:
        patch.setattr(engine.generator.model, "step", lambda batch: 1 / 0)
        with pytest.raises(EngineError, match="a step failed: division by zero"):
            engine.generate(prompts, GREEDY)
    engine.generator.submit([engine.generator.prepare(prompts[0])], lambda *_: 1 / 0, stream=True)
    assert tokens_of(engine.generate(prompts, GREEDY)) == expected


def test_closing_finishes_requests_and_frees_the_cache_at_once(folder_of):
    engine, heard = load_engine(folder_of("qwen3")), []
    cache = weakref.ref(engine.generator.model.cache)
    request = engine.generator.prepare([5], GREEDY)
    gc.disable()
    try:
        engine.generator.submit([request], lambda _, outcome: heard.append(outcome))
        engine.close()
        assert cache() is None
    finally:
        gc.enable()
    assert [len(tokens) for tokens in tokens_of(heard)] == [12]
    with pytest.raises(EngineError, match="is closed"):
        engine.generate([5])


def test_prompts_as_people_give_them(engine):
    (prompt,) = prompts_of(6)
    expected = tokens_of(engine.generate([prompt], GREEDY))
    for given in (prompt, np.array(prompt), np.array([prompt]), torch.tensor([prompt]), (prompt,)):
        assert tokens_of(engine.generate(given, GREEDY)) == expected
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[5] * 41], None, "the prompt has 41 tokens but this engine takes at most 40"),
        ([[5], []], None, "prompt 1: the prompt has no tokens"),
        ([[96]], None, "holds token 96 but the model's tokens are 0 to 95"),
        ([[-1]], None, "holds token -1"),
        ([[1.5]], None, "must be a text or a list of token ids"),
        ("hello", None, "this engine has no tokenizer"),
        ([[5]], search(1, 64), "needs 64 tokens and the prompt has 1, but this engine takes 64"),
        ([[5]], search(5, 4), "5 beams but this engine takes at most 4"),
        ([[5]], {"max_tokens": 3}, "must be a SamplingParams"),
        ([[5]], [GREEDY] * 2, "params has 2 entries but there are 1 prompts"),
    ],
)
def test_bad_requests_are_refused(engine, prompts, params, message):
    with pytest.raises(InputError, match=message):
        engine.generate(prompts, params)
