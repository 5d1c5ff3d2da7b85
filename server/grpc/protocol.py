"""Converts the messages of `ModelInfer` to and from arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import infer_request as checks
from ..core.errors import RequestError, TooLargeError
from ..core.infer_request import InferRequest
from ..core.memory import Reservation
from ..core.metadata import MODEL_VERSION, Signature, TensorSpec
from ..core.tensors import DTYPES, array_from_bytes, check_count, refuse_integers, reshaped
from .schema import MESSAGES

# Protocol Buffers can neither write nor read more.
MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_PARAMETERS = 1024
# The field of `contents` for each datatype. FP16 and BF16 have none.
_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64")},
}


def request_from_message(signature: Signature, message: Any, memory: Reservation) -> InferRequest:
    parameters, outputs = _parameters(message, "the request"), {}
    for entry in message.outputs:
        name = checks.spec_named(entry.name, "output", signature.outputs, outputs).name
        _parameters(entry, f"output {name!r}")
        outputs[name] = True
    return InferRequest(
        _inputs(signature, message, memory),
        outputs or dict.fromkeys(signature.outputs, True),
        message.id,
        checks.timeout_seconds(parameters.get("timeout")),
        checks.priority_level(parameters.get("priority")),
    )


def reply_from_outputs(
    signature: Signature,
    request: InferRequest,
    arrays: Mapping[str, np.ndarray],
    non_finite: Mapping[str, int],
) -> bytes:
    if (size := sum([arrays[name].nbytes for name in request.outputs])) > MAX_MESSAGE_BYTES:
        raise TooLargeError(
            f"the reply would have {size} bytes but gRPC carries at most {MAX_MESSAGE_BYTES}; "
            "send fewer sequences in one request, or use HTTP"
        )
    reply = MESSAGES["Reply"](model_name=signature.name, model_version=MODEL_VERSION, id=request.id)
    for name in request.outputs:
        array, datatype = arrays[name], signature.outputs[name].datatype
        entry = reply.outputs.add(name=name, datatype=datatype, shape=array.shape)
        if name in non_finite:
            entry.parameters.add(key="non_finite_count", value={"signed": non_finite[name]})
        reply.raw_output_contents.append(array.tobytes())
    return reply.SerializeToString()


def _inputs(signature: Signature, message: Any, memory: Reservation) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    raw = message.raw_input_contents
    for index, entry in enumerate(message.inputs):
        spec = checks.spec_named(entry.name, "input", signature.inputs, arrays)
        _parameters(entry, owner := f"input {spec.name!r}")
        checks.check_datatype(entry.datatype, spec)
        # A shape may be as long as its message, and this much shows that its rank is wrong.
        shape = checks.checked_shape(entry.shape[: len(spec.shape) + 8], spec)
        if not raw:
            arrays[spec.name] = _array_from_contents(spec, shape, entry.contents, memory)
        elif entry.contents.ListFields():
            raise RequestError(
                f"{owner} has contents but the request has raw_input_contents; give all the "
                "inputs in one of the two forms"
            )
        elif len(raw) != len(message.inputs):
            raise RequestError(
                f"the request has {len(message.inputs)} inputs but {len(raw)} raw_input_contents; "
                "give one for each input, in the same order"
            )
        else:
            data = memoryview(raw[index])
            arrays[spec.name] = array_from_bytes(spec.name, spec.datatype, shape, data)
    checks.require_all_inputs(arrays, signature.inputs)
    return arrays


def _array_from_contents(
    spec: TensorSpec, shape: list[int], contents: Any, memory: Reservation
) -> np.ndarray:
    given = {field.name: values for field, values in contents.ListFields()}
    values, dtype = given.pop(field := _FIELDS.get(spec.datatype), ()), DTYPES[spec.datatype]
    if given:
        raise RequestError(
            f"input {spec.name!r} has values in {next(iter(given))} but those of {spec.datatype} "
            f"go in {field or 'raw_input_contents'}"
        )
    check_count(spec.name, shape, len(values))
    # An integer of one byte in the message may take eight once parsed, and as many in its array.
    memory.add(2 * len(values) * max(dtype.itemsize, 4))
    wide = np.array(values)
    array = wide.astype(dtype, copy=False)
    # INT8 and INT16 travel as 32 bits, so a value may not fit.
    if dtype.kind in "iu" and (wrong := array != wide).any():
        refuse_integers(spec.name, spec.datatype, [wide[wrong.argmax()].item()])
    return reshaped(spec.name, array, shape)


def _parameters(entry: Any, owner: str) -> dict[str, Any]:
    if (count := len(entry.parameters)) > _MAX_PARAMETERS:
        raise RequestError(
            f"{owner} has {count} parameters but the limit is {_MAX_PARAMETERS}; send fewer"
        )
    parameters = {
        pair.key: value for pair in entry.parameters for _, value in pair.value.ListFields()
    }
    checks.refuse_unsupported(parameters, owner)
    return parameters
