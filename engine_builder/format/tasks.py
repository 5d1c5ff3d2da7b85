"""What an engine that holds a tokenizer can be for. The names are part of the format."""

from typing import Literal, NamedTuple

TaskName = Literal["embed", "token-embed", "sparse", "rerank", "classify", "token-classify"]


class Task(NamedTuple):
    # The graph's one output, and whether that has an entry for each token.
    output: str
    per_token: bool
    route: str
    # What a message calls such a model.
    noun: str


TASKS: dict[str, Task] = {
    "embed": Task("sentence_embedding", False, "/v1/embeddings", "an embedding model"),
    "token-embed": Task(
        "token_embeddings", True, "/embed_all", "an embedding model built with --pooling none"
    ),
    "sparse": Task("sparse_embedding", False, "/embed_sparse", "a sparse encoder"),
    "rerank": Task("logits", False, "/rerank", "a cross-encoder"),
    "classify": Task("logits", False, "/predict", "a classifier"),
    "token-classify": Task("logits", True, "/predict", "a token classifier"),
}
