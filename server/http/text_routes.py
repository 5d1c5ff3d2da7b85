"""OpenAI's `/v1/embeddings` and `/v1/models`, `/rerank`, and what every text route does first."""

import time
from binascii import b2a_base64
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response

from ...engine_builder.batching.tokenizer import TooLongError
from ..core.admission import Admission
from ..core.embeddings import embed
from ..core.errors import RequestError, quoted
from ..core.predictions import rerank
from ..core.repository import Repository
from ..core.tasks import SERVED_TASKS
from ..core.text_tasks import TextTask
from .bodies import admitted, headers_of, read_body
from .direct import DirectRoutes
from .json_body import json_object, read_json
from .openapi import OPENAI_ERROR_RESPONSES, request_body
from .replies import json_reply, list_reply
from .statuses import OPENAI_ERRORS
from .text_requests import (
    CohereRerankRequest,
    EmbeddingsRequest,
    RerankRequest,
    TextRequest,
    validated,
)

_Request = TypeVar("_Request", bound=TextRequest)


async def answer(
    repository: Repository,
    request: Request,
    validate: Callable[[dict[str, Any]], _Request],
    respond: Callable[[_Request, TextTask, Admission], Awaitable[Response]],
) -> Response:
    """Admits a request, parses its body, and hands `respond` a task on the model it chooses."""
    async with admitted(repository, request) as admission:
        name, fields = await read_fields(repository, request, admission, validate)
        admission.select(name)
        service = admission.acquire()
        asked = fields.options(), fields.priority or 0
        task = TextTask(name, service, admission.memory, repository.settings, *asked)
        return await respond(fields, task, admission)


async def read_fields(
    repository: Repository,
    request: Request,
    admission: Admission,
    validate: Callable[[dict[str, Any]], _Request],
) -> tuple[str, _Request]:
    """The model that the request chooses, and its parsed body."""
    body = await read_body(admission, request.receive, headers_of(request.scope))
    fields = await read_json(body, admission.memory, lambda text: validate(json_object(text)))
    admission.memory.add(-2 * len(body))
    del body
    name = repository.choose_text_model(
        request.path_params.get("name", fields.model), *fields.tasks
    )
    if fields.model is not None and fields.model.rpartition("/")[2] != name:
        raise RequestError(
            f"'model' is {quoted(fields.model)} but the path names {name!r}; leave one out"
        )
    return name, fields


def add_text_routes(routes: DirectRoutes, repository: Repository) -> None:
    app, started = routes.app, int(time.time())

    def model_card(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "serrate"}

    async def embeddings(request: Request) -> Response:
        request.scope[OPENAI_ERRORS] = True
        return await answer(repository, request, partial(validated, EmbeddingsRequest), _embeddings)

    @app.get("/v1/models", responses=OPENAI_ERROR_RESPONSES)
    async def text_models(request: Request) -> Response:
        request.scope[OPENAI_ERRORS] = True
        cards = list(map(model_card, repository.text_models(*SERVED_TASKS)))
        return json_reply({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}", responses=OPENAI_ERROR_RESPONSES)
    async def text_model(request: Request) -> Response:
        request.scope[OPENAI_ERRORS] = True
        name = repository.choose_text_model(request.path_params["name"], *SERVED_TASKS)
        return json_reply(model_card(name))

    async def plain_rerank(request: Request) -> Response:
        return await answer(repository, request, partial(validated, RerankRequest), ranking)

    async def cohere_rerank(request: Request) -> Response:
        return await answer(repository, request, partial(validated, CohereRerankRequest), ranking)

    documented = {
        "responses": OPENAI_ERROR_RESPONSES,
        "openapi_extra": request_body(EmbeddingsRequest),
    }
    routes.post("/v1/embeddings", embeddings, **documented)
    routes.post("/embeddings", embeddings)
    routes.post("/rerank", plain_rerank, name="rerank", openapi_extra=request_body(RerankRequest))
    routes.post("/models/{name}/rerank", plain_rerank)
    # Cohere's clients put their API's version in the path.
    routes.post("/v1/rerank", cohere_rerank)
    routes.post("/v2/rerank", cohere_rerank)


async def _embeddings(fields: EmbeddingsRequest, task: TextTask, admission: Admission) -> Response:
    vectors: Any = await embed(task, fields.items(), fields.dimensions)
    admission.lift_deadline()

    def entries(part: slice) -> list[dict[str, Any]]:
        found = vectors[part]
        if fields.encoding_format == "base64":
            found = found.astype("<f4", copy=False)
            found = [b2a_base64(vector, newline=False).decode() for vector in found]
        return [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(found, part.start)
        ]

    def document(data: Any) -> dict[str, Any]:
        return {"object": "list", "data": data, "model": task.model, "usage": _usage(task)}

    count, width = vectors.shape
    return await list_reply(entries, count, width, admission.memory, document)


async def ranking(fields: RerankRequest, task: TextTask, admission: Admission) -> Response:
    texts, echo = fields.items(), fields.return_documents or fields.return_text
    try:
        best = (await rerank(task, fields.query, texts, fields.raw_scores))[: fields.top_n]
    except TooLongError as error:
        if fields.wants_chunks:
            note = "'max_chunks_per_doc' asks for chunks but a document is never split"
            raise RequestError(f"{note}, and {error}") from None
        raise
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
        cohere = {"model": task.model, "results": results, "usage": _usage(task)}
        return results if as_tei else cohere

    # Writing 16 characters takes about as long as writing a number.
    values = 2 + (max(map(len, texts)) // 16 if echo else 0)
    return await list_reply(entries, len(best), values, admission.memory, document)


def _usage(task: TextTask) -> dict[str, int]:
    return {"prompt_tokens": task.tokens, "total_tokens": task.tokens}
