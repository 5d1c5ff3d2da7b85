"""Moves the transposes around attention across the work that is done with the heads first.

    x [batch, length, heads, d] -> Transpose -> norm, rotary, repeat -> Transpose -> attention
 -> x [batch, length, heads, d] -> norm, rotary, repeat -> attention

Each rule is an identity of one operator, whatever its axes hold. The tokens can then be packed.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ...format.dims import Dim
from ...format.dtypes import INT64
from ...graph.edit import Editor, redirect, tidy
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import (
    DEFAULT_AXES,
    ELEMENTWISE,
    ancestors,
    axes_of,
    axis_of,
    is_constant,
    present,
    producer,
)
from ..reshapes import LAYOUTS, Step, keeps_order, layout_chain, step_of

REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")

_Item = TypeVar("_Item")


class _Stuck(Exception):
    """No transpose moves across this node. None stands for an input of the graph."""

    def __init__(self, node: Node | None) -> None:
        self.node = node


def move_tokens_first(graph: Graph, batch: Dim, length: Dim) -> None:
    """A transpose moves only if it meets its inverse on every path, so none is ever added."""
    mover = _Mover(graph)
    for node in _returns(graph, batch, length):
        with suppress(_Stuck):
            redirect(node.outputs[0], mover.transposed(node, 1))
    tidy(graph)


def obstacle_after(graph: Graph, transpose: Node, batch: Dim, length: Dim) -> Node:
    """The node for whose sake this transpose has stayed, or failing that the transpose itself."""
    mover, found = _Mover(graph), []
    for node in _returns(graph, batch, length):
        try:
            mover.transposed(node, 1)
        except _Stuck as stuck:
            if stuck.node and any(n is transpose for n in ancestors(stuck.node.inputs)):
                found.append(stuck.node)
    tidy(graph)
    return found[0] if found else transpose


def _returns(graph: Graph, batch: Dim, length: Dim) -> Iterator[Node]:
    """The transposes that bring the tokens back to the second axis."""
    for node in list(graph.nodes):
        if node.op == "Transpose":
            shape, order = step_of(node)
            if shape and order and list(shape[:2]) == [batch, length] and order[1] != 1:
                yield node


def _second(items: Sequence[_Item], axis: int) -> list[_Item]:
    """With the item at `axis` in the second place."""
    return [items[0], items[axis], *items[1:axis], *items[axis + 1 :]]


class _Mover:
    def __init__(self, graph: Graph) -> None:
        self._editor, self._opset = Editor(graph), graph.opset
        self._known: dict[tuple[str, int], Tensor | _Stuck] = {}
        self._widened: dict[tuple[str, int], Tensor] = {}

    def moved(self, tensor: Tensor, axis: int) -> Tensor:
        """The tensor with `axis` as its second, made with no transpose of that axis."""
        if axis == 1:
            return tensor
        if (key := (tensor.name, axis)) not in self._known:
            try:
                self._known[key] = self._remade(tensor, axis)
            except _Stuck as stuck:
                self._known[key] = self._reshaped(tensor, axis, stuck) or stuck
        found = self._known[key]
        if isinstance(found, _Stuck):
            raise found
        return found

    def transposed(self, node: Node, axis: int) -> Tensor:
        order = list(step_of(node).order or ())
        if not order or order[0] != 0 or axis == 0:
            raise _Stuck(node)
        source = self.moved(node.inputs[0], order[axis])
        places = _second(range(len(order)), order[axis])
        rest = [places.index(each) for each in _second(order, axis)]
        return source if rest == sorted(rest) else self._editor.transpose(source, rest)

    def _reshaped(self, tensor: Tensor, axis: int, stuck: _Stuck) -> Tensor | None:
        """Where only axes of size 1 change places, as in a table of positions."""
        shape = tensor.shape
        # A statistic of all the tokens would keep the transposes before it.
        is_broadcast = (
            shape and shape[axis] == 1 and not (stuck.node and stuck.node.op in REDUCTIONS)
        )
        if (
            shape
            and (is_broadcast or set(shape[1:axis]) == {1})
            and self._editor.can_compute(shape)
        ):
            return self._editor.reshape(tensor, _second(shape, axis))
        return None

    def _remade(self, tensor: Tensor, axis: int) -> Tensor:
        if is_constant(tensor):
            return self._editor.constant(np.moveaxis(tensor.values, axis, 1))
        node = producer(tensor)
        if node is None or node.domain:
            raise _Stuck(node)
        if any(each.shape is None for each in present((*node.inputs, *node.outputs))):
            raise _Stuck(node)
        if node.op in LAYOUTS:
            return self._view(tensor, axis)
        outputs = [t for t in node.outputs if t.outputs or node.op == "Split"]
        if node.op != "Split" and (len(outputs) > 1 or tensor is not node.outputs[0]):
            raise _Stuck(node)
        inputs, attributes = self._arguments(node, axis)
        results = [self._editor.variable(t.dtype, _second(t.shape, axis)) for t in outputs]
        self._editor.node(node.op, inputs, results, **attributes)
        self._known.update(((t.name, axis), new) for t, new in zip(outputs, results, strict=True))
        return next(new for old, new in zip(outputs, results, strict=True) if old is tensor)

    def _view(self, tensor: Tensor, axis: int) -> Tensor:
        """Reshapes and transposes count as one, as a reshape alone may fold the batch."""
        chain, shape = layout_chain(tensor), _second(tensor.shape, axis)
        last, stuck = Step(shape, _second(range(len(shape)), axis)), _Stuck(chain[-1])
        for start, node in enumerate(chain):
            source = node.inputs[0]
            for place in range(1, len(source.shape or ())):
                if source.shape[place] != shape[1]:
                    continue
                back = np.argsort(_second(range(len(source.shape)), place)).tolist()
                steps = [Step(source.shape, back), *map(step_of, chain[start:]), last]
                if keeps_order(_second(source.shape, place), steps, self._editor):
                    try:
                        return self._editor.reshape(self.moved(source, place), shape)
                    except _Stuck as further:
                        stuck = further
        if chain[-1].op != "Transpose" or stuck.node is not chain[-1]:
            raise stuck
        return self.transposed(chain[-1], axis)

    def _arguments(self, node: Node, axis: int) -> tuple[list[Tensor], dict]:
        """The inputs and attributes with which the node gives its result with `axis` second."""
        first, rank, attributes = node.inputs[0], len(node.outputs[0].shape), dict(node.attrs)
        inputs, places = list(node.inputs), _second(range(rank), axis)

        def renumbered(axes: Sequence[int]) -> list[int]:
            if not axes or axis in (each % rank for each in axes):
                raise _Stuck(node)
            return [places.index(each % rank) for each in axes]

        if node.op in ELEMENTWISE:
            return [self._operand(tensor, rank, axis) for tensor in inputs], attributes
        if node.op in ("Expand", "Tile"):
            shape = node.outputs[0].shape
            if node.op == "Tile" and is_constant(inputs[1]):
                sizes = self._editor.constant(_second(inputs[1].values.tolist(), axis), INT64)
            elif node.op == "Expand" and self._editor.can_compute(shape):
                own = [*[1] * rank, *first.shape][-rank:]
                grown = [1 if old == new else new for old, new in zip(own, shape, strict=True)]
                sizes = self._editor.sizes(_second(grown, axis))
            else:
                raise _Stuck(node)
            return [self._operand(first, rank, axis), sizes], attributes
        if len(first.shape) != rank:
            return self._dropping_arguments(node, axis)
        if node.op == "Slice" and present(inputs[3:4]) and is_constant(inputs[3]):
            axes = renumbered(inputs[3].values.tolist())
            inputs[3] = self._editor.constant(axes, inputs[3].dtype)
        elif node.op in REDUCTIONS and "axes" in attributes:
            attributes["axes"] = renumbered(axes_of(node) or ())
        elif node.op in REDUCTIONS:
            inputs[1:] = [self._editor.constant(renumbered(axes_of(node) or ()), INT64)]
        elif node.op in DEFAULT_AXES and node.op != "TopK":
            along = axis_of(node, self._opset)
            # These work from their axis to the last, so that must lie past the one that moves.
            onwards = "Normalization" in node.op or "Softmax" in node.op
            narrow = all(len(t.shape) < rank - axis for t in present(inputs[1:]))
            if onwards and not (along > axis and narrow):
                raise _Stuck(node)
            (attributes["axis"],) = renumbered([along])
        elif node.op != "MatMul" or len(inputs[1].shape) != 2 or axis == rank - 1:
            raise _Stuck(node)
        count = len(inputs) if node.op == "Concat" else 1
        return [*(self.moved(t, axis) for t in inputs[:count]), *inputs[count:]], attributes

    def _dropping_arguments(self, node: Node, axis: int) -> tuple[list[Tensor], dict]:
        """`pairs[..., 0]` takes away an axis that lies past the one that moves."""
        if node.op != "Gather" or axis_of(node, self._opset) <= axis:
            raise _Stuck(node)
        return [self.moved(node.inputs[0], axis), node.inputs[1]], dict(node.attrs)

    def _operand(self, tensor: Tensor, rank: int, axis: int) -> Tensor:
        """The same for an operand that broadcasts to `rank` axes."""
        if not tensor.name or len(tensor.shape) < rank - axis:
            return tensor
        shape, key = [*[1] * rank, *tensor.shape][-rank:], (tensor.name, rank)
        if not self._editor.can_compute(shape):
            raise _Stuck(producer(tensor))
        if key not in self._widened:
            self._widened[key] = (
                self._editor.constant(tensor.values.reshape(shape))
                if is_constant(tensor)
                else self._editor.reshape(tensor, shape)
            )
        return self.moved(self._widened[key], axis)
