"""Finds the linear layers that can be quantized, and stores those that are."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..format.dtypes import FLOATS
from ..graph.edit import Editor, set_input, tidy
from ..graph.ir import Graph, Node, Tensor
from ..graph.quantized_weights import (
    MIDDLE,
    SIZE_MULTIPLE,
    Codes,
    Quantization,
    WeightStore,
    depth_axis,
    encoded,
)
from ..graph.walk import Declined, is_constant, is_constant_row, present
from ..passes.precision import INPUT_SCALE
from ..passes.simplify import Repeats

# The reason why layers stay wide -> their names.
Left = defaultdict[str, list[str]]


@dataclass
class Layer:
    # In the engine's graph, and under the same name in the source.
    node: Node
    source: Node
    codes: Codes
    # The source's other matmuls that compute the same. The engine has one node for all.
    repeats: Sequence[str] = ()
    input_scale: float | None = None
    zero_point: int = MIDDLE
    # What each column of the input is multiplied by, and the weight divided by.
    smoothing: np.ndarray | None = None

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def matrix(self) -> np.ndarray:
        """What the codes stand for."""
        matrix = matrix_of(self.node)
        return matrix if self.smoothing is None else matrix / self.smoothing

    def smoothed(self, editor: Editor, x: Tensor) -> Tensor:
        if self.smoothing is None:
            return x
        return editor.add("Mul", [x, editor.constant(self.smoothing, x.dtype)], x.dtype, x.shape)


def by_input(layers: Sequence[Layer]) -> list[list[Layer]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.node.inputs[0].name].append(layer)
    return list(groups.values())


def matrix_of(matmul: Node) -> np.ndarray:
    """[outputs, inputs]"""
    values = matmul.inputs[1].values
    return values if depth_axis(matmul) else values.T


def find_layers(
    graph: Graph, source: Graph, kind: str, device: torch.device, repeats: Repeats
) -> tuple[list[Layer], Left]:
    """`graph` is `source` after the rewrites, which fold whatever computes a weight."""
    originals = {node.name: node for node in source.nodes}
    layers, left, known = [], defaultdict(list), {}
    for node in filter(_is_linear, graph.nodes):
        try:
            original = _require_eligible(node, originals.get(node.name))
            if (key := (node.inputs[1].name, depth_axis(node))) not in known:
                known[key] = encoded(matrix_of(node), kind, device)
            if not np.isfinite(known[key].scales).all():
                raise Declined("the weight is not finite")
            others = [name for name in repeats.get(node.name, ()) if name in originals]
            layers.append(Layer(node, original, known[key], others))
        except Declined as reason:
            left[str(reason)].append(node.name)
    return layers, left


def _is_linear(node: Node) -> bool:
    if node.domain or node.op not in ("MatMul", "Gemm"):
        return False
    x, weight = node.inputs[:2]
    is_matrix = is_constant(weight) and len(weight.shape) == 2 and weight.values.size > 0
    return is_matrix and weight.dtype in FLOATS and not is_constant(x)


def _require_eligible(node: Node, original: Node | None) -> Node:
    (x, _, *bias), (width, depth) = present(node.inputs), matrix_of(node).shape
    if width % SIZE_MULTIPLE or depth % SIZE_MULTIPLE:
        raise Declined(f"the inputs and outputs must be multiples of {SIZE_MULTIPLE}")
    scaled = any(node.attrs.get(key, 1) != 1 for key in ("alpha", "beta"))
    if scaled or node.attrs.get("transA") or not all(is_constant_row(t, width) for t in bias):
        raise Declined("the Gemm does more than a matmul and a bias")
    if len(x.shape or ()) < 2 or x.shape[-1] != depth or not node.outputs[0].shape:
        raise Declined("the input is not known to be rows of one width")
    if original is None or original.op != node.op or depth_axis(original) != depth_axis(node):
        raise Declined("a rewrite made the matmul, so the source has none to compare it with")
    return original


def note_input_scales(layers: Sequence[Layer]) -> None:
    """Call it before the precision is set, which may scale a matmul's input."""
    for layer in layers:
        if layer.input_scale is not None:
            layer.node.attrs[INPUT_SCALE] = layer.input_scale


def store_layers(graph: Graph, layers: Sequence[Layer]) -> None:
    """Call it once the precision is set."""
    store = WeightStore(editor := Editor(graph))
    for group in by_input(layers):
        x = group[0].smoothed(editor, group[0].node.inputs[0])
        for layer in group:
            set_input(layer.node, 0, x)
    for layer in layers:
        scale = layer.node.attrs.pop(INPUT_SCALE, None)
        quantization = Quantization(layer.codes, scale, layer.name, layer.zero_point)
        set_input(layer.node, 1, store.stand_in(layer.node, quantization))
    if layers:
        tidy(graph)
