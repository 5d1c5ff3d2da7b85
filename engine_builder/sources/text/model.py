"""Loads a text model with sentence-transformers, and exports all its modules as one graph."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
from sentence_transformers.sentence_transformer import modules as st_modules
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from torch import Tensor

from ...errors import BuildError, first_line
from ...format.config import TextConfig
from ...format.markers import IDS, MASK, OUTPUTS, POOLED, TYPES
from ...options import DEFAULT_LENGTH, POOLINGS, BuildOptions
from .files import refuse_damaged_weights
from .quiet import prints_dropped
from .vetting import Description
from .weights import refuse_unloaded_weights, unloaded_weights

# A longer limit must be asked for, because the check runs a sequence of that length.
_LONGEST_UNASKED = 8192
# A tokenizer with no limit states a huge one.
_NO_LIMIT = 10**8
# Below any normalised activation, and within fp16's range.
_LOWEST = -6e4


@dataclass(frozen=True)
class TextModel:
    name: str
    # A `SentenceTransformer` or a `CrossEncoder`.
    loaded: Any
    config: TextConfig
    # What the build warned of, for the report.
    warning: str | None = None

    def summary(self) -> str:
        text, modules = self.config, " + ".join(type(module).__name__ for module in self.loaded)
        named = [name + " (default)" * (name == text.default_prompt) for name in text.prompts]
        used = [label for label, prompt in zip(named, text.prompts.values(), strict=True) if prompt]
        prompts = f"; prompts {', '.join(used)}" if used else ""
        ending = prompts + (f"; {self.warning}" if self.warning else "")
        return f"text: {modules}, for {text.route}; at most {text.max_length} tokens{ending}"


def load_model(
    name: str, description: Description, pooling: str | None, copy: str | None = None
) -> Any:
    """A `SentenceTransformer` or a `CrossEncoder` in fp32 on the CPU, from `copy` if given."""
    library = sentence_transformers
    loader = library.CrossEncoder if description.is_cross_encoder else library.SentenceTransformer
    # These override the model's files, which could ask for a hub kernel or a full unpickling.
    safe = {"attn_implementation": "eager", "use_kernels": False, "weights_only": True}
    try:
        model: Any = loader(
            copy or name,
            device="cpu",
            trust_remote_code=False,
            local_files_only=os.path.isdir(name),
            # A weight of another shape then counts as missing, and `export` names it.
            model_kwargs={"dtype": torch.float32, "ignore_mismatched_sizes": True, **safe},
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise BuildError(
                f"{name!r} needs code of its own, which Serrate never runs; export the model to "
                "ONNX and build that file"
            ) from None
        refuse_damaged_weights(name, description.subfolders)
        raise _load_error(name, copy or name, description, error) from error
    if getattr(getattr(model, "tokenizer", None), "backend_tokenizer", None) is None:
        raise BuildError(
            f"{name!r} has no tokenizer that the tokenizers library can store; "
            "export the model to ONNX and build that file"
        )
    # Where the files are missing, transformers makes a tokenizer to which every word is unknown.
    if len(model.tokenizer) <= len(model.tokenizer.all_special_ids) + 1:
        raise BuildError(
            f"the tokenizer of {name!r} has only special tokens, so its files are missing; "
            "save the tokenizer into the model's folder"
        )
    if description.is_cross_encoder and model.num_labels != 1:
        raise BuildError(
            f"{name!r} gives {model.num_labels} scores but a reranker must give 1; give --pooling "
            "to use it for embeddings, or export it to ONNX and build that file"
        )
    if pooling is not None:
        # Without modules.json the library guesses a pooling, which the flag replaces.
        rest = list(model)[1:] if description.has_modules else []
        mode: Any = POOLINGS[pooling]
        modules = [model[0], Pooling(model[0].get_embedding_dimension(), mode), *rest]
        model = library.SentenceTransformer(
            modules=modules,
            device="cpu",
            prompts=model.prompts,
            default_prompt_name=model.default_prompt_name,
            truncate_dim=model.truncate_dim,
            local_files_only=True,
        )
    if model.tokenizer.pad_token is None:
        model.tokenizer.pad_token = model.tokenizer.eos_token
    try:
        model.preprocess(["a"])
    except Exception as error:
        raise BuildError(
            f"{name!r} cannot tokenize a text ({first_line(error)}); mend its "
            "tokenizer_config.json, or export the model to ONNX and build that file"
        ) from error
    return model.eval()


def _load_error(name: str, source: str, description: Description, error: Exception) -> BuildError:
    """The library does not say which module failed, so each small one is loaded alone."""
    part = repr(name)
    for kind, subfolder in zip(description.modules[1:], description.subfolders[1:], strict=True):
        try:
            getattr(st_modules, kind).load(source, subfolder=subfolder)
        except Exception as own:
            part, error = f"the {kind} module in {subfolder!r} of {name!r}", own
            break
    # The names of weights and fields come after the first line.
    cause = " ".join(str(error).replace(source, name).split())[:600] or type(error).__name__
    return BuildError(f"cannot load {part}: {cause}; it must open in sentence-transformers")


def text_config(name: str, model: Any, options: BuildOptions) -> TextConfig:
    ranks = isinstance(model, sentence_transformers.CrossEncoder)
    prompts = {key: prompt or "" for key, prompt in model.prompts.items()}
    unpooled = {}
    if any(isinstance(module, Pooling) and not module.include_prompt for module in model):
        unpooled = {
            key: int(model.preprocess([""], prompt=prompt)["prompt_length"]) if prompt else 0
            for key, prompt in prompts.items()
        }
    return TextConfig(
        task="rerank" if ranks else "embed",
        max_length=_max_length(name, model, options),
        pad_id=model.tokenizer.pad_token_id or 0,
        cut_side=model.tokenizer.truncation_side,
        prompts=prompts,
        default_prompt=model.default_prompt_name,
        unpooled_tokens=unpooled if any(unpooled.values()) else {},
        normalized=isinstance(model[-1], Normalize),
        sigmoid=ranks and isinstance(model.activation_fn, torch.nn.Sigmoid),
    )


def _max_length(name: str, model: Any, options: BuildOptions) -> int:
    own = model.max_seq_length or _NO_LIMIT
    table = getattr(
        getattr(model[0].model.base_model, "embeddings", None), "position_embeddings", 0
    )
    if isinstance(table, torch.nn.Embedding):
        # RoBERTa and MPNet count positions from after their padding id.
        own = min(
            own, len(table.weight) - (0 if table.padding_idx is None else table.padding_idx + 1)
        )
    if options.max_seq_len is None:
        usual = DEFAULT_LENGTH if own >= _NO_LIMIT else min(own, _LONGEST_UNASKED)
        return min(usual, options.max_num_tokens or usual)
    if options.max_seq_len > own:
        raise BuildError(
            f"--max-seq-len is {options.max_seq_len} but {name!r} limits a text to {own} tokens; "
            f"ask for at most {own}, or save the model with a larger max_seq_length"
        )
    return options.max_seq_len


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
    unloaded = unloaded_weights(model[0].model)
    try:
        with torch.no_grad(), prints_dropped():
            exported: Any = torch.onnx.export(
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
    refuse_unloaded_weights(name, unloaded, pipeline, exported.exported_program)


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
            visible = visible if counted is None else torch.where(kept != 0, visible, _LOWEST)
            return visible.amax(1)
        if mode in ("cls", "lasttoken"):
            rank = kept.cumsum(1)
            wanted = 1 if mode == "cls" else kept.sum(1, keepdim=True)
            return total(kept * (rank == wanted).to(hidden.dtype))
        weights = kept * real.cumsum(1) if mode == "weightedmean" else kept
        count = weights.sum(1).clamp(min=1)
        return total(weights) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)

    return torch.cat([one(mode) for mode in modes], 1) if len(modes) > 1 else one(modes[0])
