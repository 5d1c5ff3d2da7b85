"""Six well-known architectures that are not all encoders: tiny and seeded, or pretrained."""

import numpy as np
import torch
import transformers as hf
from support.models.text import export

_BERT = dict(hidden_size=16, num_attention_heads=2, intermediate_size=24, num_hidden_layers=1)
_WHISPER = dict(d_model=16, encoder_attention_heads=2, encoder_ffn_dim=24, encoder_layers=1)
_RESNET = dict(
    embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", image_size=32
)
# The class, its tiny configuration, and the output that is exported.
ARCHITECTURES = {
    "resnet": ("ResNetForImageClassification", _RESNET, "logits"),
    "vit": ("ViTForImageClassification", _BERT | dict(image_size=32), "logits"),
    "distilbert": (
        "DistilBertModel",
        dict(vocab_size=96, dim=16, n_heads=2, hidden_dim=24, n_layers=1),
        "last_hidden_state",
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        dict(
            vocab_size=96,
            n_embd=16,
            n_head=2,
            n_layer=1,
            n_positions=128,
            bos_token_id=0,
            eos_token_id=0,
        ),
        "logits",
    ),
    "whisper": (
        "models.whisper.modeling_whisper.WhisperEncoder",
        _WHISPER | dict(num_mel_bins=8, max_source_positions=20),
        "last_hidden_state",
    ),
    "t5_decoder": (
        "T5Model",
        dict(vocab_size=96, d_model=16, d_kv=8, num_heads=2, d_ff=24, num_layers=1),
        "last_hidden_state",
    ),
}


class ByName(torch.nn.Module):
    def __init__(self, model, names, output):
        super().__init__()
        self.model, self.names, self.output = model, names, output
        self.extra = {"use_cache": False} if "input_ids" in names else {}

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.extra)[self.output]


def tiny(kind):
    path, fields, _ = ARCHITECTURES[kind]
    model_class = hf
    for name in path.split("."):
        model_class = getattr(model_class, name)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**fields, attn_implementation="eager"))
        for weight in model.parameters():
            weight.data.add_(0.2 * torch.randn_like(weight))
    return (model.decoder if kind == "t5_decoder" else model).eval()


def inputs_for(kind, config, batch, length):
    """Inputs by name, with the last row padded on the right, and each one's dynamic axes."""
    random = np.random.default_rng(batch)

    def floats(*shape):
        return random.standard_normal((batch, *shape), np.float32)

    def mask(width):
        return (np.arange(width) < width - 2 * (np.arange(batch) == batch - 1)[:, None]) * 1

    if kind in ("resnet", "vit"):
        side = getattr(config, "image_size", 224)
        return {"pixel_values": (floats(3, side, side), {0: "batch"})}
    if kind == "whisper":
        frames = 2 * config.max_source_positions
        return {"input_features": (floats(config.num_mel_bins, frames), {0: "batch"})}
    axes, source = {0: "batch", 1: "length"}, {0: "batch", 1: "source"}
    inputs = {
        "input_ids": (random.integers(3, config.vocab_size, (batch, length)), axes),
        "attention_mask": (mask(length), axes),
    }
    if kind == "t5_decoder":
        inputs["encoder_hidden_states"] = (floats(length + 3, config.d_model), source)
        inputs["encoder_attention_mask"] = (mask(length + 3), source)
    return inputs


def export_model(kind, model, path, **options):
    described, output = inputs_for(kind, model.config, 2, 7), ARCHITECTURES[kind][2]
    inputs = {name: torch.from_numpy(values) for name, (values, _) in described.items()}
    axes = {name: axes for name, (_, axes) in described.items()}
    if options.get("dynamo"):
        options["dynamic_shapes"] = (tuple(axes.values()),)
    else:
        options["dynamic_axes"] = axes
    module = ByName(model, list(inputs), output)
    return export(module, path, inputs=inputs, output_names=[output], dynamic=False, **options)
