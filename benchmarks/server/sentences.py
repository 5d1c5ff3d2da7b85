"""Texts for `/v1/embeddings`, with all-MiniLM-L6-v2 or a larger model that has its tokenizer."""

import base64
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ..harness.job import Bench
from ..models.encoders import SIZES, seeded_model
from .process import Arrays, Server
from .traffic import Traffic

# This may name a folder that holds the model, on a machine that cannot reach the hub.
MINILM_VARIABLE = "MINILM"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_ROUTE = "/v1/embeddings"
_MEAN_TOKENS, _SIGMA, _LONGEST = 60, 0.7, 256
# BERT's vocabulary lists its words from here on, the commonest first.
_FIRST_WORD = 1996


def _minilm() -> str:
    return os.environ.get(MINILM_VARIABLE, _MINILM)


@dataclass(frozen=True)
class Sentences(Traffic):
    """`size` names a BERT with seeded weights. Without it the model is the real MiniLM."""

    name: str
    size: str | None
    count: int

    kinds: ClassVar = {"32": (32, 128), "32, as floats": (32, 128), "1": (1, 512)}

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(_minilm())

    @cached_property
    def _texts(self) -> list[str]:
        """Log-normal lengths, of words drawn by Zipf's law."""
        vocabulary = self._tokenizer.convert_ids_to_tokens(range(_FIRST_WORD, len(self._tokenizer)))
        words, draw = np.array([*filter(str.isalpha, vocabulary)]), np.random.default_rng(0)
        lengths = draw.lognormal(np.log(_MEAN_TOKENS) - _SIGMA**2 / 2, _SIGMA, self.count)
        counts = lengths.round().clip(3, _LONGEST).astype(int) - 2
        ranks = ((len(words) ** draw.random(count)).astype(int) - 1 for count in counts)
        return [" ".join(words[each]) for each in ranks]

    @cached_property
    def tokens(self) -> np.ndarray:
        return self.request(0, self.count)["attention_mask"].sum(1)

    def request(self, start: int, stop: int) -> Arrays:
        return dict(self._tokenizer(self._texts[start:stop], padding=True, return_tensors="np"))

    def source(self, bench: Bench, folder: Path) -> tuple[Any, dict[str, Any]]:
        options = {"backend": "torch", "precision": "fp16", "max_seq_len": _LONGEST}
        options |= {"max_batch_size": 512, "max_num_tokens": 32768}
        if self.size is None:
            return _minilm(), options
        for part in (self._model(), self._tokenizer):
            part.save_pretrained(folder / "model")
        return folder / "model", options | {"pooling": "mean"}

    def answers(self, bench: Bench, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Hugging Face's, mean-pooled."""
        model, mask = self._model().to(bench.device), inputs["attention_mask"][..., None]
        states = (model.to(dtype)(**inputs)[0] for dtype in (torch.float32, torch.float16))
        means = [(state.float() * mask).sum(1) / mask.sum(1) for state in states]
        return means if self.size else [torch.nn.functional.normalize(mean) for mean in means]

    def http(self, kind: str, start: int, stop: int) -> bytes:
        body = json.dumps(self._body(kind, start, stop)).encode()
        head = f"POST {_ROUTE} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        return head.encode() + body

    def ask(self, server: Server, kind: str, start: int, stop: int) -> np.ndarray:
        reply = server.client.post(_ROUTE, json=self._body(kind, start, stop)).raise_for_status()
        found = [entry["embedding"] for entry in reply.json()["data"]]
        if isinstance(found[0], str):
            found = [np.frombuffer(base64.b64decode(text), np.float32) for text in found]
        return np.array(found, np.float32)

    def _body(self, kind: str, start: int, stop: int) -> dict[str, Any]:
        encoding = "float" if kind.endswith("floats") else "base64"
        return {"model": self.name, "input": self._texts[start:stop], "encoding_format": encoding}

    def _model(self) -> Any:
        from transformers import AutoModel

        if self.size is None:
            return AutoModel.from_pretrained(_minilm(), dtype=torch.float32).requires_grad_(False)
        assert SIZES[self.size].vocabulary == len(self._tokenizer)
        return seeded_model(self.size).model
