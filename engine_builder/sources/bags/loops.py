"""Recognises the loops that PyTorch's exporters write for an embedding bag.

Each form is the whole formula of one bag, so a loop that differs in any operand is declined.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ...format.dims import Dim
from ...format.dtypes import FP32
from ...graph.conversions import onnx_from_numpy
from ...graph.ir import Node, Tensor
from ...graph.terms import Hole, Leaf, Term, Terms, loop_input
from ...graph.walk import OPEN_END, Declined, is_constant, only_reader, origin, producer

REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax"}
_OTHER_BAGS = "its bags are not those between each offset and the next"
_TO_FLOAT = ("to", onnx_from_numpy(FP32))
TABLE, IDS, WEIGHTS, OFFSETS, ENDS, ROWS, ZEROS = (Hole() for _ in range(7))
COUNT, TOTAL, ENTRIES, PADDING, ROW, REST = (Hole() for _ in range(6))


@dataclass
class Bag:
    result: Tensor
    table: Tensor
    ids: Tensor
    # One more than there are bags.
    offsets: Tensor
    mode: str
    weights: Tensor | None = None
    padding: int | None = None
    # Whether the last bag takes the ids to their end, whatever the last offset is.
    runs_to_end: bool = False
    # Whether an empty bag is a reduction of nothing, where PyTorch gives zeros.
    reduces_nothing: bool = False


def bag_from_loop(loop: Node, terms: Terms) -> Bag:
    """Raises `Declined` unless the loop computes an embedding bag and nothing else."""
    if bag := _stacked(loop, terms) or _appended(loop, terms, 1) or _appended(loop, terms, 0):
        return bag
    raise Declined("it is not a lookup that is summed, averaged or maximised between offsets")


def _stacked(loop: Node, terms: Terms) -> Bag | None:
    """The older exporter: a counted loop, whose rows are stacked."""
    form = ("Loop", 0, (COUNT, 1), (1, ROW))
    header = terms.match(form, terms.made_by(loop)) if len(loop.outputs) == 1 else None
    if header is None:
        return None
    start, end = (("Unsqueeze", ("Gather", x, loop_input(0, 0)), [0]) for x in (OFFSETS, ENDS))
    rows = ("Gather", TABLE, ("Slice", IDS, start, end))
    weighted = ("Mul", rows, ("Unsqueeze", ("Slice", WEIGHTS, start, end), [1]))
    for mode, reduce in REDUCTIONS.items():
        for pooled in (rows, weighted):
            if found := terms.match((reduce, pooled, [0], ("keepdims", 0)), header[ROW]):
                bag = _bag(loop.outputs[0], mode, found)
                if _tail_length(found[ENDS], bag.offsets, terms) != header[COUNT]:
                    raise Declined(_OTHER_BAGS)
                bag.reduces_nothing = mode != "sum"
                return bag
    return None


def _tail_length(ends: Term, offsets: Tensor, terms: Terms) -> Dim | None:
    """How many ends there are, if they are all the offsets but the first."""
    if isinstance(ends, Leaf) and is_constant(ends.tensor):
        ends = ends.tensor.values.tolist()
    if is_constant(offsets) and ends == offsets.values[1:].tolist():
        return offsets.values.size - 1
    found = terms.match(("Slice", Leaf(offsets), [1], [REST]), ends)
    is_tail = found is not None and isinstance(found[REST], int) and found[REST] >= OPEN_END
    return ends.tensor.shape[0] if is_tail and isinstance(ends, Leaf) else None


def _appended(loop: Node, terms: Terms, place: int) -> Bag | None:
    """The default exporter: a while loop, which appends each row to a list that is then joined."""
    if len(loop.outputs) != 2 or loop.outputs[1 - place].outputs:
        return None
    bag, rows = _carried(0, place)
    form = _while(place, REST, (0, ROWS), (bag + 1, ("SequenceInsert", rows, ROW)), COUNT)
    header = terms.match(form, terms.made_by(loop, place))
    joined = only_reader(loop.outputs[place], "ConcatFromSequence")
    if header is None or joined is None or joined.attrs["axis"] or joined.attrs.get("new_axis"):
        return None
    begins = header[REST] == 1 or terms.match(("Less", 0, header[COUNT]), header[REST]) is not None
    if not begins or producer(loop.inputs[2 + place], "SequenceEmpty") is None:
        return None
    forms = [*_sliced_forms(bag, header[COUNT]), *_filtered_forms(bag, 0), *_filtered_forms(bag, 1)]
    for mode, form in forms:
        if found := terms.match(form, header[ROW]):
            return _with_lookup(joined.outputs[0], mode, found, header[COUNT], terms)
    return None


def _carried(depth: int, place: int) -> tuple[Term, Term]:
    """A while loop's counter, and what it collects. Either comes first, by Python's hash seed."""
    return loop_input(depth, 3 - place), loop_input(depth, 2 + place)


def _while(place: int, begins: Term, first: tuple, following: tuple, stop: Term) -> Term:
    """What the loop collects. `first` and `following` are pairs as `_carried` gives them."""
    order = slice(None, None, 1 if place else -1)
    return (
        "Loop",
        place,
        (None, begins, *first[order]),
        (("Less", following[0], stop), *following[order]),
    )


def _sliced_forms(bag: Term, count: Term) -> Iterator[tuple[str, Term]]:
    start, end = (("Slice", OFFSETS, [bag + n], [bag + n + 1]) for n in (0, 1))
    rows, is_last = ("Slice", ROWS, start, end), ("Equal", bag, count - 1)
    total, left = ("ReduceSum", rows, [0]), ("Sub", [TOTAL], start)
    last_mean = ("If", ("Greater", left, 0), ("Div", total, ("Cast", left, _TO_FLOAT)), total)
    for mode, pooled in (
        ("sum", total),
        ("mean", ("If", is_last, last_mean, ("ReduceMean", rows, [0]))),
        ("max", ("ReduceMax", ("If", is_last, ("Slice", ROWS, start, [TOTAL]), rows), [0])),
    ):
        yield mode, ("If", ("Equal", start, end), ZEROS, pooled)


def _filtered_forms(bag: Term, place: int) -> Iterator[tuple[str, Term]]:
    """With `padding_idx`, an inner loop lists the rows of the bag that have another id."""
    start, end = (("Gather", OFFSETS, bag + n) for n in (0, 1))
    row, listed = _carried(1, place)
    given = ("Gather", IDS, row)
    index = ("If", ("Less", given, 0), ("Add", given, ENTRIES), given)
    longer = ("If", ("Not", ("Equal", index, PADDING)), ("Concat", listed, [row]), listed)
    kept = _while(place, ("Less", start, end), (start, []), (row + 1, longer), end)
    for mode, reduce in REDUCTIONS.items():
        pooled = (reduce, ("Gather", ROWS, kept), [0])
        yield mode, ("If", ("Equal", ("Size", kept), 0), ZEROS, pooled)


def _with_lookup(
    result: Tensor, mode: str, found: dict[Hole, Term], count: Dim, terms: Terms
) -> Bag:
    """Here the rows are looked up before the loop, times weights that may all be 1."""
    widened = terms.match(("Cast", ROWS, _TO_FLOAT), found[ROWS]) or found
    rows = ("Gather", TABLE, IDS)
    forms = (rows, ("Mul", rows, ("Unsqueeze", WEIGHTS, [1])), ("Mul", rows, REST))
    lookup = next(filter(None, (terms.match(form, widened[ROWS]) for form in forms)), None)
    if lookup is None or not (REST not in lookup or _all_equal(lookup[REST], 1)):
        raise Declined("what it pools is not a lookup in a table")
    if _all_equal(lookup.get(WEIGHTS), 1):
        del lookup[WEIGHTS]
    bag = _bag(result, mode, found | lookup)
    if bag.offsets.shape[0] - 1 != count:
        raise Declined(_OTHER_BAGS)
    (entries, width), (total,) = bag.table.shape, bag.ids.shape
    if not _all_equal(found[ZEROS], 0) or _shape(found[ZEROS]) != [1, width]:
        raise Declined("an empty bag does not give a row of zeros")
    wanted = {TOTAL: total, ENTRIES: entries, IDS: lookup[IDS]}
    if _shape(found[ROWS]) != [total, width] or any(
        found.get(hole, term) != term for hole, term in wanted.items()
    ):
        raise Declined("it counts other rows than those that it looks up")
    bag.padding, bag.runs_to_end = found.get(PADDING), TOTAL in found
    if not isinstance(bag.padding, int | None):
        raise Declined("its padding id is not a constant")
    return bag


def _all_equal(term: Term, value: float) -> bool:
    if not isinstance(term, Leaf):
        return False
    source = origin(term.tensor, ("Cast", "CastLike", "Expand", "Identity", "Unsqueeze"))
    return is_constant(source) and bool((source.values == value).all())


def _bag(result: Tensor, mode: str, found: dict[Hole, Term]) -> Bag:
    ranks = {"table": (TABLE, 2), "ids": (IDS, 1), "offsets": (OFFSETS, 1), "weights": (WEIGHTS, 1)}
    for name, (hole, rank) in ranks.items():
        if hole in found and len(_shape(found[hole])) != rank:
            raise Declined(f"its {name} cannot be shown to have {rank} axes")
    if WEIGHTS in found and mode != "sum":
        raise Declined(f"it takes the {mode} of weighted rows")
    table, ids, offsets, *weights = (found[h].tensor for h, _ in ranks.values() if h in found)
    return Bag(result, table, ids, offsets, mode, *weights)


def _shape(term: Term) -> list[Dim]:
    return list(term.tensor.shape or ()) if isinstance(term, Leaf) else []
