"""What a model's files say of generating, beside its graph."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ...format.generation_defaults import GenerationDefaults
from ..text.files import read_json

START_TOKENS = ("decoder_start_token_id", "bos_token_id")
# How transformers names the classes that generate.
_HEADS = re.compile(r"(ForCausalLM|ForConditionalGeneration|LMHeadModel|MTModel)\b")


@dataclass(frozen=True)
class GenerationFiles:
    # generation_config.json.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The most tokens that the config or the tokenizer states.
    stated_len: int | None = None
    # tokenizer.json.
    tokenizer: str | None = None
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    # For the report.
    notes: Sequence[str] = ()


def is_generator(name: str) -> bool:
    """Whether the files of a folder, or of a hub name, say that the model generates."""
    if read_json(name, "modules.json"):
        return False
    return bool(_HEADS.search(str((read_json(name, "config.json") or {}).get("architectures"))))


def read_files(name: str) -> GenerationFiles:
    """From a folder or a hub name, which need have neither of the two configs."""
    config = read_json(name, "config.json") or {}
    if (settings := read_json(name, "generation_config.json")) is None:
        # Older models keep their settings in config.json.
        known = (*START_TOKENS, *(each.name for each in fields(GenerationDefaults)))
        settings = {key: config[key] for key in known if key in config}
    lengths = (config.get(key) for key in ("max_position_embeddings", "n_positions"))
    stated = next((int(n) for n in lengths if isinstance(n, int | float) and 1 < n < 2**31), None)
    return GenerationFiles(settings, stated)
