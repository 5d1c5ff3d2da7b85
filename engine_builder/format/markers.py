"""The nodes and names that only an engine's own graph has. They are part of the format."""

from .dims import symbol

# Input dimensions never start with an underscore.
TOKENS = symbol("_tokens")
OFFSETS = symbol("_offsets")
# The domain of nodes that only this runtime knows.
RUNTIME_DOMAIN = "serrate"
# The inputs of a text engine.
IDS, MASK, TYPES, POOLED = "input_ids", "attention_mask", "token_type_ids", "pooling_mask"
