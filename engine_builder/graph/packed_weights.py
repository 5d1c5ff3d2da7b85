"""How an engine's graph holds a 2:4 weight: packed in its file, and dense once it is read.

    SparseWeight(values, meta) -> weight        as written
    a `SparseConstant`                          as read

So every backend sees an ordinary matmul, and may run it sparse where that is faster.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...plugins.sparse.portable import SPARSE_PACK, SPARSE_UNPACK
from ..format.markers import RUNTIME_DOMAIN
from .conversions import TORCH_FROM_NUMPY, array_from_tensor, contiguous, tensor_from_array
from .edit import Editor, redirect
from .ir import Graph, Tensor, gs

# What the sizes of a weight must be multiples of, for the packed form and for cuSPARSELt.
WIDTH_MULTIPLE, DEPTH_MULTIPLE = 16, 32
_NODE = "SparseWeight"
# Elements at a time, so that the temporaries stay in the cache.
_CHUNK = 2**20


class SparseConstant(gs.Constant):
    """A weight that is 2:4. `layer` is its name in the report."""

    def __init__(self, name: str, values: Any, layer: str) -> None:
        super().__init__(name, values)
        self.layer = layer

    def copy(self) -> "SparseConstant":
        return SparseConstant(self.name, self.values, self.layer)


def row_chunks(matrix: np.ndarray) -> Iterator[tuple[slice, torch.Tensor]]:
    step = max(_CHUNK // matrix.shape[1], 1)
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        yield rows, tensor_from_array(contiguous(matrix[rows]))


def pack_weight(editor: Editor, weight: Tensor, depth_axis: int, layer: str) -> None:
    """`weight` is 16-bit and 2:4 along `depth_axis`, whose size is a multiple of 32."""
    matrix = weight.values if depth_axis else weight.values.T
    parts = zip(*(SPARSE_PACK.reference(chunk) for _, chunk in row_chunks(matrix)), strict=True)
    packed = [editor.constant(array_from_tensor(torch.cat(part))) for part in parts]
    stand_in = editor.variable(weight.dtype, weight.shape)
    editor.node(_NODE, packed, [stand_in], RUNTIME_DOMAIN, depth_axis=depth_axis, layer=layer)
    redirect(weight, stand_in)


def _unpacked(values: Tensor, meta: Tensor) -> np.ndarray:
    width, pairs = values.shape
    dense = torch.empty(width, 2 * pairs, dtype=TORCH_FROM_NUMPY[values.dtype])
    for rows, chunk in row_chunks(values.values):
        dense[rows] = SPARSE_UNPACK.reference(chunk, tensor_from_array(meta.values[rows]))[0]
    return array_from_tensor(dense)


def unpacked_weight(values: Tensor, meta: Tensor, layer: str) -> Tensor:
    """The [outputs, inputs] constant for a pair that `sparse_pack` made."""
    return SparseConstant(f"{values.name} with {meta.name}", _unpacked(values, meta), layer)


def unpack_weights(graph: Graph) -> None:
    for node in graph.nodes:
        if (node.domain, node.op) != (RUNTIME_DOMAIN, _NODE):
            continue
        dense, weight = _unpacked(*node.inputs), node.outputs[0]
        node.outputs.clear()
        # The first release gave the layer's name to the weight.
        layer = node.attrs.get("layer", weight.name.removesuffix(":2of4"))
        values = dense if node.attrs["depth_axis"] else dense.T
        redirect(weight, SparseConstant(weight.name, values, layer))
    graph.nodes = [node for node in graph.nodes if node.outputs]


def sparse_layer(tensor: Tensor) -> str | None:
    """The layer's name, if this is a weight that the engine stored packed."""
    return tensor.layer if isinstance(tensor, SparseConstant) else None


def has_sparse_weights(graph: Graph) -> bool:
    return any(sparse_layer(tensor) for node in graph.nodes for tensor in node.inputs)
