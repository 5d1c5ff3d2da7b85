"""Reads the product that the scores start from: q . k alone, or with DeBERTa's two relative terms.

    q_i . k_j  +  q_i . key_table[b(i - j)]  +  k_j . query_table[b(i - j)]

Each relative term is a matmul with a constant table, and then a lookup by the bucket b.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ....plugins.attention.deberta_buckets import (
    MAX_BUCKETS,
    MAX_DISTANCE,
    buckets_from_rule,
    check_rule,
)
from ...format.dtypes import FLOATS, FP32
from ...graph.edit import Editor
from ...graph.ir import Node, Tensor
from ...graph.walk import Declined, is_constant, only_reader, producer, scalar_of
from .skeleton import Scores, check_operands, comes_from_matmul, unscaled
from .terms import TermReader
from .variant import RelativeTerms

# position_buckets and max_distance.
_Rule = tuple[int, int]


class Product(NamedTuple):
    matmul: Node
    # What the matmul is multiplied by.
    factor: float
    relative: RelativeTerms | None


@dataclass
class _Lookup:
    table: np.ndarray  # [rows, heads, head size]
    indices: Tensor
    # Whether the indices are [keys, queries].
    by_key: bool


class ProductReader:
    def __init__(self, terms: TermReader) -> None:
        self._terms = terms
        # Layers share their buckets.
        self._rules: dict[tuple, _Rule | Declined] = {}

    def read(self, scores: Scores, mix: Node, editor: Editor, cross: bool) -> Product:
        summands = list(_summands(scores.folded, 1.0))
        matmuls = [(node, factor) for t, factor in summands if (node := producer(t, "MatMul"))]
        if len(matmuls) != 1:
            raise Declined(f"the scores are a sum of {len(matmuls)} matmuls, not one")
        ((matmul, factor),) = matmuls
        check_operands(scores, matmul, mix, editor, cross)
        others = [(t, own / factor) for t, own in summands if t is not matmul.outputs[0]]
        if not others:
            return Product(matmul, factor, None)
        if scores.is_cross:
            raise Declined("its keys have a length of their own, and relative terms")
        lookups = [_lookup(*other, matmul, scores.logits.shape[1]) for other in others]
        tables = {lookup.by_key: lookup.table for lookup in lookups}
        if len(tables) < len(lookups) or len({table.shape for table in tables.values()}) > 1:
            raise Declined("its relative terms are not one for queries and one alike for keys")
        key = tuple((lookup.indices.name, len(lookup.table), lookup.by_key) for lookup in lookups)
        if key not in self._rules:
            try:
                self._rules[key] = self._fit_rule(lookups, scores.logits)
            except Declined as reason:
                self._rules[key] = reason
        if isinstance(rule := self._rules[key], Declined):
            raise rule
        return Product(matmul, factor, RelativeTerms(tables.get(False), tables.get(True), *rule))

    def _fit_rule(self, lookups: list[_Lookup], logits: Tensor) -> _Rule:
        rows, seen = len(lookups[0].table), []
        for lookup in lookups:
            for positions, picked in self._terms.squares(lookup.indices, logits):
                behind = torch.from_numpy(positions[:, None] - positions[None, :])
                seen.append((-behind if lookup.by_key else behind, torch.from_numpy(picked % rows)))
        for rule in _rules(rows, *seen[-1]):
            with suppress(ValueError):
                check_rule(rows, *rule)
                buckets = buckets_from_rule(rows, *rule)
                if all((buckets.rows(behind) == picked).all() for behind, picked in seen):
                    return rule
        raise Declined("its position tables are not indexed by DeBERTa's bucket rule")


def _rules(rows: int, behind: torch.Tensor, picked: torch.Tensor) -> Iterator[_Rule]:
    """Those that may give these rows at these distances, the roundest first."""
    span = rows // 2
    yield -1, span
    if not 4 <= span <= MAX_BUCKETS:
        return

    def is_too_short(distance: int) -> bool:
        own = buckets_from_rule(rows, span, distance).rows(behind)
        return bool(((own - span).abs() > (picked - span).abs()).any())

    # Buckets only fall as max_distance grows.
    distances = range(span // 2 + 2, MAX_DISTANCE + 1)
    first = bisect_left(distances, True, key=lambda distance: not is_too_short(distance))
    for distance in sorted(distances[first : first + 16], key=lambda d: -(d & -d)):
        yield span, distance


def _summands(tensor: Tensor, factor: float) -> Iterator[tuple[Tensor, float]]:
    if scalar_of(tensor) == 0:
        return
    node, (operand, scale) = producer(tensor), unscaled(tensor)
    if comes_from_matmul(tensor) and only_reader(tensor) is None:
        raise Declined("the scores are read elsewhere too")
    if node is not None and node.op == "Add":
        for term in node.inputs:
            yield from _summands(term, factor)
    elif node is not None and node.op == "Cast" and tensor.dtype in FLOATS:
        yield from _summands(node.inputs[0], factor)
    elif operand is not tensor:
        yield from _summands(operand, factor * scale)
    else:
        yield tensor, factor


def _turned_back(tensor: Tensor) -> tuple[Tensor, bool]:
    """The tensor before a swap of its last two axes, and whether there was one."""
    node = producer(tensor, "Transpose")
    is_swap = node is not None and list(node.attrs.get("perm", ())) == [0, 2, 1]
    return (tensor.inputs[0].inputs[0], True) if is_swap else (tensor, False)


def _lookup(term: Tensor, factor: float, matmul: Node, heads: int) -> _Lookup:
    """`factor` is the term's, over that of `matmul`."""
    picked, by_key = _turned_back(term)
    gather = producer(picked, "GatherElements")
    product = gather and producer(gather.inputs[0], "MatMul")
    if not gather or not product or gather.attrs.get("axis") not in (-1, 2):
        raise Declined("a bias or mask is added while the heads are folded into the batch")
    (q, q_scale), (turned_k, k_scale) = map(unscaled, matmul.inputs)
    (own, own_scale), (k, was_turned) = unscaled(product.inputs[0]), _turned_back(turned_k)
    if own is not (k if by_key else q) or (by_key and not was_turned):
        raise Declined("a relative term comes from neither the layer's queries nor its keys")
    table = _table(product.inputs[1], heads)
    if table is None or term.shape != matmul.outputs[0].shape:
        raise Declined("a relative term does not read one constant table for each head")
    if not np.isclose(factor := factor * own_scale / (q_scale * k_scale), 1, 1e-7, 0):
        table = (table.astype(FP32) * factor).astype(table.dtype)
    return _Lookup(table, gather.inputs[1], by_key)


def _table(tensor: Tensor, heads: int) -> np.ndarray | None:
    """From `[batch * heads, head size, rows]`, if every sequence has the same."""
    tensor, turned = _turned_back(tensor)
    tile = producer(tensor, "Tile")
    if tile and tensor.shape and list(tile.inputs[0].shape or ())[1:] == list(tensor.shape[1:]):
        tensor = tile.inputs[0]
    if not is_constant(tensor) or len(tensor.shape) != 3:
        return None
    values = tensor.values if turned else tensor.values.swapaxes(1, 2)
    if len(values) % heads or (values.reshape(-1, *values[:heads].shape) != values[:heads]).any():
        return None
    return np.ascontiguousarray(values[:heads].swapaxes(0, 1))
