"""The bodies of inference requests and replies: JSON, then any binary tensors in listed order."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import RequestError, quoted
from ..core.infer_request import (
    InferRequest,
    check_datatype,
    checked_shape,
    listed,
    priority_level,
    refuse_unsupported,
    require_all_inputs,
    spec_named,
    timeout_seconds,
)
from ..core.memory import Reservation
from ..core.metadata import MODEL_VERSION, Signature, TensorSpec
from ..core.offload import in_turn, offload_if_slow
from ..core.tensors import DTYPES, array_from_bytes, bytes_from_array
from .json_body import SMALL_JSON_BYTES, Text, as_integer, parse_json, read_json
from .json_tensors import ListText, cut_lists, read_list
from .replies import LONG_LIST, STEP_VALUES, Chunk, encode_json, json_bytes
from .tensors import array_from_json, json_from_array

# This header gives the JSON's length in bytes, before compression, in both directions.
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

# KServe's client repeats the model in the body.
_REQUEST_FIELDS = ("inputs", "outputs", "id", "parameters", "model_name", "model_version")
_INPUT_FIELDS = ("name", "datatype", "shape", "data", "parameters")
_OUTPUT_FIELDS = ("name", "parameters")
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_FRAMING_ADVICE = (
    f"; if binary tensors follow the JSON, give its length in the {JSON_LENGTH_HEADER} header"
)
_MAX_CACHED_REQUESTS, _MAX_CACHED_JSON_BYTES = 4096, 2048
# The worst JSON of this size takes tens of milliseconds and megabytes, for one request at a time.
_ONE_STEP_BYTES = 2**20

_Places = list[tuple[TensorSpec, list[int], slice]]


class _Unread(NamedTuple):
    """It stands for an input's array until its list is read."""

    datatype: str
    shape: list[int]
    text: ListText


class RequestDecoder:
    """Decodes one model's requests. Threads may share it.

    A client sends the same few JSON parts again with new binary tensors, so they are cached.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        # The key is the JSON and the body's length. The value has each input with its shape and
        # its place in the body, then the request without its inputs.
        self._cache: dict[tuple[bytes, int], tuple[_Places, InferRequest]] = {}

    async def decode(
        self, body: Text, json_length: str | None, memory: Reservation
    ) -> InferRequest:
        """`json_length` is the header's text. The engine checks sizes and values later."""
        size = len(body)
        split = size if json_length is None else _json_end(json_length, size)
        if size <= SMALL_JSON_BYTES:
            return self._decode(body, split)
        if split <= SMALL_JSON_BYTES:
            return await offload_if_slow(size, self._decode, body, split)
        if size <= _ONE_STEP_BYTES:
            return await in_turn(self._decode, body, split)
        text, lists = await in_turn(cut_lists, body, split, len(self.signature.inputs))
        document = await read_json(text, memory, _parse_document)
        arguments = self.signature, document, memoryview(body)[split:], lists
        request = await offload_if_slow(size - split, _request, *arguments)
        for name, unread in request.inputs.items():
            if isinstance(unread, _Unread):
                request.inputs[name] = await read_list(name, *unread, memory)
        return request

    def _decode(self, body: Text, split: int) -> InferRequest:
        view = memoryview(body)
        if split == 0 and body:
            return _raw_request(self.signature, view)
        if split > _MAX_CACHED_JSON_BYTES or split == len(body):
            return _request(self.signature, _parse_document(body[:split]), view[split:], {})
        key = bytes(view[:split]), len(body)
        if (cached := self._cache.get(key)) is None:
            request = _request(self.signature, _parse_document(key[0]), view[split:], {})
            self._remember(key, request)
            return request
        places, rest = cached
        inputs = {
            spec.name: array_from_bytes(spec.name, spec.datatype, shape, view[place])
            for spec, shape, place in places
        }
        return InferRequest(inputs, rest.outputs, None, rest.timeout, rest.priority)

    def _remember(self, key: tuple[bytes, int], request: InferRequest) -> None:
        places, start = [], len(key[0])
        for name, array in request.inputs.items():
            place = slice(start, start := start + array.nbytes)
            places.append((self.signature.inputs[name], list(array.shape), place))
        # JSON with an id never recurs, and inputs given in the JSON have no place in the body.
        if request.id is None and start == key[1]:
            if len(self._cache) >= _MAX_CACHED_REQUESTS:
                self._cache.clear()
            self._cache[key] = places, replace(request, inputs={})


def _parse_document(text: Text) -> Any:
    return parse_json(text, _FRAMING_ADVICE)


def _request(
    signature: Signature, document: Any, tail: memoryview, lists: Mapping[str, ListText]
) -> InferRequest:
    """`tail` has the binary tensors, and `lists` the data that was cut out of the document."""
    _require_object(document, "the request", _REQUEST_FIELDS)
    parameters = _parameters(document, "the request")
    binary = bool(_field(parameters, "binary_data_output", bool, "the request"))
    return InferRequest(
        _inputs(signature, _field(document, "inputs", list, "the request") or [], tail, lists),
        _outputs(signature, _field(document, "outputs", list, "the request") or [], binary),
        _field(document, "id", str, "the request"),
        timeout_seconds(as_integer(parameters.get("timeout"))),
        priority_level(as_integer(parameters.get("priority"))),
    )


def body_from_outputs(
    signature: Signature,
    request: InferRequest,
    arrays: Mapping[str, np.ndarray],
    non_finite: Mapping[str, int],
) -> tuple[bytes, int | None]:
    """A small reply, and the length of its JSON if any tensor is binary."""
    document, blobs = _reply(signature, request, arrays, non_finite, json_from_array)
    text = json_bytes(document)
    return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)


async def chunks_from_outputs(
    signature: Signature,
    request: InferRequest,
    arrays: Mapping[str, np.ndarray],
    non_finite: Mapping[str, int],
    memory: Reservation,
) -> tuple[list[Chunk], int | None]:
    """The same for a large reply. Binary tensors are not copied."""
    document, blobs = _reply(signature, request, arrays, non_finite, lambda array: LONG_LIST)
    lists = [_json_steps(arrays[name]) for name, binary in request.outputs.items() if not binary]
    chunks = await encode_json(document, lists, memory)
    return [*chunks, *blobs], sum(map(len, chunks)) if blobs else None


def _json_steps(array: np.ndarray) -> Iterator[Any]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, STEP_VALUES):
        yield json_from_array(flat[start : start + STEP_VALUES])


def _reply(
    signature: Signature,
    request: InferRequest,
    arrays: Mapping[str, np.ndarray],
    non_finite: Mapping[str, int],
    data_of: Callable[[np.ndarray], Any],
) -> tuple[dict[str, Any], list[memoryview]]:
    entries, blobs = [], []
    for name, binary in request.outputs.items():
        array, datatype = arrays[name], signature.outputs[name].datatype
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if binary:
            blobs.append(bytes_from_array(array))
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = data_of(array)
        if name in non_finite:
            entry.setdefault("parameters", {})["non_finite_count"] = non_finite[name]
        entries.append(entry)
    document = {"model_name": signature.name, "model_version": MODEL_VERSION, "outputs": entries}
    if request.id is not None:
        document["id"] = request.id
    return document, blobs


def _json_end(text: str, body_length: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= body_length):
        raise RequestError(
            f"{JSON_LENGTH_HEADER} is {quoted(text)} but must be the JSON's length in bytes, "
            f"at most the body's {body_length}"
        )
    return int(text)


def _inputs(
    signature: Signature, entries: list[Any], binary: memoryview, lists: Mapping[str, ListText]
) -> dict[str, Any]:
    """Each input's array, or an `_Unread` if its data is in `lists`."""
    arrays: dict[str, Any] = {}
    for entry in entries:
        spec = _spec_of_entry(entry, "input", _INPUT_FIELDS, signature.inputs, arrays)
        owner = f"input {spec.name!r}"
        check_datatype(entry.get("datatype"), spec)
        shape = _shape(entry.get("shape"), spec)
        data, size = entry.get("data"), _parameters(entry, owner).get("binary_data_size")
        if (data is None) == (size is None):
            raise RequestError(f"{owner} needs exactly one of data and parameters.binary_data_size")
        if type(data) is str and data in lists:
            arrays[spec.name] = _Unread(spec.datatype, shape, lists[data])
            continue
        if size is None:
            arrays[spec.name] = array_from_json(spec.name, spec.datatype, shape, data)
            continue
        if type(size := as_integer(size)) is not int or not 0 <= size <= len(binary):
            raise RequestError(
                f"{owner} has the binary_data_size {quoted(size)} but {len(binary)} bytes are left "
                f"in the body; check it and the {JSON_LENGTH_HEADER} header"
            )
        arrays[spec.name] = array_from_bytes(spec.name, spec.datatype, shape, binary[:size])
        binary = binary[size:]
    require_all_inputs(arrays, signature.inputs)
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
            f"from the body's length; describe {listed(signature.inputs)} in JSON"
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
    spec = spec_named(entry.get("name"), role, specs, seen)
    _require_object(entry, f"{role} {spec.name!r}", fields)
    return spec


def _shape(shape: Any, spec: TensorSpec) -> list[int]:
    is_of_rank = isinstance(shape, list) and len(shape) == len(spec.shape)
    return checked_shape(list(map(as_integer, shape)) if is_of_rank else shape, spec)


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
    refuse_unsupported(parameters, owner)
    return parameters


def _field(entry: dict[str, Any], key: str, kind: type, owner: str) -> Any:
    """None where the field is absent or null."""
    value = entry.get(key)
    if value is not None and type(value) is not kind:
        raise RequestError(f"{key} of {owner} is {quoted(value)} but must be {_KINDS[kind]}")
    return value
