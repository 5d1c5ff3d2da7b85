"""Decides whether padded queries that have no key can reach an output.

Fused attention gives zeros there, and a model whatever its way of masking leads to. No real token
reads them as keys, so they matter only if something else reads padded positions.
"""

from collections.abc import Collection, Sequence

from ...analysis.value_rules import input_rules
from ...format.config import Limits
from ...graph.ir import Graph
from ...graph.walk import Declined
from .core import Layer, find_core
from .padding import find_padding, follow_padding, right_padding_rule

_SUBJECTS = {
    "left": "padding on the left, which has no key,",
    "any": "padding, which may have no key,",
}


class Keyless:
    def __init__(
        self, graph: Graph, layers: Sequence[Layer], limits: Limits, keep_padding: bool
    ) -> None:
        """`graph` has every layer fused that could be."""
        self._graph, self._layers, self._limits = graph, layers, limits
        self._keep_padding = keep_padding
        self._padding, masks = find_padding(graph, layers, rules := input_rules(graph), limits)
        self._can_pad_right = right_padding_rule(self._padding, [*rules, *masks]) is not None

    def judge(self, kinds: Collection[str], may_pad_right: bool) -> tuple[dict[str, str], bool]:
        """Why each kind of layer must be declined, and whether the rest need right padding.

        A kind says which padding may have no key: that on the "left", or "any".
        """
        widest = "any" if "any" in kinds else "left"
        if (cause := self._cause(widest, pads_right=False)) is None:
            return {}, False
        # The promise is about one input, so it says nothing of a second mask.
        keeps = {layer.keep.name for layer in self._layers if layer.keep is not None}
        possible = len(keeps) == 1 and self._can_pad_right
        freed = {kind for kind in kinds if possible and self._cause(kind, pads_right=True) is None}
        refused = {}
        for kind in set(kinds) - (freed if may_pad_right else set()):
            remedy = "; --padding-side right allows it" * (kind in freed)
            refused[kind] = f"{_SUBJECTS[kind]} may reach an output, as {cause}{remedy}"
        return refused, may_pad_right and bool(freed)

    def _cause(self, kind: str, pads_right: bool) -> str | None:
        if kind == "left" and pads_right:
            return None
        try:
            layout, core = find_core(self._graph, self._layers)
            nodes, given = [node for node, _ in core], (layout, self._limits, self._padding)
            reach = follow_padding(self._graph, nodes, *given, kind == "left", pads_right)
        except Declined as reason:
            return str(reason)
        if reach.reads_first_token and not pads_right:
            return "the model reads each row's first position"
        if reach.per_token_outputs and self._padding is None:
            return "no single input marks the padding"
        if reach.per_token_outputs and self._keep_padding and kind == "any":
            return "--keep-padding asks for it"
        return None
