"""A request to generate becomes tokens and parameters, held to the engine's limits."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InputError
from ..format.generation import GenerationConfig
from .resolved_params import DecodingLimits, ResolvedParams, check_tokens, resolve_params
from .sampling_params import SamplingParams
from .tokenizer import CHARACTERS_PER_TOKEN

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Text, or token ids.
Prompt = str | Sequence[int]


class CheckedRequest(NamedTuple):
    # The encoder's tokens, and the decoder's.
    source: list[int]
    prompt: list[int]
    params: ResolvedParams


class RequestReader:
    """Threads may share one."""

    def __init__(
        self, config: GenerationConfig, limits: DecodingLimits, tokenizer: "Tokenizer | None"
    ) -> None:
        self._config, self._limits, self._tokenizer = config, limits, tokenizer

    def __call__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        decoder_prompt: Prompt | None,
        framed: bool = True,
    ) -> CheckedRequest:
        """With `framed`, a text gets the tokenizer's special tokens. A chat spells its own."""
        config = self._config
        if not isinstance(params, SamplingParams):
            raise InputError(f"the parameters are {params!r:.60} but must be a SamplingParams")
        tokens = self._tokens("the prompt", prompt, config.max_input_len, "--max-input-len", framed)
        if not tokens:
            raise InputError("the prompt has no tokens but needs at least 1")
        if config.has_encoder:
            check_tokens("the prompt", tokens, config.source_vocab_size)
            source, tokens = tokens, self._decoder_prompt(decoder_prompt)
        elif decoder_prompt is None:
            source = []
        else:
            raise InputError(
                "this model has no encoder; make the decoder prompt part of the prompt"
            )
        resolved = resolve_params(params, config.defaults, self._limits, tokens)
        return CheckedRequest(source, tokens, resolved)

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
