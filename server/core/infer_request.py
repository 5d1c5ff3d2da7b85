"""An inference request, and the checks on requests that are the same for every transport."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import RequestError, quoted
from .metadata import DATATYPES, TensorSpec

# Other parameters are hints. Ignoring one of these would change what the answer means.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")
_LEVELS = 2**32


@dataclass(slots=True)
class InferRequest:
    inputs: dict[str, np.ndarray]
    # These are the outputs to return, in order, each with whether it goes as binary.
    outputs: dict[str, bool]
    id: str | None = None
    # This is the client's own time limit, in seconds.
    timeout: float | None = None
    # As in Triton, 1 is the highest, and 0 stands for the default.
    priority: int = 0

    @property
    def rank(self) -> int:
        """The batcher's priority, at which every level goes before the default."""
        return min(self.priority, _LEVELS) - _LEVELS - 1 if self.priority else 0


def spec_named(
    name: object, role: str, specs: Mapping[str, TensorSpec], seen: Container[str]
) -> TensorSpec:
    """The model's input or output that a request names, after it has named those in `seen`."""
    if not isinstance(name, str) or name not in specs:
        raise RequestError(f"the model has no {role} {quoted(name)}; it has {listed(specs)}")
    if name in seen:
        raise RequestError(f"{role} {name!r} is listed twice; keep one")
    return specs[name]


def check_datatype(datatype: object, spec: TensorSpec) -> None:
    """Takes the protocol's name for the tensor's type, or NumPy's, in any letter case."""
    if datatype == spec.datatype:
        return
    text = datatype[:16] if isinstance(datatype, str) else ""
    if DATATYPES.get(text.lower(), text.upper()) != spec.datatype:
        raise RequestError(
            f"input {spec.name!r} has the datatype {quoted(datatype)} but the model takes "
            f"{spec.datatype}"
        )


def checked_shape(shape: object, spec: TensorSpec) -> list[int]:
    """The engine checks the sizes themselves later."""
    if isinstance(shape, list) and len(shape) == len(spec.shape):
        for size in shape:
            if type(size) is not int or size < 0:
                break
        else:
            return shape
    raise RequestError(
        f"input {spec.name!r} has the shape {quoted(shape)} but needs {len(spec.shape)} "
        f"sizes, none negative; the model takes {spec.shape}, where -1 is a size that varies"
    )


def require_all_inputs(given: Collection[str], specs: Mapping[str, TensorSpec]) -> None:
    if len(given) < len(specs):
        missing = next(name for name in specs if name not in given)
        raise RequestError(f"input {missing!r} is missing; the model takes {listed(specs)}")


def refuse_unsupported(parameters: Mapping[str, Any], owner: str) -> None:
    for key in _UNSUPPORTED:
        if parameters.get(key):
            raise RequestError(f"{owner} sets {key}, which is not supported; leave it out")


def refuse_load_parameters(parameters: object) -> None:
    if parameters:
        raise RequestError(
            f"the load has the parameters {quoted(parameters)} but takes none; "
            "build the engine into the model's folder, then load it"
        )


def timeout_seconds(microseconds: object) -> float | None:
    if microseconds is None:
        return None
    if type(microseconds) is not int or microseconds < 0:
        raise RequestError(
            f"timeout of the request is {quoted(microseconds)} but must be a whole number of "
            "microseconds, or 0 for the server's own limit"
        )
    return microseconds / 1e6 or None


def priority_level(given: object) -> int:
    """It cannot change an answer, so a value that is no level gets the default, not a refusal."""
    return given if type(given) is int and given > 0 else 0


def listed(specs: Mapping[str, TensorSpec]) -> str:
    return ", ".join(map(repr, specs))
