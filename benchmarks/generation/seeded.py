"""Models that generate, at the sizes of real ones and with seeded weights."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench

_T5 = {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0, "d_kv": 64}
_QWEN = {"head_dim": 128, "num_key_value_heads": 8, "tie_word_embeddings": True}
_T5_SIZES = ("vocab_size", "d_model", "d_ff", "num_heads", "num_layers")
_QWEN_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
_QWEN_SIZES += ("num_hidden_layers",)
# The class, its settings, and the names of its sizes with their real and their tiny values.
MODELS = {
    "flan-t5-base": (
        "T5ForConditionalGeneration",
        _T5,
        (_T5_SIZES, (32128, 768, 2048, 12, 12), (96, 32, 48, 2, 1)),
    ),
    "qwen3-0.6b": (
        "Qwen3ForCausalLM",
        _QWEN,
        (_QWEN_SIZES, (151936, 1024, 3072, 16, 28), (96, 32, 48, 8, 1)),
    ),
}


class Work(NamedTuple):
    name: str
    tiny: bool

    @property
    def sizes(self) -> tuple[int, int]:
        """The tokens of a prompt, and the new ones."""
        return (9, 4) if self.tiny else (512, 64)

    @property
    def batches(self) -> tuple[int, ...]:
        return (1, 2) if self.tiny else (1, 64)

    def prompts(self, batch: int) -> torch.Tensor:
        draw = torch.Generator().manual_seed(batch)
        return torch.randint(3, 96 if self.tiny else 32000, (batch, self.sizes[0]), generator=draw)

    def model(self, device: str, attention: str | None = None) -> Any:
        """Seeded, in fp32, and with no end token, so that every sequence has all its tokens."""
        import transformers

        name, fields, (keys, *sizes) = MODELS[self.name]
        model_class = getattr(transformers, name)
        fields = fields | dict(zip(keys, sizes[self.tiny], strict=True), pad_token_id=0)
        config = model_class.config_class(**fields, attn_implementation=attention)
        torch.manual_seed(0)
        with torch.device(device):
            model = model_class(config).eval().requires_grad_(False)
        model.generation_config.eos_token_id = None
        return model


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, target: torch.Tensor | None = None
    ) -> torch.Tensor:
        more = {} if target is None else {"decoder_input_ids": target}
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False, **more).logits


def build_seeded(bench: Bench, work: Work, use: str, **options: Any) -> Path:
    """`options` replace the usual ones of the build."""
    model, folder = work.model(bench.device, "eager").cpu(), bench.folder / f"{work.name}-{use}"
    ids, has_encoder = work.prompts(2)[:, :9], model.config.is_encoder_decoder
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    if has_encoder:
        inputs["decoder_input_ids"] = ids[:, :5].clone()
        axes["decoder_input_ids"] = {0: "batch", 1: "decoder_length"}
    model.generation_config.save_pretrained(folder)
    # The older exporter is many times quicker.
    torch.onnx.export(
        _Logits(model).eval(),
        tuple(inputs.values()),
        str(folder / "model.onnx"),
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes=axes,
        dynamo=False,
    )
    prompt, new = work.sizes
    limits = {"max_input_len": prompt, "max_seq_len": new + (1 if has_encoder else prompt)}
    usual = {"task": "generate", "backend": "torch", "precision": "bf16", **limits}
    return engine_builder.build_engine(folder / "model.onnx", **usual | options)
