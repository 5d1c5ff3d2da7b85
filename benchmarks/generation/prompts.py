"""A seeded model that generates, requests of skewed lengths, and a client that streams them."""

import asyncio
import io
import json
import time
from contextlib import closing
from http.client import HTTPResponse
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench
from ..server.process import Server
from .seeded import Work, build_seeded

# The median and the most tokens of a prompt, and of a reply, at real and at toy sizes.
_LENGTHS = {False: ((64, 512), (48, 256)), True: ((8, 32), (12, 48))}
_SIGMA = 0.8


class Asked(NamedTuple):
    prompt: str
    max_tokens: int


class Streamed(NamedTuple):
    """The times are on `time.monotonic`'s clock, which processes share."""

    sent: float
    # The server sends nothing before the first token.
    first: float
    ended: float
    raw: bytes

    def parsed(self) -> tuple[str, int]:
        """The text, and how many tokens it took."""
        connection: Any = SimpleNamespace(makefile=lambda _: io.BytesIO(self.raw))
        (reply := HTTPResponse(connection)).begin()
        events = (body := reply.read()).split(b"data: ")[1:]
        if events[-1:] != [b"[DONE]\n\n"]:
            raise RuntimeError(f"the server answered {reply.status}: {body[-300:]!r}")
        *chunks, last = map(json.loads, events[:-1])
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        return text, last["usage"]["completion_tokens"]


def engine_with_words(bench: Bench, work: Work, use: str) -> Path:
    """Each token is a word, such as `w17`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    model, folder = work.model("meta"), bench.folder / f"tokenizer-{use}"
    words = {f"▁w{token}": token for token in range(model.config.vocab_size)}
    backend = Tokenizer(models.WordLevel(words, "▁w0"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    for each in (tokenizer, model.config, model.generation_config):
        each.save_pretrained(folder)
    (_, prompt), (_, new) = _LENGTHS[work.tiny]
    options = {"tokenizer": folder, "max_input_len": prompt, "max_seq_len": prompt + new}
    if bench.device == "cpu":
        options |= {"backend": "onnxruntime", "precision": "fp32"}
    return build_seeded(bench, work, use, **options)


def draw_requests(work: Work, count: int) -> list[Asked]:
    """Both lengths are log-normal."""
    draw, vocabulary = np.random.default_rng(0), work.model("meta").config.vocab_size
    prompts, replies = (
        draw.lognormal(np.log(median), _SIGMA, count).round().clip(2, most).astype(int).tolist()
        for median, most in _LENGTHS[work.tiny]
    )
    texts = (" ".join(f"w{token}" for token in draw.integers(3, vocabulary, n)) for n in prompts)
    return [*map(Asked, texts, replies)]


def generated(engine: Any, requests: list[Asked]) -> list[str]:
    params = [engine_builder.SamplingParams(max_tokens=each.max_tokens) for each in requests]
    results = engine.generate([each.prompt for each in requests], params)
    return [result.outputs[0].text for result in results]


async def stream(port: int, asked: Asked, leaves: bool = False) -> Streamed:
    """It parses nothing, so that it is quick. If it `leaves`, it does so after the first token."""
    body = json.dumps(asked._asdict() | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    sent = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(f"{head}\r\n\r\n{body}".encode())
        raw, first = await reader.read(2**16), time.monotonic()
        raw += b"" if leaves else await reader.read()
    return Streamed(sent, first, time.monotonic(), raw)


def metric(server: Server, name: str, **labels: str) -> int:
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = (s for family in families for s in family.samples if s.name == f"serrate_{name}")
    return int(sum(s.value for s in samples if labels.items() <= s.labels.items()))
