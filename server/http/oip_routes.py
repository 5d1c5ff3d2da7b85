"""The Open Inference Protocol's routes, with Triton's statistics and repository, and metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import Receive, Scope

from ..core import metadata
from ..core.admission import Admission
from ..core.infer_request import refuse_load_parameters
from ..core.memory import FREE_BYTES, Reservation
from ..core.offload import CODEC_COST, offload_if_slow
from ..core.repository import Repository
from .bodies import admitted, compress, headers_of, read_body, reply_encoding
from .direct import DirectRoutes
from .json_body import json_object, read_json
from .openapi import MODEL_PATHS
from .protocol import JSON_LENGTH_HEADER, RequestDecoder, body_from_outputs, chunks_from_outputs
from .replies import JSON_HEADERS, WRITE_BYTES, Chunk, Headers, LargeReply, SmallReply

_JSON_LENGTH = JSON_LENGTH_HEADER.lower()


class InferRoute:
    """`POST /v2/models/NAME/infer`"""

    def __init__(self, routes: DirectRoutes, repository: Repository) -> None:
        self._repository = repository
        self._decoders: dict[str, RequestDecoder] = {}
        for prefix in MODEL_PATHS:
            routes.post(f"{prefix}/infer", self._answer)

    async def _answer(self, request: Request) -> Response:
        scope = request.scope
        self._repository.require_known(**scope["path_params"])
        async with admitted(self._repository, request) as admission:
            name = scope["path_params"]["name"]
            return await self._infer(admission, name, scope, request.receive)

    async def _infer(
        self, admission: Admission, name: str, scope: Scope, receive: Receive
    ) -> Response:
        # Under overload this refuses the request before any time is spent on its body.
        admission.select(name)
        headers = headers_of(scope)
        body = await read_body(admission, receive, headers)
        service = admission.acquire()
        service.require_tensors()

        decoder = self._decoders.get(name)
        # A reload may change the model's inputs, so it starts a new cache.
        if decoder is None or decoder.signature is not service.signature:
            decoder = self._decoders[name] = RequestDecoder(service.signature)
        memory = admission.memory
        request = await decoder.decode(body, headers.get(_JSON_LENGTH), memory)
        del body
        # Of the body, only the id and the tensors are left. The service counts the tensors.
        # A character of the id takes up to 4 bytes, and as many again while it is encoded.
        memory.resize(8 * len(request.id) if request.id else 0)

        if request.timeout is not None:
            admission.shorten_deadline(request.timeout)
        result = await service.infer(request.inputs, memory, request.outputs, request.rank)
        outputs, non_finite = result.outputs, result.non_finite
        del result
        admission.lift_deadline()

        accepted = headers.get("accept-encoding", "")
        if memory.size > (2 * WRITE_BYTES if all(request.outputs.values()) else FREE_BYTES):
            # A share of a merged run's output would keep all of it alive until the reply is read.
            outputs = await offload_if_slow(memory.size, _own_arrays, outputs, request.outputs)
            reply = service.signature, request, outputs, non_finite
            chunks, json_length = await chunks_from_outputs(*reply, memory)
            return await _large_reply(chunks, _reply_headers(json_length), accepted, memory)
        body, json_length = body_from_outputs(service.signature, request, outputs, non_finite)
        reply_headers = _reply_headers(json_length)
        if (size := len(body)) > FREE_BYTES:
            return await _large_reply([body], reply_headers, accepted, memory)
        if encoding := reply_encoding(accepted, size):
            body = b"".join(compress([body], encoding))
            reply_headers.append((b"content-encoding", encoding.encode()))
        return SmallReply(body, reply_headers)


def _own_arrays(arrays: Mapping[str, np.ndarray], names: Iterable[str]) -> dict[str, np.ndarray]:
    def is_whole(array: np.ndarray) -> bool:
        return array.flags.c_contiguous and getattr(array.base, "nbytes", 0) <= array.nbytes

    return {name: arrays[name] if is_whole(arrays[name]) else arrays[name].copy() for name in names}


def _reply_headers(json_length: int | None) -> Headers:
    if json_length is None:
        return [*JSON_HEADERS]
    return [
        (b"content-type", b"application/octet-stream"),
        (_JSON_LENGTH.encode(), b"%d" % json_length),
    ]


async def _large_reply(
    chunks: list[Chunk], headers: Headers, accept_encoding: str, memory: Reservation
) -> LargeReply:
    memory.check_reply(size := sum(map(len, chunks)))
    if encoding := reply_encoding(accept_encoding, size):
        memory.add(size)
        chunks = await offload_if_slow(size * CODEC_COST, compress, chunks, encoding)
        headers.append((b"content-encoding", encoding.encode()))
    return LargeReply(chunks, headers, memory)


def add_management_routes(app: FastAPI, repository: Repository) -> None:
    server = metadata.server_metadata()

    @app.get("/v2")
    async def server_metadata() -> dict[str, Any]:
        return server

    @app.get("/v2/health/live")
    async def server_live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/v2/health/ready")
    async def server_ready() -> dict[str, bool]:
        repository.require_ready()
        return {"ready": True}

    # Routes are tried in order, so this one must come before /v2/models/NAME.
    @app.get("/v2/models/stats")
    async def all_statistics() -> dict[str, Any]:
        return {"model_stats": [*(await repository.triton_statistics()).values()]}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        page, kind = await repository.metrics_page(request.headers.get("accept", ""))
        return Response(page, media_type=kind)

    _add_model_routes(app, repository)
    _add_repository_routes(app, repository)


def _add_model_routes(app: FastAPI, repository: Repository) -> None:
    def signature(request: Request) -> metadata.Signature:
        return repository.service(**request.path_params).signature

    async def model_metadata(request: Request) -> dict[str, Any]:
        return metadata.model_metadata(signature(request))

    async def model_config(request: Request) -> dict[str, Any]:
        return metadata.model_config(signature(request))

    async def model_ready(request: Request) -> dict[str, Any]:
        return {"name": signature(request).name, "ready": True}

    async def model_statistics(request: Request) -> dict[str, Any]:
        name = signature(request).name
        return {"model_stats": [(await repository.triton_statistics())[name]]}

    for suffix, endpoint in (
        ("", model_metadata),
        ("/config", model_config),
        ("/ready", model_ready),
        ("/stats", model_statistics),
    ):
        for prefix in MODEL_PATHS:
            app.add_api_route(prefix + suffix, endpoint)


def _add_repository_routes(app: FastAPI, repository: Repository) -> None:
    async def options(request: Request) -> dict[str, Any]:
        async with admitted(repository, request) as admission:
            # These bodies are never decompressed, so only the length is passed on.
            length = {"content-length": request.headers.get("content-length", "")}
            body = await read_body(admission, request.receive, length) or b"{}"
            return await read_json(body, admission.memory, json_object)

    @app.post("/v2/repository/index")
    async def repository_index(request: Request) -> list[dict[str, Any]]:
        return repository.index(only_ready=(await options(request)).get("ready") is True)

    @app.post("/v2/repository/models/{name}/load")
    async def load_model_again(request: Request) -> dict[str, Any]:
        refuse_load_parameters((await options(request)).get("parameters"))
        await repository.reload(request.path_params["name"])
        return {}
