"""The bodies and replies of classification, in the forms of TEI and of Hugging Face's pipelines."""

from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Response
from pydantic import Field

from ...engine_builder.batching.entities import Strategy
from ..core.admission import Admission
from ..core.errors import RequestError, quoted
from ..core.predictions import classify, find_entities
from ..core.text_tasks import TextTask
from .replies import OBJECT_VALUES, lists_reply
from .text_requests import (
    ANY_CASE,
    WHOLE,
    Count,
    Fields,
    Reading,
    TextRequest,
    items_of,
    require_count,
)


class _LabelParameters(Fields):
    top_k: Count | None = None
    function_to_apply: Annotated[Literal["sigmoid", "softmax", "none"], ANY_CASE] | None = None


class PredictRequest(Reading, TextRequest):
    tasks = ("classify", "rerank")
    inputs: Any = Field(description="A text, a pair, or a list of lists of those.", examples=["Hi"])
    raw_scores: bool = Field(False, description="Logits, without a softmax or a sigmoid.")
    parameters: _LabelParameters | None = Field(
        None, description="With this, 'inputs' and the reply are those of Hugging Face's clients."
    )

    @property
    def is_single(self) -> bool:
        """To TEI a list of two texts is one pair. To a pipeline it is two texts."""
        if type(self.inputs) is not list:
            return True
        return self.parameters is None and bool(self.inputs) and type(self.inputs[0]) is str

    def items(self) -> list[list[str]]:
        given = [self.inputs] if self.is_single else self.inputs
        require_count("inputs", given)
        return [_texts_of(item, index, self.is_single) for index, item in enumerate(given)]


def _texts_of(item: Any, index: int, is_single: bool) -> list[str]:
    texts = [item] if type(item) is str else item
    if type(item) is dict and item.keys() <= {"text", "text_pair"}:
        texts = [item.get("text"), *(t for t in [item.get("text_pair")] if t is not None)]
    if type(texts) is list and 1 <= len(texts) <= 2 and all(type(text) is str for text in texts):
        return texts
    where = "inputs" if is_single else f"inputs.{index}"
    raise RequestError(
        f"{where!r} is {quoted(item)} but must be a text or a pair of texts; for several, put "
        'each in a list of its own, as in [["a"], ["b"], ["c"]]'
    )


class _EntityParameters(Fields):
    aggregation_strategy: Annotated[Strategy, ANY_CASE] = "simple"
    ignore_labels: list[str] = Field(default=["O"], fail_fast=True)
    stride: Annotated[int, Field(ge=0), WHOLE] | None = None


class EntitiesRequest(Reading, TextRequest):
    tasks = ("token-classify",)
    inputs: Any = Field(description="A text or a list of texts.", examples=["Hello"])
    parameters: _EntityParameters = _EntityParameters()


async def labels_reply(fields: PredictRequest, task: TextTask, admission: Admission) -> Response:
    asked = fields.parameters or _LabelParameters()
    if fields.raw_scores and asked.function_to_apply not in (None, "none"):
        raise RequestError(
            f"'raw_scores' is true but 'function_to_apply' is {asked.function_to_apply!r}; leave "
            "one out"
        )
    function = "none" if fields.raw_scores else asked.function_to_apply
    scores, labels = await classify(task, fields.items(), function), task.text.label_names
    admission.lift_deadline()

    def entries(index: int, part: slice) -> list[dict[str, Any]]:
        row = scores[index]
        best = np.argsort(-row, kind="stable")[: asked.top_k][part].tolist()
        return [{"score": row.item(label), "label": labels[label]} for label in best]

    counts = [min(asked.top_k or len(labels), len(labels))] * len(scores)
    # `InferenceClient`, which always sends parameters, reads the first of a list of lists.
    alone = fields.is_single and fields.parameters is None
    return await lists_reply(entries, counts, OBJECT_VALUES, admission.memory, alone)


async def entities_reply(fields: EntitiesRequest, task: TextTask, admission: Admission) -> Response:
    texts, asked = items_of("inputs", fields.inputs, str), fields.parameters
    how = asked.aggregation_strategy, asked.ignore_labels, asked.stride
    found = await find_entities(task, texts, *how)
    admission.lift_deadline()
    counts, alone = list(map(len, found)), type(fields.inputs) is str
    return await lists_reply(
        lambda index, part: found[index][part], counts, OBJECT_VALUES, admission.memory, alone
    )
