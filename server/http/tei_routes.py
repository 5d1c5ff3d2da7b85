"""The routes of Text Embeddings Inference (TEI). `/rerank`, shared with Cohere, is not here."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from fastapi import Request, Response

from ...engine_builder.batching.tokenizer import Tokens
from ..core.admission import Admission
from ..core.metadata import server_metadata
from ..core.repository import TEXT_TASKS, Repository
from ..core.text_tasks import TextTask
from .direct import DirectRoutes, Endpoint
from .openapi import request_body
from .replies import JSON_HEADERS, LONG_LIST, LargeReply, encode_json, json_reply, list_reply
from .statuses import TEI_ERRORS
from .text_requests import (
    MAX_TEXTS,
    DecodeRequest,
    EmbedRequest,
    RerankRequest,
    SimilarityRequest,
    TextRequest,
    TokenizeRequest,
    validated,
)
from .text_routes import answer, ranking

# TEI serves one model, so its clients name none. Their base URL may end in this to choose one.
_MODEL_PREFIX = "/models/{name}"
# This many tokens take a few milliseconds to write.
_STEP_TOKENS = 2048
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def add_tei_routes(routes: DirectRoutes, repository: Repository) -> None:
    def get(path: str, endpoint: Endpoint, **options: Any) -> None:
        routes.app.add_api_route(path, endpoint, name=path[1:] or "root", **options)
        routes.app.add_route(_MODEL_PREFIX + path, endpoint, ["GET"], include_in_schema=False)

    def posted(validate: Callable[[dict[str, Any]], TextRequest]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            request.scope[TEI_ERRORS] = True
            return await answer(repository, request, validate, _respond)

        return endpoint

    async def info(request: Request) -> Response:
        request.scope[TEI_ERRORS] = True
        names, asked = repository.text_models(*TEXT_TASKS), request.path_params.get("name")
        # With no name this describes the first model, so that a client's probe succeeds.
        name = repository.choose_text_model(asked or next(iter(names), None), *TEXT_TASKS)
        return json_reply(_info(repository, name))

    async def health(request: Request) -> Response:
        request.scope[TEI_ERRORS] = True
        if name := request.path_params.get("name"):
            repository.service(name)
        else:
            repository.require_ready()
        return Response()

    for path, kind in (
        ("/embed", EmbedRequest),
        ("/similarity", SimilarityRequest),
        ("/tokenize", TokenizeRequest),
        ("/decode", DecodeRequest),
    ):
        endpoint = posted(partial(validated, kind))
        routes.post(path, endpoint, name=path[1:], openapi_extra=request_body(kind))
        routes.post(_MODEL_PREFIX + path, endpoint)
    for path in ("/", _MODEL_PREFIX, _MODEL_PREFIX + "/"):
        routes.post(path, posted(_validated_by_shape))
    get("/info", info)
    get("/health", health, response_class=Response)
    for path in ("/", "/ping"):
        get(path, health, include_in_schema=False)


def _validated_by_shape(document: dict[str, Any]) -> TextRequest:
    """`InferenceClient` posts every task to the base URL."""
    if "query" in document:
        return validated(RerankRequest, document)
    is_similarity = isinstance(document.get("inputs"), dict)
    return validated(SimilarityRequest if is_similarity else EmbedRequest, document)


async def _embed(fields: EmbedRequest, task: TextTask, admission: Admission) -> Response:
    vectors = await task.embed(fields.items(), fields.dimensions, fields.normalize)
    admission.lift_deadline()
    count, width = vectors.shape
    return await list_reply(vectors.__getitem__, count, width, admission.memory)


async def _similarity(fields: SimilarityRequest, task: TextTask, admission: Admission) -> Response:
    return json_reply(await task.similarity(fields.inputs.source_sentence, fields.inputs.sentences))


async def _tokenize(fields: TokenizeRequest, task: TextTask, admission: Admission) -> Response:
    found = await task.split(fields.items(), fields.add_special_tokens)
    admission.lift_deadline()
    lists = list(map(_token_entries, found))
    chunks = await encode_json([LONG_LIST] * len(lists), lists, admission.memory)
    return LargeReply(chunks, JSON_HEADERS, admission.memory)


def _token_entries(tokens: Tokens) -> Iterator[list[dict[str, Any]]]:
    for first in range(0, len(tokens.table), _STEP_TOKENS):
        entries = []
        for token, start, stop in tokens.table[first : first + _STEP_TOKENS].tolist():
            if start < 0:
                text, special, start, stop = tokens.added[token], True, None, None
            else:
                text, special = tokens.text[start:stop].decode(), False
            entries.append(
                {"id": token, "text": text, "special": special, "start": start, "stop": stop}
            )
        yield entries


async def _decode(fields: DecodeRequest, task: TextTask, admission: Admission) -> Response:
    texts = await task.decode(fields.items(), fields.skip_special_tokens)
    admission.lift_deadline()
    values = 1 + max(map(len, texts)) // 16
    return await list_reply(texts.__getitem__, len(texts), values, admission.memory)


_RESPONDERS: dict[type, Callable[[Any, TextTask, Admission], Awaitable[Response]]] = {
    EmbedRequest: _embed,
    SimilarityRequest: _similarity,
    RerankRequest: ranking,
    TokenizeRequest: _tokenize,
    DecodeRequest: _decode,
}


def _respond(fields: TextRequest, task: TextTask, admission: Admission) -> Awaitable[Response]:
    return _RESPONDERS[type(fields)](fields, task, admission)


def _info(repository: Repository, name: str) -> dict[str, Any]:
    service, settings = repository.service(name), repository.settings
    assert service.tokenizer is not None
    text, precision = service.tokenizer.text, service.config.precision
    return {
        "model_id": name,
        "served_model_name": name,
        "model_sha": None,
        "model_dtype": _DTYPES.get(precision, precision),
        # An engine records neither its pooling nor its label.
        "model_type": {"embedding" if text.task == "embed" else "reranker": {}},
        "max_concurrent_requests": settings.max_queue_size,
        "max_input_length": text.max_length,
        "max_batch_tokens": service.tokenizer.max_run_tokens,
        "max_batch_requests": service.tokenizer.max_run_rows,
        "max_client_batch_size": MAX_TEXTS,
        "auto_truncate": settings.auto_truncate,
        "version": server_metadata()["version"],
        "sha": None,
        "docker_label": None,
    }
