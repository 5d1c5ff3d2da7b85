"""Collapses a chain of reshapes and transposes that moves no data into one Reshape."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import chain as flatten
from typing import NamedTuple

import sympy

from ..format.dims import Dim, is_known, shape_at
from ..graph.edit import Editor, redirect, tidy
from ..graph.ir import Graph, Node, Tensor
from ..graph.walk import RESHAPES, producer

LAYOUTS = (*(RESHAPES - {"Identity"}), "Transpose")

# A size and a stride in the chain's first tensor. After a transpose, an axis may need several.
Run = tuple[int, int]


class Step(NamedTuple):
    """A reshape to `shape`, or with `order` a transpose."""

    shape: Sequence[Dim] | None
    order: Sequence[int] | None = None


def collapse_layouts(graph: Graph) -> None:
    editor = Editor(graph)
    for node in reversed(list(graph.nodes)):
        result = node.outputs[0]
        if node.op not in LAYOUTS or not is_known(result.shape, editor.input_axes):
            continue
        chain = layout_chain(result)
        for start in range(len(chain) - 1):
            source = chain[start].inputs[0]
            if keeps_order(source.shape, [*map(step_of, chain[start:])], editor):
                redirect(result, editor.reshape(source, result.shape))
                break
    tidy(graph)


def layout_chain(tensor: Tensor) -> list[Node]:
    """The reshapes and transposes that end in the tensor, in running order."""
    chain: list[Node] = []
    while (node := producer(tensor, *LAYOUTS)) is not None:
        chain.insert(0, node)
        tensor = node.inputs[0]
    return chain


def step_of(node: Node) -> Step:
    shape = node.outputs[0].shape
    if node.op != "Transpose" or shape is None:
        return Step(shape)
    return Step(shape, node.attrs.get("perm", range(len(shape))[::-1]))


def keeps_order(first: Sequence[Dim] | None, steps: Sequence[Step], editor: Editor) -> bool:
    """Whether the steps leave each value of a tensor of shape `first` where it is in memory."""
    shapes = [first, *(step.shape for step in steps)]
    known = [shape for shape in shapes if shape is not None and 0 not in shape]
    # One size speaks for all only where dimensions are polynomials: no floor, minimum or maximum.
    if len(known) < len(shapes) or not all(map(editor.can_compute, known)):
        return False
    sizes = {name: _large_prime(index) for index, name in enumerate(editor.input_axes)}
    start, *later = (shape_at(shape, sizes) for shape in known)
    axes = _regrouped([(math.prod(start), 1)], start)
    for step, shape in zip(steps, later, strict=True):
        if axes is None:
            return False
        if step.order is not None:
            axes = [axes[axis] for axis in step.order]
        else:
            axes = _regrouped(_merged(axes), shape)
    return axes is not None and len(_merged(axes)) <= 1


@cache
def _large_prime(index: int) -> int:
    """With such sizes, no two axes line up by chance."""
    return int(sympy.nextprime(10**6, index + 1) or 0)


def _merged(axes: Sequence[Sequence[Run]]) -> list[Run]:
    runs: list[Run] = []
    for size, stride in flatten(*axes):
        if runs and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        runs.append((size, stride))
    return runs


def _regrouped(runs: Sequence[Run], shape: Sequence[int]) -> list[list[Run]] | None:
    """The runs dealt out to the axes of a shape. None if an axis would end within a stride."""
    waiting, axes = list(reversed(runs)), []
    for wanted in shape:
        axes.append([])
        while wanted > 1:
            size, stride = waiting.pop() if waiting else (1, 1)
            taken = min(size, wanted)
            if taken == 1 or max(size, wanted) % taken:
                return None
            axes[-1].append((taken, stride * (size // taken)))
            if size > taken:
                waiting.append((size // taken, stride))
            wanted //= taken
    return axes
