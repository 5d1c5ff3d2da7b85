"""What a build needs of a text model, whichever library defines it.

A new task has a row in `format/tasks.py`, a rule in `tasks.py`, and a `TextModel` that `read.py`
chooses.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...batching.template import fill
from ...batching.tokenizer import TextTokenizer
from ...format.config import TextConfig
from ...format.markers import IDS, MASK, POOLED, TYPES
from ...format.tasks import TASKS
from ...options import BuildOptions
from .export import Named, export_named
from .heads import Features
from .origin import Origin


class TextModel(ABC):
    """It writes the graph, and gives the check its library's tokens and answers."""

    library = "transformers"
    origin: Origin
    # One of transformers.
    tokenizer: Any
    config: TextConfig
    # For the report.
    parts: str

    @abstractmethod
    def write(self, path: Path) -> None:
        """The ONNX file, from the tokenizer's inputs to the task's output."""

    @abstractmethod
    def answer(self, text: str, query: str | None, prompt_name: str) -> np.ndarray:
        """What the library computes in place of the engine's output for this row."""

    def tokens(self, text: str, query: str | None, prompt_name: str) -> Mapping[str, Tensor]:
        """The library's inputs for a batch of one, cut to the limit."""
        prompt, how = self.config.prompts.get(prompt_name, ""), {"return_tensors": "pt"}
        limit = self.config.max_length
        if query is not None and (template := self.config.templates.get(prompt_name)):
            return self.tokenizer(fill(template, query, text), **how)
        texts = [[prompt + text]] if query is None else [[prompt + query], [text]]
        return self.tokenizer(*texts, truncation=True, max_length=limit, **how)

    def misreading(self, tokenizer: TextTokenizer, text: str) -> str | None:
        """How the server would differ from the library in what it makes of the same output."""
        return None

    def max_seq_len(self, options: BuildOptions) -> int | None:
        """The length to build the graph for."""
        return self.config.max_length

    def summary(self) -> str:
        text = self.config
        notes = [f"text: {self.parts}, for {text.route}", f"at most {text.max_length} tokens"]
        used = [name for name, prompt in text.prompts.items() if prompt]
        used = [name + " (default)" * (name == text.default_prompt) for name in used]
        notes += [f"prompts {', '.join(used)}"] if used else []
        notes += [f"{len(text.labels)} labels"] if "classify" in text.task else []
        notes += ["with a template"] if text.templates else []
        return "; ".join([*notes, *filter(None, [self.origin.warning])])


class TorchModel(TextModel):
    # All the modules, and the model of transformers among them.
    loaded: Any
    network: Any

    @abstractmethod
    def forward(self, features: Features) -> Tensor:
        """The engine's inputs become its output. This is what is exported."""

    def write(self, path: Path) -> None:
        name, text = self.origin.name, self.config
        names = [IDS, MASK]
        names += [TYPES] if TYPES in self.tokens("a", self.example_query, "") else []
        names += [POOLED] if text.unpooled_tokens else []
        # No size may be 1, which the exporter would take for a constant.
        shape = (2, max(2, min(7, text.max_length)))
        example = {key: torch.ones(shape, dtype=torch.int64) for key in names}
        example[MASK][1, -1] = 0
        example.get(TYPES, torch.empty(0)).zero_()
        module, output = Named(self.loaded, self.forward, names), TASKS[text.task].output
        export_named(name, self.network, module, example, ["length"] * len(names), output, path)

    @property
    def example_query(self) -> str | None:
        return "a" if self.config.task == "rerank" else None
