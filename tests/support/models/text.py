"""Hugging Face text encoders, tiny and pretrained, and their ONNX files."""

import hashlib
import os
import tempfile
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from filelock import FileLock

KINDS = ("t5", "flan", "umt5", "mpnet", "bert")
VOCABULARY = 96
# Raise it when a change to this file changes what is exported.
_REVISION = 1


def tiny_model(kind, attn_implementation="eager", **overrides):
    """Two layers of width 32 with 2 heads of 16. `overrides` are fields of the configuration.

    MPNet pads with id 1 and takes 512 tokens; BERT pads with id 0 and takes 256.
    """
    import transformers as hf

    t5 = dict(d_model=32, d_kv=16, num_heads=2, d_ff=48, num_layers=2)
    gated = t5 | dict(feed_forward_proj="gated-gelu")
    bert = dict(hidden_size=32, num_attention_heads=2, intermediate_size=48, num_hidden_layers=2)
    name, fields = {
        "t5": ("T5EncoderModel", t5),
        "flan": ("T5EncoderModel", gated),
        "umt5": ("UMT5EncoderModel", gated),
        "mpnet": ("MPNetModel", bert | dict(max_position_embeddings=514)),
        "bert": ("BertModel", bert | dict(max_position_embeddings=256)),
    }[kind]
    model_class = getattr(hf, name)
    config = model_class.config_class(
        **{"vocab_size": VOCABULARY, **fields, **overrides},
        attn_implementation=attn_implementation,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(config).eval()
        randomise(model)
    return model


def randomise(model):
    """Fresh weights have unit norms, zero biases and faint tables, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name or "embed" in name.lower() or "shared" in name:
            weight.data.normal_(1 if "Norm.weight" in name else 0, 0.3 if "Norm" in name else 1)
        elif weight.dim() == 1:
            weight.data.normal_(0 if name.endswith("bias") else 1, 0.3)
        else:
            # T5 does not scale its scores, so its query weights must.
            gain = 0.25 if name.endswith("SelfAttention.q.weight") else 1
            weight.data.normal_(0, gain * weight.shape[1] ** -0.5)


def pretrained_model(name, attn_implementation="eager"):
    """The model of this name on the hub, in fp32. Of a T5, only the encoder."""
    import transformers as hf

    is_t5 = hf.AutoConfig.from_pretrained(name).model_type == "t5"
    loader = hf.T5EncoderModel if is_t5 else hf.AutoModel
    return loader.from_pretrained(
        name, attn_implementation=attn_implementation, dtype=torch.float32
    ).eval()


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def example_inputs(batch=2, length=9):
    """Ids and a mask with padding: a trace without any can lose the mask."""
    ids = torch.arange(batch * length).reshape(batch, length) % 50 + 3
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def export(
    module,
    path,
    dynamo=False,
    inputs=None,
    output_names=("last_hidden_state",),
    dynamic=True,
    **options,
):
    """Export with `inputs` (name -> example, in argument order), each [batch, length, ...]."""
    inputs = example_inputs() if inputs is None else inputs
    if dynamic and dynamo:
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
        options.setdefault("dynamic_shapes", tuple(axes for _ in inputs))
    elif dynamic:
        options.setdefault("dynamic_axes", {name: {0: "batch", 1: "length"} for name in inputs})
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=list(output_names),
            dynamo=dynamo,
            verbose=False,
            **options,
        )
    return Path(path)


def cached_onnx(key, write):
    """The file that `write(path)` makes, once for all test processes. Do not write beside it."""
    root = _cache_folder()
    folder = root / key.replace("/", "--")
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                partial = Path(scratch, "partial")
                partial.mkdir()
                write(partial / "model.onnx")
                partial.rename(folder)
    return folder / "model.onnx"


def tiny_onnx(kind, dynamo=False, attn_implementation="eager"):
    return cached_onnx(
        f"tiny-{kind}-{attn_implementation}-{'dynamo' if dynamo else 'traced'}",
        lambda path: export(Encoder(tiny_model(kind, attn_implementation)), path, dynamo),
    )


def pretrained_onnx(name, dynamo=False, attn_implementation="eager"):
    return cached_onnx(
        f"{name}-{attn_implementation}-{'dynamo' if dynamo else 'traced'}",
        lambda path: export(Encoder(pretrained_model(name, attn_implementation)), path, dynamo),
    )


@cache
def _cache_folder():
    versions = [version(name) for name in ("torch", "transformers", "onnx", "onnxscript")]
    digest = hashlib.sha256(repr((_REVISION, versions)).encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"serrate-tests-{os.getuid()}", digest)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
