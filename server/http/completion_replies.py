"""Writes a completion as OpenAI's API does: whole, or in chunks as server-sent events."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Any, ClassVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from ...engine_builder.errors import SerrateError
from ..core.completions import Completion, Delta, Logprobs
from ..core.offload import in_turn
from .completion_requests import GenerationRequest
from .replies import OBJECT_VALUES, STEP_VALUES, json_bytes, list_reply
from .statuses import error_reply

# JSON has no infinity, so OpenAI gives this for a token that cannot occur.
_LEAST_LOGPROB = -9999.0
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without it nginx would hold the tokens back.
    (b"x-accel-buffering", b"no"),
]


class Writer(ABC):
    # How the reply's id begins, and its `object` when it is whole and when it is a chunk.
    names: ClassVar[tuple[str, str, str]]

    def __init__(self, completion: Completion, fields: GenerationRequest, top: int | None) -> None:
        """`top` is how many of the likeliest tokens to list, or None for no log-probabilities."""
        self.completion, self._top, self._streams = completion, top, fields.stream
        self._spelling = completion.text.spelling
        self._with_ids = fields.return_token_ids or completion.text.tokenizer is None
        self._with_usage = fields.stream_options.include_usage
        prefix, whole, chunk = self.names
        self._head = {
            "id": f"{prefix}-{os.urandom(12).hex()}",
            "object": chunk if fields.stream else whole,
            "created": int(time.time()),
            "model": completion.model,
        }

    async def whole(self) -> Response:
        deltas = self.completion.take()
        return await list_reply(
            lambda part: [*map(self._choice, deltas[part])],
            len(deltas),
            max(map(self._values, deltas)),
            self.completion.memory,
            lambda choices: {**self._head, "choices": choices, "usage": self._usage()},
        )

    async def events(self) -> bytes:
        """For all that is new. A token that shows nothing yet gets none."""
        events, values = [], 0
        for delta in filter(self._shows, self.completion.take()):
            is_long = (values := values + self._values(delta)) > STEP_VALUES
            events.append(await in_turn(self._chunk, delta) if is_long else self._chunk(delta))
        return b"".join(events)

    def last_events(self) -> Iterator[bytes]:
        if self._with_usage:
            yield _event(json_bytes({**self._head, "choices": [], "usage": self._usage()}))
        yield _event(b"[DONE]")

    @abstractmethod
    def _text(self, text: str, is_first: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, tokens: list[Logprobs]) -> dict[str, Any]: ...

    def _shows(self, delta: Delta) -> bool:
        has_more = delta.is_first or delta.finish_reason or delta.logprobs or self._with_ids
        return bool(has_more) or any(delta.pieces)

    def _values(self, delta: Delta) -> int:
        each = 1 if self._top is None else (self._top + 1) * OBJECT_VALUES
        return OBJECT_VALUES + each * len(delta.token_ids)

    def _chunk(self, delta: Delta) -> bytes:
        usage = {"usage": None} if self._with_usage else {}
        return _event(json_bytes({**self._head, "choices": [self._choice(delta)], **usage}))

    def _choice(self, delta: Delta) -> dict[str, Any]:
        return {
            "index": delta.index,
            **self._text("".join(delta.pieces), delta.is_first),
            "logprobs": None if self._top is None else self._logprobs(delta.logprobs),
            "finish_reason": delta.finish_reason,
            **({"token_ids": delta.token_ids} if self._with_ids else {}),
        }

    def _usage(self) -> dict[str, int]:
        read, made = self.completion.prompt_tokens, self.completion.completion_tokens
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


class TextWriter(Writer):
    names = "cmpl", "text_completion", "text_completion"

    def _text(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, tokens: list[Logprobs]) -> dict[str, Any]:
        return {
            "tokens": [self._spelling(each.token) for each in tokens],
            "token_logprobs": [max(each.values[each.token], _LEAST_LOGPROB) for each in tokens],
            "top_logprobs": [self._by_spelling(each.values) for each in tokens],
            "text_offset": [each.offset for each in tokens],
        }

    def _by_spelling(self, values: dict[int, float]) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest stands."""
        found: dict[str, float] = {}
        for token, value in values.items():
            found.setdefault(self._spelling(token), max(value, _LEAST_LOGPROB))
        return found


class ChatWriter(Writer):
    names = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str, is_first: bool) -> dict[str, Any]:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if self._streams else "message": message}

    def _logprobs(self, tokens: list[Logprobs]) -> dict[str, Any]:
        def entry(each: Logprobs) -> dict[str, Any]:
            top = [self._token(*pair) for pair in [*each.values.items()][: self._top]]
            return {**self._token(each.token, each.values[each.token]), "top_logprobs": top}

        return {"content": [*map(entry, tokens)]}

    def _token(self, token: int, value: float) -> dict[str, Any]:
        text = self._spelling(token)
        encoded = None if "\ufffd" in text else [*text.encode()]
        return {"token": text, "logprob": max(value, _LEAST_LOGPROB), "bytes": encoded}


class EventStream(Response):
    """It takes over the request's admission, so the task that makes one must send it."""

    def __init__(self, writer: Writer, admitted: AsyncExitStack) -> None:
        self.status_code, self.background, self.raw_headers = 200, None, [*_EVENT_HEADERS]
        self._writer, self._admitted = writer, admitted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, completion, fault = self._writer, self._writer.completion, None
        try:
            async with self._admitted:
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
                while True:
                    # This waits for a slow reader, whose next chunks then hold several tokens.
                    if events := await writer.events():
                        await send(
                            {"type": "http.response.body", "body": events, "more_body": True}
                        )
                    if completion.is_done:
                        break
                    await completion.advance()
            last = b"".join(writer.last_events())
        except Exception as error:
            # The status has gone out, so OpenAI's clients look for an error in an event.
            last = _event(bytes((await error_reply(Request(scope), error)).body))
            fault = None if isinstance(error, SerrateError) else error
        await send({"type": "http.response.body", "body": last})
        if fault is not None:
            raise fault


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
