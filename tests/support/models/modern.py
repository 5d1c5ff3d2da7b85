"""Tiny seeded text models with rotary positions, shared key heads, windows, ALiBi and the like.

`python -m support.models.modern [KIND ...]` builds each in every way, for the manual's table.
"""

import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
from support.graphs.pass_checks import BACKENDS, answers, notes_of, padded_batch
from support.models.sentence import bert_tokenizer, save
from support.models.text import VOCABULARY, Encoder, cached_onnx, export, randomise

from serrate.engine_builder import build_engine, load_engine

WINDOW = 8
_SIZES = dict(vocab_size=VOCABULARY, hidden_size=32, num_attention_heads=4, num_hidden_layers=2)
_BASE = _SIZES | dict(intermediate_size=48, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_SHARED = _BASE | dict(num_key_value_heads=2, head_dim=16)
_LOCAL = dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
_GEMMA = _SHARED | _LOCAL | dict(query_pre_attn_scalar=12)
_DEBERTA = dict(
    relative_attention=True,
    pos_att_type=["p2c", "c2p"],
    position_buckets=16,
    max_position_embeddings=64,
    position_biased_input=False,
    share_att_key=True,
    norm_rel_ebd="layer_norm",
)
# The class and its configuration.
MODERN = {
    "llama": ("LlamaModel", _SHARED),
    "qwen3": ("Qwen3Model", _SHARED),
    "modernbert": (
        "ModernBertModel",
        _BASE | dict(local_attention=2 * WINDOW, cls_token_id=1, sep_token_id=2),
    ),
    "nomic": ("NomicBertModel", _BASE),
    "jina": ("JinaEmbeddingsV3Model", _BASE),
    "eurobert": ("EuroBertModel", _SHARED | dict(mask_token_id=3)),
    "embeddinggemma": (
        "Gemma3TextModel",
        _GEMMA | dict(num_key_value_heads=1, use_bidirectional_attention=True),
    ),
    "t5gemma": ("T5GemmaEncoderModel", _GEMMA | dict(attn_logit_softcapping=2.0)),
    "mpt": ("MptModel", dict(vocab_size=VOCABULARY, d_model=48, n_heads=6, n_layers=2)),
    "deberta": ("DebertaV2Model", _BASE | _DEBERTA),
    "mistral": ("MistralModel", _SHARED | dict(sliding_window=WINDOW)),
    "gemma2": ("Gemma2Model", _GEMMA | dict(attn_logit_softcapping=2.0)),
    # It turns a part of each head, and parts q, k and v only once the heads are first.
    "neox": ("GPTNeoXModel", _BASE | dict(rotary_pct=0.5)),
    # It turns neighbouring pairs, in a part of each head.
    "glm": ("GlmModel", _SHARED),
}


def modern_model(kind, attn_implementation="eager", **overrides):
    import transformers as hf

    name, fields = MODERN[kind]
    model_class, fields = getattr(hf, name), fields | overrides
    if kind == "t5gemma":
        fields = dict(encoder=fields, is_encoder_decoder=False, vocab_size=VOCABULARY)
    config = model_class.config_class(**fields, attn_implementation=attn_implementation)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(config).eval()
        randomise(model)
    return model


def modern_onnx(kind, dynamo=False, attn_implementation="eager"):
    return cached_onnx(
        f"modern-{kind}-{attn_implementation}-{'dynamo' if dynamo else 'traced'}",
        lambda path: export(Encoder(modern_model(kind, attn_implementation)), path, dynamo),
    )


def modern_folder(model, folder):
    import transformers as hf

    tokenizer = hf.TokenizersBackend(
        tokenizer_object=bert_tokenizer().backend_tokenizer,
        pad_token="[PAD]",
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=128,
    )
    return save(folder, model, tokenizer)


def _row(kind, scratch):
    """Whether all its engines are fused, packed and merged, and their worst errors."""
    model, batch = Encoder(modern_model(kind)), padded_batch(64)
    kept, configs, errors = batch["attention_mask"] != 0, [], []
    (hidden,), (narrow,) = (answers(model, batch, t) for t in (torch.float32, torch.bfloat16))
    mean = (hidden * kept[..., None]).sum(1) / kept.sum(1, keepdim=True)

    def run(source, **options):
        path = build_engine(source, scratch / "engine", max_seq_len=64, **options)
        with load_engine(path, "cpu") as engine:
            configs.append(engine.config)
            return next(iter(engine.run(batch).values()))

    # PyTorch's older exporter cannot convert GLM.
    files = [modern_onnx(kind, dynamo) for dynamo in (False, True)[kind == "glm" :]]
    for backend in BACKENDS:
        errors += [(run(path, backend=backend) - hidden)[kept].abs().max() for path in files]
    pooled = run(modern_folder(model.model, scratch / kind), pooling="mean")
    errors.append((pooled - mean)[kept.any(1)].abs().max())
    ours = run(files[-1], backend="torch", precision="bf16")
    ratio = (ours - hidden)[kept].norm() / (narrow - hidden)[kept].norm()
    facts = (
        all("fused" in notes_of(c) and "declined" not in notes_of(c) for c in configs),
        all("padding: removed" in c.notes for c in configs),
        all(c.check.batchable_across_lengths for c in configs),
    )
    cells = [*("yes" if fact else "no" for fact in facts), f"{max(errors):.0e}", f"{ratio:.2f}"]
    return f"| {MODERN[kind][0]} | {' | '.join(cells)} |"


if __name__ == "__main__":
    for name in sys.argv[1:] or MODERN:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
            row = _row(name, Path(folder))
        print(row, flush=True)
