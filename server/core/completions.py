"""One request's work on a model that generates: its prompts are read, and its choices grow."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...engine_builder.batching.outputs import CompletionOutput, FinishReason
from ...engine_builder.batching.prompts import CheckedRequest, Prompt
from ...engine_builder.batching.sampling_params import SamplingParams
from ...engine_builder.batching.tokenizer import CHARACTERS_PER_TOKEN
from ...engine_builder.errors import InputError
from . import tracing
from .errors import RequestError
from .generation_text import GenerationText
from .memory import Reservation
from .offload import in_turn, offload_if_slow
from .service import ModelService
from .streams import Inbox

# The most sequences of one request, over all its prompts.
MAX_SEQUENCES = 2048
# In bytes that could be copied meanwhile. So a prompt of up to 16 KiB is read on the event loop.
_CHARACTER_COST = 64
# A token's id and text, and one log-probability, as Python objects and in the reply.
_TOKEN_BYTES, _LOGPROB_BYTES = 64, 512
# This many tokens take a few milliseconds to detokenize.
_STEP_TOKENS = 512


class Logprobs(NamedTuple):
    token: int
    # Where its text begins in the choice's, in characters.
    offset: int
    # By token: the likeliest in order, and then this one if it is not among them.
    values: dict[int, float]


@dataclass(slots=True)
class Delta:
    """What a choice has gained since it was last taken."""

    index: int
    is_first: bool
    pieces: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class _Choice:
    def __init__(self, request: CheckedRequest, text: GenerationText) -> None:
        self._end_tokens, self._characters = request.params.end_tokens, 0
        self._text = text.stream(request.prompt, request.params.stop)

    def add(self, output: CompletionOutput, delta: Delta) -> None:
        text = self._text
        for at, token in enumerate(output.token_ids):
            if output.logprobs:
                offset = self._characters + len(text.held) if text else 0
                delta.logprobs.append(Logprobs(token, offset, output.logprobs[at]))
            if text and token not in self._end_tokens:
                delta.pieces.append(piece := text.add(token))
                self._characters += len(piece)
        delta.token_ids += output.token_ids
        delta.finish_reason = output.finish_reason
        if text and output.finish_reason:
            delta.pieces.append(text.finish())


class Completion:
    """Call `read` or `read_chat`. Then, while `running`, `advance` and `take` until `is_done`."""

    def __init__(self, model: str, service: ModelService, memory: Reservation) -> None:
        assert service.generation is not None
        self.model, self.text, self.memory = model, service.generation, memory
        self._service = service
        self.prompt_tokens = self.completion_tokens = 0
        self._requests: list[CheckedRequest] = []
        self._choices: dict[int, _Choice] = {}
        self._deltas: dict[int, Delta] = {}
        self._inbox = Inbox(0)

    @property
    def is_done(self) -> bool:
        return not self._inbox.unfinished

    async def read(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        decoder_prompt: Prompt | None = None,
        framed: bool = True,
    ) -> None:
        """The most that the reply can take is reserved now, so that none is refused midway."""
        with tracing.span("tokenize"):
            for index, prompt in enumerate(prompts):
                cost = _CHARACTER_COST * (len(prompt) + len(decoder_prompt or ""))
                given = prompt, params, decoder_prompt, framed
                try:
                    request = await offload_if_slow(cost, self.text.read, *given)
                except InputError as error:
                    raise InputError(
                        f"prompt {index}: " * (len(prompts) > 1) + str(error)
                    ) from None
                self._add(request, len(prompts))
                if len(prompts) > 1:
                    await asyncio.sleep(0)

    async def read_chat(
        self,
        messages: Sequence[Mapping[str, str]],
        variables: Mapping[str, Any],
        params: SamplingParams,
    ) -> None:
        if (template := self.text.chat) is None:
            raise RequestError(
                f"model {self.model!r} has no chat template; send a prompt to /v1/completions"
            )
        size = sum(len(text) for message in messages for text in message.values())
        size += sum(len(value) for value in variables.values() if isinstance(value, str))
        if size > (most := self.text.config.max_input_len) * CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"the messages have {size} characters but this engine takes at most {most} "
                "tokens; shorten them, or build with a larger --max-input-len"
            )
        prompt = await offload_if_slow(_CHARACTER_COST * size, template.render, messages, variables)
        await self.read([prompt], params, framed=False)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leaving it cancels what has not finished, and frees its pages."""
        self._inbox = Inbox(len(self._requests))
        close = self._service.stream(self._requests, self._inbox.put)
        try:
            yield
        finally:
            close()

    async def advance(self) -> None:
        """Waits for tokens, and adds all that have come to the choices."""
        since_turn = 0
        for prompt, output in await self._inbox.take():
            # Beams come whole, and a slow reader's tokens pile up.
            if (since_turn := since_turn + len(output.token_ids)) > _STEP_TOKENS:
                await in_turn(self._grow, prompt, output)
            else:
                self._grow(prompt, output)

    def take(self) -> list[Delta]:
        """Of each choice that has grown since the last call."""
        deltas, self._deltas = self._deltas, {}
        return [deltas[index] for index in sorted(deltas)]

    def _add(self, request: CheckedRequest, prompts: int) -> None:
        source, prompt, params = request
        if prompts * params.width > MAX_SEQUENCES:
            raise RequestError(
                f"{prompts} prompts of {params.width} sequences each are past the limit of "
                f"{MAX_SEQUENCES} sequences; send several requests"
            )
        logprobs = 0 if params.logprobs is None else params.logprobs + 1
        new = params.n * params.max_tokens * (_TOKEN_BYTES + logprobs * _LOGPROB_BYTES)
        self.memory.add(new + (len(source) + len(prompt)) * _TOKEN_BYTES)
        self._requests.append(request)
        # A decoder's start token is not the client's.
        self.prompt_tokens += len(source) + len(prompt) - bool(source)

    def _grow(self, prompt: int, output: CompletionOutput) -> None:
        request = self._requests[prompt]
        index = prompt * request.params.n + output.index
        if is_first := index not in self._choices:
            self._choices[index] = _Choice(request, self.text)
        if index not in self._deltas:
            self._deltas[index] = Delta(index, is_first)
        self._choices[index].add(output, self._deltas[index])
        self.completion_tokens += len(output.token_ids)
