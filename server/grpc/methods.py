"""The protocol's methods, with Triton's configuration, statistics and repository."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext

from ..core import metadata
from ..core.admission import Admission
from ..core.errors import DeviceLostError, NotFoundError, NotReadyError, RequestError
from ..core.infer_request import refuse_load_parameters
from ..core.memory import FREE_BYTES, Reservation
from ..core.offload import in_turn
from ..core.repository import Repository
from .protocol import reply_from_outputs, request_from_message
from .schema import CONFIG_TYPES, MESSAGES

_Result = TypeVar("_Result")
# It reads its call's request, and returns the encoded reply.
Method = Callable[[Repository, ServicerContext], Awaitable[bytes]]

KEYLESS_METHODS = ("ServerLive", "ServerReady")


async def _model_infer(repository: Repository, context: ServicerContext) -> bytes:
    async with _admission(repository, context) as admission:
        message, memory = await _read("Request", context, admission), admission.memory
        repository.require_known(message.model_name, _version(message.model_version))
        admission.select(message.model_name)
        service = admission.acquire()
        service.require_tensors()
        request = await _step(memory, request_from_message, service.signature, message, memory)
        del message
        # Of the message, only the id and the tensors are left. The service counts the tensors.
        memory.resize(8 * len(request.id or ""))

        if request.timeout is not None:
            admission.shorten_deadline(request.timeout)
        result = await service.infer(request.inputs, memory, request.outputs, request.rank)
        admission.lift_deadline()

        found = result.outputs, result.non_finite
        reply = await _step(memory, reply_from_outputs, service.signature, request, *found)
        if len(reply) > FREE_BYTES:
            memory.check_reply(len(reply))
            unsent = memory.hand_over(len(reply))
            context.add_done_callback(lambda _: unsent.close())  # pyright: ignore[reportArgumentType]
        return reply


async def _server_live(repository: Repository, request: Any) -> dict[str, Any]:
    return {"value": True}


async def _server_ready(repository: Repository, request: Any) -> dict[str, Any]:
    return _is_ready(repository.require_ready)


async def _model_ready(repository: Repository, request: Any) -> dict[str, Any]:
    return _is_ready(lambda: _signature(repository, request))


async def _server_metadata(repository: Repository, request: Any) -> dict[str, Any]:
    return metadata.server_metadata()


async def _model_metadata(repository: Repository, request: Any) -> dict[str, Any]:
    return metadata.model_metadata(_signature(repository, request))


async def _model_config(repository: Repository, request: Any) -> dict[str, Any]:
    config = metadata.model_config(_signature(repository, request))
    for tensor in (*config["input"], *config["output"]):
        tensor["data_type"] = CONFIG_TYPES.index(tensor["data_type"])
    return {"config": config}


async def _model_statistics(repository: Repository, request: Any) -> dict[str, Any]:
    names = [_signature(repository, request).name] if request.name else repository.folders
    found = await repository.triton_statistics()
    return {"model_stats": [found[name] for name in names]}


async def _repository_index(repository: Repository, request: Any) -> dict[str, Any]:
    return {"models": repository.index(request.ready)}


async def _repository_model_load(repository: Repository, request: Any) -> dict[str, Any]:
    refuse_load_parameters([pair.key for pair in request.parameters[:8]])
    # A client that gives up must not leave the reload half done.
    await asyncio.shield(repository.reload(request.model_name))
    return {}


def _method(
    request_kind: str,
    answer: Callable[[Repository, Any], Awaitable[dict[str, Any]]],
    reply_kind: str,
) -> Method:
    async def method(repository: Repository, context: ServicerContext) -> bytes:
        async with _admission(repository, context) as admission:
            request = await _read(request_kind, context, admission)
        return MESSAGES[reply_kind](**await answer(repository, request)).SerializeToString()

    return method


METHODS: dict[str, Method] = {
    "ServerLive": _method("Empty", _server_live, "Flag"),
    "ServerReady": _method("Empty", _server_ready, "Flag"),
    "ModelReady": _method("ModelName", _model_ready, "Flag"),
    "ServerMetadata": _method("Empty", _server_metadata, "ServerMetadata"),
    "ModelMetadata": _method("ModelName", _model_metadata, "ModelMetadata"),
    "ModelInfer": _model_infer,
    "ModelConfig": _method("ModelName", _model_config, "ConfigReply"),
    "ModelStatistics": _method("ModelName", _model_statistics, "StatisticsReply"),
    "RepositoryIndex": _method("IndexRequest", _repository_index, "Index"),
    "RepositoryModelLoad": _method("LoadRequest", _repository_model_load, "Empty"),
}


def _admission(repository: Repository, context: ServicerContext) -> Admission:
    # The future is never done: gRPC cancels the task if the client leaves or its deadline passes.
    never = asyncio.get_running_loop().create_future()
    return Admission(repository, never, context.invocation_metadata() or ())


async def _read(kind: str, context: ServicerContext, admission: Admission) -> Any:
    if not isinstance(data := await context.read(), bytes):
        raise RequestError("the call has no message; send one")
    admission.uploaded = True
    admission.memory.resize(2 * len(data))
    try:
        return await _step(admission.memory, MESSAGES[kind].FromString, data)
    except DecodeError:
        raise RequestError(
            "the message is not valid Protocol Buffers for this method; use a client of the Open "
            "Inference Protocol"
        ) from None


async def _step(memory: Reservation, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Protocol Buffers holds the GIL, so large requests take turns and let small ones pass."""
    return await in_turn(work, *arguments) if memory.size > FREE_BYTES else work(*arguments)


def _version(asked: str) -> str:
    return asked or metadata.MODEL_VERSION


def _signature(repository: Repository, request: Any) -> metadata.Signature:
    return repository.service(request.name, _version(request.version)).signature


def _is_ready(require: Callable[[], object]) -> dict[str, Any]:
    try:
        require()
    except (NotFoundError, NotReadyError, DeviceLostError):
        return {"value": False}
    return {"value": True}
