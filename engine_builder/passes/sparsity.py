"""Finds the weights of linear layers, prunes them to 2:4, and packs those that are.

A weight is 2:4 if each aligned four along the axis that a matmul sums over has two zeros.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...plugins.sparse.groups import is_two_of_four
from ...plugins.sparse.portable import SPARSE_PRUNE
from ..format.dtypes import FLOATS, NARROW
from ..graph.conversions import array_from_tensor
from ..graph.edit import Editor, tidy
from ..graph.ir import Graph, Node, Tensor
from ..graph.packed_weights import DEPTH_MULTIPLE, WIDTH_MULTIPLE, pack_weight, row_chunks
from ..graph.walk import constants_in
from ..report import listed

logger = logging.getLogger("serrate")


class _Layer(NamedTuple):
    name: str
    weight: Tensor
    depth_axis: int

    @property
    def matrix(self) -> np.ndarray:
        """[outputs, inputs]"""
        return self.weight.values if self.depth_axis else self.weight.values.T


def _uses(tensor: Tensor, flipped: bool) -> Iterator[tuple[Node, int | None]]:
    """Each final reader, and the axis of the stored weight that it sums over, if it is a layer."""
    for node in tensor.outputs:
        if (
            not node.domain
            and node.op in ("Identity", "Cast", "Transpose")
            and node.outputs[0].outputs
        ):
            flips = node.op == "Transpose" and list(node.attrs.get("perm", [1, 0])) == [1, 0]
            yield from _uses(node.outputs[0], flipped != flips)
        elif not node.domain and node.op in ("MatMul", "Gemm") and _is_weight_of(node, tensor):
            yield node, int(bool(node.attrs.get("transB")) != flipped)
        else:
            yield node, None


def _is_weight_of(node: Node, tensor: Tensor) -> bool:
    return [index for index, other in enumerate(node.inputs) if other is tensor] == [1]


def _layers(graph: Graph) -> tuple[list[_Layer], list[str]]:
    """The layers that could be 2:4, and a note for each reason why others cannot."""
    layers, declined = [], defaultdict(list)
    for weight in constants_in(graph):
        if len(weight.shape) != 2 or weight.dtype not in FLOATS or not weight.values.size:
            continue
        uses = list(_uses(weight, False))
        matmuls = [(node.name, weight, axis) for node, axis in uses if axis is not None]
        if not matmuls:
            continue
        layer = _Layer(*matmuls[0])
        if len({axis for _, axis in uses}) > 1:
            declined["the weight has another use, as a tied embedding does"].append(layer.name)
        elif layer.matrix.shape[0] % WIDTH_MULTIPLE or layer.matrix.shape[1] % DEPTH_MULTIPLE:
            reason = f"it needs a multiple of {WIDTH_MULTIPLE} outputs and {DEPTH_MULTIPLE} inputs"
            declined[reason].append(layer.name)
        else:
            layers.append(layer)
    return layers, [
        f"sparsity: left {listed(n)} dense, because {why}" for why, n in declined.items()
    ]


def prune_weights(graph: Graph) -> list[str]:
    """Keeps the two largest magnitudes of each four. Returns notes for the report."""
    layers, declined = _layers(graph)
    for layer in layers:
        pruned = np.empty(layer.matrix.shape, layer.weight.dtype)
        for rows, chunk in row_chunks(layer.matrix):
            pruned[rows] = array_from_tensor(SPARSE_PRUNE.reference(chunk)[0])
        layer.weight.values = pruned if layer.depth_axis else pruned.T
    return [f"sparsity: pruned {len(layers)} weight{'s' * (len(layers) != 1)} to 2:4", *declined]


def pack_sparse_weights(graph: Graph) -> list[str]:
    """Returns notes for the report: none, for a model with no 2:4 weight."""
    editor, found = Editor(graph), defaultdict(list)
    for layer in _layers(graph)[0]:
        # The first row settles it for nearly every dense weight.
        chunks = (
            chunk for part in (layer.matrix[:1], layer.matrix) for _, chunk in row_chunks(part)
        )
        if not all(map(is_two_of_four, chunks)):
            continue
        logger.debug("%r is 2:4", layer.name)
        found[layer.matrix.shape, layer.weight.dtype in NARROW].append(layer.name)
        if layer.weight.dtype in NARROW:
            pack_weight(editor, layer.weight, layer.depth_axis, layer.name)
    if found:
        tidy(graph)
    unused = "2:4 but in fp32, which has no sparse matmul; use --precision bf16 or fp16 on a GPU"
    return [
        f"sparsity: {listed(names)} ({width} x {depth}): "
        + ("2:4, stored packed" if packed else unused)
        for ((width, depth), packed), names in found.items()
    ]
