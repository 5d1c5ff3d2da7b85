"""Tiny models in sentence-transformers' own folders, with tokenizers made on the spot."""

import string

import torch
from support.models.text import VOCABULARY, randomise, tiny_model

TEXTS = [
    "",
    "Hello, world!",
    "  Où est l'hôtel, señor? ",
    "駅はどこですか",
    "ok 🙂👍🏽",
    "a\tb\n\x00c [SEP] </s>",
    "the quick brown fox",
]
PROMPTS = {"query": "find: ", "document": "doc: "}
LIMIT = 32
_CHARACTERS = [*string.ascii_lowercase, *"駅はどこ🙂,!?:"]


def bert_tokenizer():
    import transformers as hf

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS), "the", "hello"]
    assert len(pieces) <= VOCABULARY
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return hf.BertTokenizer(vocab=vocabulary, model_max_length=LIMIT)


def t5_tokenizer():
    import transformers as hf

    pieces = ["<pad>", "</s>", "<unk>", "▁", *_CHARACTERS, *"Hùôñ", "▁the", "▁quick", "llo"]
    return hf.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_t5_embedder(folder):
    """As the GTR and Sentence-T5 models are, and with prompts that the pooling leaves out."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    bare = save(folder / "bare", tiny_model("t5", num_layers=1), t5_tokenizer())
    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(bare), max_seq_length=LIMIT),
        modules.Pooling(32, "mean", include_prompt=False),
        modules.Dense(32, 24),
        modules.Normalize(),
    ]
    model = SentenceTransformer(
        modules=steps,
        device="cpu",
        prompts=PROMPTS,
        default_prompt_name="document",
        local_files_only=True,
    )
    model.save(str(folder / "t5-v1.5"), create_model_card=False)
    return folder / "t5-v1.5"


def save_bert(folder, labels=None):
    """A plain transformers folder: an encoder, or with `labels` a cross-encoder."""
    import transformers as hf

    model = tiny_model("bert", num_hidden_layers=1, num_labels=labels or 2)
    if labels is not None:
        torch.manual_seed(0)
        randomise(model := hf.BertForSequenceClassification(model.config))
    return save(folder, model, bert_tokenizer())
