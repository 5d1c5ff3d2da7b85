"""One inference over HTTP: read, decode, wait for the engine, encode."""

import asyncio
import time

from starlette.types import Receive, Scope

from .bodies import compress, decompress, read_body, reply_encoding, request_encoding
from .budget import Claim
from .connection import LOST
from .deadline import Deadline
from .errors import status_of
from .layouts import Layouts
from .metadata import Signature
from .offload import SLOW_BYTE, by_size
from .protocol import JSON_LENGTH_HEADER, InferRequest, body_from_outputs
from .repository import Repository
from .work import Answer

# The body and the headers.
Reply = tuple[bytes, list[tuple[bytes, bytes]]]

_JSON_LENGTH = JSON_LENGTH_HEADER.lower()


async def infer(repository: Repository, name: str, scope: Scope, receive: Receive) -> Reply:
    start, status = time.perf_counter(), 200
    try:
        with Claim(repository.budget) as claim:
            return await _infer(repository, name, scope, receive, claim)
    except BaseException as error:
        status = status_of(error)
        raise
    finally:
        repository.statistics[name].answered(status, time.perf_counter() - start)


async def _infer(
    repository: Repository, name: str, scope: Scope, receive: Receive, claim: Claim
) -> Reply:
    # Under overload, refuse before spending anything on the body.
    repository.model(name).batcher.require_room()
    headers = {key.decode("latin-1"): v.decode("latin-1") for key, v in scope["headers"]}
    limit = repository.settings.max_body_size
    encoding = request_encoding(headers.get("content-encoding", ""))
    async with Deadline(scope[LOST], repository.settings.timeout) as deadline:
        body = await read_body(receive, headers.get("content-length", ""), limit, claim)
        deadline.uploaded = True
        if encoding:
            # A short body can expand a thousandfold, so its length says little about the work.
            body = await asyncio.to_thread(decompress, body, encoding, limit)
            claim.grow_to(len(body))
        # Asked for again, because a reload may have come during the upload.
        model = repository.model(name)
        with model:
            call = await _decode(model.layouts, body, headers.get(_JSON_LENGTH))
            del body
            deadline.shorten(call.timeout)
            answer = await model.infer(call.inputs, claim)
    return await _encode(model.signature, call, answer, headers.get("accept-encoding", ""))


async def _decode(layouts: Layouts, body: bytes, json_length: str | None) -> InferRequest:
    # A header of five characters or fewer announces little JSON.
    mostly_binary = json_length is not None and len(json_length) <= 5
    size = len(body) * (1 if mostly_binary else SLOW_BYTE)
    return await by_size(size, layouts.request, body, json_length)


async def _encode(
    signature: Signature, call: InferRequest, answer: Answer, accept_encoding: str
) -> Reply:
    size = sum(
        answer.outputs[name].nbytes * (1 if binary else SLOW_BYTE)
        for name, binary in call.outputs.items()
    )
    body, json_length = await by_size(size, body_from_outputs, signature, call, *answer)
    headers = [(b"content-type", b"application/json")]
    if json_length is not None:
        headers = [
            (b"content-type", b"application/octet-stream"),
            (_JSON_LENGTH.encode(), b"%d" % json_length),
        ]
    if encoding := reply_encoding(accept_encoding, len(body)):
        body = await by_size(len(body) * SLOW_BYTE, compress, body, encoding)
        headers.append((b"content-encoding", encoding.encode()))
    return body, [*headers, (b"content-length", b"%d" % len(body))]
