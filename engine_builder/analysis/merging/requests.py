"""Shows that no request's values or sizes reach another's answer.

It holds of every tensor with an axis of requests that, in a merged run, it is what each request
gives alone, joined along that axis.
"""

import sympy

from ...format.config import ValueRule
from ...format.dims import Dim, adds_up, from_values, plain, symbol
from ...format.layout import BatchLayout
from ...format.markers import RUNTIME_DOMAIN, TOKENS
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import divided_by_offsets, named_arguments, op_of
from ...graph.walk import COMPARISONS, origin, present, producer
from ..jagged import closed_starts, divider_behind, features_of, summed_lengths
from .bounds import Bounds
from .follow import Column, Follower, Stop, counts_from_zero, is_reshape
from .operators import BROADCASTING, MOVES, works_along

# Comparing a row's number with an offset of another request gives this: where the row's request is
# the earlier one, and where it is the later.
_ACROSS = {"GreaterOrEqual": (False, True), "Less": (True, False)}
_MIRRORED = {"LessOrEqual": "GreaterOrEqual", "Greater": "Less"}


class Requests(Follower):
    what = "the batch's size"

    def __init__(self, graph: Graph, layout: BatchLayout, bounds: Bounds, count: str) -> None:
        """In the graph's shapes, `count` alone is the number of sequences."""
        super().__init__(graph, {count, *layout.rows, TOKENS.name}, bounds)
        self._count = symbol(count)
        ends = {rule.tensor: symbol(str(rule.sizes[0])) for rule in layout.dividers}
        # For offsets, where they end. For a vector of lengths, what they add up to.
        whole = [rule for rule in layout.dividers if rule.features == 1]
        self._offsets = {r.tensor: ends[r.tensor] for r in whole if r.kind == "offsets"}
        self._totals = {r.tensor: ends[r.tensor] for r in whole if r.kind == "lengths"}
        self._keyed = {rule.tensor: rule for rule in layout.keyed.values()}
        for name, dim in layout.first_axes.items():
            if (rule := layout.keyed.get(str(dim))) is not None:
                # The features lie before the requests, as if a reshape had folded them in.
                self.outer[name] = _by_feature(rule) if dim in layout.rows else rule.features
        self._starts = {name: ends[name] for name in layout.starts}
        # An index that is higher in a merged run, by this size summed over the earlier requests.
        self._shifts: dict[str, Dim] = dict(self._starts)
        # Those of them that are a sequence's start or end.
        self._ends: set[str] = set()
        # A [sequences, rows] tensor, with its truth where the two are of different requests.
        self._across: dict[str, tuple[bool, bool]] = {}
        # What holds a value for each pair of requests, and was made with no regard to their places.
        self._pairs: set[str] = set()

    def check_output(self, tensor: Tensor) -> None:
        super().check_output(tensor)
        if tensor.name in (*self._shifts, *self._offsets, *self._across):
            raise Stop("counts from the start of the batch", mixes=tensor.name not in self.stops)

    def inputs(self, node: Node) -> list[tuple[int, Tensor]]:
        if self._keyed_rule(node) is not None:
            offsets = named_arguments(node)["offsets"]
            return [pair for pair in super().inputs(node) if pair[1] is not offsets]
        # The steps from lengths to offsets count as one.
        lengths = summed_lengths(node.outputs[0])
        if self._closes_starts(node) is not None:
            return [(0, node.inputs[0])]
        return super().inputs(node) if lengths is None else [(0, lengths)]

    def size_inputs(self, node: Node) -> set[int]:
        if node.op in ("Slice", "Split") and self.axes(data := node.inputs[0])[:1] == [0]:
            # Parting what was joined along the batch, as two towers are, need mix nothing.
            shape = node.outputs[0].shape
            if shape and shape[1:] == data.shape[1:]:
                return {1, 2}
        return super().size_inputs(node)

    def apply(self, node: Node, operands: list[tuple[int, Tensor]]) -> None:
        result, tensors = node.outputs[0], [tensor for _, tensor in operands]
        if (node.domain, node.op) == (RUNTIME_DOMAIN, "Spans"):
            self._offsets[result.name] = TOKENS
        elif features_of(node) > 1:
            self._by_features(node)
        elif (op := op_of(node)) and (op.offsets or op.output_offsets):
            self._jagged(node)
        elif not any(map(self.axes, present(node.outputs))):
            if all(not from_values(*tensor.shape) for tensor in present(node.outputs)):
                raise Stop("makes one value from all the requests", mixes=True)
            raise Stop("has a size that depends on values")
        elif not (self._makes_offsets(node) or self._compares_rows(node, tensors)):
            self._follow(node, operands)
            self._add_up(node)

    def _follow(self, node: Node, operands: list[tuple[int, Tensor]]) -> None:
        result = present(node.outputs)[0]
        split = [(index, tensor) for index, tensor in operands if self.axes(tensor)]
        if any(len(self.axes(tensor)) > 1 for tensor in present(node.outputs)):
            placed = {*self.stops, *self._shifts, *self._offsets, *self._across} - self._pairs
            if split and placed.isdisjoint(tensor.name for _, tensor in split):
                self._pairs.add(result.name)
            raise Stop("pairs each request with every other")
        if any(tensor.name in (*self._offsets, *self._across) for _, tensor in split):
            raise Stop("reads offsets, or what was made of them, in a way that has no rule")
        size = result.shape[self.axes(result)[0]] if self.axes(result) else None
        if size is None or not adds_up(size, frozenset(self.dims)):
            raise Stop(f"has a size, {size}, that is not the sum of those of the requests")
        if (columns := self.columns(node)) and self.axes(node.inputs[0]) == [0]:
            self._look_up(node, columns)
            return
        if not split:
            self._create(node, size)
            return
        if is_reshape(node):
            self.reshape(node)
        else:
            self._carry(node, split, size)
        self._shift(node, [tensor for _, tensor in split])

    def _create(self, node: Node, size: Dim) -> None:
        """A node that makes an axis of requests from sizes alone."""
        if node.op == "Range" and (step := self.bounds.value(node.inputs[2])) is not None:
            self._shifts[node.outputs[0].name] = size * step
            return
        if node.domain or node.op not in ("ConstantOfShape", "Expand", "Tile"):
            raise Stop("gives each place in the batch a value of its own", mixes=True)

    def _carry(self, node: Node, split: list[tuple[int, Tensor]], size: Dim) -> None:
        outers = {self.outer.get(tensor.name, 1) for _, tensor in split}
        for index, tensor in split:
            if (along := works_along(node, index, self.graph.opset)) is None:
                raise Stop("is an operator with no rule for merging")
            axis, *others = self.axes(tensor)
            if axis in along or (tensor.name in self._pairs and others[0] in along):
                raise Stop("works along the axis of the requests", mixes=node.op not in MOVES)
            if tensor.shape[axis] != size or len(outers) > 1:
                raise Stop("does not line its operands up request by request")
        if node.op.endswith("Elements"):
            # Their operands do not broadcast: each is read at the others' place in the batch.
            axis = node.attrs.get("axis", 0) % len(node.inputs[0].shape)
            places = [self.axes(tensor) for tensor in node.inputs]
            if places not in ([[], [axis]], places[:1] * len(places)):
                raise Stop("picks by the place in the batch", mixes=True)
        if (outer := outers.pop()) != 1:
            self.outer.update((tensor.name, outer) for tensor in present(node.outputs))

    def _shift(self, node: Node, split: list[Tensor]) -> None:
        if not any(tensor.name in self._shifts for tensor in split):
            return
        shifts, result = [self._shifts.get(t.name, 0) for t in node.inputs], node.outputs[0]
        whole, values = result.dtype.itemsize >= 4, [*map(self.bounds.value, node.inputs)]
        if node.op in COMPARISONS and shifts[0] == shifts[1]:
            return
        scales = node.op == "Mul" and result.dtype.kind == "i" and values != [None, None]
        if whole and (scales or node.op in ("Add", "Sub")):
            shift = _combined(node.op, shifts, values)
        elif whole and (is_reshape(node) or node.op in ("Cast", "Expand", "Tile", "Transpose")):
            shift = shifts[0]
            self._ends.update([result.name] if split[0].name in self._ends else ())
        else:
            # Past a node with no rule, the place may already have been made the request's own.
            in_table = node.op.startswith("Gather") and not self.axes(node.inputs[0])
            sure = node.op in BROADCASTING or in_table
            sure = sure and not any(tensor.name in self.stops for tensor in split)
            raise Stop("computes with a place in the batch", mixes=sure)
        if (shift := plain(sympy.expand(shift))) != 0:
            self._shifts[result.name] = shift

    def _look_up(self, node: Node, columns: list[Column]) -> None:
        """Each request must read, or write, only its own rows."""
        (row, rows), *rest = columns
        values = [node.inputs[0], *node.inputs[2:]]
        used = [*values, *(column.indices for column in columns)]
        own = self._shifts.get(row.name) == rows and self.bounds.index_within(row, rows)
        if node.op == "Gather" and rest:
            # In flat data, a place past a row's end is in the next row.
            own = own and self.bounds.index_within(*rest[0])
        if not own or any(tensor.name in self.outer for tensor in used):
            raise Stop("may pick a row of another request")
        if any(tensor.name in self._shifts for tensor in (*values, *(c.indices for c in rest))):
            raise Stop("computes with a place in the batch")

    def _jagged(self, node: Node) -> None:
        """These ops keep sequences apart, if each request's offsets end where its rows do."""
        op, arguments = op_of(node), named_arguments(node)
        assert op is not None
        divided = divided_by_offsets(node)
        for name, values in divided.items():
            end = arguments[name] and self._offsets.get(arguments[name].name)
            if arguments[name] and (end is None or sympy.expand(end - values.shape[0]) != 0):
                raise Stop(f"has {name} that are not known to end at its last row")
        if any(map(self.axes, arguments.get("tables", ()))):
            raise Stop("has a table that depends on the requests")
        for parameter in op.parameters:
            tensor = arguments[parameter.name]
            if parameter.kind != "tensor" or tensor is None or parameter.name in divided:
                continue
            plain_rows = tensor.name not in (*self.outer, *self._shifts, *self._offsets)
            is_shared = "table" in parameter.name or parameter.name == "alibi_slopes"
            is_shared = is_shared or (parameter.name == "attn_scale" and not self.axes(tensor))
            if parameter.name == "delta_q" and self.counts(tensor.shape[0] / self._count):
                raise Stop("has a delta_q whose rows for each sequence may differ between requests")
            if self.axes(tensor) != ([] if is_shared else [0]) or not plain_rows:
                raise Stop(f"has a {parameter.name} that does not go request by request")
        if any(self.axes(tensor) != [0] for tensor in node.outputs):
            raise Stop("has a size that depends on the whole batch", mixes=True)

    def _keyed_rule(self, node: Node) -> ValueRule | None:
        """That of the keyed input which gives the node's offsets, with as many features."""
        if (features := features_of(node)) == 1:
            return None
        if (divider := divider_behind(named_arguments(node)["offsets"])) is None:
            return None
        rule = self._keyed.get(divider[0].name)
        return rule if rule and (rule.kind, rule.features) == (divider[1], features) else None

    def _by_features(self, node: Node) -> None:
        """Requests that are joined within each feature get their own rows of the result."""
        if (rule := self._keyed_rule(node)) is None:
            raise Stop("has offsets that are not those of an input that goes feature by feature")
        arguments = named_arguments(node)
        for name in ("indices", "per_sample_weights"):
            if (rows := arguments[name]) and self.outer.get(rows.name) != _by_feature(rule):
                raise Stop(f"has {name} that do not go feature by feature")
        if any(map(self.axes, arguments["tables"])):
            raise Stop("has a table that depends on the requests")

    def _makes_offsets(self, node: Node) -> bool:
        """Whether the node gives offsets, or the starts or ends of sequences."""
        result, ends = node.outputs[0], [self._offsets.get(t.name) for t in node.inputs]
        if result.dtype is None or result.dtype.kind != "i" or len(result.shape) > 2:
            return False
        total = self._totals.get(node.inputs[0].name) if node.op == "CumSum" else None
        if total is not None and not node.attrs.get("reverse"):
            self._shifts[result.name] = total
            self._ends.add(result.name)
            return True
        if node.op == "Slice" and ends[0] is not None and result.shape[0] == self._count:
            start, *_, step = (self.bounds.value(t) for t in node.inputs[1:])
            if len(node.inputs) == 5 and step != 1 and len(result.shape) == 1:
                return False
            self._shifts[result.name] = ends[0]
            self._ends.add(result.name)
            return start in (0, 1)
        if result.shape[0] != self._count + 1 or list(result.shape[1:]) not in ([], [1]):
            return False
        if (end := self._end_of(node, ends)) is not None:
            self._offsets[result.name] = plain(sympy.expand(end))
        return end is not None

    def _end_of(self, node: Node, ends: list[Dim | None]) -> Dim | None:
        values = [self.bounds.value(tensor) for tensor in node.inputs]
        if (lengths := summed_lengths(node.outputs[0])) is not None:
            return self._totals.get(lengths.name)
        if (end := self._closes_starts(node)) is not None:
            return end
        if node.op == "Range" and values[0] == 0 and values[2] is not None:
            return self._count * values[2]
        if is_reshape(node) or node.op == "Cast":
            return ends[0]
        return _combined(node.op, ends, values)

    def _closes_starts(self, node: Node) -> Dim | None:
        """The number of rows, if the node puts that after an input of starts."""
        starts, end = closed_starts(node.outputs[0]) or (None, None)
        is_input = starts is not None and self._starts.get(origin(starts, ["Cast"]).name) == end
        return end if is_input else None

    def _add_up(self, node: Node) -> None:
        """Records what a vector of lengths adds up to, where that follows from its inputs."""
        result = node.outputs[0]
        if list(result.shape or ()) != [self._count] or result.dtype.kind != "i":
            return
        totals = [self._totals.get(tensor.name) for tensor in node.inputs]
        values = [self.bounds.value(tensor) for tensor in node.inputs]
        cuts = [producer(tensor, "Slice") for tensor in node.inputs]
        fill = node.attrs.get("value") if node.op == "ConstantOfShape" else None
        if isinstance(each := self.bounds.value(fill or result), int):
            total = each * self._count
        elif is_reshape(node) or node.op == "Cast":
            total = totals[0]
        elif node.op == "Sub" and self._ends.issuperset(t.name for t in node.inputs):
            starts = [cut and self.bounds.value(cut.inputs[1]) for cut in cuts]
            same = cuts[0] and cuts[1] and cuts[0].inputs[0] is cuts[1].inputs[0]
            total = self._shifts[node.inputs[0].name] if same and starts == [1, 0] else None
        else:
            if node.op != "Mul":
                pairs = zip(totals, values, strict=True)
                totals = [t if v is None else v * self._count for t, v in pairs]
            total = _combined(node.op, totals, values)
        if total is not None:
            self._totals[result.name] = total

    def _compares_rows(self, node: Node, tensors: list[Tensor]) -> bool:
        """Whether the node is part of `(rows >= starts) & (rows < ends)`, or multiplies by that."""
        result, known = node.outputs[0], [self._across.get(tensor.name) for tensor in tensors]
        op, tensors = (
            (_MIRRORED[node.op], tensors[::-1]) if node.op in _MIRRORED else (node.op, tensors)
        )
        if op in _ACROSS and len(self.axes(result)) == 2:
            rows, ends = tensors
            size = counts_from_zero(rows, self.bounds)
            if size is None or ends.name not in self._ends or self._shifts[ends.name] != size:
                return False
            self._across[result.name] = _ACROSS[op]
        elif op in ("And", "Mul") and known[0] and known[1]:
            self._across[result.name] = (known[0][0] and known[1][0], known[0][1] and known[1][1])
        elif op == "Cast" and known[0]:
            self._across[result.name] = known[0]
        elif op == "MatMul" and known[0] == (False, False):
            values = tensors[1]
            special = (*self.outer, *self._shifts, *self._offsets, *self._across)
            by_rows = self.axes(values) == [0] == self.axes(result)
            return values.name not in special and by_rows and len(result.shape) == 2
        else:
            return False
        return True


def _by_feature(rule: ValueRule) -> Dim:
    """Stands for what lies before the requests in keyed rows. No reshape can take it apart."""
    return symbol(f"features of {rule.sizes[0]}")


def _combined(op: str, ends: list[Dim | None], values: list[Dim | None]) -> Dim | None:
    """The end or total of a sum or difference of two vectors, or of a multiple of one."""
    if op in ("Add", "Sub") and ends[0] is not None and ends[1] is not None:
        return ends[0] + ends[1] * (1 if op == "Add" else -1)
    if op == "Mul":
        for end, factor in zip(ends, values[::-1], strict=True):
            if end is not None and factor is not None:
                return end * factor
    return None
