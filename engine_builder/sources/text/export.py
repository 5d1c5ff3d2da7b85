"""Exports a sentence-transformers model, with all its modules, as one ONNX graph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor

from ...errors import BuildError, first_line
from ...format.config import TextConfig
from ...format.markers import IDS, MASK, OUTPUTS, POOLED, TYPES

# Below any normalised activation, and within fp16's range.
_LOWEST = -6e4


class Pipeline(torch.nn.Module):
    def __init__(self, model: Any, text: TextConfig) -> None:
        super().__init__()
        self.steps = torch.nn.ModuleList(model)
        self._ranks, self._width = text.task == "rerank", getattr(model, "truncate_dim", None)
        self.input_names = [IDS, MASK]
        self.input_names += [TYPES] if TYPES in model.preprocess(["a"]) else []
        self.input_names += [POOLED] if text.unpooled_tokens else []

    def forward(self, *tensors: Tensor) -> Tensor:
        features = dict(zip(self.input_names, tensors, strict=True))
        counted, mask = features.pop(POOLED, None), features[MASK]
        for step in self.steps:
            if isinstance(step, Pooling):
                mode = step.pooling_mode
                modes = [mode] if isinstance(mode, str) else mode
                hidden = features["token_embeddings"]
                features["sentence_embedding"] = pool(hidden, mask, counted, modes)
            else:
                features = step(features)
        if self._ranks:
            return features["scores"].reshape(-1, 1)
        return features["sentence_embedding"][:, : self._width]


def export(name: str, model: Any, text: TextConfig, path: Path) -> None:
    pipeline = Pipeline(model, text).eval()
    # No size may be 1, which the exporter would take for a constant.
    shape = (2, max(2, min(7, text.max_length)))
    example = {key: torch.ones(shape, dtype=torch.int64) for key in pipeline.input_names}
    example[MASK][1, -1] = 0
    example.get(TYPES, torch.empty(0)).zero_()
    try:
        with torch.no_grad():
            torch.onnx.export(
                pipeline,
                tuple(example.values()),
                path,
                input_names=pipeline.input_names,
                output_names=[OUTPUTS[text.task]],
                dynamic_shapes=(tuple({0: "batch", 1: "length"} for _ in example),),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        raise BuildError(
            f"PyTorch cannot export {name!r}: {first_line(error.__cause__ or error)}; "
            "export the model to ONNX another way, and build that file"
        ) from error


def pool(hidden: Tensor, mask: Tensor, counted: Tensor | None, modes: Sequence[str]) -> Tensor:
    """[batch, length, width] -> [batch, width * len(modes)], by sentence-transformers' modes.

    It is written so that the builder can see that padding never reaches an embedding.
    `counted` is 0 at the tokens of a prompt that the pooling leaves out.
    """
    real = mask.unsqueeze(-1).to(hidden.dtype)
    kept = real if counted is None else real * (counted != 0).unsqueeze(-1).to(hidden.dtype)

    def total(weights: Tensor) -> Tensor:
        # The builder trusts only a factor that comes from the mask alone.
        return ((hidden if counted is None else hidden * real) * weights).sum(1)

    def one(mode: str) -> Tensor:
        if mode == "cls" and counted is None:
            return hidden[:, 0]
        if mode == "max":
            visible = torch.where(real != 0, hidden, _LOWEST)
            return (visible if counted is None else torch.where(kept != 0, visible, _LOWEST)).amax(
                1
            )
        if mode in ("cls", "lasttoken"):
            rank = kept.cumsum(1)
            wanted = 1 if mode == "cls" else kept.sum(1, keepdim=True)
            return total(kept * (rank == wanted).to(hidden.dtype))
        weights = kept * real.cumsum(1) if mode == "weightedmean" else kept
        count = weights.sum(1).clamp(min=1)
        return total(weights) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)

    return torch.cat([one(mode) for mode in modes], 1) if len(modes) > 1 else one(modes[0])
