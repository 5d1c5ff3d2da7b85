"""The bodies of inference requests and replies: JSON, then any binary tensors in listed order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from ..core.errors import RequestError, quoted
from ..core.metadata import MODEL_VERSION, Signature, TensorSpec
from .tensors import DTYPES, array_from_bytes, array_from_json, bytes_from_array, json_from_array

# This header gives the JSON's length in bytes, before compression, in both directions.
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

# KServe's client repeats the model in the body.
_REQUEST_FIELDS = ("inputs", "outputs", "id", "parameters", "model_name", "model_version")
_INPUT_FIELDS = ("name", "datatype", "shape", "data", "parameters")
_OUTPUT_FIELDS = ("name", "parameters")
# Other parameters are hints. Ignoring one of these would change what the answer means.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_MAX_CACHED_REQUESTS, _MAX_CACHED_JSON_BYTES = 4096, 2048

_Places = list[tuple[TensorSpec, list[int], slice]]


@dataclass(slots=True)
class InferRequest:
    inputs: dict[str, np.ndarray]
    # These are the outputs to return, in order, each with whether it goes as binary.
    outputs: dict[str, bool]
    id: str | None = None
    # This is the client's own time limit, in seconds.
    timeout: float | None = None


class RequestDecoder:
    """Decodes one model's requests. Threads may share it.

    A client sends the same few JSON parts again with new binary tensors, so they are cached.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        # The key is the JSON and the body's length. The value has each input with its shape and
        # its place in the body, then the request's outputs and timeout.
        self._cache: dict[tuple[bytes, int], tuple[_Places, dict[str, bool], float | None]] = {}

    def decode(self, body: bytes, json_length: str | None) -> InferRequest:
        """`json_length` is the header's text. The engine checks sizes and values later."""
        view = memoryview(body)
        if json_length is None:
            return _parse_request(self.signature, view, len(body))
        if (split := _json_end(json_length, len(body))) == 0:
            return _raw_request(self.signature, view)
        if split > _MAX_CACHED_JSON_BYTES:
            return _parse_request(self.signature, view, split)
        key = body[:split], len(body)
        if (cached := self._cache.get(key)) is None:
            request = _parse_request(self.signature, view, split)
            self._remember(key, request)
            return request
        places, outputs, timeout = cached
        inputs = {
            spec.name: array_from_bytes(spec.name, spec.datatype, shape, view[place])
            for spec, shape, place in places
        }
        return InferRequest(inputs, outputs, None, timeout)

    def _remember(self, key: tuple[bytes, int], request: InferRequest) -> None:
        places, start = [], len(key[0])
        for name, array in request.inputs.items():
            place = slice(start, start := start + array.nbytes)
            places.append((self.signature.inputs[name], list(array.shape), place))
        # JSON with an id never recurs, and inputs given in the JSON have no place in the body.
        if request.id is None and start == key[1]:
            if len(self._cache) >= _MAX_CACHED_REQUESTS:
                self._cache.clear()
            self._cache[key] = places, request.outputs, request.timeout


def _parse_request(signature: Signature, view: memoryview, split: int) -> InferRequest:
    try:
        document = orjson.loads(view[:split])
    except orjson.JSONDecodeError as error:
        raise RequestError(
            f"the request is not valid JSON ({error}); if binary tensors follow the JSON, "
            f"give its length in the {JSON_LENGTH_HEADER} header"
        ) from None
    _require_object(document, "the request", _REQUEST_FIELDS)
    parameters = _parameters(document, "the request")
    binary = bool(_field(parameters, "binary_data_output", bool, "the request"))
    return InferRequest(
        _inputs(signature, _field(document, "inputs", list, "the request") or [], view[split:]),
        _outputs(signature, _field(document, "outputs", list, "the request") or [], binary),
        _field(document, "id", str, "the request"),
        _timeout(parameters.get("timeout")),
    )


def body_from_outputs(
    signature: Signature,
    request: InferRequest,
    arrays: Mapping[str, np.ndarray],
    non_finite: Mapping[str, int],
) -> tuple[bytes, int | None]:
    """The reply, and the length of its JSON if any tensor is binary."""
    entries, blobs = [], []
    for name, binary in request.outputs.items():
        array, datatype = arrays[name], signature.outputs[name].datatype
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if binary:
            blobs.append(bytes_from_array(array))
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = json_from_array(array)
        if name in non_finite:
            entry.setdefault("parameters", {})["non_finite_count"] = non_finite[name]
        entries.append(entry)
    document = {"model_name": signature.name, "model_version": MODEL_VERSION, "outputs": entries}
    if request.id is not None:
        document["id"] = request.id
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)


def _json_end(text: str, body_length: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= body_length):
        raise RequestError(
            f"{JSON_LENGTH_HEADER} is {quoted(text)} but must be the JSON's length in bytes, "
            f"at most the body's {body_length}"
        )
    return int(text)


def _timeout(microseconds: object) -> float | None:
    if microseconds is None:
        return None
    if type(microseconds) is not int or microseconds < 0:
        raise RequestError(
            f"timeout of the request is {quoted(microseconds)} but must be a whole number of "
            "microseconds, or 0 for the server's own limit"
        )
    return microseconds / 1e6 or None


def _inputs(signature: Signature, entries: list[Any], binary: memoryview) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for entry in entries:
        spec = _spec_of_entry(entry, "input", _INPUT_FIELDS, signature.inputs, arrays)
        owner = f"input {spec.name!r}"
        if entry.get("datatype") != spec.datatype:
            raise RequestError(
                f"{owner} has the datatype {quoted(entry.get('datatype'))} "
                f"but the model takes {spec.datatype}"
            )
        shape = _shape(entry.get("shape"), spec)
        data, size = entry.get("data"), _parameters(entry, owner).get("binary_data_size")
        if (data is None) == (size is None):
            raise RequestError(f"{owner} needs exactly one of data and parameters.binary_data_size")
        if size is None:
            arrays[spec.name] = array_from_json(spec.name, spec.datatype, shape, data)
            continue
        if type(size) is not int or not 0 <= size <= len(binary):
            raise RequestError(
                f"{owner} has the binary_data_size {quoted(size)} but {len(binary)} bytes are left "
                f"in the body; check it and the {JSON_LENGTH_HEADER} header"
            )
        arrays[spec.name] = array_from_bytes(spec.name, spec.datatype, shape, binary[:size])
        binary = binary[size:]
    if len(arrays) < len(signature.inputs):
        missing = next(name for name in signature.inputs if name not in arrays)
        raise RequestError(
            f"input {missing!r} is missing; the model takes {_listed(signature.inputs)}"
        )
    if len(binary):
        raise RequestError(
            f"the body ends with {len(binary)} bytes that no input's binary_data_size accounts for"
        )
    return arrays


def _outputs(signature: Signature, entries: list[Any], binary: bool) -> dict[str, bool]:
    chosen: dict[str, bool] = {}
    for entry in entries:
        name = _spec_of_entry(entry, "output", _OUTPUT_FIELDS, signature.outputs, chosen).name
        owner = f"output {name!r}"
        own = _field(_parameters(entry, owner), "binary_data", bool, owner)
        chosen[name] = binary if own is None else own
    return chosen or dict.fromkeys(signature.outputs, binary)


def _raw_request(signature: Signature, data: memoryview) -> InferRequest:
    """A body with no JSON is the only input, as a batch of one. Its length gives the shape."""
    specs = list(signature.inputs.values())
    shape = list(specs[0].shape) if len(specs) == 1 else None
    if shape is not None and shape.count(-1) > 1 and signature.max_batch_size:
        shape[0] = 1
    if shape is None or shape.count(-1) > 1:
        raise RequestError(
            f"{JSON_LENGTH_HEADER} is 0, which needs a model with one input whose shape follows "
            f"from the body's length; describe {_listed(signature.inputs)} in JSON"
        )
    spec = specs[0]
    if -1 in shape:
        step = -math.prod(shape) * DTYPES[spec.datatype].itemsize
        shape[shape.index(-1)] = len(data) // max(step, 1)
    array = array_from_bytes(spec.name, spec.datatype, shape, data)
    return InferRequest({spec.name: array}, dict.fromkeys(signature.outputs, True))


def _spec_of_entry(
    entry: Any,
    role: str,
    fields: tuple[str, ...],
    specs: Mapping[str, TensorSpec],
    seen: Mapping[str, object],
) -> TensorSpec:
    """The model's tensor that an entry of `inputs` or `outputs` names."""
    if not isinstance(entry, dict):
        raise RequestError(f"{role}s holds {quoted(entry)} but each {role} must be an object")
    name = entry.get("name")
    if not isinstance(name, str) or name not in specs:
        raise RequestError(f"the model has no {role} {quoted(name)}; it has {_listed(specs)}")
    if name in seen:
        raise RequestError(f"{role} {name!r} is listed twice; keep one")
    _require_object(entry, f"{role} {name!r}", fields)
    return specs[name]


def _shape(shape: object, spec: TensorSpec) -> list[int]:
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


def _require_object(value: object, owner: str, fields: tuple[str, ...]) -> None:
    if not isinstance(value, dict):
        raise RequestError(f"{owner} is {quoted(value)} but must be an object")
    for key in value:
        if key not in fields:
            raise RequestError(
                f"{owner} has the unknown field {quoted(key)}; the fields are {', '.join(fields)}"
            )


def _parameters(entry: dict[str, Any], owner: str) -> dict[str, Any]:
    parameters = _field(entry, "parameters", dict, owner) or {}
    for key in _UNSUPPORTED:
        if parameters.get(key):
            raise RequestError(f"{owner} sets {key}, which is not supported; leave it out")
    return parameters


def _field(entry: dict[str, Any], key: str, kind: type, owner: str) -> Any:
    """None where the field is absent or null."""
    value = entry.get(key)
    if value is not None and type(value) is not kind:
        raise RequestError(f"{key} of {owner} is {quoted(value)} but must be {_KINDS[kind]}")
    return value


def _listed(specs: Mapping[str, TensorSpec]) -> str:
    return ", ".join(map(repr, specs))
