"""Rewrites plugin nodes into the form that TensorRT's ONNX parser takes.

    op(x, <missing>, bool mask, size) -> y
 -> op(x, Cast(mask, int32), Reshape(size, [1])) -> y, an empty echo of the size

The node gains the plugin's fields, its namespace and the positions of its shape inputs.
"""

from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ....plugins import OPS
from ....plugins.adapters.onnx_node import arguments_from_node
from ....plugins.adapters.tensorrt_call import CARRIED, Field, Operand, fields_from_arguments
from ....plugins.adapters.tensorrt_plugin import VERSION
from ....plugins.op import NAMESPACE
from ...errors import BuildError
from ...format.dtypes import BOOL, FP32, INT32
from ...graph.conversions import TORCH_FROM_NUMPY, onnx_from_numpy
from ...graph.edit import Editor, set_input, tidy
from ...graph.files import write_graph
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import op_of, size_positions
from ...graph.shape_inference import annotate_shapes
from ...graph.walk import SHAPE_READERS, describe, is_constant


def plugin_fields(node: Node) -> dict[str, Field]:
    op, sizes = OPS[node.op], size_positions(node)
    described: list[Any] = []
    for index, tensor in enumerate(node.inputs):
        if not tensor.name:
            described.append(None)
        elif index in sizes:
            described.append(int(tensor.values.item()) if is_constant(tensor) else ...)
        else:
            dtype = TORCH_FROM_NUMPY[tensor.dtype]
            described.append(Operand(dtype, len(tensor.shape), is_constant(tensor)))
    return fields_from_arguments(op, arguments_from_node(op, described, node.attrs))


def plugin_inputs(node: Node) -> tuple[list[Tensor], list[Tensor]]:
    """The plugin's inputs and its shape inputs."""
    sizes = size_positions(node)
    given = [(index, tensor) for index, tensor in enumerate(node.inputs) if tensor.name]
    return (
        [tensor for index, tensor in given if index not in sizes],
        [tensor for index, tensor in given if index in sizes and not is_constant(tensor)],
    )


def make_plugin_layers(graph: Graph) -> None:
    editor = Editor(graph)
    # The int32 form of each bool or uint8 tensor.
    carriers: dict[str, Tensor] = {}

    def carry(tensor: Tensor) -> Tensor:
        if TORCH_FROM_NUMPY[tensor.dtype] not in CARRIED:
            return tensor
        if tensor.name not in carriers:
            carriers[tensor.name] = editor.cast(editor.cast(tensor, _step(tensor)), INT32)
        return carriers[tensor.name]

    for node in list(filter(op_of, graph.nodes)):
        fields, (tensors, sizes) = plugin_fields(node), plugin_inputs(node)
        node.attrs = {**fields, "plugin_namespace": NAMESPACE, "plugin_version": VERSION}
        if sizes:
            positions = range(len(tensors), len(tensors) + len(sizes))
            node.attrs["tensorrt_plugin_shape_input_indices"] = list(positions)
        # A shape input's values arrive as dimensions, and TensorRT does not say how a scalar's do.
        vectors = [editor.add("Reshape", [t, editor.sizes([1])], t.dtype, [1]) for t in sizes]
        node.inputs = [*map(carry, tensors), *vectors]
        for index, tensor in enumerate(list(node.outputs)):
            if TORCH_FROM_NUMPY[tensor.dtype] in CARRIED:
                wide = carriers[tensor.name] = editor.variable(INT32, tensor.shape)
                node.outputs[index] = wide
                # The parser refuses a uint8 tensor that is not one of the graph's outputs.
                for reader in list(tensor.outputs):
                    if reader.op == "Cast" or reader.op in SHAPE_READERS:
                        set_input(reader, 0, wide)
                source = editor.cast(wide, _step(tensor))
                editor.node("Cast", [source], [tensor], to=onnx_from_numpy(tensor.dtype))
        node.outputs.extend([editor.variable(INT32, None) for _ in sizes])
    tidy(graph)


def _step(tensor: Tensor) -> np.dtype:
    """TensorRT casts uint8 only to and from floats."""
    return INT32 if tensor.dtype == BOOL else FP32


def prepare_onnx(model: str | PathLike[str], output: str | PathLike[str]) -> Path:
    """Write a copy of an exported model that full TensorRT parses after `register_plugins()`.

    Large weights go to `<output>.data`. TensorRT need not be installed. Raises `BuildError`.
    """
    # Here, so that loading an engine imports nothing that reads a model.
    from ...sources.onnx_file import read_source

    model, output = Path(model), Path(output)
    if output.exists() and model.exists() and output.samefile(model):
        raise BuildError(f"{str(output)!r} is the model itself, which would be lost; name another")
    graph = read_source(model)
    annotate_shapes(graph)
    for node in filter(op_of, graph.nodes):
        for name, value in plugin_fields(node).items():
            if isinstance(value, int) and not -(2**31) <= value < 2**31:
                raise BuildError(
                    f"{describe(node)} has {name} {value}, but TensorRT's parser keeps only 32 "
                    "bits; use a smaller value, or build-engine"
                )
    make_plugin_layers(graph)
    weights = f"{output.name}.data"
    try:
        with TemporaryDirectory(dir=output.parent) as scratch:
            write_graph(graph, Path(scratch, output.name), weights, inner_shapes=False)
            for path in Path(scratch).iterdir():
                if path.stat().st_size:
                    path.replace(output.with_name(path.name))
    except OSError as error:
        raise BuildError(f"cannot write {str(output)!r}: {error.strerror}") from None
    return output
