"""Describes an engine in the terms of the Open Inference Protocol."""

import importlib.metadata
from dataclasses import asdict, dataclass
from typing import Any

from ...engine_builder.format.config import EngineConfig, TensorInfo
from ...engine_builder.format.layout import BatchLayout
from .errors import ServeError

# A folder holds one engine, so every model has this one version.
MODEL_VERSION = "1"
_PLATFORM = "serrate"
# This gives the protocol's name for each NumPy type.
DATATYPES = {
    "bool": "BOOL",
    **{f"{sign}int{n}": f"{sign}int{n}".upper() for sign in ("", "u") for n in (8, 16, 32, 64)},
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
    "float64": "FP64",
}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    shape: list[int]  # A size that varies is -1.


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    # This is 0 unless the first axis of every tensor is the same batch dimension.
    max_batch_size: int
    merges_requests: bool


def signature_from_config(name: str, config: EngineConfig) -> Signature:
    if config.generation is not None:
        # Its graph's tensors are none that a client could send.
        return Signature(name, {}, {}, 0, False)
    inputs, outputs = (
        {tensor.name: _spec(tensor) for tensor in tensors}
        for tensors in (config.inputs, config.outputs)
    )
    return Signature(name, inputs, outputs, _max_batch_size(config), config.check.batchable)


def server_metadata() -> dict[str, Any]:
    return {
        "name": "serrate",
        "version": importlib.metadata.version("serrate"),
        "extensions": ["binary_tensor_data", "model_configuration", "statistics"],
    }


def model_metadata(signature: Signature) -> dict[str, Any]:
    return {
        "name": signature.name,
        "versions": [MODEL_VERSION],
        "platform": _PLATFORM,
        "inputs": [asdict(spec) for spec in signature.inputs.values()],
        "outputs": [asdict(spec) for spec in signature.outputs.values()],
    }


def model_config(signature: Signature) -> dict[str, Any]:
    """Triton's model configuration, in which `dims` leaves out the batch dimension."""
    first = 1 if signature.max_batch_size else 0

    def entry(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "data_type": f"TYPE_{spec.datatype}", "dims": spec.shape[first:]}

    return {
        "name": signature.name,
        "platform": _PLATFORM,
        "max_batch_size": signature.max_batch_size,
        "input": [entry(spec) for spec in signature.inputs.values()],
        "output": [entry(spec) for spec in signature.outputs.values()],
        **({"dynamic_batching": {}} if signature.merges_requests else {}),
    }


def _spec(tensor: TensorInfo) -> TensorSpec:
    if tensor.dtype not in DATATYPES:
        raise ServeError(
            f"tensor {tensor.name!r} is {tensor.dtype}, which the protocol cannot carry; "
            f"cast it in the model to one of {', '.join(DATATYPES)}"
        )
    # The protocol cannot say that a rank is unknown.
    shape = [None] if tensor.shape is None else tensor.shape
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return TensorSpec(tensor.name, DATATYPES[tensor.dtype], sizes)


def _max_batch_size(config: EngineConfig) -> int:
    firsts = {t.shape[0] if t.shape else None for t in (*config.inputs, *config.outputs)}
    batch = config.limits.dims.get(str(firsts.pop())) if len(firsts) == 1 else None
    return 0 if batch is None or BatchLayout.of(config).offsets else batch.max
