"""Makes outputs of the computed values that the runtime must check."""

from collections.abc import Iterable

import sympy

from ..analysis.host_tensors import host_tensors
from ..analysis.jagged import divider_behind, jagged_watches
from ..analysis.merging.bounds import Bounds, Interval, at_least
from ..analysis.value_rules import indexing_input, lookups
from ..format.config import Limits, ValueRule
from ..format.dims import Dim, dim_text, symbol
from ..format.dtypes import BOOL
from ..graph.conversions import onnx_from_numpy
from ..graph.edit import Editor, tidy
from ..graph.ir import Graph, Node, Tensor
from ..graph.walk import PICKS, describe, is_constant, origin, producer, scalar_of


def watch_computed_values(
    graph: Graph, trusted: set[int], rules: Iterable[ValueRule], limits: Limits
) -> list[ValueRule]:
    """Make each computed index, offsets or divisor an output, for the runtime to check.

    A GPU kernel cannot raise. It stays in bounds whatever it is given, and this turns the wrong
    answer that it then gives into an error. `trusted` has the ids of nodes that a pass made, and
    `rules` are those of the inputs.
    """
    editor, outputs, bounds = Editor(graph), {}, Bounds(graph, rules)

    def shown(tensor: Tensor) -> str:
        if tensor.name not in outputs:
            outputs[tensor.name] = editor.add("Identity", [tensor], tensor.dtype, tensor.shape)
        return outputs[tensor.name].name

    watches = list(jagged_watches(graph, trusted))
    for node, sizes in lookups(graph):
        indices = node.inputs[1]
        if indexing_input(node) is None and not (
            _always_fit(indices, sizes) or _bounded(bounds[indices], sizes, limits)
        ):
            rule = ValueRule("", "index", [*map(dim_text, sizes)], True, describe(node))
            watches.append((indices, rule, None))
    for node in _doubtful_divisions(graph):
        divisor = node.inputs[1]
        # The zeros are shown, not the divisor, since an output is zeroed at padding.
        nonzero = editor.add("Cast", [divisor], BOOL, divisor.shape, to=onnx_from_numpy(BOOL))
        zeros = editor.add("Not", [nonzero], BOOL, divisor.shape)
        watches.append((zeros, ValueRule("", "divisor", reader=describe(node)), None))
    found: dict[tuple, ValueRule] = {}
    for tensor, rule, within in watches:
        rule.tensor = rule.tensor or shown(tensor)
        if within is not None:
            divider = divider_behind(within)
            rule.within = shown(within) if divider is None else divider[0].name
        found.setdefault((rule.tensor, rule.kind, rule.within, rule.negative, *rule.sizes), rule)
    graph.outputs += outputs.values()
    tidy(graph)
    return list(found.values())


def _doubtful_divisions(graph: Graph) -> list[Node]:
    """Those of integers whose divisor may be 0, but for shape arithmetic, which the host does."""
    host = host_tensors(graph)
    return [
        node
        for node in graph.nodes
        if node.op in ("Div", "Mod") and not node.domain and node.outputs[0].name not in host
        if (divisor := node.inputs[1]).dtype is not None and divisor.dtype.kind in "iu"
        if not (is_constant(divisor) and divisor.values.all())
    ]


def _always_fit(indices: Tensor, sizes: list[Dim]) -> bool:
    """Whether the indices are a range over the axis, or picked from constants within it."""
    if len(sizes) == 1:
        indices = origin(indices, PICKS)
        if (steps := producer(indices, "Range")) is not None and indices.shape == sizes:
            return scalar_of(steps.inputs[0]) == 0 and scalar_of(steps.inputs[2]) == 1
    if not is_constant(indices):
        return False
    # An input dimension is at least 1, but an expression in one may be 0.
    least = [size if isinstance(size, int) else int(size.is_Symbol) for size in sizes]
    return bool(((-indices.values <= least) & (indices.values < least)).all())


def _bounded(indices: Interval, sizes: list[Dim], limits: Limits) -> bool:
    """Whether the indices fit their table at every size, as positions that count tokens do."""
    if len(sizes) != 1 or not at_least(indices.low, 0):
        return False
    # A symbol is at least 1, so this stands for every size up to the limit.
    below = {symbol(name): span.max + 1 - symbol(name) for name, span in limits.dims.items()}
    return at_least(sympy.sympify(sizes[0] - 1 - indices.high).xreplace(below), 0)
