"""Remembers what the JSON of binary requests said, as a client sends the same few again."""

from typing import NamedTuple

from .metadata import Signature, TensorSpec
from .protocol import InferRequest, json_end, request_from_body
from .tensors import array_from_bytes

_MOST_LAYOUTS, _LONGEST_JSON = 4096, 2048


class _Layout(NamedTuple):
    # Each with its shape and its place in the body.
    inputs: list[tuple[TensorSpec, list[int], slice]]
    outputs: dict[str, bool]
    timeout: float | None


class Layouts:
    """One model's. Threads may share it."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._known: dict[tuple[bytes, int], _Layout] = {}

    def request(self, body: bytes, json_length: str | None) -> InferRequest:
        """What `request_from_body` gives."""
        start = 0 if json_length is None else json_end(json_length, len(body))
        if not 0 < start <= _LONGEST_JSON:
            return request_from_body(self._signature, body, json_length)
        key = body[:start], len(body)
        if (layout := self._known.get(key)) is None:
            request = request_from_body(self._signature, body, json_length)
            self._remember(key, request)
            return request
        view = memoryview(body)
        inputs = {
            spec.name: array_from_bytes(spec.name, spec.datatype, shape, view[place])
            for spec, shape, place in layout.inputs
        }
        return InferRequest(inputs, layout.outputs, None, layout.timeout)

    def _remember(self, key: tuple[bytes, int], request: InferRequest) -> None:
        inputs, start = [], len(key[0])
        for name, array in request.inputs.items():
            place = slice(start, start := start + array.nbytes)
            inputs.append((self._signature.inputs[name], list(array.shape), place))
        # An id never comes again, and values in the JSON have no place in the body.
        if request.id is None and start == key[1]:
            if len(self._known) >= _MOST_LAYOUTS:
                self._known.clear()
            self._known[key] = _Layout(inputs, request.outputs, request.timeout)
