"""OpenAI's `/v1/completions` and `/v1/chat/completions`."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from fastapi import Request, Response

from ..core.completions import Completion
from ..core.repository import Repository
from .bodies import admitted
from .completion_replies import ChatWriter, EventStream, TextWriter, Writer
from .completion_requests import ChatRequest, CompletionRequest, GenerationRequest
from .direct import DirectRoutes
from .openapi import OPENAI_ERROR_RESPONSES, request_body
from .statuses import OPENAI_ERRORS
from .text_requests import validated
from .text_routes import read_fields

_Read = Callable[[Any, Completion], Awaitable[Writer]]


def add_completion_routes(routes: DirectRoutes, repository: Repository) -> None:
    def post(path: str, kind: type[GenerationRequest], read: _Read) -> None:
        async def endpoint(request: Request) -> Response:
            return await _answer(repository, request, kind, read)

        documented = {"responses": OPENAI_ERROR_RESPONSES, "openapi_extra": request_body(kind)}
        routes.post(f"/v1{path}", endpoint, name=path[1:].replace("/", "_"), **documented)
        # For a client whose base URL lacks /v1.
        routes.post(path, endpoint)

    post("/completions", CompletionRequest, _read_prompts)
    post("/chat/completions", ChatRequest, _read_chat)


async def _answer(
    repository: Repository, request: Request, kind: type[GenerationRequest], read: _Read
) -> Response:
    request.scope[OPENAI_ERRORS] = True
    async with AsyncExitStack() as stack:
        admission = await stack.enter_async_context(admitted(repository, request))
        name, fields = await read_fields(repository, request, admission, partial(validated, kind))
        admission.select(name)
        completion = Completion(name, admission.acquire(), admission.memory)
        writer = await read(fields, completion)
        stack.enter_context(completion.running())
        # A stream's status waits for the first token, so that a refusal can have its own.
        await completion.advance()
        if fields.stream:
            return EventStream(writer, stack.pop_all())
        while not completion.is_done:
            await completion.advance()
        admission.lift_deadline()
        return await writer.whole()


async def _read_prompts(fields: CompletionRequest, completion: Completion) -> Writer:
    await completion.read(fields.prompts(), fields.sampling_params(), fields.decoder_start())
    return TextWriter(completion, fields, fields.logprobs)


async def _read_chat(fields: ChatRequest, completion: Completion) -> Writer:
    params = fields.sampling_params()
    await completion.read_chat(fields.chat(), fields.variables(), params)
    return ChatWriter(completion, fields, params.logprobs)
