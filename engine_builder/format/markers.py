"""The nodes and names that only an engine's own graph has. They are part of the format."""

from .dims import symbol

# Input dimensions never start with an underscore.
TOKENS = symbol("_tokens")
OFFSETS = symbol("_offsets")
# The domain of nodes that only this runtime knows.
RUNTIME_DOMAIN = "serrate"
# The inputs of a text engine.
IDS, MASK, TYPES, POOLED = "input_ids", "attention_mask", "token_type_ids", "pooling_mask"

# An engine that generates holds two programs on rows of tokens. The decoder gives LOGITS. Any other
# outputs are the encoder's: the caches that it has written keys and values into.
DECODER_IDS, LOGITS = "decoder_input_ids", "logits"
# The lengths of the encoder's input and of the decoder's.
INPUT_LEN, SEQ_LEN = "input_len", "seq_len"
# The rows of logits, and the tokens that the cache has room for.
PICKED, SLOTS = symbol("_picked"), symbol("_slots")
# Inputs whose names begin so are caches, each [slots, 1, key heads, d + dv].
CACHE = "cache_"
# A node with this attribute overwrites its first input, and gives it as its result.
IN_PLACE = "in_place"
