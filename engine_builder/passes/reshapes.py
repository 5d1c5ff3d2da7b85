"""Collapses a chain of reshapes and transposes that moves no data into one Reshape."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain as flatten

import sympy

from ..format.dims import is_known, shape_at
from ..graph.edit import Editor, redirect, tidy
from ..graph.ir import Graph, Node
from ..graph.walk import RESHAPES, producer

_LAYOUTS = (*(RESHAPES - {"Identity"}), "Transpose")

# A size and a stride in the chain's first tensor. After a transpose, an axis may need several.
Run = tuple[int, int]


def collapse_layouts(graph: Graph) -> None:
    editor = Editor(graph)
    # Large primes, so that no two axes line up by chance.
    sizes, prime = {}, 10**6
    for name in editor.input_axes:
        sizes[name] = prime = int(sympy.nextprime(prime) or 0)
    for node in reversed(list(graph.nodes)):
        result = node.outputs[0]
        if node.op not in _LAYOUTS or not is_known(result.shape, sizes):
            continue
        chain = [node]
        while (earlier := producer(chain[0].inputs[0], *_LAYOUTS)) is not None:
            chain.insert(0, earlier)
        for start in range(len(chain) - 1):
            if _keeps_order(chain[start:], editor, sizes):
                redirect(result, editor.reshape(chain[start].inputs[0], result.shape))
                break
    tidy(graph)


def _keeps_order(chain: Sequence[Node], editor: Editor, sizes: Mapping[str, int]) -> bool:
    shapes = [chain[0].inputs[0].shape, *(node.outputs[0].shape for node in chain)]
    # One size speaks for all only where dimensions are polynomials: no floor, minimum or maximum.
    if any(shape is None or 0 in shape or not editor.can_compute(shape) for shape in shapes):
        return False
    first, *later = (shape_at(shape, sizes) for shape in shapes)
    axes = _regrouped([(math.prod(first), 1)], first)
    for node, shape in zip(chain, later, strict=True):
        if axes is None:
            return False
        if node.op == "Transpose":
            axes = [axes[axis] for axis in node.attrs.get("perm", range(len(axes))[::-1])]
        else:
            axes = _regrouped(_merged(axes), shape)
    return axes is not None and len(_merged(axes)) <= 1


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
