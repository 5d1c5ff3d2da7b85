"""What can go wrong in serving, beside an engine's own errors."""

import reprlib

from ...engine_builder.errors import SerrateError

_short = reprlib.Repr()
_short.maxstring = 120
_short.maxlevel = 2


class ServeError(SerrateError):
    """The server cannot start as asked."""


class RequestError(SerrateError):
    """A request does not follow the protocol."""


class NotFoundError(SerrateError):
    """No such model or version is served."""


class TooLargeError(SerrateError):
    """A body, or the reply that it asks for, is past the limit."""


class EncodingError(SerrateError):
    """A body is compressed in a way that the server does not know."""


class OverloadedError(SerrateError):
    """A model's queue is full, or the memory for requests is."""


class NotReadyError(SerrateError):
    """A model is not loaded yet."""


class DeviceLostError(SerrateError):
    """The GPU has failed in a way that only a new process can recover from."""


class SlowUploadError(SerrateError):
    """A body did not arrive within the time limit."""


class DeadlineError(SerrateError):
    """A request was not answered within its time limit."""


class DisconnectedError(SerrateError):
    """The client left before its answer."""


def quoted(value: object) -> str:
    """Shortens a client's value to one brief line, so that a message can include it."""
    return _short.repr(value)


def internal_message(error: BaseException) -> str:
    """What a client is told of a fault in the server. The error's own text is for the log."""
    return f"internal error ({type(error).__name__}); the server's log has the details"
