"""Decides a text model's task, from its files and the flags. It imports nothing heavy."""

import re
from dataclasses import dataclass
from typing import Any

from ...errors import BuildError
from ...format.tasks import TASKS
from ...options import NO_POOLING, POOLINGS, BuildOptions

# The class of transformers that each task needs, where sentence-transformers' files say nothing.
_HEADS = {
    "rerank": "ForSequenceClassification",
    "classify": "ForSequenceClassification",
    "token-classify": "ForTokenClassification",
    "sparse": "ForMaskedLM",
}
_POOLING_FLAG = f"give --pooling with one of {', '.join(POOLINGS)}"


@dataclass(frozen=True)
class Description:
    """What a model's files say of it."""

    name: str
    # config.json, and config_sentence_transformers.json.
    config: dict[str, Any]
    own: dict[str, Any]
    # The class of sentence-transformers that saved it, and that of each module.
    kind: str | None
    modules: tuple[str, ...]
    # Where each module's files are, the Transformer's first.
    subfolders: tuple[str, ...]
    # The files whose `auto_map` is ignored.
    ignored_code: tuple[str, ...]

    @property
    def architectures(self) -> list[str]:
        return self.config.get("architectures") or []

    @property
    def label_count(self) -> int:
        return int(len(self.config.get("id2label") or ()) or self.config.get("num_labels", 2))

    @property
    def activations(self) -> list[str]:
        """What the files name for a reranker's score. The first counts."""
        named = (
            self.own.get("activation_fn"),
            self.config.get("sentence_transformers", {}).get("activation_fn"),
            self.config.get("sbert_ce_default_activation_function"),
        )
        return [name for name in named if name is not None]

    @property
    def sigmoid(self) -> bool:
        return not self.activations or self.activations[0].endswith(".Sigmoid")

    def has_head(self, task: str) -> bool:
        return any(name.endswith(_HEADS[task]) for name in self.architectures)

    @property
    def own_task(self) -> str | None:
        if self.kind in ("SentenceTransformer", "SparseEncoder"):
            return "sparse" if self.kind == "SparseEncoder" else "embed"
        if self.has_head("classify") and len(self.modules) < 2:
            return "rerank" if self.label_count == 1 else "classify"
        if self.kind == "CrossEncoder":
            return "rerank"
        return "token-classify" if self.has_head("token-classify") else None


def choose_task(model: Description, options: BuildOptions) -> str:
    task = model.own_task if options.task == "auto" else options.task
    # An ONNX file's outputs say what it can do. Its tokenizer may be that of a base model.
    is_onnx = options.tokenizer is not None
    if task is None and is_onnx:
        raise BuildError(
            f"the files of {model.name!r} do not say what the model is for; give --task, or for "
            f"embeddings {_POOLING_FLAG}"
        )
    if task == "generate":
        # Its graph shows whether it can.
        return task
    if task in ("embed", None):
        return _embedding_task(model, options.pooling, is_onnx)
    if task == "rerank" and (options.template or options.score_tokens):
        _require_both_flags(model, options, is_onnx)
    elif not is_onnx:
        _require_head(model, task)
    return task


def _embedding_task(model: Description, pooling: str | None, is_onnx: bool) -> str:
    if model.kind not in (None, "SentenceTransformer"):
        raise BuildError(
            f"{model.name!r} is a {model.kind}, which has its own head; leave out --pooling and "
            "--task"
        )
    if pooling == NO_POOLING:
        return "token-embed"
    if pooling is not None and "Pooling" in model.modules:
        raise BuildError(
            f"--pooling is {pooling!r} but {model.name!r} has its own; leave the flag out"
        )
    if pooling is not None or "Pooling" in model.modules or is_onnx:
        return "embed"
    if head := next((n for n in model.architectures if re.search("For[A-Z]|Head", n)), None):
        raise BuildError(
            f"{model.name!r} is a {head}, which does not say what it is for. For embeddings from "
            f"the layers below its head, {_POOLING_FLAG}; for SPLADE, --task sparse; for a "
            "reranker that scores a token, --template and --score-tokens; for another task, "
            "export it to ONNX and build that file"
        )
    raise BuildError(
        f"{model.name!r} does not say how its tokens become one embedding; {_POOLING_FLAG}, as "
        "its model card says"
    )


def _require_both_flags(model: Description, options: BuildOptions, is_onnx: bool) -> None:
    if options.template is None:
        raise BuildError(
            "--score-tokens needs --template, the text after which the model gives that token; "
            "the model card has it"
        )
    if options.score_tokens and model.has_head("rerank") and not is_onnx:
        raise BuildError(
            f"--score-tokens is given but {model.name!r} has a head that gives its score; leave "
            "the flag out"
        )
    if not (options.score_tokens or "LogitScore" in model.modules or is_onnx):
        _require_head(model, "rerank", plain=True)


def _require_head(model: Description, task: str, plain: bool = False) -> None:
    """Another head may have weights of the same names and shapes, which would load silently.

    With `plain`, sentence-transformers' modules cannot stand in for the head.
    """
    if task == "rerank" and model.has_head(task) and model.label_count != 1:
        raise BuildError(
            f"{model.name!r} gives {model.label_count} scores but a reranker must give 1; give "
            "--task classify"
        )
    if task == model.own_task and not plain:
        return
    if model.has_head(task) and len(model.modules) < 2:
        return
    found = " or ".join(model.architectures) if plain or not model.kind else model.kind
    remedy = f"its files say --task {model.own_task}" if model.own_task else "choose another --task"
    if task == "rerank":
        remedy = "if it scores a token's logit, give --template and --score-tokens"
    raise BuildError(
        f"{model.name!r} is a {found or 'model with no stated architecture'} but "
        f"{TASKS[task].noun} needs a head {_HEADS[task]}; {remedy}"
    )
