"""A request's `SamplingParams`, completed from the model's defaults and held to the limits."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..errors import InputError
from ..format.generation_defaults import EarlyStopping, GenerationDefaults
from .sampling_params import SamplingParams

T = TypeVar("T")
# Each of these could cut an item of a catalog short, or leave it no way to end.
_NOT_WITH_CATALOG = ("min_tokens", "no_repeat_ngram_size", "stop", "stop_token_ids")


@dataclass(frozen=True)
class DecodingLimits:
    # The width of the logits.
    vocab_size: int
    # The decoder's prompt and the new tokens together.
    max_seq_len: int
    max_beam_width: int
    # How many sequences one request may sample.
    max_sequences: int
    # `Catalog.longest_item`, or 0 for an engine with no catalog.
    longest_item: int = 0


@dataclass(frozen=True)
class ResolvedParams:
    """`SamplingParams` with nothing left out."""

    # How many sequences are decoded, as beams or apart, and how many of them are returned.
    width: int
    n: int
    use_beam_search: bool
    max_tokens: int
    min_tokens: int
    # 0 unless the request samples. Then top_k is 0 and top_p is 1, which keep every token.
    temperature: float
    top_k: int
    top_p: float
    seed: int
    repetition_penalty: float
    no_repeat_ngram_size: int
    length_penalty: float
    early_stopping: EarlyStopping
    logprobs: int | None
    stop: tuple[str, ...]
    end_tokens: tuple[int, ...]
    forced_first: int | None
    forced_last: int | None

    @property
    def needs_logprobs(self) -> bool:
        """They also rank samples, where only the best are returned."""
        return self.logprobs is not None or (self.width > self.n and not self.use_beam_search)


def resolve_params(
    params: SamplingParams,
    defaults: GenerationDefaults,
    limits: DecodingLimits,
    prompt: Sequence[int],
) -> ResolvedParams:
    """`prompt` is what the decoder starts from, with its start token. Raises `InputError`."""
    check_tokens("the prompt", prompt, limits.vocab_size)
    check_tokens("stop_token_ids", params.stop_token_ids or (), limits.vocab_size)
    beams, width, n = _widths(params, defaults, limits)
    samples = defaults.do_sample or params.truncates
    temperature = _given(params.temperature, defaults.temperature if samples else 0.0)
    if beams:
        temperature = 0.0
    elif width > n and not samples and params.temperature is None:
        raise InputError(
            f"best_of is {width} but this model decodes greedily, so all would be alike; give "
            "use_beam_search or a temperature"
        )
    top_k = _given(params.top_k, defaults.top_k)
    if limits.longest_item:
        min_tokens, max_tokens = 0, _catalog_length(params, limits, len(prompt))
        ngram_size, stop, end_tokens, forced_last = 0, (), (), None
    else:
        min_tokens, max_tokens = _lengths(params, defaults, limits, len(prompt))
        ngram_size = _given(params.no_repeat_ngram_size, defaults.no_repeat_ngram_size)
        stop, forced_last = _given(params.stop, defaults.stop_strings), defaults.forced_eos_token_id
        end_tokens = [] if params.ignore_eos else defaults.eos_token_id
        end_tokens = [*end_tokens, *(params.stop_token_ids or ())]
    return ResolvedParams(
        width=width,
        n=n,
        # As in transformers, one beam is greedy decoding.
        use_beam_search=beams and width > 1,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        temperature=temperature,
        top_k=top_k if temperature and 0 < top_k < limits.vocab_size else 0,
        top_p=_given(params.top_p, defaults.top_p) if temperature else 1.0,
        seed=_given(params.seed, secrets.randbits(63) if temperature else 0),
        repetition_penalty=_given(params.repetition_penalty, defaults.repetition_penalty),
        no_repeat_ngram_size=ngram_size,
        length_penalty=_given(params.length_penalty, defaults.length_penalty),
        early_stopping=_given(params.early_stopping, defaults.early_stopping),
        logprobs=params.logprobs and min(params.logprobs, limits.vocab_size),
        stop=tuple(stop),
        end_tokens=tuple(end_tokens),
        # As in transformers, a longer prompt has taken the first token's place.
        forced_first=defaults.forced_bos_token_id if len(prompt) == 1 else None,
        forced_last=forced_last,
    )


def _given(value: T | None, default: T) -> T:
    return default if value is None else value


def check_tokens(name: str, tokens: Sequence[int], vocab_size: int) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            raise InputError(
                f"{name} holds token {token} but the model's tokens are 0 to "
                f"{vocab_size - 1}; use this model's tokenizer"
            )


def _widths(
    params: SamplingParams, defaults: GenerationDefaults, limits: DecodingLimits
) -> tuple[bool, int, int]:
    """Whether to search with beams, how many sequences to decode, and how many to return."""
    models_width = min(defaults.num_beams, limits.max_beam_width)
    chose_otherwise = params.temperature is not None or params.truncates
    beams = _given(params.use_beam_search, models_width > 1 and not chose_otherwise)
    n = params.n or defaults.num_return_sequences
    # A client that sends n=1 by habit has not asked to lose the model's own beams.
    inherits_width = beams and not (params.use_beam_search and params.n)
    width = params.best_of or (max(n, models_width) if inherits_width else n)
    name = "best_of" if params.best_of else "n"
    if beams and width > limits.max_beam_width:
        raise InputError(
            f"{name} asks for {width} beams but this engine takes at most "
            f"{limits.max_beam_width}; lower it, or build with a larger --max-beam-width"
        )
    if not beams and width > limits.max_sequences:
        raise InputError(
            f"{name} is {width} but this engine decodes at most {limits.max_sequences} sequences "
            "at once; lower it, or send several requests"
        )
    return beams, width, min(n, width)


def _lengths(
    params: SamplingParams, defaults: GenerationDefaults, limits: DecodingLimits, prompt_length: int
) -> tuple[int, int]:
    """The least and the most new tokens."""
    room = limits.max_seq_len - prompt_length
    asked = "max_tokens" if params.max_tokens else "min_tokens"
    _check_room(asked, params.max_tokens or params.min_tokens or 1, limits, prompt_length)
    most = defaults.max_new_tokens or (defaults.max_length or limits.max_seq_len) - prompt_length
    most = params.max_tokens or max(min(most, room), params.min_tokens or 0)
    if most < 1:
        raise InputError(
            f"the prompt has {prompt_length} tokens but the model's max_length is "
            f"{defaults.max_length}; give max_tokens"
        )
    least = _given(defaults.min_new_tokens, max(defaults.min_length - prompt_length, 0))
    return _given(params.min_tokens, least), most


def _catalog_length(params: SamplingParams, limits: DecodingLimits, prompt_length: int) -> int:
    for name in _NOT_WITH_CATALOG:
        if getattr(params, name):
            raise InputError(f"this engine gives only whole items of its catalog; leave out {name}")
    longest = limits.longest_item
    if params.max_tokens and params.max_tokens < longest:
        raise InputError(
            f"max_tokens is {params.max_tokens} but the catalog's longest item has {longest} "
            "tokens; raise it, or leave it out"
        )
    _check_room("the catalog's longest item", longest, limits, prompt_length)
    return longest


def _check_room(name: str, tokens: int, limits: DecodingLimits, prompt_length: int) -> None:
    remedy = "or build with a larger --max-seq-len"
    if not 0 < prompt_length < limits.max_seq_len:
        raise InputError(
            f"the prompt has {prompt_length} tokens but this engine takes 1 to "
            f"{limits.max_seq_len - 1}; change it, {remedy}"
        )
    if prompt_length + tokens > limits.max_seq_len:
        raise InputError(
            f"{name} needs {tokens} tokens and the prompt has {prompt_length}, but this engine "
            f"takes {limits.max_seq_len} in all; shorten one, {remedy}"
        )
