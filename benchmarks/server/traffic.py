"""The models of the server's load tests: their engines, requests and right answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
import torch

from ..harness.job import Bench
from ..models.encoders import INPUTS, OPSET, OUTPUT, SIZES, export_large
from ..models.ranker import Ranking, padded_inputs, padded_scores, ranker_source
from ..models.reference import model_for
from .process import Arrays, Server, binary_body, http_request

# The mean over unmasked tokens, as sentence-transformers takes it.
_POOLING = f"""<ir_version: 8, opset_import: ["" : {OPSET}]>
pooling () => (float[batch, width] embedding) {{
    pool_tokens = Constant<value = int64[1] {{1}}>()
    pool_last = Constant<value = int64[1] {{2}}>()
    pool_mask = Unsqueeze(attention_mask, pool_last)
    pool_weights = Cast<to = 1>(pool_mask)
    pool_kept = Mul({OUTPUT}, pool_weights)
    pool_sum = ReduceSum<keepdims = 0>(pool_kept, pool_tokens)
    pool_count = ReduceSum<keepdims = 0>(pool_weights, pool_tokens)
    embedding = Div(pool_sum, pool_count)
}}"""
_DTYPES = (torch.float32, torch.bfloat16)


class Traffic(ABC):
    """A model and `count` sequences for it. By default they go as binary tensors."""

    name: str
    count: int
    # Each kind of request: its sequences, and enough connections to keep the server full.
    kinds: ClassVar[dict[str, tuple[int, int]]] = {"16": (16, 128), "1": (1, 512)}

    @property
    @abstractmethod
    def tokens(self) -> np.ndarray:
        """How many each sequence has."""

    @abstractmethod
    def request(self, start: int, stop: int) -> Arrays:
        """The engine's inputs for these sequences."""

    @abstractmethod
    def source(self, bench: Bench, folder: Path) -> tuple[Path, dict[str, Any]]:
        """Writes the model, and gives it with the options of its build."""

    @abstractmethod
    def answers(self, bench: Bench, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Independent ones: in fp32, and in the engine's precision."""

    def http(self, kind: str, start: int, stop: int) -> bytes:
        return http_request(self.name, *binary_body(self.request(start, stop)))

    def ask(self, server: Server, kind: str, start: int, stop: int) -> np.ndarray:
        return server.infer(self.name, self.request(start, stop))


@dataclass(frozen=True)
class Texts(Traffic):
    """`count` texts of skewed length, for an encoder with a pooled output."""

    model: str
    longest: int
    count: int
    max_batch_size: int
    max_num_tokens: int
    backend: str = "torch"
    precision: str = "bf16"

    name = "encoder"

    @cached_property
    def tokens(self) -> np.ndarray:
        drawn = np.random.default_rng(0).lognormal(np.log(self.longest / 8), 1, self.count)
        return drawn.clip(1, self.longest).astype(np.int64)

    @cached_property
    def _ids(self) -> np.ndarray:
        shape = (self.count, self.longest)
        return np.random.default_rng(1).integers(4, SIZES[self.model].vocabulary, shape)

    def request(self, start: int, stop: int) -> Arrays:
        """Padded to its longest text, as a tokenizer does."""
        lengths = self.tokens[start:stop]
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.where(mask, self._ids[start:stop, : lengths.max()], SIZES[self.model].pad_id)
        return dict(zip(INPUTS, (ids, mask.astype(np.int64)), strict=True))

    def source(self, bench: Bench, folder: Path) -> tuple[Path, dict[str, Any]]:
        path = export_large(model_for(bench, self.model, torch.float32), folder / "encoder.onnx")
        model, pooling = (
            onnx.load(path, load_external_data=False),
            onnx.parser.parse_model(_POOLING),
        )
        pooling.graph.output[0].type.tensor_type.shape.dim[1].dim_value = SIZES[self.model].width
        model.graph.node.extend(pooling.graph.node)
        model.graph.output[0].CopyFrom(pooling.graph.output[0])
        path.write_bytes(model.SerializeToString())
        names = ("backend", "precision", "max_batch_size", "max_num_tokens")
        return path, {name: getattr(self, name) for name in names} | {"max_seq_len": self.longest}

    def answers(self, bench: Bench, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Hugging Face's, in fp32 and in bf16."""
        model, mask = model_for(bench, self.model, torch.float32), inputs["attention_mask"]
        states = (model.to(dtype)(**inputs) for dtype in _DTYPES)
        return [(state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) for state in states]


@dataclass(frozen=True)
class Users(Traffic):
    """`count` users of the HSTU ranker. `limits` is the batch that its engine is built for."""

    limits: Ranking
    count: int

    name = "ranker"

    @cached_property
    def _batch(self) -> Arrays:
        batch = replace(self.limits, users=self.count).batch("cpu")
        return {name: tensor.numpy() for name, tensor in batch.items()}

    @cached_property
    def tokens(self) -> np.ndarray:
        return self._batch["history_lengths"] + self._batch["candidate_lengths"]

    def request(self, start: int, stop: int) -> Arrays:
        request = {name: values[start:stop] for name, values in self._batch.items()}
        for kind in ("history", "candidate"):
            lengths = self._batch[f"{kind}_lengths"]
            rows = slice(lengths[:start].sum(), lengths[:stop].sum())
            request[f"{kind}_ids"] = self._batch[f"{kind}_ids"][rows]
        return request

    def source(self, bench: Bench, folder: Path) -> tuple[Path, dict[str, Any]]:
        return ranker_source(folder, self.limits)

    def answers(self, bench: Bench, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Those of plain PyTorch on padded histories, in fp32 and in bf16."""
        model, padded = self.limits.model().to(bench.device), padded_inputs(inputs)
        return [padded_scores(model.to(dtype), *padded) for dtype in _DTYPES]
