"""What a request may ask of decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ..errors import InputError
from ..format.generation_defaults import EarlyStopping

MAX_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256

_LARGEST = 2**31 - 1
# The kind of each number, and its least and greatest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, _LARGEST),
    "min_tokens": (int, 0, _LARGEST),
    "temperature": (float, 0, 10**6),
    "top_k": (int, -1, _LARGEST),
    "top_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "repetition_penalty": (float, 0.001, 1000),
    "n": (int, 1, _LARGEST),
    "best_of": (int, 1, _LARGEST),
    "length_penalty": (float, -20, 20),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "no_repeat_ngram_size": (int, 0, 64),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens. What is None comes from the model's `generation_config.json`.

    docs/decoding.md describes each field. A bad value raises `InputError`.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    stop: str | Sequence[str] | None = None
    n: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    logprobs: int | None = None
    no_repeat_ngram_size: int | None = None
    early_stopping: EarlyStopping | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))
        for lower, upper in ("min_tokens", "max_tokens"), ("n", "best_of"):
            low, high = getattr(self, lower), getattr(self, upper)
            if low and high and low > high:
                raise InputError(f"{lower} is {low} but {upper} is {high}; raise {upper}")
        if self.use_beam_search and (self.truncates or self.temperature not in (None, 0, 1)):
            raise InputError(
                f"use_beam_search does not sample, but temperature is {self.temperature}, top_k "
                f"{self.top_k} and top_p {self.top_p}; leave those out, or search without beams"
            )

    @property
    def truncates(self) -> bool:
        """Whether top_k or top_p leaves out any token."""
        return (self.top_k or 0) > 0 or self.top_p not in (None, 1)


def _checked(name: str, value: Any) -> Any:
    """The value in plain, immutable types."""
    if name in _RANGES:
        return _number(name, value, *_RANGES[name])
    if name == "stop":
        stops = _short_list(name, [value] if isinstance(value, str) else value)
        for stop in stops:
            if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
                raise _bad("a stop", stop, f"a string of 1 to {MAX_STOP_LENGTH} characters")
        return stops
    if name == "stop_token_ids":
        tokens = _short_list(name, value)
        return tuple(_number("one of stop_token_ids", each, int, 0, _LARGEST) for each in tokens)
    may_be_never = name == "early_stopping"
    if not isinstance(value, bool) and not (may_be_never and value == "never"):
        raise _bad(name, value, 'true, false or "never"' if may_be_never else "true or false")
    return value


def _number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    is_number = issubclass(type(value), Integral if kind is int else Real)
    if not is_number or type(value) is bool or not least <= value <= most:
        noun = "an integer" if kind is int else "a number"
        raise _bad(name, value, f"{noun} from {least} to {most}")
    return kind(value)


def _short_list(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise _bad(name, value, "a list")
    if len(value) > MAX_STOPS:
        raise InputError(f"{name} has {len(value)} entries; give at most {MAX_STOPS}")
    return tuple(value)


def _bad(name: str, value: Any, wanted: str) -> InputError:
    return InputError(f"{name} is {value!r:.60}; give {wanted}")
