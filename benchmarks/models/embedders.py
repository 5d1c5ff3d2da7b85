"""Hugging Face's BERT, ModernBERT, Qwen3 and DeBERTa-v3, mean-pooled."""

from typing import Any

import torch

_DEBERTA = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 256,
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "type_vocab_size": 0,
}
# The class of each family, and what its released checkpoints set besides their sizes.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("BertModel", {}),
    "modernbert": ("ModernBertModel", {f"{t}_token_id": 1 for t in ("bos", "eos", "cls", "sep")}),
    "qwen3": ("Qwen3Model", {"head_dim": 128, "rope_theta": 1e6, "use_cache": False}),
    "deberta": ("DebertaV2Model", _DEBERTA),
}


class MeanPooled(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        kept = attention_mask[..., None].float()
        return (tokens.float() * kept).sum(1) / kept.sum(1).clamp(min=1)


def embedder(family: str, device: str, **sizes: int) -> MeanPooled:
    """Made on `device`, not on the meta device, so that its rotary frequencies are real."""
    import transformers

    name, fields = FAMILIES[family]
    if family == "qwen3":
        sizes["num_key_value_heads"] = sizes["num_attention_heads"] // 2
    model_class = getattr(transformers, name)
    config = model_class.config_class(
        **fields, **sizes, pad_token_id=0, attn_implementation="eager"
    )
    with torch.device(device):
        return MeanPooled(model_class(config))
