"""OpenAI's client against a tiny model that generates, and transformers on the same model."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import cache

import httpx
import openai
import pytest
import torch
from support.generation import expected_logprobs, expected_tokens
from support.servers.generating import MAX_INPUT_LEN, MAX_SEQ_LEN, chat_model, chat_tokenizer
from support.servers.serving import assert_error, serving, wait_until

from serrate.engine_builder import SamplingParams
from serrate.engine_builder.batching.outputs import CompletionOutput
from serrate.server.core.streams import Inbox, Part
from serrate.server.http.completion_requests import CompletionRequest

# The client marks its call for /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPTS = ["Grüße aus Köln", "日本語", "the fox?\n"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ça va? {{ 1 }}"}]
# A page of 16 tokens takes 4 KiB.
PAGES = 16
FLAGS = "--kv-cache-size=64K", "--max-queue-size=4", "--device=cpu"
# It takes half of the pages.
LONG = dict(model="chat", prompt="a", max_tokens=120, extra_body={"ignore_eos": True})
# The least that the build's check allows in fp32.
TOLERANCE = 5e-5


@pytest.fixture(scope="module")
def controls(tmp_path_factory):
    return tmp_path_factory.mktemp("controls")


@pytest.fixture(scope="module")
def server(chat_engine, controls):
    with serving(chat_engine, *FLAGS, "--grpc-port=0", controls=controls, wait=False) as running:
        running.grpc_address = running.process.stdout.readline().split()[-1]
        running.wait_until_ready()
        yield running


@pytest.fixture
def client(server):
    with server.openai_client() as client:
        yield client


@pytest.fixture
def hold(controls):
    (controls / "hold").touch()
    yield controls / "hold"
    (controls / "hold").unlink(missing_ok=True)


def gauge(server, name):
    return server.metric(name, model="chat")


def text_of(tokens):
    return chat_tokenizer().decode(tokens, skip_special_tokens=True)


def greedy(prompt, count, **more):
    ids = chat_tokenizer()(prompt)["input_ids"] if isinstance(prompt, str) else prompt
    return ids, expected_tokens(chat_model(), ids, more.pop("beams", 1), count, **more)


def joined(chunks, index=0):
    return "".join(c.text for chunk in chunks for c in chunk.choices if c.index == index)


def assert_close(found, expected):
    assert (torch.tensor(found) - expected).norm() < TOLERANCE * expected.norm()


def assert_refused(server, body, status, *words, route="/v1/completions"):
    reply = server.http.post(route, json=body)
    assert reply.status_code == status, reply.text
    for word in words:
        assert str(word) in reply.json()["error"]["message"], reply.text


def test_completions_equal_transformers(client):
    reply = client.completions.create(model="chat", prompt=PROMPTS, max_tokens=24, logprobs=2)
    pairs = [greedy(prompt, 24) for prompt in PROMPTS]
    for index, (choice, (ids, tokens)) in enumerate(zip(reply.choices, pairs, strict=True)):
        assert (choice.index, choice.text) == (index, text_of(tokens))
        assert choice.finish_reason == ("stop" if tokens[-1] == 1 else "length")
        found = choice.logprobs
        assert found.tokens == [chat_tokenizer().decode([token]) for token in tokens]
        assert_close(found.token_logprobs, expected_logprobs(chat_model(), ids, tokens))
        assert [max(top.values()) for top in found.top_logprobs] == found.token_logprobs
        assert found.text_offset == sorted(found.text_offset) and found.text_offset[-1] > 0
    read, made = (sum(map(len, each)) for each in zip(*pairs, strict=True))
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (read, made)
    assert usage.total_tokens == read + made and [m.id for m in client.models.list()] == ["chat"]


def test_beams_from_token_ids(client):
    ids, tokens = greedy([0, 40, 50, 60], 12, beams=3, no_repeat_ngram_size=2)
    more = dict(use_beam_search=True, no_repeat_ngram_size=2, return_token_ids=True)
    asked = dict(model="chat", prompt=ids, max_tokens=12, n=2, best_of=3, extra_body=more)
    best, second = client.completions.create(**asked).choices
    assert (best.token_ids, best.text) == (tokens, text_of(tokens)) and second.token_ids != tokens
    assert joined(client.completions.create(**asked, stream=True), 1) == second.text


def test_a_stream_has_whole_characters_and_adds_up_to_the_reply(client):
    asked = dict(model="chat", prompt=PROMPTS[:2], max_tokens=60, n=3, temperature=2, seed=5)
    asked["extra_body"] = {"return_token_ids": True}
    whole = client.completions.create(**asked)
    options = {"include_usage": True}
    *chunks, last = client.completions.create(**asked, stream=True, stream_options=options)
    assert (last.choices, last.usage) == ([], whole.usage) and len({c.id for c in chunks}) == 1
    for choice in whole.choices:
        # Half a character in a chunk would have become U+FFFD.
        assert joined(chunks, choice.index) == choice.text == text_of(choice.token_ids)
        ends = [c.choices[0].finish_reason for c in chunks if c.choices[0].index == choice.index]
        assert ends == [None] * (len(ends) - 1) + [choice.finish_reason]
    texts = [choice.text for choice in whole.choices]
    assert len(set(texts)) == 6 and not "".join(texts).replace("\ufffd", "").isascii()


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_before_it(client, stream):
    asked = dict(model="chat", prompt="a", max_tokens=60, temperature=2, seed=1)
    whole = client.completions.create(**asked).choices[0].text
    stop = next(whole[at : at + 2] for at in range(4, 40) if whole[at : at + 2].isascii())
    more = dict(stop=["never seen", stop], stream=stream, stream_options={"include_usage": True})
    reply = client.completions.create(**asked, **more)
    chunks = list(reply) if stream else [reply]
    assert joined(chunks) == whole[: whole.index(stop)] and chunks[-1].usage.completion_tokens < 60
    assert [c.finish_reason for chunk in chunks for c in chunk.choices][-1] == "stop"


def test_text_that_is_held_back_keeps_its_offsets(client):
    asked = dict(model="chat", prompt="a", max_tokens=40, temperature=2, seed=1, logprobs=0)
    (plain,) = client.completions.create(**asked).choices
    (held,) = client.completions.create(**asked, stop=plain.text[:20] + "never seen").choices
    assert (held.text, held.logprobs.text_offset) == (plain.text, plain.logprobs.text_offset)


def test_a_slow_readers_tokens_join_up():
    inbox = Inbox(2)
    for token in range(1000):
        reason = "length" if token == 999 else None
        outputs = [CompletionOutput(n, "", [token], reason, [{token: -n}]) for n in (0, 1)]
        inbox.put(Part(1, outputs, bool(reason)))
    assert inbox.unfinished == 2
    whole = [[*range(1000)], "length"]
    assert asyncio.run(inbox.take()) == [
        (1, CompletionOutput(n, "", *whole, [{token: -n} for token in range(1000)])) for n in (0, 1)
    ]
    assert inbox.unfinished == 1


def test_a_chat_equals_transformers(client):
    ids = chat_tokenizer().apply_chat_template(CHAT, add_generation_prompt=True, opening="bot")
    ids, tokens = greedy(ids["input_ids"], 16)
    typed = [CHAT[0] | {"role": "developer"}, CHAT[1] | {"tool_calls": None}]
    typed[1]["content"] = [{"type": "text", "text": CHAT[1]["content"]}]
    asked = dict(model="chat", messages=typed, max_completion_tokens=16)
    asked |= dict(extra_body={"chat_template_kwargs": {"opening": "bot"}})
    reply = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    (choice,), entries = reply.choices, reply.choices[0].logprobs.content
    assert (choice.message.role, choice.message.content) == ("assistant", text_of(tokens))
    assert reply.usage.prompt_tokens == len(ids)
    assert_close([each.logprob for each in entries], expected_logprobs(chat_model(), ids, tokens))
    assert all(len(each.top_logprobs) == 3 for each in entries)
    assert all(each.top_logprobs[0].logprob == each.logprob for each in entries)
    with client.chat.completions.stream(**asked) as stream:
        list(stream)
        (streamed,) = stream.current_completion_snapshot.choices
    assert (streamed.message.role, streamed.message.content) == ("assistant", text_of(tokens))


def test_what_changes_nothing_is_accepted(server):
    idle = dict(echo=False, suffix=None, frequency_penalty=0.0, presence_penalty=0, logit_bias={})
    idle |= dict(user="u", priority=0, stop=None, top_p=1, n=1.0, best_of=1, a_future_field=None)
    reply = server.http.post("/completions", json={"prompt": [0, 40.0], "max_tokens": 5, **idle})
    assert reply.json()["choices"][0]["text"] == text_of(greedy([0, 40], 5)[1])
    idle = dict(tools=[], tool_choice="none", response_format={"type": "text"}, store=False)
    reply = server.http.post(
        "/v1/chat/completions", json={"messages": CHAT, "max_tokens": 1, **idle}
    )
    assert reply.status_code == 200, reply.text
    assert {each.name for each in fields(SamplingParams)} <= CompletionRequest.model_fields.keys()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt": "x" * 200}, ["201 tokens", MAX_INPUT_LEN]),
        ({"prompt": ["a", "x" * 20_000]}, ["prompt 1", "20000 characters", MAX_INPUT_LEN]),
        ({"max_tokens": 300, "stream": True}, [300, MAX_SEQ_LEN]),
        ({"max_tokens": 200, "n": 4, "stream": True}, [798, 16 * PAGES, "--kv-cache-size"]),
        ({"prompt": ["a"] * 300, "n": 8}, [300, 2048]),
        ({"prompt": [0, 999]}, [999, 261]),
        ({"prompt": [0, True]}, ["token ids"]),
        ({"prompt": [0, 1.5]}, ["token ids"]),
        ({"prompt": None}, ["no 'prompt'"]),
        ({"temperature": -1}, ["temperature is -1"]),
        ({"decoder_prompt": "a"}, ["no encoder"]),
        ({"presence_penalty": 0.5}, ["'presence_penalty' is 0.5"]),
        ({"echo": True}, ["'echo'"]),
        ({"max_token": 1}, ["'max_token' is not a field"]),
    ],
)
def test_a_bad_completion_is_refused(server, change, words):
    assert_refused(server, {"prompt": "a", **change}, 400, *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tools": [{"type": "function"}]}, ["'tools'"]),
        ({"messages": CHAT[::-1]}, ["the system speaks first"]),
        ({"messages": [{"role": "tool", "content": "a"}]}, ["messages.0.role"]),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, ["only text"]),
        ({"messages": [{"role": "user", "content": "x" * 20_000}]}, [20004, MAX_INPUT_LEN]),
        ({"chat_template_kwargs": {"bos_token": ""}}, ["'bos_token'"]),
        ({"top_logprobs": 2}, ["'top_logprobs' needs"]),
        ({"max_tokens": 2, "max_completion_tokens": 3}, ["give one"]),
    ],
)
def test_a_bad_chat_is_refused(server, change, words):
    assert_refused(server, {"messages": CHAT, **change}, 400, *words, route="/v1/chat/completions")


def test_the_other_routes_point_to_completions(server):
    from tritonclient.grpc import InferenceServerClient, InferenceServerException

    assert_error(server.infer("chat", {"inputs": []}), 400, "/v1/completions")
    for reply in server.http.post("/embed", json={"inputs": "a"}), server.http.get("/info"):
        assert reply.status_code == 404 and "'chat' answers /v1/completions" in reply.text
    assert server.http.get("/v2/models/chat").json()["inputs"] == []
    assert "/v1/chat/completions" in server.http.get("/openapi.json").json()["paths"]
    with InferenceServerClient(server.grpc_address) as grpc:
        assert grpc.is_model_ready("chat")
        with pytest.raises(InferenceServerException, match="/v1/completions"):
            grpc.infer("chat", [])


def test_a_client_that_leaves_frees_its_pages(server, client, hold):
    before = gauge(server, "time_to_first_token_seconds_count")
    with client.completions.create(**LONG, stream=True):
        assert gauge(server, "kv_cache_pages_in_use") == gauge(server, "kv_cache_pages") / 2
        # This one leaves from the queue.
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json={"prompt": "a"}, timeout=0.2)
        wait_until(lambda: gauge(server, "waiting_requests") == 0)
    wait_until(lambda: gauge(server, "kv_cache_pages_in_use") == 0)
    assert gauge(server, "time_to_first_token_seconds_count") == before + 1
    assert server.metric("requests_total", model="chat", status="499") == 2


@cache
def long_text():
    return text_of(greedy("a", LONG["max_tokens"], eos_token_id=None)[1])


def test_a_full_queue_refuses_and_loses_nothing(server, client, hold):
    with ThreadPoolExecutor(4) as pool, client.completions.create(**LONG, stream=True) as first:
        queued = [pool.submit(client.completions.create, **LONG) for _ in range(4)]
        try:
            wait_until(lambda: gauge(server, "waiting_requests") == 4)
            assert_refused(server, {"prompt": "a", "stream": True}, 429, "--max-queue-size")
        finally:
            hold.unlink()
        # The cache has room for two at a time.
        assert {joined(first), *(joined([each.result()]) for each in queued)} == {long_text()}
    assert gauge(server, "time_between_tokens_seconds_count") > 0
    assert gauge(server, "kv_cache_pages_in_use") == 0


def test_front_ends_through_a_kill_a_reload_and_a_stop(chat_engine, tmp_path):
    (tmp_path / "hold").touch()
    with (
        serving(chat_engine, *FLAGS, "--workers=2", controls=tmp_path) as server,
        server.openai_client() as client,
        ThreadPoolExecutor(1) as pool,
    ):
        # A kept connection would die with its front end.
        server.http.headers["Connection"] = "close"
        assert_refused(server, {"prompt": "a", "n": 4}, 400, "--kv-cache-size")
        with client.completions.create(**LONG, stream=True):
            for front_end in (killed := server.front_ends()):
                assert not any("libtorch" in each.path for each in front_end.memory_maps())
                front_end.kill()
            wait_until(lambda: not any(front_end.is_running() for front_end in killed))
            wait_until(lambda: gauge(server, "kv_cache_pages_in_use") == 0)
        with client.completions.create(**LONG, stream=True) as old:
            reload = pool.submit(server.http.post, "/v2/repository/models/chat/load")
            wait_until(lambda: gauge(server, "kv_cache_pages") == 2 * PAGES)
            server.process.send_signal(signal.SIGTERM)
            (tmp_path / "hold").unlink()
            assert joined(old) == long_text() and reload.result().status_code == 200
        assert server.process.wait(60) == 0


def test_a_stream_ends_with_an_error_when_time_is_up_or_the_gpu_is_lost(chat_engine, tmp_path):
    (tmp_path / "hold").touch()
    with (
        serving(chat_engine, *FLAGS, "--timeout=1", controls=tmp_path) as server,
        server.openai_client() as client,
    ):
        late = server.http.post("/v1/completions", json={"prompt": "a", "stream": True})
        last = json.loads(late.text.split("data: ")[-1])
        assert "--timeout" in last["error"]["message"]
        with client.completions.create(**LONG, stream=True) as stream:
            (tmp_path / "fault").touch()
            with pytest.raises(openai.APIError, match="the GPU has failed"):
                joined(stream)
        assert server.process.wait(60) == 1
        assert "the GPU has failed" in server.log.read_text().splitlines()[-1]
        # The generator logs the step that failed.
        server.log.write_text("")
