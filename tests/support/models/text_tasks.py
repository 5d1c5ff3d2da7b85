"""Tiny models for the text tasks other than embedding, saved as their libraries save them."""

import torch
import transformers as hf
from support.models.sentence import bert_tokenizer, save, t5_tokenizer
from support.models.text import VOCABULARY, randomise, tiny_model

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
INSTRUCTIONS = {"query": "judge", "strict": "be hard"}
T5_TEMPLATE = "q: {query} d: {document} ok:"
# In the manner of Qwen3-Reranker's: the prompt is an instruction, and the answer follows the end.
_CHAT = (
    "{% set said = messages | selectattr('role', 'eq', 'system') | map(attribute='content') %}"
    "<s>{{ said | first | default('rank') }}\n"
    "{% for m in messages if m.role != 'system' %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}"
    "</s>so:"
)


def _seeded(kind, config):
    torch.manual_seed(0)
    randomise(model := kind(config).eval())
    return model


def save_headed_bert(folder, head, labels=None, **fields):
    config = tiny_model("bert", num_hidden_layers=1, **fields).config
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    return save(folder, _seeded(getattr(hf, f"BertFor{head}"), config), bert_tokenizer())


def save_splade(folder, **pooling):
    from sentence_transformers import SparseEncoder
    from sentence_transformers.sparse_encoder import modules

    bare = save_headed_bert(folder.with_name(f"{folder.name}-bare"), "MaskedLM")
    first = modules.Transformer(str(bare), transformer_task="fill-mask")
    steps = [first, modules.SpladePooling(**pooling)]
    SparseEncoder(modules=steps, device="cpu").save(str(folder), create_model_card=False)
    return folder


def byte_tokenizer(limit):
    """Byte-level BPE, with merges that span the edges of a template's slots."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [("Ġ", "t"), ("Ġt", "h"), ("Ġ", "f"), ("?", "Ċ")]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=limit, **special)


def save_causal_reranker(folder):
    """A Qwen3 with a chat template and a LogitScore module."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder import modules

    tokenizer = byte_tokenizer(96)
    tokenizer.chat_template = _CHAT
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, head_dim=16)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=96)
    config = hf.Qwen3Config(vocab_size=len(tokenizer), **sizes, **heads)
    bare = save(folder.with_name("qwen-bare"), _seeded(hf.Qwen3ForCausalLM, config), tokenizer)
    steps = [
        modules.Transformer(str(bare), transformer_task="text-generation"),
        modules.LogitScore(*tokenizer.convert_tokens_to_ids(["y", "n"])),
    ]
    model = CrossEncoder(
        modules=steps, device="cpu", prompts=INSTRUCTIONS, default_prompt_name="query"
    )
    model.save(str(folder), create_model_card=False)
    return folder


def save_mono_t5(folder):
    sizes = dict(d_model=32, d_kv=16, num_heads=2, d_ff=48, num_layers=1)
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    tokenizer = t5_tokenizer()
    tokenizer.model_max_length = 64
    return save(folder, _seeded(hf.T5ForConditionalGeneration, config), tokenizer)
