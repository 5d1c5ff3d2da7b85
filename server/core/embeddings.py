"""Texts become vectors: one for each text, one for each token, or a sparse one."""

from typing import Any

import numpy as np

from .errors import RequestError, quoted
from .text_tasks import TextTask

# No encoding has fewer bytes for a value.
_VALUE_BYTES = 4


async def embed(
    task: TextTask, items: list[Any], dimensions: int | None = None, normalize: bool | None = None
) -> np.ndarray:
    """One vector for each item. By default they have length 1 only if the model's own do."""
    normalized, width = task.text.normalized, task.width
    if normalized and normalize is False:
        raise RequestError(
            "'normalize' is false but this engine's last step normalises; leave the field "
            "out, or build the model without its Normalize module"
        )
    if width is not None and (dimensions or 0) > width:
        raise RequestError(
            f"'dimensions' is {quoted(dimensions)} but this model's embeddings have "
            f"{width}; ask for at most that"
        )
    task.memory.check_reply(len(items) * (dimensions or width or 0) * _VALUE_BYTES)
    vectors = await task.run(await task.rows(items))
    if shortened := dimensions is not None and dimensions < vectors.shape[1]:
        vectors = np.ascontiguousarray(vectors[:, :dimensions])
    if shortened if normalized else normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


async def similarity(task: TextTask, source: str, texts: list[str]) -> list[float]:
    """The cosine of each text's embedding with that of `source`, which errors call text 0."""
    vectors = await embed(task, [source, *texts], normalize=True)
    return np.einsum("td,d->t", vectors[1:], vectors[0]).tolist()


async def embed_tokens(task: TextTask, items: list[Any]) -> list[np.ndarray]:
    """[tokens, width] for each item, with its special tokens and its prompt."""
    rows = await task.rows(items)
    task.memory.check_reply(task.tokens * (task.width or 0) * _VALUE_BYTES)
    return await task.run_each(rows, np.copy)


async def embed_sparse(task: TextTask, items: list[Any]) -> list[np.ndarray]:
    """For each item, the `index` and `value` of each entry that is not 0."""
    return await task.run_each(await task.rows(items), _nonzero)


def _nonzero(vector: np.ndarray) -> np.ndarray:
    found = np.empty(len(at := np.flatnonzero(vector)), [("index", "i4"), ("value", "f4")])
    found["index"], found["value"] = at, vector[at]
    return found
