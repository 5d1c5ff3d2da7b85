"""What a model's files say of generating, beside its graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class GenerationFiles:
    # generation_config.json.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # tokenizer.json.
    tokenizer: str | None = None
    # The most tokens that the tokenizer or the config states.
    stated_len: int | None = None
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
