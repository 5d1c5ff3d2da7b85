"""Padded HSTU attention between two conversions becomes `hstu_mha` on the jagged rows.

    q, k, v = (jagged_to_padded_dense(x, offsets, N) for x in rows)
    dense_to_jagged((silu(alpha * q @ k.T) * scale * mask) @ v, offsets)

Padded keys have values of zero, so they add nothing, and padded queries are dropped.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ....plugins.attention.hstu_mha import HSTU_MHA
from ...format.dims import Dim, is_static
from ...format.dtypes import BOOL, INT64, is_float
from ...graph.conversions import TORCH_FROM_NUMPY
from ...graph.edit import redirect, tidy
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import named_arguments, plugin_calls
from ...graph.walk import OPEN_END, Declined, producer, scalar_of
from ...graph.writer import Writer
from ..reshapes import Step, keeps_order, layout_chain, step_of
from .hstu_mask import Axes, Rule, rule_of

_OTHER_MATMUL = "its matmuls are not by sequence and head"


class _Product(NamedTuple):
    scale: float
    # In no particular order.
    factors: list[Tensor]


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._write = graph, Writer(graph)
        self._rules: dict[tuple, Rule] = {}
        self._kept: dict[tuple, Tensor] = {}

    def fuse(self, unpad: Node, mixing: Node, side: int, gate: Node) -> None:
        """`mixing` multiplies the weights, its operand `side`, by the values."""
        editor, offsets, result = self._write.editor, unpad.inputs[1], unpad.outputs[0]
        weights, scores = mixing.inputs[side], gate.inputs[0]
        weight_axes, value_axes, result_axes = _mixing_axes(mixing, side)
        scale, factors = _product(weights, scores)
        # A Swish is the whole silu, and a Sigmoid must be multiplied by its own input.
        for part in (gate.outputs[0], *([scores] if gate.op == "Sigmoid" else [])):
            if sum(factor is part for factor in factors) != 1 or gate.attrs.get("alpha", 1) != 1:
                raise Declined("its weights are not the silu of its scores")
            factors = [factor for factor in factors if factor is not part]
        alpha, (first, *terms) = _product(scores)
        scoring = None if terms else producer(first, "MatMul", "Einsum")
        if scoring is None or first.shape != weights.shape:
            raise Declined("its scores are not a multiple of one matmul, as with a bias")
        operands = [*_score_operands(scoring, weight_axes), (mixing.inputs[1 - side], value_axes)]
        (q, size), (k, k_size), (v, v_size) = (self._jagged(*pair, offsets) for pair in operands)
        if not (size == k_size == v_size and q.shape[:2] == k.shape[:2] == v.shape[:2]):
            raise Declined("its queries, keys and values differ in their rows or heads")
        if result.shape[0] != v.shape[0] or not editor.can_compute(offsets.shape):
            raise Declined("its result cannot be shown to have as many rows as its queries")
        padded = [offsets.shape[0] - 1, size, *v.shape[1:]]
        present = [dim for dim, letter in zip(padded, "bihd", strict=True) if letter in result_axes]
        order = ["bihd".replace("h", "h" * ("h" in result_axes)).index(c) for c in result_axes]
        steps = [Step(mixing.outputs[0].shape, order), *map(step_of, layout_chain(unpad.inputs[0]))]
        if list(unpad.inputs[0].shape[:2]) != padded[:2] or not keeps_order(present, steps, editor):
            raise Declined("its result is not put back in the order of its queries")
        _require_kernel(alpha, q, k, v)
        key = offsets.name, size, weight_axes, *(mask.name for mask in factors)
        if key not in self._rules:
            self._rules[key] = rule_of(self._graph, factors, weight_axes, offsets, size)
        found = self._attend(alpha, scale, (q, k, v), offsets, size, self._rules[key])
        redirect(result, editor.reshape(found, result.shape))

    def _jagged(self, operand: Tensor, axes: Axes, offsets: Tensor) -> tuple[Tensor, int]:
        """The `[rows, heads, width]` of which the operand is a padded copy, and its length."""
        chain, editor = layout_chain(operand), self._write.editor
        pad = producer(chain[0].inputs[0] if chain else operand, "jagged_to_padded_dense")
        if pad is None:
            raise Declined("its queries, keys or values change after they are padded")
        values, divider, _, fill = named_arguments(pad).values()
        batch, size = pad.outputs[0].shape[:2]
        if divider is not offsets or fill != 0 or not isinstance(size, int):
            raise Declined("it does not pad with zeros to a constant length, by one set of offsets")
        order = [axes.index(letter) for letter in "bijhd" if letter in axes]
        shape = [operand.shape[axis] for axis in order]
        steps = [*map(step_of, chain), Step(shape, order)]
        fits = shape[:2] == [batch, size] and is_static(shape[2:])
        if not (fits and keeps_order(pad.outputs[0].shape, steps, editor)):
            raise Declined("its heads are not slices of its rows")
        return editor.reshape(values, [values.shape[0], *[1, *shape[2:]][-2:]]), size

    def _attend(
        self,
        alpha: float,
        scale: float,
        operands: Sequence[Tensor],
        offsets: Tensor,
        size: int,
        rule: Rule,
    ) -> Tensor:
        write, (q, k, v) = self._write, operands
        # Padding cuts a longer sequence: its later rows give zeros, and no row sees them.
        kept = self._first_rows(v, offsets, size)
        v = write("Mul", v, kept) if rule.contextual_seq_len else v
        found = write.plugin(
            HSTU_MHA.name,
            *(q, k, v, offsets, *self._targets(rule, offsets)),
            max_seq_len=size,
            alpha=alpha,
            max_attn_len=rule.max_attn_len,
            contextual_seq_len=rule.contextual_seq_len,
        )
        factor = 1 if math.isclose(scale * size, 1, rel_tol=2e-7) else scale * size
        return write("Mul", write.times(found, factor), kept)

    def _targets(self, rule: Rule, offsets: Tensor) -> list[Tensor]:
        """The mask takes any number of targets, but the op only as many as there are rows."""
        if rule.num_targets is None:
            return []
        write, key = self._write, (offsets.name, rule.num_targets.name, rule.contextual_seq_len)
        if key not in self._kept:
            cuts = ([1], [OPEN_END]), ([0], [-1])
            ends, starts = (write("Slice", offsets, *map(write.int64, cut)) for cut in cuts)
            lengths = write.cast(write("Sub", ends, starts), INT64)
            targets = write("Min", write.cast(rule.num_targets, INT64), lengths)
            # Fewer than none would show in a sequence that ends within its context.
            self._kept[key] = targets if rule.contextual_seq_len > 1 else write("Max", targets, 0)
        return [self._kept[key]]

    def _first_rows(self, like: Tensor, offsets: Tensor, size: int) -> Tensor:
        """`[rows, 1, 1]`: 1 in the first `size` rows of each sequence, and else 0."""
        write, editor, rows = self._write, self._write.editor, like.shape[0]
        if (key := (offsets.name, size, rows, like.dtype)) not in self._kept:
            shape: list[Dim] = [offsets.shape[0] - 1, size, 1]
            one = editor.constant(1, like.dtype)
            ones = editor.add("Expand", [one, editor.sizes(shape)], like.dtype, shape)
            total = write.size(rows) if editor.can_compute([rows]) else None
            total = total or write("Gather", write("Shape", like), write.int64(0))
            column = write.plugin("dense_to_jagged", ones, offsets, total)
            self._kept[key] = editor.reshape(column, [rows, 1, 1])
        return self._kept[key]


def fuse_hstu(graph: Graph) -> list[str]:
    """Returns notes for the report."""
    fuser, fused, reasons = _Fuser(graph), 0, Counter[str]()
    for node, _, _ in plugin_calls(graph):
        if node.op != "dense_to_jagged" or (found := _candidate(node.inputs[0])) is None:
            continue
        try:
            fuser.fuse(node, *found)
            fused += 1
        except Declined as reason:
            reasons[str(reason)] += 1
    tidy(graph)
    total = fused + reasons.total()
    notes = [f"HSTU attention: fused {fused} of {total}"] if total else []
    return notes + [f"HSTU attention: declined {n}, because {why}" for why, n in reasons.items()]


def _candidate(dense: Tensor) -> tuple[Node, int, Node] | None:
    """A matmul, the place of its operand that has a sigmoid for a factor, and that sigmoid."""
    chain = layout_chain(dense)
    mixing = producer(chain[0].inputs[0] if chain else dense, "MatMul", "Einsum")
    for side, operand in enumerate(mixing.inputs if mixing and len(mixing.inputs) == 2 else ()):
        for factor in _product(operand).factors:
            if mixing and (gate := producer(factor, "Sigmoid", "Swish")):
                return mixing, side, gate
    return None


def _product(tensor: Tensor, whole: Tensor | None = None) -> _Product:
    """The tensor as a number times other tensors. `whole` is not taken apart."""
    node = None if tensor is whole else producer(tensor, "Mul", "Div", "Cast", "Where")
    if (number := scalar_of(tensor)) is not None:
        return _Product(number, [])
    if node is None or not is_float(tensor.dtype):
        return _Product(1, [tensor])
    first, *rest = node.inputs
    if node.op == "Cast" and (is_float(first.dtype) or first.dtype == BOOL):
        return _product(first, whole)
    if node.op == "Div" and (divisor := scalar_of(rest[0])):
        scale, factors = _product(first, whole)
        return _Product(scale / divisor, factors)
    if node.op == "Where" and scalar_of(rest[0]) == 0 and (hidden := producer(first, "Not")):
        first, rest = hidden.inputs[0], rest[::-1]
    if node.op == "Mul" or (node.op == "Where" and scalar_of(rest[1]) == 0):
        one, other = _product(first, whole), _product(rest[0], whole)
        return _Product(one.scale * other.scale, one.factors + other.factors)
    return _Product(1, [tensor])


def _letters(matmul: Node) -> list[str]:
    """Those of both operands and of the result, as an Einsum has them."""
    ranks = {len(tensor.shape or ()) for tensor in (*matmul.inputs, *matmul.outputs)}
    if len(matmul.inputs) != 2 or ranks not in ({3}, {4}):
        raise Declined(_OTHER_MATMUL)
    rank = ranks.pop()
    equation = matmul.attrs.get("equation", "...XY,...YZ->...XZ").replace(" ", "")
    terms = equation.replace("...", "UV"[: rank - 2]).replace("->", ",").split(",")
    if len(terms) != 3 or any(not len(set(term)) == len(term) == rank for term in terms):
        raise Declined(_OTHER_MATMUL)
    return terms


def _mixing_axes(mixing: Node, side: int) -> tuple[Axes, Axes, Axes]:
    """Those of the weights, the values and the result. The letter d is a head's width."""
    *operands, result = _letters(mixing)
    weights, values = operands[side], operands[1 - side]
    shared = [c for c in weights if c in values and c in result]
    roles = dict(zip(shared, "bh", strict=False))
    roles |= {c: "i" if c in result else "j" for c in weights if c not in shared}
    roles |= {c: "d" for c in values if c not in weights}
    axes = ["".join(roles.get(c, "?") for c in term) for term in (weights, values, result)]
    if [set(term) - {"h"} for term in axes] != [set("bij"), set("bjd"), set("bid")]:
        raise Declined(_OTHER_MATMUL)
    return axes[0], axes[1], axes[2]


def _score_operands(scoring: Node, score_axes: Axes) -> list[tuple[Tensor, Axes]]:
    """The queries and the keys, each with its axes."""
    *operands, result = _letters(scoring)
    roles = dict(zip(result, score_axes, strict=True))
    axes = ["".join(roles.get(c, "d") for c in term) for term in operands]
    found = sorted(zip(scoring.inputs, axes, strict=True), key=lambda pair: "j" in pair[1])
    wanted = [sorted(score_axes.replace(letter, "d")) for letter in "ji"]
    summed = {c for term in operands for c in term if c not in result}
    if [sorted(term) for _, term in found] != wanted or len(summed) != 1:
        raise Declined(_OTHER_MATMUL)
    return found


def _require_kernel(alpha: float, *operands: Tensor) -> None:
    like = [
        torch.empty(1, *tensor.shape[1:], dtype=TORCH_FROM_NUMPY[tensor.dtype], device="meta")
        for tensor in operands
    ]
    offsets = torch.empty(2, dtype=torch.int64, device="meta")
    try:
        HSTU_MHA.check(*HSTU_MHA.with_defaults([1, alpha, *like, offsets]))
    except ValueError as error:
        raise Declined(f"for hstu_mha {error}") from None
