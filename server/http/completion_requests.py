"""The bodies of `/v1/completions` and `/v1/chat/completions`: OpenAI's, with `SamplingParams`."""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from ...engine_builder.batching.prompts import Prompt
from ...engine_builder.batching.sampling_params import MAX_LOGPROBS, SamplingParams
from ..core.errors import RequestError, quoted
from ..core.tasks import GENERATE
from .json_body import as_integer
from .text_requests import MAX_TEXTS, WHOLE, Fields, TextRequest, items_of

_Whole = Annotated[int, WHOLE]
_SAMPLING = [each.name for each in fields(SamplingParams)]
_ANY = object()


class _OpenAIFields(Fields):
    # Fields that this server lacks, with the values at which they change nothing.
    lacked: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_lacked(cls, given: Any) -> Any:
        """pydantic runs this before the check of unknown fields."""
        if not isinstance(given, dict):
            return given
        for name, idle in cls.lacked.items():
            if (value := given.get(name)) is not None and idle is not _ANY and value not in idle:
                raise RequestError(
                    f"{name!r} is {quoted(value)} but this server does not support it; leave it out"
                )
        return {k: v for k, v in given.items() if v is not None and k not in cls.lacked}


class _StreamOptions(_OpenAIFields):
    lacked = {"include_obfuscation": [False], "continuous_usage_stats": [False]}  # noqa: RUF012
    include_usage: bool = False


class GenerationRequest(_OpenAIFields, TextRequest):
    """`SamplingParams` holds the ranges. What is left out is the model's own."""

    tasks = (GENERATE,)
    lacked = {  # noqa: RUF012
        "echo": [False],
        "frequency_penalty": [0],
        "logit_bias": [{}],
        "min_p": [0],
        "presence_penalty": [0],
        "priority": [0],
        "response_format": [{"type": "text"}],
        "suffix": [""],
        "user": _ANY,
    }

    priority: SkipJsonSchema[int | None] = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = Field(False, description="Always, for a model with no tokenizer.")
    max_tokens: _Whole | None = None
    min_tokens: _Whole | None = None
    temperature: float | None = None
    top_k: _Whole | None = None
    top_p: float | None = None
    seed: _Whole | None = None
    repetition_penalty: float | None = None
    stop: Any = Field(None, description="A text or a list of texts.")
    n: _Whole | None = None
    best_of: _Whole | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    no_repeat_ngram_size: _Whole | None = None
    early_stopping: Any = Field(None, description='true, false or "never".')
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[_Whole], Field(fail_fast=True)] | None = None

    def sampling_params(self, **instead: Any) -> SamplingParams:
        return SamplingParams(**{name: getattr(self, name) for name in _SAMPLING} | instead)


class CompletionRequest(GenerationRequest):
    prompt: Any = Field(
        description="A text, a list of token ids, or a list of either.", examples=["Hello"]
    )
    decoder_prompt: Any = Field(None, description="How an encoder-decoder's output begins.")
    logprobs: _Whole | None = None

    def prompts(self) -> list[Prompt]:
        return [_prompt("prompt", each) for each in items_of("prompt", self.prompt, str, list)]

    def decoder_start(self) -> Prompt | None:
        given = self.decoder_prompt
        return None if given is None else _prompt("decoder_prompt", given)


def _prompt(name: str, given: Any) -> Prompt:
    if type(given) is str:
        return given
    # Only a list that holds a float, such as 1.0, is walked in Python.
    if type(given) is list and (kinds := set(map(type, given))) <= {int, float}:
        ids = [*map(as_integer, given)] if float in kinds else given
        if float not in map(type, ids):
            return ids
    raise RequestError(f"{name!r} has {quoted(given)} but must have a text or a list of token ids")


class _Message(_OpenAIFields):
    # A client sends these back with a reply that it was given.
    lacked = {"annotations": [[]], "tool_calls": [[]]}  # noqa: RUF012
    role: Literal["system", "developer", "user", "assistant"]
    content: Any = Field(description="A text, or a list of parts whose type is text.")
    name: str | None = None

    def plain(self, index: int) -> dict[str, str]:
        """As templates expect it. They know OpenAI's `developer` as `system`."""
        role = "system" if self.role == "developer" else self.role
        parts = self.content if type(self.content) is list else [self.content]
        texts = [p.get("text") if type(p) is dict and p.get("type") == "text" else p for p in parts]
        for text in texts:
            if type(text) is not str:
                raise RequestError(
                    f"'messages.{index}.content' has {quoted(text)} but this server takes only "
                    'text; give a text, or parts such as {"type": "text", "text": "Hello"}'
                )
        named = {} if self.name is None else {"name": self.name}
        return {"role": role, "content": "\n".join(texts), **named}  # pyright: ignore


class ChatRequest(GenerationRequest):
    lacked = GenerationRequest.lacked | {
        "function_call": ["none", "auto"],
        "functions": [[]],
        "metadata": _ANY,
        "modalities": [["text"]],
        "parallel_tool_calls": _ANY,
        "prompt_cache_key": _ANY,
        "safety_identifier": _ANY,
        "service_tier": ["auto", "default"],
        "store": [False],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
    }

    messages: list[_Message] = Field(
        min_length=1,
        max_length=MAX_TEXTS,
        fail_fast=True,
        examples=[[{"role": "user", "content": "Hello"}]],
    )
    max_completion_tokens: _Whole | None = Field(None, description="The same as max_tokens.")
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE] = 0
    chat_template_kwargs: dict[str, Any] = Field({}, description="Switches of the template.")

    def chat(self) -> list[dict[str, str]]:
        return [message.plain(index) for index, message in enumerate(self.messages)]

    def variables(self) -> dict[str, Any]:
        for name, value in self.chat_template_kwargs.items():
            if isinstance(value, list | dict):
                raise RequestError(
                    f"'chat_template_kwargs' has {quoted(value)} under {quoted(name)} but takes "
                    "only texts, numbers, true and false"
                )
        return self.chat_template_kwargs

    def sampling_params(self, **instead: Any) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("'top_logprobs' needs \"logprobs\": true; add it, or leave both out")
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise RequestError(
                f"'max_tokens' is {self.max_tokens} but 'max_completion_tokens' is "
                f"{self.max_completion_tokens}; give one of them"
            )
        logprobs = self.top_logprobs if self.logprobs else None
        return super().sampling_params(max_tokens=next(iter(limits), None), logprobs=logprobs)
