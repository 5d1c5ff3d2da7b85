"""What `config.json` says of an engine that generates, and the names in that engine's graph.

The graph holds two programs on rows of tokens. The decoder gives `LOGITS`. The encoder, if there is
one, gives the other outputs: caches that it has written its keys and values into.
"""

from dataclasses import dataclass, field

import numpy as np

from .dims import symbol
from .generation_defaults import GenerationDefaults

# The inputs and the output of the model's plain forward pass, beside those of a text engine.
DECODER_IDS, LOGITS = "decoder_input_ids", "logits"
# The lengths of the encoder's input and of the decoder's.
INPUT_LEN, SEQ_LEN = "input_len", "seq_len"
# The rows of logits, and the tokens that the cache has room for.
PICKED, SLOTS = symbol("_picked"), symbol("_slots")
# Inputs whose names begin so are caches, each [slots, 1, key heads, d + dv].
CACHE = "cache_"
# A node with this attribute overwrites its first input, and gives it as its result.
IN_PLACE = "in_place"
_CHECKED_TOKENS = 512


def checked_tokens(vocab_size: int) -> np.ndarray:
    """The tokens whose logits the check stores and compares."""
    return np.linspace(0, vocab_size - 1, min(vocab_size, _CHECKED_TOKENS), dtype=np.int64)


@dataclass
class GenerationConfig:
    """The limits count tokens."""

    vocab_size: int
    # The encoder's input, or the prompt of a model that has no encoder.
    max_input_len: int
    # The decoder's prompt and the new tokens together.
    max_seq_len: int
    # Sequences in one step, each beam being one, and tokens of prompts in one step.
    max_batch_size: int
    max_num_tokens: int
    max_beam_width: int = 1
    # The tokens that the encoder knows. 0 if there is no encoder.
    source_vocab_size: int = 0
    # What the decoder starts from, where there is an encoder. None if the model does not say.
    decoder_start_token_id: int | None = None
    defaults: GenerationDefaults = field(default_factory=GenerationDefaults)
    has_tokenizer: bool = False
    has_catalog: bool = False
    # The tokenizer's Jinja template, and the special tokens that it may name, such as bos_token.
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)

    @property
    def has_encoder(self) -> bool:
        return self.source_vocab_size > 0

    @property
    def decoder_tokens(self) -> int:
        """The most rows in a step. The check's parts of prompts fit whatever the budget."""
        return max(self.max_num_tokens, 64) + self.max_batch_size

    @property
    def encoder_tokens(self) -> int:
        return max(self.max_num_tokens, self.max_input_len)
