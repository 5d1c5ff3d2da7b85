"""Loads the parts of a vetted text model, and names the cause when a library fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ...errors import BuildError
from ...format.config import TextConfig
from ...options import DEFAULT_LENGTH, BuildOptions
from .files import refuse_damaged_weights
from .tasks import Description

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
