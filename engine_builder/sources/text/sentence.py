"""The models that sentence-transformers defines: embedders, cross-encoders and sparse encoders."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import sentence_transformers
import torch
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules as st_modules
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from sentence_transformers.sparse_encoder.modules import SpladePooling
from torch import Tensor

from ...batching.template import DOCUMENT, QUERY
from ...errors import BuildError, first_line
from ...format.markers import MASK
from ...options import NO_POOLING, POOLINGS
from . import heads
from .model import TorchModel
from .origin import MODEL_OPTIONS, Origin

LIBRARY = "sentence-transformers"
_LOADERS = {"rerank": "CrossEncoder", "sparse": "SparseEncoder"}
_OTHER_MODULES = {"LogitScore": LogitScore, "SpladePooling": SpladePooling}


class SentenceModel(TorchModel):
    library = LIBRARY

    def __init__(self, origin: Origin) -> None:
        self.origin, self.loaded = origin, (model := _load(origin))
        self.tokenizer, self.network = model.tokenizer, model[0].model
        self.parts = " + ".join(type(module).__name__ for module in model)
        ranks = origin.task == "rerank"
        prompts = {key: prompt or "" for key, prompt in model.prompts.items()}
        templates = _templates(origin, model[0], prompts) if ranks else {}
        self.config = origin.text_config(
            self.tokenizer,
            self.network,
            model.max_seq_length,
            prompts=prompts,
            default_prompt=model.default_prompt_name,
            unpooled_tokens=_unpooled_tokens(model, prompts),
            sigmoid=ranks and isinstance(model.activation_fn, torch.nn.Sigmoid),
            templates=templates,
            adds_special_tokens=not templates,
            **pooling_fields(list(model)),
        )
        model.max_seq_length = self.config.max_length
        try:
            self.tokens("a", self.example_query, "")
        except Exception as error:
            raise BuildError(
                f"{origin.name!r} cannot tokenize a text ({first_line(error)}); mend its "
                "tokenizer_config.json, or export the model to ONNX and build that file"
            ) from error

    def forward(self, features: heads.Features) -> Tensor:
        first, last, mask = self.loaded[0], self.loaded[-1], features[MASK]
        if isinstance(last, SpladePooling):
            return heads.splade(
                self.network, lambda: first(features)["token_embeddings"], mask, last
            )
        if isinstance(last, LogitScore):
            with heads.only_logits_of(self.network, score_ids(last)):
                logits = first(features)[last.module_input_name]
            return heads.token_score(heads.last_token(logits, mask))
        features = heads.run_modules(self.loaded, features)
        if self.config.task == "rerank":
            return features["scores"].reshape(-1, 1)
        if self.config.task == "token-embed":
            return features["token_embeddings"]
        return features["sentence_embedding"][:, : self.loaded.truncate_dim]

    def tokens(self, text: str, query: str | None, prompt_name: str) -> Mapping[str, Tensor]:
        prompt = self.config.prompts.get(prompt_name, "")
        return self.loaded.preprocess([text if query is None else (query, text)], prompt=prompt)

    def answer(self, text: str, query: str | None, prompt_name: str) -> np.ndarray:
        how = {"prompt": self.config.prompts.get(prompt_name, ""), "show_progress_bar": False}
        if query is not None:
            return self.loaded.predict([(query, text)], activation_fn=torch.nn.Identity(), **how)
        how |= {"output_value": "token_embeddings"} if self.config.task == "token-embed" else {}
        return torch.as_tensor(self.loaded.encode([text], **how)[0]).to_dense().numpy()


def load_modules(origin: Origin) -> list[Any]:
    """Those after the Transformer, each alone, so that a failure names it."""
    modules, files = [], origin.files
    for kind, subfolder in zip(files.modules[1:], files.subfolders[1:], strict=False):
        with origin.loading(LIBRARY, f"the {kind} module in {subfolder!r} of {origin.name!r}"):
            loader: Any = _OTHER_MODULES.get(kind) or getattr(st_modules, kind)
            modules.append(loader.load(origin.copy, subfolder=subfolder).eval())
    return modules


def with_flags_pooling(modules: list[Any], pooling: str | None, width: int) -> list[Any]:
    """What follows the Transformer, once `--pooling` is applied to the model's own modules."""
    if pooling in (None, NO_POOLING):
        return [] if pooling else modules
    mode: Any = POOLINGS[pooling]
    return [Pooling(width, mode), *modules]


def pooling_fields(modules: list[Any]) -> dict[str, Any]:
    """What a `TextConfig` says of these modules."""
    names = ["splade" for module in modules if isinstance(module, SpladePooling)]
    names += [mode for m in modules if isinstance(m, Pooling) for mode in heads.pooling_modes(m)]
    normalized = bool(modules) and isinstance(modules[-1], Normalize)
    return {"pooling": "+".join(names) or None, "normalized": normalized}


def score_ids(module: LogitScore) -> list[int]:
    return [each for each in (module.true_token_id, module.false_token_id) if each is not None]


def _load(origin: Origin) -> Any:
    """In fp32 on the CPU."""
    loader = getattr(sentence_transformers, _LOADERS.get(origin.task, "SentenceTransformer"))
    with origin.loading(LIBRARY):
        try:
            model = loader(
                origin.copy, device="cpu", model_kwargs=dict(MODEL_OPTIONS), **origin.no_code
            )
        except Exception:
            # The library does not say which module failed.
            load_modules(origin)
            raise
    origin.usable(getattr(model, "tokenizer", None))
    if origin.task == "rerank" and model.num_labels != 1:
        raise BuildError(
            f"{origin.name!r} gives {model.num_labels} scores but a reranker must give 1; export "
            "it to ONNX and build that file"
        )
    if (pooling := origin.options.pooling) is not None:
        # Without modules.json the library guesses a pooling, which the flag replaces.
        rest = list(model)[1:] if origin.files.modules else []
        model = sentence_transformers.SentenceTransformer(
            modules=[
                model[0],
                *with_flags_pooling(rest, pooling, model[0].get_embedding_dimension()),
            ],
            device="cpu",
            prompts=model.prompts,
            default_prompt_name=model.default_prompt_name,
            truncate_dim=None if pooling == NO_POOLING else model.truncate_dim,
            local_files_only=True,
        )
    return model.eval()


def _unpooled_tokens(model: Any, prompts: dict[str, str]) -> dict[str, int]:
    if not any(isinstance(module, Pooling) and not module.include_prompt for module in model):
        return {}
    counts = {
        key: int(model.preprocess([""], prompt=prompt)["prompt_length"]) if prompt else 0
        for key, prompt in prompts.items()
    }
    return counts if any(counts.values()) else {}


def _templates(origin: Origin, transformer: Any, prompts: dict[str, str]) -> dict[str, str]:
    """The chat template, run once for each prompt, so that a server never runs it."""
    if "message" not in transformer.modality_config:
        return {}
    templates, formatter = {}, transformer.input_formatter
    settings = transformer.processing_kwargs.get("chat_template", {})
    for name, prompt in ({"": ""} | prompts).items():
        chats = [formatter.pair_to_messages((QUERY, DOCUMENT))]
        chats = formatter.prepend_prompt_to_messages(chats, prompt) if prompt else chats
        with origin.loading(LIBRARY, f"the chat template of {origin.name!r}"):
            text = transformer.tokenizer.apply_chat_template(chats[0], tokenize=False, **settings)
        if QUERY not in text or DOCUMENT not in text:
            raise BuildError(
                f"the chat template of {origin.name!r} does not write the query and the document "
                "as they are; give the text that the model reads as --template"
            )
        templates[name] = text
    return templates
