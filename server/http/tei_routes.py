"""The routes of Text Embeddings Inference (TEI). `/rerank`, shared with Cohere, is not here."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from fastapi import Request, Response

from ...engine_builder.format.config import TextConfig
from ...engine_builder.format.tasks import TASKS
from ..core import embeddings
from ..core.admission import Admission
from ..core.metadata import server_metadata
from ..core.repository import Repository
from ..core.text_tasks import TextTask
from .direct import DirectRoutes, Endpoint
from .openapi import request_body
from .predict import EntitiesRequest, PredictRequest, entities_reply, labels_reply
from .replies import OBJECT_VALUES, json_reply, list_reply, lists_reply
from .statuses import TEI_ERRORS
from .text_requests import (
    MAX_TEXTS,
    DecodeRequest,
    EmbedAllRequest,
    EmbedRequest,
    EmbedSparseRequest,
    RerankRequest,
    SimilarityRequest,
    TextRequest,
    TokenizeRequest,
    validated,
)
from .text_routes import answer, ranking

# TEI serves one model, so its clients name none. Their base URL may end in this to choose one.
_MODEL_PREFIX = "/models/{name}"
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# TEI has no name for the last of these.
_LABELLED = {"rerank": "reranker", "classify": "classifier", "token-classify": "token_classifier"}
# The body that `POST /` takes for each task, unless it shows itself to be another.
_BODIES: dict[str, type[TextRequest]] = {
    "embed": EmbedRequest,
    "token-embed": EmbedAllRequest,
    "sparse": EmbedSparseRequest,
    "classify": PredictRequest,
    "token-classify": EntitiesRequest,
}
_PREDICT_BODIES = {task: kind for kind in (PredictRequest, EntitiesRequest) for task in kind.tasks}


def add_tei_routes(routes: DirectRoutes, repository: Repository) -> None:
    def get(path: str, endpoint: Endpoint, **options: Any) -> None:
        routes.app.add_api_route(path, endpoint, name=path[1:] or "root", **options)
        routes.app.add_route(_MODEL_PREFIX + path, endpoint, ["GET"], include_in_schema=False)

    def post(
        path: str, kind_of: Callable[[Request, Any], type[TextRequest]], **options: Any
    ) -> None:
        async def endpoint(request: Request) -> Response:
            def validate(document: dict[str, Any]) -> TextRequest:
                return validated(kind_of(request, document), document)

            request.scope[TEI_ERRORS] = True
            return await answer(repository, request, validate, _respond)

        routes.post(path, endpoint, **options)
        for named in {_MODEL_PREFIX + path, _MODEL_PREFIX + path.rstrip("/")}:
            routes.post(named, endpoint)

    def by_task(
        bodies: Mapping[str, type[TextRequest]], request: Request, document: dict[str, Any]
    ) -> type[TextRequest]:
        asked = request.path_params.get("name", document.get("model"))
        # A name that is no text is refused with the rest of the body.
        name = repository.choose_text_model(asked if type(asked) is str else None, *bodies)
        text = repository.service(name).config.text
        assert text is not None
        return bodies[text.task]

    def by_shape(request: Request, document: dict[str, Any]) -> type[TextRequest]:
        """`InferenceClient` posts every task to the base URL."""
        if "query" in document:
            return RerankRequest
        inputs = document.get("inputs")
        if isinstance(inputs, dict) and "text" not in inputs:
            return SimilarityRequest
        return by_task(_BODIES, request, document)

    async def info(request: Request) -> Response:
        request.scope[TEI_ERRORS] = True
        names, asked = repository.text_models(*TASKS), request.path_params.get("name")
        # With no name this describes the first model, so that a client's probe succeeds.
        name = repository.choose_text_model(asked or next(iter(names), None), *TASKS)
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
        ("/embed_all", EmbedAllRequest),
        ("/embed_sparse", EmbedSparseRequest),
        ("/similarity", SimilarityRequest),
        ("/tokenize", TokenizeRequest),
        ("/decode", DecodeRequest),
    ):
        post(path, lambda *_, kind=kind: kind, name=path[1:], openapi_extra=request_body(kind))
    either = request_body(PredictRequest, EntitiesRequest)
    post("/predict", partial(by_task, _PREDICT_BODIES), name="predict", openapi_extra=either)
    post("/", by_shape)
    get("/info", info)
    get("/health", health, response_class=Response)
    for path in ("/", "/ping"):
        get(path, health, include_in_schema=False)


async def _embed(fields: EmbedRequest, task: TextTask, admission: Admission) -> Response:
    vectors = await embeddings.embed(task, fields.items(), fields.dimensions, fields.normalize)
    admission.lift_deadline()
    count, width = vectors.shape
    return await list_reply(vectors.__getitem__, count, width, admission.memory)


async def _embed_all(fields: EmbedAllRequest, task: TextTask, admission: Admission) -> Response:
    found = await embeddings.embed_tokens(task, fields.items())
    admission.lift_deadline()
    counts, width = list(map(len, found)), found[0].shape[1]
    return await lists_reply(lambda at, part: found[at][part], counts, width, admission.memory)


async def _embed_sparse(
    fields: EmbedSparseRequest, task: TextTask, admission: Admission
) -> Response:
    found = await embeddings.embed_sparse(task, fields.items())
    admission.lift_deadline()

    def entries(at: int, part: slice) -> list[dict[str, Any]]:
        return [{"index": index, "value": value} for index, value in found[at][part].tolist()]

    return await lists_reply(entries, list(map(len, found)), OBJECT_VALUES, admission.memory)


async def _similarity(fields: SimilarityRequest, task: TextTask, admission: Admission) -> Response:
    source, texts = fields.inputs.source_sentence, fields.inputs.sentences
    return json_reply(await embeddings.similarity(task, source, texts))


async def _tokenize(fields: TokenizeRequest, task: TextTask, admission: Admission) -> Response:
    found = await task.split(fields.items(), fields.add_special_tokens)
    admission.lift_deadline()

    def entries(at: int, part: slice) -> list[dict[str, Any]]:
        tokens, listed = found[at], []
        for token, start, stop in tokens.table[part].tolist():
            if start < 0:
                text, special, start, stop = tokens.added[token], True, None, None
            else:
                text, special = tokens.text[start:stop].decode(), False
            listed.append(
                {"id": token, "text": text, "special": special, "start": start, "stop": stop}
            )
        return listed

    counts = [len(tokens.table) for tokens in found]
    return await lists_reply(entries, counts, OBJECT_VALUES, admission.memory)


async def _decode(fields: DecodeRequest, task: TextTask, admission: Admission) -> Response:
    texts = await task.decode(fields.items(), fields.skip_special_tokens)
    admission.lift_deadline()
    values = 1 + max(map(len, texts)) // 16
    return await list_reply(texts.__getitem__, len(texts), values, admission.memory)


_RESPONDERS: dict[type, Callable[[Any, TextTask, Admission], Awaitable[Response]]] = {
    EmbedRequest: _embed,
    EmbedAllRequest: _embed_all,
    EmbedSparseRequest: _embed_sparse,
    PredictRequest: labels_reply,
    EntitiesRequest: entities_reply,
    SimilarityRequest: _similarity,
    RerankRequest: ranking,
    TokenizeRequest: _tokenize,
    DecodeRequest: _decode,
}


def _respond(fields: TextRequest, task: TextTask, admission: Admission) -> Awaitable[Response]:
    return _RESPONDERS[type(fields)](fields, task, admission)


def _model_type(text: TextConfig) -> dict[str, Any]:
    if (kind := _LABELLED.get(text.task)) is None:
        return {
            "embedding": {"pooling": "last_token" if text.pooling == "lasttoken" else text.pooling}
        }
    numbered = list(enumerate(text.label_names))
    return {
        kind: {
            "id2label": {str(index): label for index, label in numbered},
            "label2id": {label: index for index, label in numbered},
        }
    }


def _info(repository: Repository, name: str) -> dict[str, Any]:
    service, settings = repository.service(name), repository.settings
    assert service.tokenizer is not None
    text, precision = service.tokenizer.text, service.config.precision
    return {
        "model_id": name,
        "served_model_name": name,
        "model_sha": None,
        "model_dtype": _DTYPES.get(precision, precision),
        "model_type": _model_type(text),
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
