"""Rewrites a bag's offsets in the form that shows the analyses which input divides its ids."""

import math

from ...analysis.jagged import divider_rule
from ...format.dims import Dim
from ...format.dtypes import INT64
from ...graph.ir import Tensor
from ...graph.terms import Hole, Leaf, Term, Terms
from ...graph.walk import Declined, is_constant, origin, producer
from ...graph.writer import Writer
from .loops import Bag

GIVEN, LENGTHS, LIMIT, STEP = (Hole() for _ in range(4))
_ENDS = ("CumSum", LENGTHS, 0)
_OFFSETS = ("Concat", [0], _ENDS)
# How people write the start of each bag.
_STARTS = (
    ("Sub", _ENDS, LENGTHS),
    ("Slice", _OFFSETS, [0], [-1]),
    ("Concat", [0], ("Slice", _ENDS, [0], [-1])),
    ("Concat", [0], ("CumSum", ("Slice", LENGTHS, [0], [-1]), 0)),
)


def offsets_of(bag: Bag, write: Writer, terms: Terms, has_samples: bool) -> Tensor:
    """Raises `Declined` for offsets that the op might read otherwise than the bag does."""
    (rows,), graph, offsets = bag.ids.shape, write.editor.graph, bag.offsets
    if (even := _of_a_matrix(bag, write, terms)) is not None:
        return even
    # With a padding id, the default exporter writes the number of ids over the last offset.
    written_over = terms.match(("ScatterElements", GIVEN, [-1], [rows]), Leaf(offsets))
    plain = written_over[GIVEN].tensor if written_over else offsets
    forms = (form(plain, rows, write, terms) for form in (_of_lengths, _of_starts))
    for candidate in (*forms, plain):
        if candidate is not None and divider_rule(graph, candidate, rows):
            return candidate
    if is_constant(offsets) and offsets.values[-1] == rows:
        return offsets
    is_closed = written_over or terms.match(("Concat", GIVEN, [rows]), Leaf(offsets))
    if bag.runs_to_end and not is_closed:
        raise Declined("its last offset cannot be shown to be the number of ids")
    if not has_samples:
        raise Declined("the check cannot draw inputs that make its offsets valid; give --samples")
    return offsets


def _of_a_matrix(bag: Bag, write: Writer, terms: Terms) -> Tensor | None:
    """Each row of a matrix of ids is a bag."""
    (rows,), shape = bag.ids.shape, origin(bag.ids).shape
    found = terms.match(("Concat", ("Range", 0, LIMIT, STEP), [rows]), Leaf(bag.offsets))
    if found is None or len(shape or ()) != 2 or not write.editor.can_compute(shape):
        return None
    if found[STEP] != shape[1] or _size(found[LIMIT]) != rows:
        return None
    return write("Mul", write("Range", 0, write.size(shape[0] + 1), 1), write.size(shape[1]))


def _size(term: Term) -> Dim | None:
    """Shape inference does not follow the older exporter's `numel`."""
    if not isinstance(term, Leaf):
        return term
    product = producer(origin(term.tensor), "ReduceProd")
    whole = product and producer(product.inputs[0], "Shape")
    return math.prod(whole.inputs[0].shape) if whole and not whole.attrs else None


def _of_starts(offsets: Tensor, rows: Dim, write: Writer, terms: Terms) -> Tensor | None:
    """The same offsets, with the last one read from an input's shape."""
    found = terms.match(("Concat", GIVEN, [rows]), Leaf(offsets))
    if found is None or not isinstance(found[GIVEN], Leaf) or not write.editor.can_compute([rows]):
        return None
    return write(
        "Concat", write.cast(found[GIVEN].tensor, INT64), write.editor.sizes([rows]), axis=0
    )


def _of_lengths(offsets: Tensor, rows: Dim, write: Writer, terms: Terms) -> Tensor | None:
    """The same offsets, provided that the lengths add up to `rows`."""
    forms = (_OFFSETS, *(("Concat", starts, [rows]) for starts in _STARTS))
    found = next(filter(None, (terms.match(form, Leaf(offsets)) for form in forms)), None)
    if found is None or not isinstance(found[LENGTHS], Leaf):
        return None
    return write.plugin("lengths_to_offsets", write.cast(found[LENGTHS].tensor, INT64))
