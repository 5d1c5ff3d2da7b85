"""Rewrites rotary positions, however they slice and join a head, as work on whole rows.

    x [tokens, heads, d] -> Slice, Neg, Mul, Concat, ... -> y
 -> y = x * own + Gather(x, partners) * other

A row kernel then does it in one pass, with any norm before it. All layers share the two tables.
The nodes are run on symbols, so that each value of the result is a known sum of values of x.
"""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....format.dims import is_static
from ....format.dtypes import FLOATS, FP32, INT64
from ....graph.edit import Editor, tidy
from ....graph.ir import Graph, Node, Tensor
from ....graph.walk import RESHAPES, axis_of, is_constant, present, scalar_of
from .nodes import substitute

_PARTS = ("Slice", "Split", "Reshape")
_WIDEST_HEAD = 512


class _Term(NamedTuple):
    """A column of x, times a number, and perhaps times a column of a table."""

    column: int
    factor: float = 1.0
    table: str | None = None
    table_column: int = 0


class _Sum(NamedTuple):
    terms: tuple[_Term, ...]


def replace_rotations(graph: Graph, host: Container[str]) -> None:
    editor, order = Editor(graph), {id(node): index for index, node in enumerate(graph.nodes)}
    tables: dict[tuple, Tensor] = {}
    done: set[str] = set()
    for x in [*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)]:
        if x.name in host or x.name in done or not _has_heads(x):
            continue
        symbols = _Symbols(x, graph.opset, order)
        for result, sums in reversed(symbols.found.values()):
            if list(result.shape) == list(x.shape) and (pairs := _own_and_other(sums)):
                substitute(graph, result, _rotated(editor, x, result, pairs, symbols, tables))
                done.update(symbols.found.keys())
                break
    tidy(graph)


def _has_heads(x: Tensor) -> bool:
    if len(x.shape or ()) < 3 or x.dtype not in FLOATS or not is_static(x.shape[-2:]):
        return False
    return x.shape[-1] <= _WIDEST_HEAD and any(node.op in _PARTS for node in x.outputs)


class _Symbols:
    """Each tensor that is linear in one head of x, with its values as sums."""

    def __init__(self, x: Tensor, opset: int, order: dict[int, int]) -> None:
        self._lead, self._opset = list(x.shape[:-1]), opset
        self.tables: dict[str, Tensor] = {}
        columns = _array([_Sum((_Term(column),)) for column in range(x.shape[-1])])
        self.found: dict[str, tuple[Tensor, np.ndarray]] = {x.name: (x, columns)}
        waiting = {order[id(node)]: node for node in x.outputs if id(node) in order}
        while waiting:
            node = waiting.pop(min(waiting))
            if node.domain or not all(map(self._keeps_heads, node.outputs)):
                continue
            for tensor, sums in zip(node.outputs, self._evaluate(node), strict=False):
                self.found[tensor.name] = (tensor, sums.reshape(tensor.shape[len(self._lead) :]))
                waiting |= {order[id(n)]: n for n in tensor.outputs if id(n) in order}

    def _keeps_heads(self, tensor: Tensor) -> bool:
        shape, rank = list(tensor.shape or ()), len(self._lead)
        within = len(shape) > rank and is_static(shape[rank:])
        return within and shape[:rank] == self._lead and tensor.dtype in FLOATS

    def _evaluate(self, node: Node) -> Sequence[np.ndarray]:
        """Empty if the node is not linear, or reads anything else."""
        known = [self.found[t.name][1] if t.name in self.found else None for t in node.inputs]
        given = [sums for sums in known if sums is not None]
        if node.op == "Mul" and len(given) == 1:
            return self._scaled(given[0], node.inputs[known[0] is not None], node.outputs[0])
        if node.op in ("Add", "Sub"):
            if len(given) < 2 or given[0].shape != given[1].shape:
                return []
            second = given[1] if node.op == "Add" else _times(given[1], -1)
            return [
                _array(
                    [
                        _Sum(a.terms + b.terms)
                        for a, b in zip(given[0].flat, second.flat, strict=True)
                    ]
                )
            ]
        if node.op == "Concat":
            axis = axis_of(node, self._opset) - len(self._lead)
            return [np.concatenate(given, axis)] if len(given) == len(known) and axis >= 0 else []
        if known[0] is None:
            return []
        if node.op in (*RESHAPES, "Cast", "Neg"):
            return [_times(known[0], -1) if node.op == "Neg" else known[0]]
        return self._parts(node, known[0])

    def _parts(self, node: Node, sums: np.ndarray) -> Sequence[np.ndarray]:
        rest, lead = present(node.inputs[1:]), len(self._lead)
        if node.op not in ("Gather", "Slice", "Split") or not all(map(is_constant, rest)):
            return []
        if node.op == "Slice":
            if not present(node.inputs[3:4]):
                return []
            starts, ends, axes, *steps = (tensor.values.tolist() for tensor in rest)
            axis, step = axes[0] % (lead + sums.ndim) - lead, steps[0][0] if steps else 1
            if len(axes) > 1 or axis < 0 or step < 0:
                return []
            return [sums[(slice(None),) * axis + (slice(starts[0], ends[0], step),)]]
        if (axis := axis_of(node, self._opset) - lead) < 0:
            return []
        if node.op == "Gather":
            picked = rest[0].values.reshape(-1)
            fits = ((-sums.shape[axis] <= picked) & (picked < sums.shape[axis])).all()
            return [sums.take(picked, axis)] if fits else []
        edges = np.cumsum([tensor.shape[lead + axis] for tensor in node.outputs])
        return np.split(sums, edges[:-1], axis)

    def _scaled(self, sums: np.ndarray, by: Tensor, result: Tensor) -> Sequence[np.ndarray]:
        if list(result.shape[len(self._lead) :]) != list(sums.shape):
            return []
        if (number := scalar_of(by)) is not None:
            return [_times(sums, number)]
        is_table = list(by.shape or ()) == [*self._lead[:-1], 1, sums.size] and sums.ndim == 1
        if not is_table or is_constant(by) or any(t.table for s in sums for t in s.terms):
            return []
        self.tables[by.name] = by
        scaled = (
            _Sum(tuple(t._replace(table=by.name, table_column=column) for t in each.terms))
            for column, each in enumerate(sums)
        )
        return [_array(list(scaled))]


def _array(sums: Sequence[_Sum]) -> np.ndarray:
    return np.fromiter(sums, object, len(sums))


def _times(sums: np.ndarray, number: float) -> np.ndarray:
    scaled = [_Sum(tuple(t._replace(factor=t.factor * number) for t in s.terms)) for s in sums.flat]
    return _array(scaled).reshape(sums.shape)


def _own_and_other(sums: np.ndarray) -> tuple[list[_Term], list[_Term]] | None:
    """Each column's term in itself and in one other column. None if it has any more."""
    own, other = [], []
    for column, each in enumerate(sums):
        same = [term for term in each.terms if term.column == column]
        rest = [term for term in each.terms if term.column != column]
        if len(same) != 1 or len(rest) > 1:
            return None
        own += same
        other += rest or [_Term(column, 0.0)]
    return (own, other) if all(any(t.table for t in side) for side in (own, other)) else None


def _rotated(
    editor: Editor,
    x: Tensor,
    result: Tensor,
    pairs: tuple[list[_Term], list[_Term]],
    symbols: _Symbols,
    made: dict[tuple, Tensor],
) -> Tensor:
    def add(op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        return editor.add(op, inputs, FP32, x.shape, **attributes)

    for side in map(tuple, pairs):
        if side not in made:
            made[side] = _table(editor, side, symbols.tables)
    own, other = (made[tuple(side)] for side in pairs)
    wide = editor.cast(x, FP32)
    turned = add("Gather", wide, editor.constant(_partners(pairs[1]), INT64), axis=-1)
    return editor.cast(add("Add", add("Mul", wide, own), add("Mul", turned, other)), result.dtype)


def _partners(terms: Sequence[_Term]) -> np.ndarray:
    """A column that is not turned may have any partner, so it follows the pattern of the rest."""
    columns, partners = np.arange(len(terms)), np.array([term.column for term in terms])
    regular = columns ^ (partners ^ columns).max()
    fits = ((regular == partners) | (partners == columns)).all() and regular.max() < len(terms)
    return regular if fits else partners


def _table(editor: Editor, terms: Sequence[_Term], tables: dict[str, Tensor]) -> Tensor:
    """What each column's term is multiplied by, as `[tokens, 1, d]`."""
    used = {term.table: tables[term.table] for term in terms if term.table}
    parts = [editor.cast(tensor, FP32) for tensor in used.values()]
    *starts, width = np.cumsum([0, *(part.shape[-1] for part in parts)]).tolist()
    first, lead, table = dict(zip(used, starts, strict=True)), parts[0].shape[:-1], parts[0]
    if len(parts) > 1:
        table = editor.add("Concat", parts, FP32, [*lead, width], axis=-1)
    columns = [first[term.table] + term.table_column if term.table else 0 for term in terms]
    factors = [term.factor if term.table else 0 for term in terms]
    constants = [0 if term.table else term.factor for term in terms]
    shape = [*lead, len(terms)]
    if columns != list(range(width)):
        table = editor.add("Gather", [table, editor.constant(columns, INT64)], FP32, shape, axis=-1)
    if set(factors) != {1}:
        table = editor.add("Mul", [table, editor.constant(factors, FP32)], FP32, shape)
    if any(constants):
        table = editor.add("Add", [table, editor.constant(constants, FP32)], FP32, shape)
    return table
