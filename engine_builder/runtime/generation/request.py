"""A request: its tokens, held to the engine's limits, and how far it has come."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...batching.detokenizer import Detokenizer
from ...batching.outputs import RequestOutput
from ...batching.resolved_params import DecodingLimits, resolve_params
from ...batching.sampling_params import SamplingParams
from ...batching.tokenizer import CHARACTERS_PER_TOKEN
from ...errors import InputError, SerrateError
from ...format.generation import GenerationConfig
from ..decoding import Search, Variant, start_search

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Text, or token ids.
Prompt = str | Sequence[int]
Listener = Callable[["Request", RequestOutput | SerrateError], None]


@dataclass(eq=False)
class Request:
    # The encoder's tokens. The decoder's prompt is `search.prompt`.
    source: Sequence[int]
    search: Search
    listener: Listener | None = None
    streams: bool = False
    variant: Variant = field(default_factory=Variant)
    # While it runs: a row of the cache's tables for each of its sequences, and its pages.
    lanes: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    # How many tokens of each sequence have been given to the decoder.
    length: int = 0

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        return list(self.source or self.search.prompt)

    @property
    def slots(self) -> int:
        """The most keys that it stores. All its sequences share the prompt's."""
        params = self.search.params
        return len(self.source) + len(self.search.prompt) + params.width * (params.max_tokens - 1)


class RequestReader:
    """Threads may share one."""

    def __init__(
        self, config: GenerationConfig, limits: DecodingLimits, tokenizer: "Tokenizer | None"
    ) -> None:
        self._config, self._limits, self._tokenizer = config, limits, tokenizer
        self._detokenizer = tokenizer and Detokenizer(tokenizer)

    def __call__(
        self, prompt: Prompt, params: SamplingParams, decoder_prompt: Prompt | None
    ) -> Request:
        config = self._config
        if not isinstance(params, SamplingParams):
            raise InputError(f"the parameters are {params!r:.60} but must be a SamplingParams")
        tokens = self._tokens("the prompt", prompt, config.max_input_len, "--max-input-len", True)
        if not tokens:
            raise InputError("the prompt has no tokens but needs at least 1")
        if config.has_encoder:
            source, tokens = self._source(tokens), self._decoder_prompt(decoder_prompt)
        elif decoder_prompt is None:
            source = []
        else:
            raise InputError(
                "this model has no encoder; make the decoder prompt part of the prompt"
            )
        resolved = resolve_params(params, config.defaults, self._limits, tokens)
        return Request(source, start_search(resolved, tokens, self._detokenizer))

    def _source(self, tokens: list[int]) -> list[int]:
        for token in min(tokens), max(tokens):
            if not 0 <= token < self._config.source_vocab_size:
                raise InputError(
                    f"the prompt holds token {token} but the model's tokens are 0 to "
                    f"{self._config.source_vocab_size - 1}; use this model's tokenizer"
                )
        return tokens

    def _decoder_prompt(self, given: Prompt | None) -> list[int]:
        """As in transformers, the start token goes in front unless it is there."""
        start, most = self._config.decoder_start_token_id, self._config.max_seq_len
        given = [] if given is None else given
        tokens = self._tokens("the decoder prompt", given, most, "--max-seq-len", False)
        if start is None and not tokens:
            raise InputError(
                "the model does not say which token its decoder starts from; give a decoder "
                "prompt, or build it beside a generation_config.json with decoder_start_token_id"
            )
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    def _tokens(self, name: str, given: Any, most: int, flag: str, framed: bool) -> list[int]:
        """With `framed`, a text gets the tokenizer's special tokens."""
        limit = (
            f"this engine takes at most {most} tokens; shorten it, or build with a larger {flag}"
        )
        if isinstance(given, str):
            if len(given) > most * CHARACTERS_PER_TOKEN:
                raise InputError(f"{name} has {len(given)} characters but {limit}")
            given = self._encode(name, given, framed)
        try:
            if len(given) > most:
                raise InputError(f"{name} has {len(given)} tokens but {limit}")
            if not isinstance(given, bytes):
                return [*map(operator.index, given)]
        except TypeError:
            pass
        raise InputError(f"{name} is {given!r:.60} but must be a text or a list of token ids")

    def _encode(self, name: str, text: str, framed: bool) -> list[int]:
        if self._tokenizer is None:
            raise InputError(
                f"{name} is text but this engine has no tokenizer; give token ids, or build it "
                "with --tokenizer"
            )
        try:
            # Unlike `encode`, this lets other threads run.
            return self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        except TypeError:
            raise InputError(f"{name} holds a lone surrogate, which is not text") from None
