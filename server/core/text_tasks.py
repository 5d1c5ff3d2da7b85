"""What every text task does: texts are tokenized, and run through a model's service."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...engine_builder.batching.tokenizer import Cut, Row, TextTokenizer, Tokens
from ...engine_builder.errors import EngineError
from ...engine_builder.format.tasks import TASKS
from . import tracing
from .errors import RequestError, quoted
from .memory import Reservation
from .offload import offload_if_slow
from .service import ModelService
from .settings import Settings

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
# Priorities past this, on either side, are all the same.
_FAR_PRIORITY = 2**31

_Item = TypeVar("_Item")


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
        service: ModelService,
        memory: Reservation,
        settings: Settings,
        options: TextOptions,
        priority: int,
    ) -> None:
        assert service.tokenizer is not None
        self._service, self.tokenizer, self.memory = service, service.tokenizer, memory
        self.text, self.settings, self.cut = service.tokenizer.text, settings, options.cut
        self.truncate = settings.auto_truncate if options.truncate is None else options.truncate
        self.prompt_name = self._asked_prompt = options.prompt_name
        if options.prompt_name is None and settings.default_prompt_name in self.text.prompts:
            self.prompt_name = settings.default_prompt_name
        self.model, self.tokens = model, 0
        self._priority, self._has_run = max(-_FAR_PRIORITY, min(priority, _FAR_PRIORITY)), False

    @property
    def width(self) -> int | None:
        """The size of the output's last axis, if the graph fixes it."""
        width = (self._service.config.outputs[0].shape or [None])[-1]
        return width if isinstance(width, int) else None

    async def rows(self, items: list[Any], query: str | None = None) -> list[Row]:
        """The items are all lists of ids, or all texts. Each text is paired with any `query`."""
        if not isinstance(items[0], str):
            return await self._rows_of_ids(items)
        most = self.tokenizer.max_characters
        if self.truncate:
            # The tokenizer reads no further, but would first copy the whole text.
            side = self.cut.side or self.text.cut_side
            kept = slice(most) if side == "right" else slice(-most, None)
            items, query = [text[kept] for text in items], query and query[kept]
        # A template repeats the query in each row.
        repeated = min(len(query or ""), most)
        tokenize = partial(self.rows_now, query=query)
        return await self.in_chunks(items, lambda text: len(text) + repeated, tokenize)

    def rows_now(self, texts: list[str], start: int, query: str | None = None) -> list[Row]:
        """It blocks, so it is for `in_chunks`."""
        return self.tokenizer.rows(texts, query, self.prompt_name, self.truncate, start, self.cut)

    async def in_chunks(
        self,
        items: list[_Item],
        characters: Callable[[_Item], int],
        tokenize: Callable[[list[_Item], int], list[Row]],
    ) -> list[Row]:
        """`tokenize` takes some of the items, and the index of the first."""
        with tracing.span("tokenize"):
            # A row costs about as much as 16 characters.
            if sum(map(characters, items)) + 16 * len(items) <= _INLINE_CHARACTERS:
                return self._counted(tokenize(items, 0))
            rows = []
            for start in range(0, len(items), _CHUNK_TEXTS):
                chunk = items[start : start + _CHUNK_TEXTS]
                # A prompt or a template copies a text, whose characters take up to 4 bytes.
                self.memory.add(copied := 4 * sum(map(characters, chunk)))
                found = await asyncio.to_thread(tokenize, chunk, start)
                self.memory.add(-copied)
                rows += self._counted(found)
            return rows

    async def run(self, rows: list[Row]) -> np.ndarray:
        """[rows, width], for a task whose output has no axis of tokens."""
        results = None
        for indices, inputs in self.tokenizer.runs(rows):
            found = await self._infer(inputs)
            if results is None:
                # A reply may copy them once more.
                self.memory.add(2 * len(rows) * found[0].nbytes)
                results = np.empty((len(rows), found.shape[1]), found.dtype)
            results[indices] = found
        assert results is not None
        if not np.isfinite(results).all():
            raise _not_finite(np.isfinite(results).all(1).argmin())
        return results

    async def run_each(
        self, rows: list[Row], keep: Callable[[np.ndarray], np.ndarray]
    ) -> list[np.ndarray]:
        """What `keep` copies from each row's output, which has lost its padding."""
        results, per_token = {}, TASKS[self.text.task].per_token
        for indices, inputs in self.tokenizer.runs(rows):
            for index, found in zip(indices, await self._infer(inputs), strict=True):
                own = found[: len(rows[index].ids)] if per_token else found
                if not np.isfinite(own).all():
                    raise _not_finite(index)
                results[index] = keep(own)
                self.memory.add(results[index].nbytes)
        return [results[index] for index in range(len(rows))]

    async def split(self, texts: list[str], add_special: bool) -> list[Tokens]:
        """Each text's tokens. The model does not run."""
        found, split = [], self.tokenizer.split
        for index, text in enumerate(texts):
            # The cost grows with the whole request, so many short texts cannot block the loop.
            cost = (len(text) + 64 * len(texts)) * _CHARACTER_COST
            tokens = await offload_if_slow(cost, split, text, self.prompt_name, add_special, index)
            self.memory.add(len(tokens.text) + tokens.table.nbytes)
            self.tokens += len(tokens.table)
            self.memory.check_reply(self.tokens * _LISTED_TOKEN_BYTES)
            found.append(tokens)
        return found

    async def decode(self, arrays: list[list[Any]], skip_special: bool) -> list[str]:
        """The text of each list of token ids. The model does not run."""
        texts, tokenizer = [], self.tokenizer
        rows = await asyncio.to_thread(
            _rows_from_ids, tokenizer, arrays, 0, tokenizer.max_characters
        )
        for row in rows:
            cost = (len(row.ids) + 64 * len(rows)) * _CHARACTER_COST
            texts.append(
                await offload_if_slow(cost, tokenizer.decode, row.ids.tolist(), skip_special)
            )
            self.memory.add(4 * len(texts[-1]))
        return texts

    async def _rows_of_ids(self, arrays: list[list[Any]]) -> list[Row]:
        if not self.settings.allow_token_arrays:
            raise RequestError(
                "the input holds token ids, which mean nothing if another tokenizer made them; "
                "send text, or start the server with --allow-token-arrays"
            )
        if self._asked_prompt is not None:
            raise RequestError("'prompt_name' applies only to text; put its ids in the array")
        most = min(self.cut.tokens or self.text.max_length, self.text.max_length)
        rows = await asyncio.to_thread(_rows_from_ids, self.tokenizer, arrays, 1, most)
        return self._counted(rows)

    def _counted(self, rows: list[Row]) -> list[Row]:
        self.tokens += (tokens := sum([len(row.ids) for row in rows]))
        self.memory.add(tokens * _TOKEN_BYTES)
        return rows

    async def _infer(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        """The caller counts what it keeps of the output."""
        held = self.memory.size
        result = await self._service.infer(inputs, self.memory, None, self._priority, self._has_run)
        self._has_run = True
        self.memory.resize(held)
        return result.outputs[TASKS[self.text.task].output]


def _not_finite(index: int | np.integer) -> EngineError:
    return EngineError(
        f"the result for text {index} has NaN or infinity; if the engine is fp16, build it with "
        "--precision bf16 or fp32"
    )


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
