"""Makes one side of a model, the encoder or the decoder, run on rows of tokens.

    ids [1, length] -> token-wise nodes and attention -> [1, length, ...]
 -> ids [tokens], positions [tokens] -> the same nodes -> [tokens, ...]

All else that those nodes read must follow from the position. It becomes a table of positions.
"""

from collections.abc import Sequence

import numpy as np

from ...analysis.merging.bounds import Bounds
from ...analysis.merging.lengths import Lengths
from ...format.config import Padding
from ...format.dims import is_static
from ...format.dtypes import INT64
from ...format.markers import TOKENS
from ...graph.edit import Editor, graph_from_nodes, redirect, set_input
from ...graph.evaluate import EvaluationError, Probe
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import (
    ELEMENTWISE,
    Declined,
    ancestors,
    describe,
    input_dims,
    is_constant,
    origin,
    outputs_of,
    value_sources,
)
from ..packing.core import Core, TokenLayout
from ..packing.tokens_first import obstacle_after


class _Growth(Lengths):
    """Tokens that are yet to come are to a sequence what padding is."""

    what = "the length"


class Side:
    """Making one proves that the side can run on rows, and changes nothing."""

    def __init__(
        self,
        graph: Graph,
        ids: Tensor,
        longest: int,
        outputs: Sequence[Tensor],
        attention: dict[int, list[int]],
    ) -> None:
        """`attention` has the id of each fused layer, with its inputs that are of this side."""
        self._graph, self._ids, self._longest = graph, ids, longest
        self._layout = TokenLayout(1, ids.shape[1], graph.opset)
        self._sources = value_sources(graph)
        self._core = self._find_core(outputs, attention)
        inside = {tensor.name for node, _ in self._core for tensor in node.outputs}
        for tensor in (tensor for tensor in outputs if tensor.name not in inside):
            raise Declined(f"{tensor.name!r} does not depend on {ids.name!r}")
        # What each input from outside becomes: a table of positions, or None for the ids.
        self._entries = [
            (node, index, self._entry(node, index))
            for node, varying in self._core
            for index in varying
            if node.inputs[index].name not in inside
        ]

    def flatten(self, editor: Editor, ids: Tensor, positions: Tensor) -> None:
        for node, _ in self._core:
            if not node.domain:
                self._layout.drop_token_axes(node, editor)
        lookups: dict[tuple, Tensor] = {}
        for node, index, table in self._entries:
            if table is None:
                set_input(node, index, editor.cast(ids, node.inputs[index].dtype))
                continue
            if (key := (table.shape, table.dtype, table.tobytes())) not in lookups:
                inputs, shape = [editor.constant(table), positions], [TOKENS, *table.shape[1:]]
                lookups[key] = editor.add("Gather", inputs, table.dtype, shape, axis=0)
            set_input(node, index, lookups[key])
        for tensor in outputs_of(node for node, _ in self._core):
            tensor.shape = [TOKENS, *self._layout.features(tensor)]
        for node, _ in self._core:
            # It only folded the batch into the length, and would keep nodes from fusing.
            if node.op == "Reshape" and node.inputs[0].shape == node.outputs[0].shape:
                redirect(node.outputs[0], node.inputs[0])

    def _find_core(self, outputs: Sequence[Tensor], attention: dict[int, list[int]]) -> Core:
        core: dict[int, tuple[Node, list[int]]] = {}
        waiting = list(outputs)
        while waiting:
            tensor = waiting.pop()
            if not self._sources.get(tensor.name) or origin(tensor) is self._ids:
                continue
            if not tensor.inputs:
                raise Declined(f"{tensor.name!r} reaches {self._ids.name!r} outside of attention")
            if id(node := tensor.inputs[0]) in core:
                continue
            varying = attention.get(id(node)) or self._layout.token_inputs(node)
            if varying is None or not self._layout.leading(tensor):
                if node.op == "Transpose":
                    node = obstacle_after(self._graph, node, 1, self._layout.length)
                raise Declined(f"{describe(node)} is neither token-wise nor attention")
            core[id(node)] = node, varying
            waiting += [node.inputs[index] for index in varying]
        return [core[id(node)] for node in self._graph.nodes if id(node) in core]

    def _entry(self, node: Node, index: int) -> np.ndarray | None:
        tensor, layout = node.inputs[index], self._layout
        like = node.outputs[0] if node.op in ELEMENTWISE else tensor
        rank = len(layout.features(like))
        if origin(tensor) is self._ids:
            if rank or not layout.leading(tensor):
                raise Declined(f"{describe(node)} computes with the token ids")
            return None
        features = [*[1] * rank, *tensor.shape][len(tensor.shape) :]
        if not is_static(features):
            raise Declined(f"{describe(node)} reads {tensor.name!r}, which is not one a position")
        shape = [*[1] * (layout.leading(like) - 1), self._longest, *features]
        return np.broadcast_to(self._values(tensor), shape).reshape(self._longest, *features).copy()

    def _values(self, tensor: Tensor) -> np.ndarray:
        """At the longest length. Those of any shorter sequence are shown to be their start."""
        if is_constant(tensor):
            return tensor.values
        part = graph_from_nodes(ancestors([tensor]), self._graph.inputs, [tensor], self._graph)
        lengths = input_dims(part)
        for length in sorted(lengths):
            proof = _Growth(part, Bounds(part, ()), Padding(self._ids.name, 0), length)
            if stop := proof.first_stop(part.outputs):
                raise Declined(f"a position term may change as the sequence grows: {stop.reason}")
        sizes = dict.fromkeys(lengths, 1) | {str(self._layout.length): self._longest}
        try:
            return Probe(part, part.outputs, [])(sizes, {})[0]
        except EvaluationError as error:
            raise Declined(f"{tensor.name!r} fails at {self._longest} tokens: {error}") from None


def new_input(editor: Editor, name: str, shape: Sequence, dtype: np.dtype = INT64) -> Tensor:
    tensor = editor.variable(dtype, shape)
    tensor.name = name
    editor.graph.inputs.append(tensor)
    return tensor
