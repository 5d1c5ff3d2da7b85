import math

import numpy as np
import pytest
import torch
from support.decoding import Loop, table_model, token_ids
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from serrate.engine_builder import EngineError, InputError, SamplingParams
from serrate.engine_builder.format.catalog import catalog_from_items

# Wider than one block of the draw, and no multiple of it.
VOCAB_SIZE = 700
MODEL = table_model(VOCAB_SIZE)
SAMPLED = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 12},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.8},
    {"temperature": 3.0, "top_k": 300},
]
OTHERS = [
    {},
    {"logprobs": 2, "repetition_penalty": 1.5},
    {"use_beam_search": True, "n": 3, "no_repeat_ngram_size": 2, "min_tokens": 3},
]
SETTINGS = {"eos_token_id": 2, "forced_eos_token_id": 2, "bad_words_ids": [[7], [8, 9]]}


def requests(model=MODEL, kinds=SAMPLED + OTHERS):
    return [
        (SamplingParams(max_tokens=12, seed=seed, **each), [seed + 3, 5], model)
        for seed, each in enumerate(kinds)
    ]


def assert_follows(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    expected = probabilities.numpy() * len(tokens)
    assert not counts[expected == 0].any()
    # The test needs several draws in each class, so the rare tokens make one.
    common, rare = expected >= 5, (expected < 5) & (expected > 0)
    counts = np.r_[counts[common], counts[rare].sum()]
    expected = np.r_[expected[common], expected[rare].sum() + 1e-9]
    chi_square = ((counts - expected) ** 2 / expected).sum()
    freedom = common.sum() + rare.any() - 1
    assert torch.special.gammaincc(torch.tensor(freedom / 2), torch.tensor(chi_square / 2)) > 1e-3


def exact_distribution(logits, temperature, top_k=VOCAB_SIZE, top_p=1.0):
    for warper in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k):
        logits = warper(None, logits.double())
    return TopPLogitsWarper(top_p)(None, logits).softmax(1)[0]


@pytest.mark.parametrize("asked", SAMPLED)
def test_draws_follow_transformers_distribution(asked):
    logits = MODEL([[1]])
    params = SamplingParams(n=200, max_tokens=25, seed=1, **asked)
    (search,) = Loop(VOCAB_SIZE).run([(params, [1], lambda rows: logits.expand(len(rows), -1))])
    drawn = np.array(token_ids(search))
    probabilities = exact_distribution(logits, **asked)
    assert_follows(drawn.ravel(), probabilities)
    if "top_p" in asked:
        assert set(drawn.ravel()) == set(probabilities.nonzero()[:, 0].tolist())


def test_steps_and_neighbouring_seeds_are_independent():
    params = [SamplingParams(temperature=1, n=100, max_tokens=20, seed=seed) for seed in (0, 1)]
    searches = Loop(4).run([(each, [1], lambda rows: torch.zeros(len(rows), 4)) for each in params])
    first, second = (np.array(token_ids(each)) for each in searches)
    for a, b in (first, second), (first[:, ::2], first[:, 1::2]), (first[::2], first[1::2]):
        assert_follows((4 * a + b).ravel(), torch.full((16,), 1 / 16, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_seeded_request_is_the_same_in_any_batch(dtype):
    batch = requests(lambda rows: MODEL(rows).to(dtype))
    alone = [token_ids(Loop(VOCAB_SIZE).run([each])[0]) for each in batch]
    assert [*map(token_ids, Loop(VOCAB_SIZE).run(batch))] == alone
    assert [*map(token_ids, Loop(VOCAB_SIZE).run(batch[::-1]))] == alone[::-1]


def test_requests_without_a_seed_differ():
    request = SamplingParams(temperature=5, max_tokens=12), [1], MODEL
    first, second = map(token_ids, Loop(VOCAB_SIZE).run([request, request]))
    assert first != second


def test_the_least_temperature_top_k_and_top_p_are_greedy():
    kinds = [{}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}]
    batch = [(SamplingParams(max_tokens=8, **each), [1], MODEL) for each in kinds]
    greedy, *others = map(token_ids, Loop(VOCAB_SIZE).run(batch))
    assert others == [greedy] * 3


def test_best_of_returns_the_likeliest_samples():
    common = {"temperature": 1, "max_tokens": 4, "seed": 3}
    asked = SamplingParams(n=6, logprobs=0, **common), SamplingParams(n=2, best_of=6, **common)
    every, best = Loop(VOCAB_SIZE).run([(params, [1], MODEL) for params in asked])
    ranked = sorted(every.outputs(), key=lambda o: -sum(sum(step.values()) for step in o.logprobs))
    assert token_ids(best) == [output.token_ids for output in ranked[:2]]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(("kinds", "settings"), [([{}], {}), (SAMPLED[1:3] + OTHERS, SETTINGS)])
def test_a_row_that_is_not_finite_fails_alone(bad, kinds, settings):
    def broken(rows):
        # The token is one that SETTINGS bans, which must not hide the fault.
        return MODEL(rows).index_fill(1, torch.tensor([7]), bad if len(rows[0]) == 5 else 0)

    sound = requests(kinds=kinds)
    pairs = zip(requests(broken, kinds), sound, strict=True)
    searches = Loop(VOCAB_SIZE, settings).run([each for pair in pairs for each in pair])
    for search in searches[::2]:
        assert isinstance(search.error, EngineError) and "after 3 new" in str(search.error)
        assert search.outputs() == []
    expected = Loop(VOCAB_SIZE, settings).run(sound)
    assert [*map(token_ids, searches[1::2])] == [*map(token_ids, expected)]


@pytest.mark.parametrize("asked", [{}, {"top_p": 0.5}, {"use_beam_search": True, "n": 2}])
def test_a_request_that_bans_every_token_is_told_so(asked):
    params = SamplingParams(no_repeat_ngram_size=1, max_tokens=9, **asked)
    (search,) = Loop(5).run([(params, [1], table_model(5))])
    assert isinstance(search.error, InputError) and "after 4 new" in str(search.error)


def test_finish_reasons():
    def run(settings, **asked):
        request = SamplingParams(max_tokens=5, **asked), [1], MODEL
        (output,) = Loop(VOCAB_SIZE, settings).run([request])[0].outputs()
        return output.token_ids, output.finish_reason

    free, reason = run({})
    assert len(set(free)) == 5 and reason == "length"
    assert run({"eos_token_id": free[2]}) == run({}, stop_token_ids=[free[2]]) == (free[:3], "stop")
    assert run({"eos_token_id": free[4]}) == (free, "stop")
    assert run({"eos_token_id": free[2]}, ignore_eos=True) == (free, "length")
    assert run({"eos_token_id": 2, "forced_eos_token_id": 2}) == ([*free[:4], 2], "length")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.overloadpacket.__name__, getattr(args[0], "shape", ())))
        return func(*args, **(kwargs or {}))


class RecordedLoop(Loop):
    def step(self, inputs, variant):
        with Recorder() as recorder:
            step = super().step(inputs, variant)
        self.calls = getattr(self, "calls", []) + recorder.calls
        return step


def test_a_greedy_step_reads_the_logits_once():
    loop = RecordedLoop(VOCAB_SIZE, {"eos_token_id": 2})
    loop.run(requests(kinds=[{}]))
    assert {name for name, shape in loop.calls if VOCAB_SIZE in shape} == {"max"}


def catalog_case():
    items = torch.randint(3, 12, (200, 3), generator=torch.Generator().manual_seed(0)).tolist()
    kinds = [*SAMPLED, *OTHERS[:2], {"use_beam_search": True, "n": 70}]
    return catalog_from_items(items, VOCAB_SIZE), kinds


@pytest.mark.parametrize("has_catalog", [False, True])
def test_a_step_asks_nothing_of_the_host_and_sorts_no_vocabulary(has_catalog):
    catalog, kinds = catalog_case() if has_catalog else (None, SAMPLED + OTHERS)
    loop = RecordedLoop(VOCAB_SIZE, SETTINGS, catalog)
    loop.run(requests(kinds=kinds))
    names = {name for name, _ in loop.calls}
    assert {"topk", "sort"} <= names
    assert names.isdisjoint({"_local_scalar_dense", "nonzero", "lift_fresh", "index_put_"})
    assert not [shape for name, shape in loop.calls if name == "sort" and VOCAB_SIZE in shape]


class CapturedLoop(Loop):
    """Each step replays a CUDA graph, which was captured on spare rows."""

    def __init__(self, *args):
        super().__init__(*args, device="cuda")
        self._graphs = {}

    def step(self, inputs, variant):
        if (key := (len(inputs[0]), variant)) not in self._graphs:
            buffers = [torch.zeros_like(each) for each in inputs]
            buffers[1].fill_(self.sampler.spare_slot)
            self.sampler.step(*buffers, variant)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._graphs[key] = graph, buffers, self.sampler.step(*buffers, variant)
        graph, buffers, step = self._graphs[key]
        for buffer, each in zip(buffers, inputs, strict=True):
            buffer.copy_(each)
        graph.replay()
        return step


@pytest.mark.gpu
@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE, 151_936])
@pytest.mark.parametrize("case", ["greedy", "mixed", "bf16", "catalog"])
def test_cuda_graphs_give_the_cpus_tokens(case, vocab_size):
    table, dtype = table_model(vocab_size), torch.bfloat16 if case == "bf16" else torch.float32
    catalog, kinds = catalog_case() if case == "catalog" else (None, SAMPLED + OTHERS)
    # Beams tie in bf16, and the two devices may order ties differently.
    kinds = {"greedy": [{}] * 3, "bf16": SAMPLED + OTHERS[:2]}.get(case, kinds)
    settings = {} if case == "greedy" else SETTINGS
    batch = requests(lambda rows: table(rows).to(dtype), kinds)
    expected = Loop(vocab_size, settings, catalog).run(batch)
    found = CapturedLoop(vocab_size, settings, catalog).run(batch)
    assert [*map(token_ids, found)] == [*map(token_ids, expected)]
