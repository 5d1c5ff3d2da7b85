"""Graphs to and from ONNX protobufs. Large weights stay outside them, so no size is too big."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx_graphsurgeon.logger import G_LOGGER

from ..errors import BuildError
from ..format.dims import dim_text, parse_dim
from .control_flow import close_control_flow, inner_nodes, is_control, opened_node
from .conversions import contiguous, numpy_from_onnx, onnx_from_numpy
from .ir import Graph, OnnxExporter, Tensor, gs
from .packed_weights import unpack_weights
from .quantized_weights import decode_weights
from .walk import is_constant, outputs_of, unique

_INLINE_BYTES = 4096
_ALIGNMENT = 64
_LFS_POINTER = b"version https://git-lfs"


def model_from_file(path: Path) -> onnx.ModelProto:
    """Parse the file, leaving external weights on disk."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BuildError(f"cannot read {str(path)!r}: {error.strerror}; check the path") from None
    if data.startswith(_LFS_POINTER):
        raise BuildError(f"{str(path)!r} is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise BuildError(
            f"{str(path)!r} ({len(data)} bytes) is not an ONNX model, or is cut short; "
            "export or download it again"
        )
    return model


def _external_array(tensor: onnx.TensorProto, folder: Path, files: dict) -> np.ndarray:
    entry = {item.key: item.value for item in tensor.external_data}
    location, dtype = Path(entry.get("location", "")), numpy_from_onnx(tensor.data_type)
    # Judged by the name alone: the hub's cache links each file to a place outside its folder.
    if location.is_absolute() or ".." in location.parts:
        raise BuildError(
            f"weight {tensor.name!r} is stored at {str(location)!r}, outside the model's folder; "
            "save the model with its weights beside it"
        )
    path = folder / location
    try:
        if path not in files:
            files[path] = np.memmap(path, np.uint8, mode="c")
        start = int(entry.get("offset", 0))
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot read the weights in {str(path)!r}: {error}") from None
    if files[path][: len(_LFS_POINTER)].tobytes() == _LFS_POINTER:
        raise BuildError(f"{str(path)!r} is a Git LFS pointer, not the weights; run `git lfs pull`")
    end = start + math.prod(tensor.dims) * dtype.itemsize
    if not 0 <= start <= end <= len(files[path]):
        raise BuildError(
            f"{str(path)!r} has {len(files[path])} bytes but weight {tensor.name!r} ends at {end}; "
            "the file is cut short, so copy it again"
        )
    return np.asarray(files[path][start:end]).view(dtype).reshape(tuple(tensor.dims))


def _array(
    stored: onnx.TensorProto | onnx.SparseTensorProto, folder: Path, files: dict
) -> np.ndarray:
    if isinstance(stored, onnx.SparseTensorProto):
        values, places = (_array(part, folder, files) for part in (stored.values, stored.indices))
        dense = np.zeros(tuple(stored.dims), values.dtype)
        flat = places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)
        dense.put(flat, values)
        return dense
    if stored.data_location == onnx.TensorProto.EXTERNAL:
        return _external_array(stored, folder, files)
    return onnx.numpy_helper.to_array(stored)


def graph_from_model(model: onnx.ModelProto, folder: Path) -> Graph:
    """Import the graph, with external weights mapped from `folder` and shapes as in the file."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    close_control_flow(model.graph)
    # It prints a warning for each bf16 tensor, whose type is set below.
    with G_LOGGER.suppress():
        graph: Graph = gs.import_onnx(model)
    # Any part of the protobuf would keep all of it in memory, a second copy of the weights.
    graph.import_domains = [copy.deepcopy(entry) for entry in model.opset_import]
    files: dict[Path, np.ndarray] = {}
    held = [value for node in graph.nodes for value in node.attrs.values() if is_constant(value)]
    tensors: list[Any] = [*graph.tensors().values(), *held]
    for tensor in tensors:
        if not is_constant(tensor):
            code = tensor.dtype
            if isinstance(code, onnx.TypeProto):
                # An optional, or a sequence of sequences.
                tensor.dtype = None
            elif code is not None:
                tensor.dtype = numpy_from_onnx(code) if isinstance(code, int) else np.dtype(code)
            continue
        stored = getattr(tensor._values, "tensor", None)
        if isinstance(stored, onnx.TensorProto | onnx.SparseTensorProto):
            tensor.values = _array(stored, folder, files)
            tensor.data_location = None
    return graph


def _value_info(tensor: Tensor, with_shape: bool) -> onnx.ValueInfoProto:
    if tensor.dtype is None:
        return onnx.helper.make_empty_tensor_value_info(tensor.name)
    known = with_shape and tensor.shape is not None
    shape = [dim_text(dim) for dim in tensor.shape or ()] if known else None
    return onnx.helper.make_tensor_value_info(tensor.name, onnx_from_numpy(tensor.dtype), shape)


def external_tensor(name: str, values: np.ndarray, place: dict[str, str]) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=name,
        data_type=onnx_from_numpy(values.dtype),
        dims=values.shape,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=k, value=v) for k, v in place.items()],
    )


def append_weight(file: BinaryIO, file_name: str, values: np.ndarray) -> dict[str, str]:
    """Returns the external-data entries that say where it lies."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.write(contiguous(values).reshape(-1).view(np.uint8).data)
    return {"location": file_name, "offset": str(offset), "length": str(values.nbytes)}


def model_from_graph(
    graph: Graph,
    store: Callable[[Tensor], dict[str, str]] | None,
    inner_shapes: bool = False,
    input_shapes: bool = True,
    opened: bool = False,
) -> onnx.ModelProto:
    """Export the graph. `store` takes each large weight and gives its external-data entries.

    With `opened`, control flow is standard ONNX again, widened to fp32.
    """
    read = [*(tensor for node in graph.nodes for tensor in node.inputs), *graph.outputs]
    initializers = []
    for tensor in unique(filter(is_constant, read)):
        if store is None or tensor.values.nbytes <= _INLINE_BYTES or tensor.dtype.kind in "OUS":
            initializers.append(onnx.numpy_helper.from_array(tensor.values, tensor.name))
            continue
        initializers.append(external_tensor(tensor.name, tensor.values, store(tensor)))
    outputs = {tensor.name for tensor in graph.outputs}
    inner = [tensor for tensor in outputs_of(graph.nodes) if tensor.name not in outputs]
    nodes = [
        opened_node(node, True) if opened and is_control(node) else OnnxExporter.export_node(node)
        for node in graph.nodes
    ]
    proto = onnx.helper.make_graph(
        nodes,
        "serrate",
        [_value_info(tensor, input_shapes) for tensor in graph.inputs],
        [_value_info(tensor, inner_shapes) for tensor in graph.outputs],
        initializers,
        value_info=[_value_info(tensor, True) for tensor in inner if inner_shapes],
    )
    declared = {entry.domain: entry.version for entry in graph.import_domains or ()}
    used = [*nodes, *(nested for node in nodes for nested in inner_nodes(node))]
    domains = sorted({node.domain for node in used} - {"", "ai.onnx"})
    opsets = [("", graph.opset), *((domain, declared.get(domain, 1)) for domain in domains)]
    return onnx.helper.make_model(
        proto,
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in opsets],
        ir_version=10,
        producer_name="serrate",
    )


def write_graph(
    graph: Graph, path: Path, weights_name: str, inner_shapes: bool = True, opened: bool = False
) -> None:
    """Write the graph to `path` and its large weights to one file beside it."""
    with open(path.parent / weights_name, "wb") as weights:

        def store(tensor: Tensor) -> dict[str, str]:
            return append_weight(weights, weights_name, tensor.values)

        model = model_from_graph(graph, store, inner_shapes, opened=opened)
        path.write_bytes(model.SerializeToString())


def read_graph(path: Path) -> Graph:
    """Read what `write_graph` wrote."""
    graph = graph_from_model(model_from_file(path), path.parent)
    for tensor in graph.tensors().values():
        if not is_constant(tensor) and tensor.shape is not None:
            tensor.shape = [parse_dim(dim) for dim in tensor.shape]
    unpack_weights(graph)
    decode_weights(graph)
    return graph
