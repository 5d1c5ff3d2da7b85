"""Follows some dimensions through a graph, and finds where their sizes reach an output's values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import sympy

from ...format.dims import Dim, from_values, plain, symbol, symbols_in
from ...format.markers import RUNTIME_DOMAIN
from ...graph.control_flow import is_control
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import op_of, size_positions
from ...graph.walk import (
    RANDOM,
    RESHAPES,
    SHAPE_READERS,
    describe,
    either_order,
    is_constant,
    origin,
    present,
    producer,
)
from .bounds import Bounds
from .operators import SHAPE_INPUTS


class Stop(Exception):
    """Why a proof ends at a node. With `mixes` it is disproved, and otherwise only unproved."""

    def __init__(self, reason: str, mixes: bool = False) -> None:
        self.reason, self.mixes = reason, mixes


class Column(NamedTuple):
    """One coordinate of a lookup, and the size of the axis that it counts along."""

    indices: Tensor
    size: Dim


class Follower(ABC):
    """A tensor may have axes that `dims` size, or hold a value that is computed from those sizes.

    Such a value may only size other tensors. What an axis allows is for a subclass to say.
    """

    # What the dimensions are called in a reason.
    what: str

    def __init__(self, graph: Graph, dims: set[str], bounds: Bounds) -> None:
        self.graph, self.dims, self.bounds = graph, dims, bounds
        # Where a reshape has folded an axis into a larger one: the size of what lies before it.
        self.outer: dict[str, Dim] = {}
        self._sized: set[str] = set()
        self.stops: dict[str, Stop] = {}

    @abstractmethod
    def apply(self, node: Node, operands: list[tuple[int, Tensor]]) -> None:
        """Raises `Stop`, or records what holds of the results. `operands` hold no sizes."""

    def check_output(self, tensor: Tensor) -> None:
        if tensor.name in self._sized:
            raise Stop(f"is computed from {self.what}", mixes=True)
        if self.outer.get(tensor.name, 1) != 1:
            raise Stop("interleaves what each request gives")

    def first_stop(self, outputs: Sequence[Tensor]) -> Stop | None:
        """None if the proof reaches all these outputs. A stop that no output reads is harmless."""
        for node in self.graph.nodes:
            inputs = self.inputs(node)
            stops = [self.stops.get(tensor.name) for _, tensor in inputs]
            try:
                self.visit(node, inputs)
            except Stop as stop:
                stops.append(Stop(f"{describe(node)} {stop.reason}", stop.mixes))
            # Past a node with no rule, a later one may still be found to mix.
            if worst := _worst(stops):
                self.stops.update((tensor.name, worst) for tensor in present(node.outputs))
        stops = [self.stops.get(tensor.name) for tensor in outputs]
        for tensor in outputs:
            try:
                self.check_output(tensor)
            except Stop as stop:
                stops.append(Stop(f"output {tensor.name!r} {stop.reason}", stop.mixes))
        return _worst(stops)

    def axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, dim in enumerate(tensor.shape or ()) if self.counts(dim)]

    def counts(self, dim: Dim) -> bool:
        return not isinstance(dim, int) and not self.dims.isdisjoint(_symbols(dim))

    def columns(self, node: Node) -> list[Column]:
        """The coordinates of a lookup along its data's first axes, if it shows them apart.

        Exporters write `x[i, j]` as a GatherND, or as a Gather at `i * width + j` of a flat `x`.
        """
        if (
            node.domain
            or node.op not in ("Gather", "GatherND", "ScatterND")
            or not node.inputs[0].shape
        ):
            return []
        (data, indices), attributes = node.inputs[:2], node.attrs
        if attributes.get("batch_dims") or attributes.get("axis", 0) % len(data.shape):
            return []
        if node.op != "Gather":
            joined = producer(indices, "Concat")
            parts = joined.inputs if joined else [indices]
            apart = all(part.shape and part.shape[-1] == 1 for part in parts)
            if not apart or indices.shape[-1] != len(parts):
                return []
            return [Column(*pair) for pair in zip(parts, data.shape, strict=False)]
        for term, place in either_order(producer(indices, "Add")):
            for row, factor in either_order(producer(term, "Mul")):
                width = self.bounds.value(factor)
                rows = quotient(data.shape[0], width) if width else None
                if rows is not None and counts_from_zero(row, self.bounds) == rows:
                    return [Column(row, rows), Column(place, width)]
        return [Column(indices, data.shape[0])]

    def reshape(self, node: Node) -> None:
        """Each followed axis must come out whole, though it may be folded into a larger one."""
        source, result = node.inputs[0], node.outputs[0]
        before, after = self.axes(source), self.axes(result)
        if len(before) != len(after) or from_values(*source.shape, *result.shape):
            raise Stop(f"hides which axis holds {self.what}")
        for old, new in zip(before, after, strict=True):
            lead = math.prod(source.shape[:old]) * self.outer.get(source.name, 1)
            outer = quotient(lead, math.prod(result.shape[:new]))
            if outer is None or quotient(result.shape[new], outer) is None:
                raise Stop(f"moves values across the axis that holds {self.what}")
            if outer != 1:
                self.outer[result.name] = outer

    def inputs(self, node: Node) -> list[tuple[int, Tensor]]:
        """Those whose values the node reads."""
        if len(columns := self.columns(node)) > 1:
            values = [pair for pair in enumerate(node.inputs) if pair[0] != 1]
            return [*values, *((1, column.indices) for column in columns)]
        if node.op in SHAPE_READERS and _is_sure(node.inputs[0]):
            return []
        inputs = node.inputs[:1] if node.op == "CastLike" else node.inputs
        return [(index, tensor) for index, tensor in enumerate(inputs) if tensor.name]

    def visit(self, node: Node, inputs: list[tuple[int, Tensor]]) -> None:
        outputs = present(node.outputs)
        if node.op.startswith(RANDOM):
            raise Stop("draws random numbers")
        sized = {index for index, tensor in inputs if tensor.name in self._sized}
        reads_size = node.op in SHAPE_READERS and self.axes(node.inputs[0])
        if reads_size or not any(
            self.axes(tensor) for tensor in (*outputs, *(t for _, t in inputs))
        ):
            value = self.bounds.value(outputs[0])
            if (sized or reads_size) and (value is None or self.counts(value)):
                self._sized.update(tensor.name for tensor in outputs)
            return
        if is_control(node):
            raise Stop("is control flow, which one request could steer for all", mixes=True)
        if sized - self.size_inputs(node):
            raise Stop(f"computes with {self.what}", mixes=True)
        if any(tensor.shape is None for tensor in (*outputs, *(t for _, t in inputs))):
            raise Stop("has a shape that cannot be inferred")
        known = symbols_in(dim for _, tensor in inputs for dim in tensor.shape)
        if sized and from_values(*map(symbol, symbols_in(outputs[0].shape) - known)):
            raise Stop("has a size that no formula gives")
        self.apply(node, [(index, tensor) for index, tensor in inputs if index not in sized])

    def size_inputs(self, node: Node) -> set[int]:
        if op_of(node):
            return set(size_positions(node))
        if node.op == "Slice" and node.inputs[0].shape == node.outputs[0].shape:
            # As in `x[-length:]`, which takes it all.
            return {1, 2}
        return {SHAPE_INPUTS[node.op]} if node.op in SHAPE_INPUTS and not node.domain else set()


def is_reshape(node: Node) -> bool:
    """Packing counts as one: what it leaves out was shown to reach no output."""
    if node.domain == RUNTIME_DOMAIN:
        return node.op in ("Pack", "Unpack")
    return not node.domain and node.op in RESHAPES


def counts_from_zero(tensor: Tensor, bounds: Bounds) -> Dim | None:
    """How many numbers it holds, if they are 0, 1, 2 and so on, in that order."""
    if is_constant(tensor):
        # A fixed size has its Range folded.
        count = tensor.values.size
        return count if np.array_equal(tensor.values.reshape(-1), np.arange(count)) else None
    steps = producer(origin(tensor), "Range")
    if steps is None or [bounds.value(steps.inputs[index]) for index in (0, 2)] != [0, 1]:
        return None
    return steps.outputs[0].shape and steps.outputs[0].shape[0]


@lru_cache(maxsize=4096)
def quotient(size: Dim, factor: Dim) -> Dim | None:
    """None unless it is a whole number at every size."""
    if factor in (1, size):
        return size if factor == 1 else 1
    found = plain(sympy.cancel(sympy.sympify(size) / factor))
    return found if isinstance(found, int) or found.is_integer else None


@lru_cache(maxsize=4096)
def _symbols(dim: Dim) -> set[str]:
    return symbols_in([dim])


def _is_sure(tensor: Tensor) -> bool:
    return tensor.shape is not None and not from_values(*tensor.shape)


def _worst(stops: Iterable[Stop | None]) -> Stop | None:
    return max(filter(None, stops), key=lambda stop: stop.mixes, default=None)
