"""The HTTP reply for each error."""

import logging

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ...engine_builder.errors import SerrateError
from ..core import errors
from ..core.statuses import status_of

logger = logging.getLogger("serrate")

# A route sets this key in its request's scope to have errors written as OpenAI's API writes them.
OPENAI_ERRORS = "serrate.openai_errors"
# With this one they get TEI's `error_type`.
TEI_ERRORS = "serrate.tei_errors"
_TEI_TYPES = {429: "overloaded", 500: "backend", 503: "unhealthy", 504: "overloaded"}


async def error_reply(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        route = f"{request.method} {errors.quoted(request.scope['path'])}"
        message = f"{error.detail}: {route}; /docs lists the routes"
        return JSONResponse({"error": message}, error.status_code, error.headers)
    if not isinstance(error, SerrateError):
        # The error is raised again after this reply, and uvicorn logs the traceback.
        return JSONResponse({"error": errors.internal_message(error)}, 500)
    status, message = status_of(error), str(error)
    if status == 500:
        logger.error("%r failed: %r", request.scope["path"], message)
    if TEI_ERRORS in request.scope:
        kind = _TEI_TYPES.get(status, "validation")
        return JSONResponse({"error": message, "error_type": kind}, status)
    if OPENAI_ERRORS in request.scope:
        kind = "invalid_request_error" if status < 500 and status != 429 else "server_error"
        message = {"message": message, "type": kind, "param": None, "code": None}
    return JSONResponse({"error": message}, status)
