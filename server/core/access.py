"""Who may call, and the access log's line for a call, whatever its transport."""

import json
import logging
import time
from hmac import compare_digest

from .process_setup import ACCESS_LOGGER

logger = logging.getLogger(ACCESS_LOGGER)

REQUEST_ID = "x-request-id"
_MAX_LOGGED_ID = 128


def has_key(authorization: bytes, key: str) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and compare_digest(given.strip(), key.encode())


def log_access(
    client: str | None,
    method: str,
    path: str,
    status: int,
    reply_bytes: int,
    started: float,
    request_id: str | None,
) -> None:
    """`path` must hold none of the client's text. `started` is on `time.perf_counter`'s clock."""
    entry = {
        "client": client,
        "method": method,
        "path": path,
        "status": status,
        "reply_bytes": reply_bytes,
        "ms": round((time.perf_counter() - started) * 1000, 2),
        "request_id": request_id and request_id[:_MAX_LOGGED_ID],
    }
    # This escapes all but printable ASCII, so that an id cannot break or forge a line.
    logger.info("%s", json.dumps(entry))
