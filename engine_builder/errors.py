"""Errors whose message is meant for the user. The commands print them without a traceback."""


class SerrateError(Exception):
    """The base of every error below."""


class BuildError(SerrateError):
    """The model or an option cannot be built as given."""


class CheckError(BuildError):
    """The engine disagrees with its source model, or could not be compared with it."""


class BackendError(BuildError):
    """A backend is missing or refuses this machine or this model."""


class EngineError(SerrateError):
    """An engine folder cannot be loaded, or a run failed through no fault of its inputs."""


class InputError(SerrateError, ValueError):
    """The inputs of a run are invalid. The engine remains usable."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


class InvalidInputs(Exception):
    """The source model itself fails on these inputs."""
