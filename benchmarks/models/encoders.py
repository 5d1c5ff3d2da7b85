"""Hugging Face encoders with seeded random weights, their stock ONNX files, and the workloads."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from .embedders import FAMILIES, embedder

INPUTS = ("input_ids", "attention_mask")
OUTPUT = "last_hidden_state"
OPSET = 17


@dataclass(frozen=True)
class Size:
    family: str  # "t5" (gated GELU, as in Flan-T5), "mpnet", or a pooled one of `FAMILIES`
    layers: int
    width: int
    heads: int
    hidden: int
    vocabulary: int

    @property
    def pad_id(self) -> int:
        return 1 if self.family == "mpnet" else 0

    @property
    def config(self) -> dict[str, int]:
        """In the words of most of transformers' configurations."""
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "intermediate_size": self.hidden,
        }

    @property
    def matrix_weights(self) -> int:
        """The weights that every token is multiplied by."""
        feed_forward = 3 if self.family == "t5" else 2
        return self.layers * self.width * (4 * self.width + feed_forward * self.hidden)


SIZES = {
    "t5-base": Size("t5", 12, 768, 12, 2048, 32128),
    "t5-xxl": Size("t5", 24, 4096, 64, 10240, 32128),
    "t5-xxl-2": Size("t5", 2, 4096, 64, 10240, 1024),
    "mpnet-base": Size("mpnet", 12, 768, 12, 3072, 30527),
    "minilm": Size("bert", 6, 384, 12, 1536, 30522),
    "bert-base": Size("bert", 12, 768, 12, 3072, 30522),
    "modernbert-base": Size("modernbert", 22, 768, 12, 1152, 50368),
    "qwen3-0.6b": Size("qwen3", 28, 1024, 16, 3072, 151669),
    "deberta-base": Size("deberta", 12, 768, 12, 3072, 128100),
    **{f"{family}-tiny": Size(family, 2, 32, 2, 48, 100) for family in FAMILIES},
    "t5-tiny": Size("t5", 2, 32, 2, 48, 100),
    "mpnet-tiny": Size("mpnet", 2, 32, 2, 48, 100),
}


@dataclass(frozen=True)
class Workload:
    batch: int
    length: int
    skewed: bool = False

    @property
    def name(self) -> str:
        return f"{self.batch} x {self.length}" + (" skewed" if self.skewed else "")

    def lengths(self) -> np.ndarray:
        """Skewed is log-normal with median length / 8 and sigma 1, and one full sequence."""
        if not self.skewed:
            return np.full(self.batch, self.length)
        drawn = np.random.default_rng(SKEW_SEED).lognormal(np.log(self.length / 8), 1, self.batch)
        drawn[0] = self.length
        return drawn.clip(1, self.length).astype(np.int64)

    def inputs(self, size: Size, device: str = "cpu") -> dict[str, torch.Tensor]:
        """Random tokens, padded on the right."""
        mask = np.arange(self.length) < self.lengths()[:, None]
        ids = np.random.default_rng(1).integers(4, size.vocabulary, mask.shape)
        arrays = (np.where(mask, ids, size.pad_id), mask.astype(np.int64))
        return {
            name: torch.from_numpy(a).to(device) for name, a in zip(INPUTS, arrays, strict=True)
        }

    def flops(self, size: Size) -> int:
        """Counts the matmuls, attention's two included, on unpadded tokens."""
        lengths = self.lengths()
        attention = 4 * size.layers * size.width * int((lengths**2).sum())
        return 2 * size.matrix_weights * int(lengths.sum()) + attention

    def least_bytes(self, size: Size) -> int:
        """Every matrix read once, and each token's embedding read and result written, in bf16."""
        return 2 * (size.matrix_weights + 2 * size.width * int(self.lengths().sum()))


# The first seed at which the skewed 64 x 512 batch is 23% filled.
SKEW_SEED = 6
WORKLOADS = (Workload(1, 128), Workload(32, 512), Workload(64, 512, True), Workload(4, 4096))
# The smallest limits that admit all four, the skewed batch's padding included.
LIMITS = {"max_batch_size": 64, "max_seq_len": 4096, "max_num_tokens": 32768}


class Encoder(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def _empty_model(size: Size) -> Any:
    import transformers

    if size.family == "mpnet":
        config = transformers.MPNetConfig.from_dict(
            {
                **size.config,
                "max_position_embeddings": 514,
                "layer_norm_eps": 1e-5,
            },
            attn_implementation="eager",
        )
        with torch.device("meta"):
            return transformers.MPNetModel(config, add_pooling_layer=False)
    config = transformers.T5Config.from_dict(
        {
            "vocab_size": size.vocabulary,
            "d_model": size.width,
            "d_kv": size.width // size.heads,
            "d_ff": size.hidden,
            "num_layers": size.layers,
            "num_heads": size.heads,
            "feed_forward_proj": "gated-gelu",
        },
        attn_implementation="eager",
    )
    with torch.device("meta"):
        return transformers.T5EncoderModel(config)


def _draw(name: str, shape: torch.Size, size: Size, device: str) -> torch.Tensor:
    """Scaled so that scores and activations are of order one, with a bias that matters."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, device=device)
    if len(shape) == 1:
        return values.mul_(0.1).add_(0 if name.endswith("bias") else 1)
    if "embed" in name or "shared" in name or "relative_attention_bias" in name:
        return values
    # T5 does not scale its scores, so its query weights carry the scale.
    terms = shape[1] * (size.width // size.heads if name.endswith("SelfAttention.q.weight") else 1)
    return values.mul_(terms**-0.5)


def seeded_model(
    name: str, dtype: torch.dtype = torch.float32, device: str = "cpu", draw_on: str = "cpu"
) -> torch.nn.Module:
    """The same weights in every process and type, given the same `draw_on`. A GPU draws faster."""
    size = SIZES[name]
    if size.family in FAMILIES:
        model = with_weights_in(embedder(size.family, device, **size.config), dtype)
    else:
        model = Encoder(_empty_model(size).to(dtype).to_empty(device=device))
        for positions in model.buffers():
            positions.copy_(torch.arange(positions.numel()))
    for key, weight in model.model.requires_grad_(False).named_parameters():
        weight.copy_(_draw(key, weight.shape, size, draw_on))
    return model.eval()


def with_weights_in(model: Any, dtype: torch.dtype) -> Any:
    """Unlike `to`, this leaves rotary frequencies in fp32, as loading a checkpoint does."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


class _WeightsAsInputs(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        # In a tuple, so that the exporter finds no parameter.
        self.hidden = (model, names)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, *weights: Any) -> torch.Tensor:
        model, names = self.hidden
        for name, weight in zip(names, weights, strict=True):
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner)._parameters[key] = weight
        return model(ids, mask)


def export(
    model: torch.nn.Module, path: Path, as_inputs: Mapping[str, torch.Tensor] | None = None
) -> Path:
    """`torch.onnx.export` with dynamic batch and length, and nothing of Serrate's."""
    weights = as_inputs or {}
    ids = torch.arange(4, 22, device=next(model.parameters()).device).reshape(2, 9)
    mask = torch.ones_like(ids)
    mask[1, 6:] = 0
    axes = {0: "batch", 1: "length"} if isinstance(model, Encoder) else {0: "batch"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _WeightsAsInputs(model, list(weights)).eval() if weights else model,
            (ids, mask, *weights.values()),
            str(path),
            input_names=[*INPUTS, *weights],
            output_names=[OUTPUT],
            dynamic_axes={name: {0: "batch", 1: "length"} for name in INPUTS} | {OUTPUT: axes},
            opset_version=OPSET,
            dynamo=False,
        )
    return path


def export_large(model: torch.nn.Module, path: Path) -> Path:
    """The same graph as `export`, with the weights streamed to one file beside it.

    The exporter serialises every parameter twice to infer shapes, which takes 18 s a gigabyte.
    """
    weights = dict(model.named_parameters(remove_duplicate=False))
    proto = onnx.load(export(model, path, {name: w.detach() for name, w in weights.items()}))
    graph = proto.graph
    stored = {value.name: weights[value.name].data for value in graph.input[len(INPUTS) :]}
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    del graph.input[len(INPUTS) :]
    for node in [n for n in graph.node if n.op_type == "Transpose" and n.input[0] in stored]:
        stored[node.output[0]] = stored.pop(node.input[0]).T
        types[node.output[0]] = types[node.input[0]]
        graph.node.remove(node)
    location = f"{path.name}.data"
    with open(path.parent / location, "wb") as file:
        for name, weight in stored.items():
            tensor = graph.initializer.add(name=name, data_type=types[name], dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": location, "offset": file.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weight.contiguous().view(torch.uint8).cpu().numpy().data)
    path.write_bytes(proto.SerializeToString())
    return path
