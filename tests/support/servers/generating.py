"""A tiny seeded chat model whose tokens are bytes, so most characters take several."""

from functools import cache

from support.models.decoders import decoder_model, export_forward
from support.models.text import cached_onnx
from support.models.text_tasks import byte_tokenizer

MAX_INPUT_LEN, MAX_SEQ_LEN = 160, 256
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "system" and not loop.first %}
        {{ raise_exception("the system speaks first") }}
    {% endif %}
{{ message.role }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ opening | default("assistant") }}:{% endif %}
"""


@cache
def chat_tokenizer():
    """It puts a start token before a prompt, which a chat must not get twice."""
    from tokenizers.processors import TemplateProcessing

    tokenizer = byte_tokenizer(MAX_SEQ_LEN)
    framing = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.backend_tokenizer.post_processor, tokenizer.chat_template = framing, TEMPLATE
    return tokenizer


@cache
def chat_model():
    sizes = dict(vocab_size=len(chat_tokenizer()), max_position_embeddings=MAX_SEQ_LEN)
    return decoder_model("llama", **sizes, num_hidden_layers=1, bos_token_id=0, eos_token_id=1)


def chat_engine(folder):
    """Builds `folder/chat.engine`."""
    from serrate.engine_builder import build_engine

    source = cached_onnx("chat", lambda path: export_forward(chat_model(), path))
    for each in (chat_tokenizer(), chat_model().config, chat_model().generation_config):
        each.save_pretrained(folder / "tokenizer")
    options = dict(task="generate", tokenizer=folder / "tokenizer", backend="onnxruntime")
    options |= dict(max_input_len=MAX_INPUT_LEN, max_seq_len=MAX_SEQ_LEN, max_beam_width=3)
    return build_engine(source, folder / "chat.engine", max_batch_size=8, **options)
