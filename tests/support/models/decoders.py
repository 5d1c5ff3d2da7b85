"""Tiny seeded models that generate, and their plain forward passes as ONNX files."""

import torch
from support.models.text import VOCABULARY, cached_onnx, export, randomise

START, END = 1, 2
MAX_DISTANCE, POSITIONS = 20, 64
_TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=START, eos_token_id=END)
_T5 = _TOKENS | dict(d_model=32, d_kv=16, num_heads=2, d_ff=48, num_layers=2)
_T5 |= dict(relative_attention_num_buckets=16, relative_attention_max_distance=MAX_DISTANCE)
_T5 |= dict(decoder_start_token_id=0)
_GATED = _T5 | dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False)
_BART = _TOKENS | dict(d_model=32, max_position_embeddings=POSITIONS, decoder_start_token_id=END)
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 48}
_LLAMA = _TOKENS | dict(hidden_size=32, num_hidden_layers=2, intermediate_size=48, head_dim=16)
_LLAMA |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=POSITIONS)
# The class and its configuration.
DECODERS = {
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan": ("T5ForConditionalGeneration", _GATED),
    "umt5": ("UMT5ForConditionalGeneration", _GATED),
    "bart": ("BartForConditionalGeneration", _BART | dict(forced_eos_token_id=None)),
    "marian": ("MarianMTModel", _BART | dict(scale_embedding=True, forced_eos_token_id=None)),
    "gpt2": ("GPT2LMHeadModel", _TOKENS | dict(n_embd=32, n_head=2, n_layer=2, n_positions=64)),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA),
    "mistral": ("MistralForCausalLM", _LLAMA | dict(sliding_window=8)),
}


def decoder_model(kind, **overrides):
    import transformers as hf

    name, fields = DECODERS[kind]
    model_class = getattr(hf, name)
    config = model_class.config_class(**fields | overrides, attn_implementation="eager")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(config).eval()
        randomise(model)
        for name, weight in model.named_parameters():
            if name.endswith("EncDecAttention.q.weight"):
                weight.data *= 0.25
            # With large tied embeddings, a model only repeats its last token.
            elif weight is model.get_input_embeddings().weight:
                weight.data.normal_(0, 0.2)
    return model


class Forward(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, decoder_input_ids=None):
        more = {} if decoder_input_ids is None else {"decoder_input_ids": decoder_input_ids}
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False, **more).logits


def export_forward(model, path):
    ids = torch.arange(18).reshape(2, 9) + 3
    inputs = {"input_ids": ids, "attention_mask": (ids < 19).long()}
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :5].clone()
        axes["decoder_input_ids"] = {0: "batch", 1: "decoder_length"}
    return export(Forward(model), path, False, inputs, ["logits"], dynamic_axes=axes)


def decoder_onnx(kind):
    return cached_onnx(f"decoder-{kind}", lambda path: export_forward(decoder_model(kind), path))
