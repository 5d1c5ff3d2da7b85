"""Finds the core: fused attention, and the nodes around it that take each token alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ...format.dims import Dim, is_static, plain
from ...format.dtypes import BOOL, INT64, is_float, is_wide_unsigned
from ...graph.edit import Editor, set_input
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import (
    DEFAULT_AXES,
    ELEMENTWISE,
    RESHAPES,
    Declined,
    ancestors,
    axes_of,
    axis_of,
    describe,
    is_constant,
    names,
    present,
    producer,
    used_outside,
)
from .tokens_first import REDUCTIONS, obstacle_after

# Nodes in running order, each with the positions of its inputs that have a value for each token.
Core: TypeAlias = list[tuple[Node, list[int]]]


@dataclass
class Layer:
    """A fused attention layer."""

    node: Node
    batch: Dim
    length: Dim
    # The model's own [batch, length] mask, and the same as bool, true at the keys that count.
    mask: Tensor | None
    keep: Tensor | None
    # That of the Softmax that it replaces.
    name: str = ""


@dataclass(frozen=True)
class TokenLayout:
    batch: Dim
    length: Dim
    opset: int

    def leading(self, tensor: Tensor) -> int:
        """How many leading axes count tokens: 2 for [batch, length], 1 for their product, or 0."""
        shape = tensor.shape
        if shape is None or is_constant(tensor):
            return 0
        for lead in ([self.batch, self.length], [plain(self.batch * self.length)]):
            if list(shape[: len(lead)]) == lead and is_static(shape[len(lead) :]):
                return len(lead)
        return 0

    def features(self, tensor: Tensor) -> list[int]:
        return list(tensor.shape[self.leading(tensor) :])

    def token_inputs(self, node: Node) -> list[int] | None:
        """The inputs that have a value for each token, or None if the node is not token-wise."""
        outputs = present(node.outputs)
        if node.domain or not node.inputs or not all(map(self.leading, outputs)):
            return None
        # Whole numbers may be indices, which the runtime checks on padded tensors.
        if not all(is_float(tensor.dtype) or tensor.dtype == BOOL for tensor in outputs):
            return None
        # PyTorch cannot pack these.
        if any(is_wide_unsigned(tensor.dtype) for tensor in node.inputs):
            return None
        first, lead = node.inputs[0], self.leading(outputs[0])
        rank = len(outputs[0].shape)
        if node.op in ELEMENTWISE:
            return self._elementwise_inputs(node, lead, rank)
        if node.op in RESHAPES:
            return [0] if self.leading(first) else None
        if node.op == "Expand":
            return [0] if self.leading(first) == lead and len(first.shape) == rank else None
        if node.op == "Gather" and is_constant(first):
            lookup = node.attrs.get("axis", 0) == 0
            return [1] if lookup and self.leading(node.inputs[1]) == lead else None
        varying = list(range(len(node.inputs))) if node.op == "Concat" else [0]
        others = present(t for index, t in enumerate(node.inputs) if index not in varying)
        if not all(map(is_constant, others)):
            return None
        if any(self.leading(node.inputs[index]) != lead for index in varying):
            return None
        if node.op == "MatMul":
            fits = len(others[0].shape) == 2 and rank > lead
        elif node.op == "Gemm":
            fits = lead == 1 and not node.attrs.get("transA")
            fits = fits and all(np.prod(bias.shape[:-1]) == 1 for bias in others[1:])
        elif node.op == "Gather":
            fits = axis_of(node, self.opset) >= lead
        elif node.op == "Tile":
            fits = bool((others[0].values[:lead] == 1).all())
        elif node.op == "Transpose":
            fits = list(node.attrs.get("perm", ()))[:lead] == [*range(lead)]
        elif node.op in DEFAULT_AXES:
            fits = axis_of(node, self.opset) >= lead and all(
                len(t.shape) <= rank - lead for t in others
            )
        elif node.op == "Slice":
            axes = node.inputs[3].values if present(node.inputs[3:4]) else [0]
            fits = all(axis % rank >= lead for axis in axes)
        else:
            fits = node.op in REDUCTIONS and min(axes_of(node) or [0]) >= lead
        return varying if fits else None

    def _elementwise_inputs(self, node: Node, lead: int, rank: int) -> list[int] | None:
        varying = []
        for index, tensor in enumerate(node.inputs):
            if not tensor.name:
                continue
            if tensor.shape is None:
                return None
            # With fixed sizes, an axis of tokens can line up with an axis of features.
            if self.leading(tensor) and len(self.features(tensor)) != rank - lead:
                return None
            over_tokens = tensor.shape[: max(0, len(tensor.shape) - (rank - lead))]
            if not (is_constant(tensor) and all(size == 1 for size in over_tokens)):
                varying.append(index)
        # Clip's bounds must stay scalars.
        return None if node.op == "Clip" and varying != [0] else varying

    def drop_token_axes(self, node: Node, editor: Editor) -> None:
        """Make a token-wise node's axes and constants hold for one leading axis of tokens.

        Call it while the node's tensors still have their padded shapes.
        """
        result = node.outputs[0]
        shift, features = self.leading(result) - 1, self.features(result)
        if node.op in RESHAPES - {"Identity"}:
            node.op, node.attrs = "Reshape", {}
            node.inputs = [node.inputs[0], editor.constant([-1, *features], INT64)]
        elif node.op == "Expand":
            set_input(node, 1, editor.constant([1, *features], INT64))
        elif node.op == "Tile":
            set_input(node, 1, editor.constant(node.inputs[1].values[shift:]))
        elif node.op == "Transpose":
            node.attrs["perm"] = [axis - shift for axis in node.attrs["perm"][shift:]]
        elif node.op in DEFAULT_AXES and not is_constant(node.inputs[0]):
            node.attrs["axis"] = axis_of(node, self.opset) - shift
        elif node.op == "Slice":
            axes = node.inputs[3].values % len(result.shape) - shift
            set_input(node, 3, editor.constant(axes))
        elif node.op in REDUCTIONS:
            axes = [axis - shift for axis in axes_of(node) or ()]
            if "axes" in node.attrs:
                node.attrs["axes"] = axes
            else:
                set_input(node, 1, editor.constant(axes, INT64))
        elif node.op in ELEMENTWISE:
            varying = self.token_inputs(node) or ()
            for index, tensor in enumerate(node.inputs):
                if tensor.name and index not in varying and len(tensor.shape) > len(features):
                    kept = tensor.shape[len(tensor.shape) - len(features) :]
                    set_input(node, index, editor.constant(tensor.values.reshape(kept)))


def find_core(graph: Graph, layers: Sequence[Layer]) -> tuple[TokenLayout, Core]:
    first = layers[0]
    layout = TokenLayout(first.batch, first.length, graph.opset)
    if len({(layer.batch, layer.length, id(layer.keep)) for layer in layers}) > 1:
        raise Declined("the attention layers differ in length or mask")
    varying = {id(node): layout.token_inputs(node) for node in graph.nodes}
    varying.update((id(layer.node), [0, 1, 2]) for layer in layers)
    upstream = ancestors(layer.node.outputs[0] for layer in layers)

    reached = {id(layer.node) for layer in layers}
    for node in upstream:
        if any(id(producer(tensor)) in reached for tensor in present(node.inputs)):
            if varying[id(node)] is None:
                if node.op == "Transpose":
                    node = obstacle_after(graph, node, layout.batch, layout.length)
                raise Declined(f"{describe(node)}, between attention layers, is not token-wise")
            reached.add(id(node))

    # Masks, and whatever mixes tokens, must run with all that they need before tokens are packed.
    before, shared = set(), set(names(used_outside(upstream)))
    for node in reversed(upstream):
        result = node.outputs[0]
        packs = varying[id(node)] is not None and is_float(result.dtype)
        # Pooling may read the same float mask as the embeddings, and needs it whole.
        packs = packs and not (result.name in shared and set(layout.features(result)) <= {1})
        if id(node) in before or not (packs or id(node) in reached):
            before.add(id(node))
            before.update(id(producer(tensor)) for tensor in present(node.inputs))
    inside = {id(node) for node in upstream} - before

    # Each output's own Identity stays outside, to read the unpacked value.
    finals = {id(producer(tensor)) for tensor in graph.outputs}
    for node in graph.nodes:
        read = {id(producer(node.inputs[index])) for index in varying[id(node)] or ()}
        if read <= inside and read & reached and id(node) not in finals:
            inside.add(id(node))
            reached.add(id(node))
    return layout, [(node, varying[id(node)] or []) for node in graph.nodes if id(node) in inside]
