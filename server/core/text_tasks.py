"""Embedding and reranking: texts are tokenized, and run through a model's service."""

import asyncio
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...engine_builder.batching.tokenizer import Cut, Row, TextTokenizer, Tokens
from ...engine_builder.errors import EngineError
from ...engine_builder.format.markers import OUTPUTS
from . import tracing
from .errors import RequestError, quoted
from .memory import Reservation
from .offload import offload_if_slow
from .settings import Settings

if TYPE_CHECKING:
    from .service import ModelService

# A request up to this size is tokenized on the event loop, in some 6 ms at most if it is English.
_INLINE_CHARACTERS = 16 * 1024
# A larger one goes this many texts at a time, so that an error or a deadline can stop it early.
_CHUNK_TEXTS = 16
# A character takes about as long to tokenize as this many bytes take to copy.
_CHARACTER_COST = 2048
# A token is stored as an int32 id and an int8 type.
_TOKEN_BYTES = 5
# A reply that lists tokens takes at least this much for each.
_LISTED_TOKEN_BYTES = 48


class TextOptions(NamedTuple):
    """What a request asks for. What it leaves out comes from the server, and then the model."""

    prompt_name: str | None = None
    truncate: bool | None = None
    cut: Cut = Cut()


class TextTask:
    """One request's work on a model that has a tokenizer. `tokens` counts what it has read."""

    def __init__(
        self,
        model: str,
        service: "ModelService",
        memory: Reservation,
        settings: Settings,
        options: TextOptions,
    ) -> None:
        assert service.tokenizer is not None
        self._service, self._tokenizer, self._memory = service, service.tokenizer, memory
        self._settings, self._options = settings, options
        self._truncate = settings.auto_truncate if options.truncate is None else options.truncate
        self._prompt_name = options.prompt_name
        if (
            options.prompt_name is None
            and settings.default_prompt_name in self._tokenizer.text.prompts
        ):
            self._prompt_name = settings.default_prompt_name
        self.model, self.tokens = model, 0

    async def embed(
        self, items: list[Any], dimensions: int | None = None, normalize: bool | None = None
    ) -> np.ndarray:
        """One vector for each item. The items are all texts, or all lists of token ids.

        By default the vectors have length 1 only if the model's own do.
        """
        normalized = self._tokenizer.text.normalized
        if normalized and normalize is False:
            raise RequestError(
                "'normalize' is false but this engine's last step normalises; leave the field "
                "out, or build the model without its Normalize module"
            )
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
        elif not self._settings.allow_token_arrays:
            raise RequestError(
                "the input holds token ids, which mean nothing if another tokenizer made them; "
                "send text, or start the server with --allow-token-arrays"
            )
        elif self._options.prompt_name is not None:
            raise RequestError("'prompt_name' applies only to text; put its ids in the array")
        else:
            most = self._tokenizer.text.max_length
            most = min(self._options.cut.tokens or most, most)
            rows = await asyncio.to_thread(_rows_from_ids, self._tokenizer, items, 1, most)
            self._counted(rows)
        vectors = await self._run(rows)
        if shortened := dimensions is not None and dimensions < vectors.shape[1]:
            vectors = np.ascontiguousarray(vectors[:, :dimensions])
        if shortened if normalized else normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    async def similarity(self, source: str, texts: list[str]) -> list[float]:
        """The cosine of each text's embedding with that of `source`, which errors call text 0."""
        vectors = await self.embed([source, *texts], normalize=True)
        return np.einsum("td,d->t", vectors[1:], vectors[0]).tolist()

    async def rerank(self, query: str, texts: list[str], raw: bool) -> list[tuple[int, float]]:
        """Each text's index and score, best first. `raw` leaves out the sigmoid."""
        logits = (await self._run(await self._tokenize(texts, query)))[:, 0].astype(np.float64)
        sigmoid = (self._tokenizer.text.sigmoid or self._settings.sigmoid_scores) and not raw
        scores = (np.exp(-np.logaddexp(0, -logits)) if sigmoid else logits).tolist()
        return [(index, scores[index]) for index in np.argsort(-logits, kind="stable").tolist()]

    async def split(self, texts: list[str], add_special: bool) -> list[Tokens]:
        """Each text's tokens. The model does not run."""
        found, split = [], self._tokenizer.split
        for index, text in enumerate(texts):
            # The cost grows with the whole request, so many short texts cannot block the loop.
            cost = (len(text) + 64 * len(texts)) * _CHARACTER_COST
            tokens = await offload_if_slow(cost, split, text, self._prompt_name, add_special, index)
            self._memory.add(len(tokens.text) + tokens.table.nbytes)
            self.tokens += len(tokens.table)
            self._memory.check_reply(self.tokens * _LISTED_TOKEN_BYTES)
            found.append(tokens)
        return found

    async def decode(self, arrays: list[list[Any]], skip_special: bool) -> list[str]:
        """The text of each list of token ids. The model does not run."""
        texts, tokenizer = [], self._tokenizer
        rows = await asyncio.to_thread(
            _rows_from_ids, tokenizer, arrays, 0, tokenizer.max_characters
        )
        for row in rows:
            cost = (len(row.ids) + 64 * len(rows)) * _CHARACTER_COST
            texts.append(
                await offload_if_slow(cost, tokenizer.decode, row.ids.tolist(), skip_special)
            )
            self._memory.add(4 * len(texts[-1]))
        return texts

    async def _tokenize(self, texts: list[str], query: str | None) -> list[Row]:
        with tracing.span("tokenize"):
            return await self._rows(texts, query)

    async def _rows(self, texts: list[str], query: str | None) -> list[Row]:
        tokenizer, options = self._tokenizer, self._options
        how = query, self._prompt_name, self._truncate
        # A row costs about as much as 16 characters, and a template repeats the query in each.
        if sum(map(len, texts)) + len(texts) * (len(query or "") + 16) <= _INLINE_CHARACTERS:
            return self._counted(tokenizer.rows(texts, *how, cut=options.cut))
        if self._truncate:
            # The tokenizer reads no further, but would first copy the whole text.
            most, side = tokenizer.max_characters, options.cut.side or tokenizer.text.cut_side
            kept = slice(most) if side == "right" else slice(-most, None)
            texts, how = [text[kept] for text in texts], (query and query[kept], *how[1:])
        rows = []
        for start in range(0, len(texts), _CHUNK_TEXTS):
            chunk = texts[start : start + _CHUNK_TEXTS]
            # Putting the prompt in front copies a text, whose characters take up to 4 bytes.
            self._memory.add(copied := 4 * (sum(map(len, chunk)) if query is None else len(query)))
            found = await asyncio.to_thread(tokenizer.rows, chunk, *how, start, options.cut)
            self._memory.add(-copied)
            rows += self._counted(found)
        return rows

    def _counted(self, rows: list[Row]) -> list[Row]:
        self.tokens += (tokens := sum([len(row.ids) for row in rows]))
        self._memory.add(tokens * _TOKEN_BYTES)
        return rows

    async def _run(self, rows: list[Row]) -> np.ndarray:
        output, results = OUTPUTS[self._tokenizer.text.task], None
        for indices, inputs in self._tokenizer.runs(rows):
            held = self._memory.size
            found = (await self._service.infer(inputs, self._memory)).outputs[output]
            if results is None:
                results = np.empty((len(rows), *found.shape[1:]), found.dtype)
                # A reply may copy them once more.
                held += 2 * results.nbytes
            self._memory.resize(held)
            results[indices] = found
        assert results is not None
        if not np.isfinite(results).all():
            raise EngineError(
                f"the result for text {np.isfinite(results).all(1).argmin()} has NaN or infinity; "
                "if the engine is fp16, build it with --precision bf16 or fp32"
            )
        return results


def _rows_from_ids(
    tokenizer: TextTokenizer, arrays: list[list[Any]], least: int, most: int
) -> list[Row]:
    end = tokenizer.vocabulary_size
    for index, ids in enumerate(arrays):
        if not least <= len(ids) <= most:
            raise RequestError(
                f"token array {index} has {len(ids)} ids but must have {least} to {most}; "
                "an array is never truncated, so send that many"
            )
        for value in ids:
            if type(value) not in (int, float) or not 0 <= value < end or value % 1:
                raise RequestError(
                    f"token array {index} holds {quoted(value)} but an id is a whole number from "
                    f"0 to {end - 1}; use this model's tokenizer"
                )
    return [Row(np.array(ids, np.int32)) for ids in arrays]
