"""What a build needs of a text model, whichever library defines it.

A new task has a row in `format/tasks.py`, a rule in `tasks.py`, and a `TextModel` that `read.py`
chooses.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ...batching.template import fill
from ...batching.tokenizer import TextTokenizer
from ...errors import BuildError, first_line
from ...format.config import TextConfig
from ...format.markers import IDS, MASK, POOLED, TYPES
from ...format.tasks import TASKS
from ...options import DEFAULT_LENGTH, BuildOptions
from .files import refuse_damaged_weights
from .heads import Features
from .quiet import prints_dropped
from .tasks import Description
from .weights import refuse_unloaded_weights, unloaded_weights

# A longer limit must be asked for, because the check runs a sequence of that length.
_LONGEST_UNASKED = 8192
# A tokenizer with no limit states a huge one.
_NO_LIMIT = 10**8
# These override the model's files, which could ask for a hub kernel or a full unpickling.
_SAFE = {"attn_implementation": "eager", "use_kernels": False, "weights_only": True}
# A weight of another shape then counts as missing, and the export names it.
MODEL_OPTIONS = {"dtype": torch.float32, "ignore_mismatched_sizes": True, **_SAFE}


@dataclass(frozen=True)
class Origin:
    """A model's vetted files, and what is asked of them."""

    files: Description
    # What the libraries load: a hub name, or a clean copy of a folder.
    copy: str
    task: Any
    options: BuildOptions

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def warning(self) -> str | None:
        if not self.files.ignored_code:
            return None
        return (
            f"the auto_map of {' and '.join(self.files.ignored_code)} is ignored, so this is "
            "transformers' native model, which may differ from the model's own code"
        )

    @property
    def no_code(self) -> dict[str, bool]:
        return {"trust_remote_code": False, "local_files_only": os.path.isdir(self.name)}

    @contextmanager
    def loading(self, library: str, part: str | None = None) -> Iterator[None]:
        """Names the cause of whatever the library raises."""
        try:
            yield
        except BuildError:
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise BuildError(
                    f"{self.name!r} needs code of its own, which Serrate never runs; export the "
                    "model to ONNX and build that file"
                ) from None
            refuse_damaged_weights(self.name, self.files.subfolders)
            # The names of weights and fields come after the first line.
            cause = " ".join(str(error).replace(self.copy, self.name).split())[:600]
            raise BuildError(
                f"cannot load {part or repr(self.name)}: {cause or type(error).__name__}; it must "
                f"open in {library}"
            ) from error

    def pretrained(self, loader: Any, **options: Any) -> Any:
        with self.loading("transformers"):
            subfolder = self.files.subfolders[0]
            return loader.from_pretrained(self.copy, subfolder=subfolder, **self.no_code, **options)

    def tokenizer(self) -> Any:
        return self.usable(self.pretrained(transformers.AutoTokenizer))

    def usable(self, tokenizer: Any) -> Any:
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise BuildError(
                f"{self.name!r} has no tokenizer that the tokenizers library can store; "
                "export the model to ONNX and build that file"
            )
        # Where the files are missing, transformers makes one to which every word is unknown.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise BuildError(
                f"the tokenizer of {self.name!r} has only special tokens, so its files are "
                "missing; save the tokenizer into the model's folder"
            )
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def text_config(
        self, tokenizer: Any, network: Any, stated: int | None = None, **fields: Any
    ) -> TextConfig:
        """`stated` is the limit on tokens, if the tokenizer's is not it."""
        return TextConfig(
            task=self.task,
            max_length=self._max_length(network, int(stated or tokenizer.model_max_length)),
            pad_id=tokenizer.pad_token_id or 0,
            cut_side=tokenizer.truncation_side,
            unknown_id=tokenizer.unk_token_id,
            **fields,
        )

    def _max_length(self, network: Any, own: int) -> int:
        options, positions = self.options, self.files.config.get("max_position_embeddings")
        if self.files.kind is None and isinstance(positions, int | float) and positions > 0:
            own = min(own, int(positions))
        embeddings = getattr(getattr(network, "base_model", None), "embeddings", None)
        if isinstance(table := getattr(embeddings, "position_embeddings", 0), torch.nn.Embedding):
            # RoBERTa and MPNet count positions from after their padding id.
            skipped = 0 if table.padding_idx is None else table.padding_idx + 1
            own = min(own, len(table.weight) - skipped)
        if options.max_seq_len is None:
            usual = DEFAULT_LENGTH if own >= _NO_LIMIT else min(own, _LONGEST_UNASKED)
            return min(usual, options.max_num_tokens or usual)
        if options.max_seq_len > own:
            raise BuildError(
                f"--max-seq-len is {options.max_seq_len} but {self.name!r} limits a text to {own} "
                f"tokens; ask for at most {own}, or save the model with a larger max_seq_length"
            )
        return options.max_seq_len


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


class Named(torch.nn.Module):
    """An exporter passes tensors by position. `function` takes them by name, and uses `weights`."""

    def __init__(
        self, weights: torch.nn.Module, function: Callable[[Features], Tensor], names: list[str]
    ) -> None:
        super().__init__()
        self.weights, self._function, self._names = weights, function, names
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor:
        return self._function(dict(zip(self._names, tensors, strict=True)))


def export_named(
    name: str,
    network: Any,
    module: Named,
    example: Features,
    lengths: list[str],
    output: str,
    path: Path,
) -> None:
    """Each input is [batch, its entry of `lengths`]. `network` is the model of transformers."""
    unloaded = unloaded_weights(network)
    try:
        with torch.no_grad(), prints_dropped():
            exported: Any = torch.onnx.export(
                module,
                tuple(example.values()),
                path,
                input_names=list(example),
                output_names=[output],
                dynamic_shapes=(tuple({0: "batch", 1: length} for length in lengths),),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        if isinstance(cause := error.__cause__ or error, BuildError):
            raise cause from None
        raise BuildError(
            f"PyTorch cannot export {name!r}: {first_line(cause)}; "
            "export the model to ONNX another way, and build that file"
        ) from error
    refuse_unloaded_weights(name, unloaded, module, exported.exported_program)
