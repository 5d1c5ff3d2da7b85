"""The routes that take text: OpenAI's `/v1/embeddings` and `/v1/models`, and `/rerank`."""

import base64
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..core.admission import Admission
from ..core.errors import RequestError, quoted
from ..core.memory import FREE_BYTES, Reservation
from ..core.repository import TEXT_TASKS, Repository
from ..core.text_tasks import TextTask
from .bodies import read_body
from .connection import DISCONNECTED
from .json_body import Text, as_integer, json_object, read_json
from .openapi import OPENAI_ERROR_RESPONSES, request_body
from .replies import LONG_LIST, STEP_VALUES, LargeReply, encode_json, json_bytes
from .statuses import OPENAI_ERRORS, status_of

# OpenAI's API has the same limit.
_MAX_TEXTS = 2048

_Texts = Annotated[list[str], Field(min_length=1, max_length=_MAX_TEXTS, fail_fast=True)]
_Count = Annotated[int, Field(ge=1), BeforeValidator(as_integer)]
_ANY_CASE = BeforeValidator(lambda value: value[:64].lower() if type(value) is str else value)


class TextRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    task: ClassVar[str]

    model: str | None = Field(None, description="May be left out if only one model fits.")
    truncate: bool = Field(False, description="Cut a text that is too long, and do not refuse it.")
    prompt_name: str | None = Field(None, description="One of the model's own prompts.")


class EmbeddingsRequest(TextRequest):
    task = "embed"
    # With a union of types, pydantic would report an error once for each of them.
    input: Any = Field(description="A text or a list of texts.", examples=["Hello"])
    encoding_format: Annotated[Literal["float", "base64"], _ANY_CASE] | None = None
    dimensions: _Count | None = None
    user: str | None = Field(None, description="Ignored.")

    def items(self) -> list[str] | list[list[int]]:
        given = self.input
        listed = isinstance(given, list) and not (given and type(given[0]) in (int, float))
        items: Any = given if listed else [given]
        if not 1 <= len(items) <= _MAX_TEXTS:
            raise RequestError(
                f"'input' has {len(items)} entries but must have 1 to {_MAX_TEXTS}; "
                "send that many in one request"
            )
        if {type(item) for item in items} not in ({str}, {list}):
            raise RequestError(f"'input' is {quoted(given)} but must be a text or a list of texts")
        return items


class RerankRequest(TextRequest):
    task = "rerank"
    query: str
    documents: _Texts | None = Field(None, description="Gives a reply in Cohere's form.")
    texts: _Texts | None = Field(None, description="Gives a reply in the form of TEI.")
    top_n: _Count | None = None
    raw_scores: bool = Field(False, description="Logits, without the model's sigmoid.")
    return_documents: bool = False
    return_text: bool = False

    def items(self) -> list[str]:
        if (self.documents is None) == (self.texts is None):
            raise RequestError("the body must have either 'documents' or 'texts'; give one of them")
        return self.documents or self.texts or []


_Request = TypeVar("_Request", bound=TextRequest)


def _parse(kind: type[_Request], body: Text) -> _Request:
    document = json_object(body)
    fields = ", ".join(kind.model_fields)
    # This comes before pydantic, which would build an error for every unknown field.
    if unknown := document.keys() - kind.model_fields.keys():
        raise RequestError(f"{quoted(min(unknown))} is not a field; the fields are {fields}")
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
    where = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        raise RequestError(f"the body has no {where!r}; the fields are {fields}")
    raise RequestError(f"{where!r} is {quoted(first['input'])}: {first['msg']}")


def add_text_routes(app: FastAPI, repository: Repository) -> None:
    started = int(time.time())

    def model_card(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "serrate"}

    async def read_task(
        admission: Admission, request: Request, kind: type[_Request]
    ) -> tuple[_Request, str, TextTask]:
        """The parsed body, the name of the model that it chooses, and the task on that model."""
        body = await read_body(admission, request.receive, request.headers)
        fields = await read_json(body, admission.memory, partial(_parse, kind))
        admission.memory.add(-2 * len(body))
        name = repository.choose_text_model(fields.model, kind.task)
        admission.select(name)
        task = TextTask(admission.acquire(), admission.memory, fields.prompt_name, fields.truncate)
        return fields, name, task

    @app.post(
        "/v1/embeddings",
        responses=OPENAI_ERROR_RESPONSES,
        openapi_extra=request_body(EmbeddingsRequest),
    )
    async def embeddings(request: Request) -> Response:
        request.scope[OPENAI_ERRORS] = True
        async with Admission(repository, request.scope[DISCONNECTED], status_of) as admission:
            fields, name, task = await read_task(admission, request, EmbeddingsRequest)
            allow_ids = repository.settings.allow_token_arrays
            vectors: Any = await task.embed(fields.items(), fields.dimensions, allow_ids)
            admission.lift_deadline()

            def entries(part: slice) -> list[dict[str, Any]]:
                found = vectors[part]
                if fields.encoding_format == "base64":
                    found = (base64.b64encode(vector.astype("<f4")).decode() for vector in found)
                return [
                    {"object": "embedding", "index": index, "embedding": vector}
                    for index, vector in enumerate(found, part.start)
                ]

            def document(data: Any) -> dict[str, Any]:
                return {"object": "list", "data": data, "model": name, "usage": _usage(task)}

            count, width = vectors.shape
            return await _reply(document, entries, count, width, admission.memory)

    @app.get("/v1/models", responses=OPENAI_ERROR_RESPONSES)
    async def text_models(request: Request) -> Response:
        request.scope[OPENAI_ERRORS] = True
        cards = list(map(model_card, repository.text_models(*TEXT_TASKS)))
        return _json({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}", responses=OPENAI_ERROR_RESPONSES)
    async def text_model(request: Request) -> Response:
        request.scope[OPENAI_ERRORS] = True
        name = repository.choose_text_model(request.path_params["name"], *TEXT_TASKS)
        return _json(model_card(name))

    # Cohere's clients put their API's version in the path.
    @app.post("/v1/rerank", include_in_schema=False)
    @app.post("/v2/rerank", include_in_schema=False)
    @app.post("/rerank", openapi_extra=request_body(RerankRequest))
    async def rerank(request: Request) -> Response:
        async with Admission(repository, request.scope[DISCONNECTED], status_of) as admission:
            fields, name, task = await read_task(admission, request, RerankRequest)
            texts, echo = fields.items(), fields.return_documents or fields.return_text
            best = (await task.rerank(fields.query, texts, fields.raw_scores))[: fields.top_n]
            admission.lift_deadline()
            as_tei = fields.texts is not None

            def entries(part: slice) -> list[dict[str, Any]]:
                found: list[dict[str, Any]] = []
                for index, score in best[part]:
                    found.append({"index": index, "score" if as_tei else "relevance_score": score})
                    if echo:
                        text = {"text": texts[index]}
                        found[-1] |= text if as_tei else {"document": text}
                return found

            def document(results: Any) -> Any:
                cohere = {"model": name, "results": results, "usage": _usage(task)}
                return results if as_tei else cohere

            # Writing 16 characters takes about as long as writing a number.
            values = 2 + (max(map(len, texts)) // 16 if echo else 0)
            return await _reply(document, entries, len(best), values, admission.memory)


def _usage(task: TextTask) -> dict[str, int]:
    return {"prompt_tokens": task.tokens, "total_tokens": task.tokens}


async def _reply(
    document: Callable[[Any], Any],
    entries: Callable[[slice], list[Any]],
    count: int,
    entry_values: int,
    memory: Reservation,
) -> Response:
    """`document` puts the reply around a list, of which `entries` gives any part."""
    if count * entry_values <= STEP_VALUES:
        chunks = [body := json_bytes(document(entries(slice(0, count))))]
        if len(body) <= FREE_BYTES:
            return Response(body, media_type="application/json")
    else:
        step = max(STEP_VALUES // entry_values, 1)
        groups = (entries(slice(start, start + step)) for start in range(0, count, step))
        chunks = await encode_json(document(LONG_LIST), [groups], memory)
    return LargeReply([*chunks], [(b"content-type", b"application/json")], memory)


def _json(document: Any) -> Response:
    return Response(json_bytes(document), media_type="application/json")
