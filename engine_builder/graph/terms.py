"""What a tensor is, as a formula that goes through control flow, and patterns to match it with.

A term is one of:
- a number, or a SymPy expression in sizes and loop counters; a list of them is a vector;
- a `Leaf`, which is a tensor of the outer graph;
- a tuple of an operator, its operands, and a pair for each attribute that is not the default.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy

from ..format.dims import plain
from .control_flow import is_control
from .ir import Graph, Node, Tensor
from .shape_inference import Inference
from .subgraphs import Bodies
from .walk import is_constant, present, producer

Term = Any
_DEFAULTS = {"axis": 0, "keepdims": 1, "noop_with_empty_axes": 0, "allowzero": 0, "saturate": 1}
_DEFAULTS |= {"exclusive": 0, "reverse": 0}


@dataclass(frozen=True)
class Leaf:
    tensor: Tensor


class Hole:
    """In a pattern it stands for any term, and for the same one wherever it recurs."""


def loop_input(depth: int, index: int) -> sympy.Symbol:
    """An input of a loop's body: 0 is the iteration, 1 the condition, and the rest are carried."""
    return sympy.Symbol(f"loop {depth} input {index}")


class Terms:
    """For a graph that `inference` has annotated."""

    def __init__(self, graph: Graph, inference: Inference) -> None:
        self._graph, self._inference = graph, inference

    def of(self, tensor: Tensor) -> Term:
        """A tensor of the outer graph is a leaf, unless it is one known whole number."""
        while (copy := producer(tensor, "Identity", "Cast")) and _keeps_type(copy):
            tensor = copy.inputs[0]
        elements = self._inference.elements(tensor)
        if elements is not None and len(elements) <= 1:
            return elements if tensor.shape else elements[0]
        return Leaf(tensor)

    def made_by(self, node: Node, result: int = 0) -> Term:
        """One result of a node of the outer graph.

        A loop is `("Loop", result, its own inputs, its body's outputs)`.
        """
        return self._term(node, result, {t.name: self.of(t) for t in present(node.inputs)}, 0)

    def match(self, pattern: Term, term: Term) -> dict[Hole, Term] | None:
        """What fills each hole. A leaf is opened where the pattern has an operator."""
        found: dict[Hole, Term] = {}

        def fits(pattern: Term, term: Term) -> bool:
            if isinstance(pattern, Hole):
                return found.setdefault(pattern, term) == term
            if isinstance(pattern, tuple) and isinstance(term, Leaf) and term.tensor.inputs:
                maker = term.tensor.inputs[0]
                term = self.made_by(maker, maker.outputs.index(term.tensor))
            if isinstance(pattern, tuple | list):
                if isinstance(term, Leaf) or type(term) is not type(pattern):
                    return False
                return len(term) == len(pattern) and all(map(fits, pattern, term))
            return pattern == term

        return found if fits(pattern, term) else None

    def _term(self, node: Node, result: int, known: Mapping[str, Term], depth: int) -> Term:
        operands = [known.get(tensor.name) for tensor in node.inputs]
        if not is_control(node):
            name = f"{node.domain}::{node.op}" if node.domain else node.op
            return _normal(f"{name}:{result}" if result else name, operands, node.attrs)
        bodies = Bodies(node, self._graph)
        own = tuple(operands[: len(bodies.own)])
        if node.op == "If":
            branches = (bodies.graphs[key] for key in ("then_branch", "else_branch"))
            return ("If", *own, *(self._outputs(body, known, depth)[result] for body in branches))
        body = bodies.graphs["body"]
        given = {t.name: loop_input(depth, i) for i, t in enumerate(body.inputs[: len(own)])}
        return node.op, result, own, self._outputs(body, {**known, **given}, depth + 1)

    def _outputs(self, body: Graph, outer: Mapping[str, Term], depth: int) -> tuple[Term, ...]:
        known = dict(outer)
        for node in body.nodes:
            for tensor in filter(is_constant, node.inputs):
                if tensor.name not in known:
                    known[tensor.name] = self.of(tensor)
            for index, tensor in enumerate(node.outputs):
                known[tensor.name or " "] = self._term(node, index, known, depth)
        return tuple(known[tensor.name] for tensor in body.outputs)


def _normal(op: str, operands: list[Term], attributes: Mapping[str, Any]) -> Term:
    """One spelling for what opsets and exporters write in several."""
    rest = {key: value for key, value in attributes.items() if not _is_default(key, value)}
    if "axes" in rest:
        operands = [*operands, list(rest.pop("axes"))]
    match op, *operands:
        case "Identity", value:
            return value
        # Control flow only ever gives them the type of a counter or of an index.
        case "CastLike", int(value), _:
            return value
        case "Cast", 1 if rest == {"to": 9}:  # TensorProto.BOOL
            return 1
        case "Reshape", int() | sympy.Expr() as value, [-1]:
            return [value]
        case "Shape", Leaf(tensor) if tensor.shape is not None:
            return list(tensor.shape[rest.get("start") : rest.get("end")])
        case "Slice", _, _, _, [0], *steps if steps in ([], [[1]]):
            operands = operands[:3]
        case "Add" | "Sub", left, right if None not in (pair := (_number(left), _number(right))):
            total = plain(sympy.expand(pair[0] + pair[1] * (1 if op == "Add" else -1)))
            return [total] if list in (type(left), type(right)) else total
    return op, *operands, *sorted(rest.items())


def _keeps_type(node: Node) -> bool:
    return node.inputs[0].dtype == node.outputs[0].dtype


def _is_default(key: str, value: Any) -> bool:
    return key in _DEFAULTS and _DEFAULTS[key] == value


def _number(term: Term) -> Any:
    value = term[0] if isinstance(term, list) and len(term) == 1 else term
    return value if isinstance(value, int | sympy.Expr) else None
