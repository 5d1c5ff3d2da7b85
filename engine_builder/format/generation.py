"""What `config.json` says of an engine that generates."""

from dataclasses import dataclass, field

from .generation_defaults import GenerationDefaults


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
