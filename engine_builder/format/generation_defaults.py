"""What a model's `generation_config.json` says, as `config.json` keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from ..errors import BuildError

EarlyStopping = bool | Literal["never"]


@dataclass
class GenerationDefaults:
    """The names and meanings are transformers'. So are the defaults, but for lengths and top_k."""

    eos_token_id: list[int] = field(default_factory=list)
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    bad_words_ids: list[list[int]] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    stop_strings: list[Annotated[str, Field(min_length=1)]] = field(default_factory=list)
    # The two lengths count the decoder's prompt too.
    max_length: int | None = None
    min_length: int = 0
    max_new_tokens: PositiveInt | None = None
    min_new_tokens: int | None = None
    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: int = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    num_beams: PositiveInt = 1
    num_return_sequences: PositiveInt = 1
    length_penalty: Annotated[float, Field(ge=-20, le=20)] = 1.0
    early_stopping: EarlyStopping = False
    renormalize_logits: bool = False


_HONOURED = {each.name for each in fields(GenerationDefaults)}
# These name the model's input tokens, or say how transformers runs it and what it returns.
_HARMLESS = {"bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"}
_HARMLESS |= {"use_cache", "max_cache_len", "prefill_chunk_size", "disable_compile", "low_memory"}
_HARMLESS |= {"num_assistant_tokens", "num_assistant_tokens_schedule", "target_lookbehind"}
_HARMLESS_PREFIXES = ("_", "output_", "return_", "cache_", "compile_", "assistant_")
# The settings that do nothing at 1. The others do nothing at 0.
_OFF_AT_ONE = {"typical_p", "encoder_repetition_penalty", "num_beam_groups", "guidance_scale"}
# A catalog alone says which tokens may follow, and where a sequence ends.
_REPLACED_BY_CATALOG = {"forced_eos_token_id", "bad_words_ids", "suppress_tokens", "stop_strings"}
_REPLACED_BY_CATALOG |= {"max_length", "min_length", "max_new_tokens", "min_new_tokens"}
_REPLACED_BY_CATALOG |= {"no_repeat_ngram_size"}


def read_generation_defaults(settings: Mapping[str, Any], vocab_size: int) -> GenerationDefaults:
    """`settings` is the parsed `generation_config.json`. Raises `BuildError`."""
    given = {name: settings[name] for name in _HONOURED if settings.get(name) is not None}
    for name in given.keys() & {"eos_token_id", "stop_strings"}:
        given[name] = _listed(given[name])
    if "forced_eos_token_id" in given:
        given["forced_eos_token_id"] = next(iter(_listed(given["forced_eos_token_id"])), None)
    try:
        defaults = TypeAdapter(GenerationDefaults).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise BuildError(
            f"generation_config.json has {first['input']!r:.60} in {first['loc'][0]}: "
            f"{first['msg'].lower()}; correct the file"
        ) from None
    # As in transformers, an end token that the model cannot give is never met.
    defaults.eos_token_id = [token for token in defaults.eos_token_id if 0 <= token < vocab_size]
    defaults.bad_words_ids = [word for word in defaults.bad_words_ids if word]
    named = {
        "forced_bos_token_id": [defaults.forced_bos_token_id or 0],
        "forced_eos_token_id": [defaults.forced_eos_token_id or 0],
        "suppress_tokens": defaults.suppress_tokens,
        "bad_words_ids": [token for word in defaults.bad_words_ids for token in word],
    }
    for name, tokens in named.items():
        if outside := [token for token in tokens if not 0 <= token < vocab_size]:
            raise BuildError(
                f"generation_config.json has token {outside[0]} in {name} but the model's tokens "
                f"are 0 to {vocab_size - 1}; correct the file"
            )
    return defaults


def unhonoured_settings(settings: Mapping[str, Any], has_catalog: bool = False) -> list[str]:
    """Each setting that would change transformers' tokens and does not change ours."""
    honoured = _HONOURED - _REPLACED_BY_CATALOG if has_catalog else _HONOURED
    names = [
        name
        for name, value in settings.items()
        if name not in honoured | _HARMLESS
        and not name.startswith(_HARMLESS_PREFIXES)
        and (value not in (None, 1) if name in _OFF_AT_ONE else value)
    ]
    if settings.get("do_sample") and (settings.get("num_beams") or 1) > 1:
        names.append("do_sample")
    if not has_catalog and len(_listed(settings.get("forced_eos_token_id"))) > 1:
        names.append("forced_eos_token_id")
    return [f"{name}={settings[name]!r:.60}" for name in sorted(names)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
