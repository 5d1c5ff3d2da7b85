"""Frees the weights of graphs that are no longer used. A graph has reference cycles."""

import gc

from .ir import Graph
from .walk import constants_in

# A full collection takes up to 0.2 s beside PyTorch, which is most of a small model's build.
_WORTH_COLLECTING = 2**24


def weight_bytes(graph: Graph) -> int:
    return sum(tensor.values.nbytes for tensor in constants_in(graph))


def collect_weights(size: int) -> None:
    """`size` is the `weight_bytes` of a graph that has been dropped."""
    if size >= _WORTH_COLLECTING:
        gc.collect()
