"""Embedding and reranking: texts are tokenized, and run through a model's service."""

import asyncio
from typing import TYPE_CHECKING, Any

import numpy as np

from ...engine_builder.batching.tokenizer import CHARACTERS_PER_TOKEN, Row, TextTokenizer
from ...engine_builder.errors import EngineError
from ...engine_builder.format.markers import OUTPUTS
from .errors import RequestError, quoted
from .memory import Reservation
from .offload import offload_if_slow

if TYPE_CHECKING:
    from .service import ModelService

# Texts are tokenized this many at a time, so that an error or a deadline can stop the work early.
_CHUNK_TEXTS = 16
# A character takes about as long to tokenize as this many bytes take to copy.
_CHARACTER_COST = 2048
# A token is stored as an int32 id and an int8 type.
_TOKEN_BYTES = 5


class TextTask:
    """One request's work on a model that has a tokenizer. `tokens` counts what it has read."""

    def __init__(
        self, service: "ModelService", memory: Reservation, prompt_name: str | None, truncate: bool
    ) -> None:
        assert service.tokenizer is not None
        self._service, self._tokenizer, self._memory = service, service.tokenizer, memory
        self._prompt_name, self._truncate = prompt_name, truncate
        self.tokens = 0

    async def embed(self, items: list[Any], dimensions: int | None, allow_ids: bool) -> np.ndarray:
        """One vector for each item. The items are all texts, or all lists of token ids."""
        width = (self._service.config.outputs[0].shape or [None])[-1]
        if isinstance(width, int) and (dimensions or 0) > width:
            raise RequestError(
                f"'dimensions' is {quoted(dimensions)} but this model's embeddings have "
                f"{width}; ask for at most that"
            )
        if isinstance(width, int):
            # No encoding has fewer than 4 bytes for a value.
            self._memory.check_reply(len(items) * (dimensions or width) * 4)
        if isinstance(items[0], str):
            rows = await self._tokenize(items, None)
        elif not allow_ids:
            raise RequestError(
                "'input' holds token ids, which mean nothing if another tokenizer made them; send "
                "text, or start the server with --allow-token-arrays"
            )
        elif self._prompt_name is not None:
            raise RequestError("'prompt_name' applies only to text; put its ids in the array")
        else:
            rows = await asyncio.to_thread(_rows_from_ids, self._tokenizer, items)
            self.tokens = sum(map(len, items))
            self._memory.add(self.tokens * _TOKEN_BYTES)
        vectors = await self._run(rows)
        if dimensions is not None and dimensions < vectors.shape[1]:
            vectors = np.ascontiguousarray(vectors[:, :dimensions])
            if self._tokenizer.text.normalized:
                vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    async def rerank(self, query: str, texts: list[str], raw: bool) -> list[tuple[int, float]]:
        """Each text's index and score, best first. `raw` leaves out the model's sigmoid."""
        logits = (await self._run(await self._tokenize(texts, query)))[:, 0].astype(np.float64)
        sigmoid = self._tokenizer.text.sigmoid and not raw
        scores = (np.exp(-np.logaddexp(0, -logits)) if sigmoid else logits).tolist()
        return [(index, scores[index]) for index in np.argsort(-logits, kind="stable").tolist()]

    async def _tokenize(self, texts: list[str], query: str | None) -> list[Row]:
        rows, settings = [], self._tokenizer.text
        if self._truncate:
            # The tokenizer reads no further, but would first copy the whole text.
            most = CHARACTERS_PER_TOKEN * settings.max_length
            kept = slice(most) if settings.cut_side == "right" else slice(-most, None)
            texts, query = [text[kept] for text in texts], query and query[kept]
        for start in range(0, len(texts), _CHUNK_TEXTS):
            chunk = texts[start : start + _CHUNK_TEXTS]
            # The cost grows with the whole request, so many short chunks cannot block the loop.
            characters, held = sum(map(len, chunk)), self._memory.size
            cost = (characters + len(texts) * (len(query or "") + 16)) * _CHARACTER_COST
            # Putting the prompt in front copies a text, whose characters take up to 4 bytes.
            self._memory.add(4 * (characters if query is None else len(query)))
            arguments = chunk, query, self._prompt_name, self._truncate, start
            new_rows = await offload_if_slow(cost, self._tokenizer.rows, *arguments)
            self.tokens += (tokens := sum(len(row.ids) for row in new_rows))
            self._memory.resize(held + tokens * _TOKEN_BYTES)
            rows += new_rows
        return rows

    async def _run(self, rows: list[Row]) -> np.ndarray:
        output, order, parts = OUTPUTS[self._tokenizer.text.task], [], []
        for indices, inputs in self._tokenizer.runs(rows):
            held = self._memory.size
            parts.append((await self._service.infer(inputs, self._memory)).outputs[output])
            order += indices
            # The inputs are gone, and the output is copied twice below.
            self._memory.resize(held + 3 * parts[-1].nbytes)
        results = np.concatenate(parts)[np.argsort(order)]
        if not (finite := np.isfinite(results).all(1)).all():
            raise EngineError(
                f"the result for text {finite.argmin()} has NaN or infinity; if the engine is "
                "fp16, build it with --precision bf16 or fp32"
            )
        return results


def _rows_from_ids(tokenizer: TextTokenizer, arrays: list[list[Any]]) -> list[Row]:
    max_length, end = tokenizer.text.max_length, tokenizer.vocabulary_size
    for index, ids in enumerate(arrays):
        if not 1 <= len(ids) <= max_length:
            raise RequestError(
                f"token array {index} has {len(ids)} ids but must have 1 to {max_length}; "
                "an array is never truncated, so send that many"
            )
        for value in ids:
            if type(value) not in (int, float) or not 0 <= value < end or value % 1:
                raise RequestError(
                    f"token array {index} holds {quoted(value)} but an id is a whole number from "
                    f"0 to {end - 1}; use this model's tokenizer"
                )
    return [Row(np.array(ids, np.int32)) for ids in arrays]
