"""The text of a model that generates: prompts become tokens here, and tokens become text."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ...engine_builder.batching.detokenizer import Detokenizer, TextStream
from ...engine_builder.batching.prompts import RequestReader
from ...engine_builder.batching.resolved_params import DecodingLimits
from ...engine_builder.batching.tokenizer import load_tokenizer
from ...engine_builder.format.generation import GenerationConfig
from .chat_template import ChatTemplate


class GenerationText:
    """Without a tokenizer, prompts are token ids and every text is empty."""

    def __init__(
        self, folder: Path, config: GenerationConfig, limits: DecodingLimits, saved: bytes | None
    ) -> None:
        """`saved` is the folder's tokenizer."""
        self.config, self.tokenizer = config, load_tokenizer(folder, saved) if saved else None
        self.read = RequestReader(config, limits, self.tokenizer)
        self._detokenizer = self.tokenizer and Detokenizer(self.tokenizer)
        template = config.chat_template
        self.chat = ChatTemplate(template, config.special_tokens) if template else None
        self.spelling = cache(self._spelling)

    def stream(self, prompt: Sequence[int], stop: Sequence[str]) -> TextStream | None:
        return self._detokenizer and TextStream(self._detokenizer, prompt, stop)

    def _spelling(self, token: int) -> str:
        """A token's own text, with U+FFFD for a part of a character."""
        if (tokenizer := self.tokenizer) is None:
            return f"token_id:{token}"
        # At the start of a text, a token would lose its space.
        before = tokenizer.encode("a", add_special_tokens=False).ids
        whole, start = (tokenizer.decode(ids, False) for ids in ([*before, token], before))
        return whole.removeprefix(start)
