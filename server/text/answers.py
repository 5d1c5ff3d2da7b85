"""From a parsed request to its reply, through the model's batcher."""

import asyncio
import base64
from typing import TYPE_CHECKING, Any

import numpy as np

from ...engine_builder.batching.tokenizer import Row, TextTokenizer
from ...engine_builder.errors import EngineError
from ...engine_builder.format.markers import OUTPUTS
from ..budget import Claim
from ..errors import RequestError, quoted
from ..offload import by_size
from .requests import EmbeddingsRequest, RerankRequest, TextRequest

if TYPE_CHECKING:
    from ..model import Model

# Tokenizing goes by slices of this many texts, between which a refusal or a deadline ends it.
_SLICE = 16
# A character takes about as long to tokenize as this many bytes to copy.
_CHARACTER_COST = 2048
# An id and a type.
_TOKEN_BYTES = 5


async def embed(
    model: "Model", request: EmbeddingsRequest, claim: Claim, token_arrays: bool
) -> dict[str, Any]:
    tokenizer, items = _tokenizer(model), request.items()
    width = (model.engine.config.outputs[0].shape or [None])[-1]
    if isinstance(width, int) and (request.dimensions or 0) > width:
        raise RequestError(
            f"'dimensions' is {quoted(request.dimensions)} but this model's embeddings have "
            f"{width}; ask for at most that"
        )
    if isinstance(items[0], str):
        rows = await _tokenize(tokenizer, request, items, None, claim)
    elif token_arrays:
        rows = await asyncio.to_thread(_rows_from_ids, tokenizer, request, items)
    else:
        raise RequestError(
            "'input' holds token ids, which mean nothing if another tokenizer made them; send "
            "text, or start the server with --allow-token-arrays"
        )
    vectors = await _run(model, rows, claim)
    if request.dimensions is not None and request.dimensions < vectors.shape[1]:
        vectors = np.ascontiguousarray(vectors[:, : request.dimensions])
        if tokenizer.text.normalized:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    entries: Any = vectors
    if request.encoding_format == "base64":
        entries = (base64.b64encode(vector.astype("<f4")).decode() for vector in vectors)
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": index, "embedding": entry}
            for index, entry in enumerate(entries)
        ],
        "model": model.signature.name,
        "usage": _usage(rows),
    }


async def rerank(model: "Model", request: RerankRequest, claim: Claim) -> Any:
    tokenizer, texts = _tokenizer(model), request.items()
    rows = await _tokenize(tokenizer, request, texts, request.query, claim)
    logits = (await _run(model, rows, claim))[:, 0].astype(np.float64)
    squeezed = tokenizer.text.sigmoid and not request.raw_scores
    scores = (np.exp(-np.logaddexp(0, -logits)) if squeezed else logits).tolist()
    order = np.argsort(-logits, kind="stable")[: request.top_n].tolist()
    echo = request.return_documents or request.return_text
    if request.texts is not None:
        return [
            {"index": index, "score": scores[index]} | ({"text": texts[index]} if echo else {})
            for index in order
        ]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if echo else {})
        for index in order
    ]
    return {"model": model.signature.name, "results": results, "usage": _usage(rows)}


def _tokenizer(model: "Model") -> TextTokenizer:
    assert model.tokenizer is not None
    return model.tokenizer


async def _tokenize(
    tokenizer: TextTokenizer, request: TextRequest, texts: Any, query: str | None, claim: Claim
) -> list[Row]:
    rows, tokens = [], 0
    for start in range(0, len(texts), _SLICE):
        some = texts[start : start + _SLICE]
        # Many short slices must not hold the event loop either.
        characters = sum(map(len, some)) + len(texts) * (len(query or "") + 16)
        arguments = some, query, request.prompt_name, request.truncate, start
        made = await by_size(characters * _CHARACTER_COST, tokenizer.rows, *arguments)
        tokens += sum(len(row.ids) for row in made)
        claim.grow_to(tokens * _TOKEN_BYTES)
        rows += made
    return rows


def _rows_from_ids(tokenizer: TextTokenizer, request: TextRequest, arrays: Any) -> list[Row]:
    if request.prompt_name is not None:
        raise RequestError("'prompt_name' applies only to text; put the prompt's ids in the array")
    most, end = tokenizer.text.max_length, tokenizer.vocabulary_size
    for index, ids in enumerate(arrays):
        if not 1 <= len(ids) <= most:
            raise RequestError(
                f"token array {index} has {len(ids)} ids but must have 1 to {most}; "
                "an array is never cut, so send that many"
            )
        for value in ids:
            if type(value) is not int or not 0 <= value < end:
                raise RequestError(
                    f"token array {index} holds {quoted(value)} but an id is a whole number from "
                    f"0 to {end - 1}; use this model's tokenizer"
                )
    return [Row(np.array(ids, np.int32)) for ids in arrays]


async def _run(model: "Model", rows: list[Row], claim: Claim) -> np.ndarray:
    tokenizer, order, parts = _tokenizer(model), [], []
    output = OUTPUTS[tokenizer.text.task]
    for indices, inputs in tokenizer.runs(rows):
        parts.append((await model.infer(inputs, claim)).outputs[output])
        order += indices
        claim.grow_to(len(order) * parts[0][0].nbytes)
    results = np.concatenate(parts)[np.argsort(order)]
    if not (finite := np.isfinite(results).all(1)).all():
        raise EngineError(
            f"the result for text {finite.argmin()} has NaN or infinity; if the engine is fp16, "
            "build it with --precision bf16 or fp32"
        )
    return results


def _usage(rows: list[Row]) -> dict[str, int]:
    tokens = sum(len(row.ids) for row in rows)
    return {"prompt_tokens": tokens, "total_tokens": tokens}
