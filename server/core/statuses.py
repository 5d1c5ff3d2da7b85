"""The HTTP status of each error. The metrics and the access log use it for every transport."""

from asyncio import CancelledError

from ...engine_builder.batching.tokenizer import TooLongError
from ...engine_builder.errors import InputError
from . import errors

SUCCESS = 200
# This is nginx's status for a client that has left. Only the metrics and the access log see it.
CLIENT_LEFT = 499
_STATUSES: dict[type[BaseException], int] = {
    errors.RequestError: 400,
    InputError: 400,
    TooLongError: 400,
    errors.NotFoundError: 404,
    errors.SlowUploadError: 408,
    errors.TooLargeError: 413,
    errors.EncodingError: 415,
    errors.OverloadedError: 429,
    errors.DisconnectedError: CLIENT_LEFT,
    # Ray Serve and gRPC cancel the task of a client that has left.
    CancelledError: CLIENT_LEFT,
    errors.NotReadyError: 503,
    errors.DeviceLostError: 503,
    errors.DeadlineError: 504,
}


def status_of(error: BaseException) -> int:
    """An error that is not listed is the server's own fault."""
    return _STATUSES.get(type(error), 500)
