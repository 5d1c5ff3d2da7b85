"""Texts get scores: against a query, for each label, or for the entities in them."""

from collections.abc import Collection
from itertools import islice

import numpy as np

from ...engine_builder.batching.entities import Entity, Strategy, Tagger, Window, without_overlaps
from ...engine_builder.batching.scores import activated
from ...engine_builder.batching.tokenizer import Row
from .errors import RequestError
from .offload import in_turn
from .text_tasks import TextTask

# What an entity takes as a dict, with its word and its numbers.
_ENTITY_BYTES = 512


async def rerank(
    task: TextTask, query: str, texts: list[str], raw: bool
) -> list[tuple[int, float]]:
    """Each text's index and score, best first. `raw` leaves out the sigmoid."""
    logits = (await task.run(await task.rows(texts, query)))[:, 0]
    sigmoid = (task.text.sigmoid or task.settings.sigmoid_scores) and not raw
    scores = activated(logits, "sigmoid" if sigmoid else "none").tolist()
    return [(index, scores[index]) for index in np.argsort(-logits, kind="stable").tolist()]


async def classify(task: TextTask, items: list[list[str]], function: str | None) -> np.ndarray:
    """[items, labels]. An item is one text or two. `function` replaces the model's activation."""

    def rows(chunk: list[list[str]], start: int) -> list[Row]:
        if all(len(item) == 1 for item in chunk):
            return task.rows_now([text for (text,) in chunk], start)
        return [
            task.rows_now(item[-1:], index, item[0] if len(item) == 2 else None)[0]
            for index, item in enumerate(chunk, start)
        ]

    found = await task.in_chunks(items, lambda item: sum(map(len, item)), rows)
    # TEI and transformers' pipeline give a single logit the sigmoid, whatever a reranker says.
    own = "sigmoid" if task.text.task == "rerank" else task.text.activation
    return activated(await task.run(found), function or own)


async def find_entities(
    task: TextTask,
    texts: list[str],
    strategy: Strategy,
    ignored: Collection[str],
    stride: int | None,
) -> list[list[Entity]]:
    if stride is not None and strategy == "none":
        raise RequestError(
            "'stride' joins the entities of several windows, so 'aggregation_strategy' cannot be "
            "'none'; choose another, such as 'simple'"
        )
    tagger, windows = Tagger(task.tokenizer), list[list[Window]]()
    # This refuses a prompt, as such a model has none.
    task.tokenizer.prompt_name(task.prompt_name)

    def rows(chunk: list[str], start: int) -> list[Row]:
        made = [
            tagger.windows(text, index, task.truncate, task.cut, stride)
            for index, text in enumerate(chunk, start)
        ]
        windows.extend(made)
        return [window.row for each in made for window in each]

    # Windows that overlap hold each token this many times.
    repeats = task.text.max_length // max(task.text.max_length - (stride or 0), 1)
    most = task.tokenizer.max_characters if stride is None else tagger.max_strided
    all_rows = await task.in_chunks(texts, lambda text: min(len(text), most) * repeats, rows)
    logits = iter(await task.run_each(all_rows, np.copy))
    found, ignored = [], frozenset(ignored)
    for text, own in zip(texts, windows, strict=True):
        entities = []
        for window, each in zip(own, islice(logits, len(own)), strict=True):
            more = await in_turn(tagger.entities, text, window, each, strategy, ignored)
            task.memory.add(len(more) * _ENTITY_BYTES)
            entities += more
        found.append(entities if len(own) == 1 else await in_turn(without_overlaps, entities))
    return found
