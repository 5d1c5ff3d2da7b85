"""Triton source for the arithmetic of a run of row-wise nodes, in fp32.

The source is made of the templates below, names that count up, and whole numbers. Nothing else
from a model enters it. Scalars are arguments, so layers that differ in one share a kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ....format.dims import Dim
from ....format.dtypes import BF16, BOOL, FLOATS, FP16, FP32, INT32, INT64
from ....graph.ir import Node, Tensor
from ....graph.walk import RESHAPES, axes_of, is_constant, present, producer, scalar_of
from ..operators.table import given_inputs

# How an operand spreads over [rows, width]. A "table" is read at the rows that an "index" gives.
# A "shared" one has a row for each token, which all the token's heads read.
Kind = Literal["full", "shared", "row", "column", "scalar", "table", "index"]

WIDEST_REDUCTION = 16384
_WIDEST_PERMUTATION = 512

_ELEMENTWISE = {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "Neg": "-{0}",
    "Abs": "tl.abs({0})",
    "Round": "round_to_even({0})",
    "Sqrt": "tl.sqrt_rn({0})",
    "Reciprocal": "1.0 / {0}",
    "Exp": "tl.exp({0})",
    "Erf": "tl.erf({0})",
    "Tanh": "tanh({0})",
    "Sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "Relu": "tl.where({0} < 0, 0.0, {0})",
    "Max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "Min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "Where": "tl.where({0}, {1}, {2})",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "Greater": "{0} > {1}",
    "Not": "{0} == 0",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
}
_CASTS = {
    FP32: "{0}.to(tl.float32)",
    FP16: "{0}.to(tl.float32).to(tl.float16).to(tl.float32)",
    BF16: "{0}.to(tl.float32).to(tl.bfloat16).to(tl.float32)",
    BOOL: "{0} != 0",
}
_POWERS = {2.0: "{0} * {0}", 3.0: "{0} * {0} * {0}", 0.5: "tl.sqrt_rn({0})"}
_GELUS = {"none": "gelu_erf({0})", "tanh": "gelu_tanh({0})"}
_REDUCTIONS = {
    "ReduceSum": "row_sum({0}, WIDTH)",
    "ReduceMean": "row_sum({0}, WIDTH) * (1.0 / WIDTH)",
    "ReduceL2": "tl.sqrt_rn(row_sum({0} * {0}, WIDTH))",
}
_NORMS = {
    "LayerNormalization": "rms_norm({0} - row_sum({0}, WIDTH) / WIDTH, {epsilon}, WIDTH) * {1}",
    "RMSNormalization": "rms_norm({0}, {epsilon}, WIDTH) * {1}",
}
_VIEWS = (*RESHAPES, "Slice", "Split")
ACROSS_ROW = frozenset({*_REDUCTIONS, *_NORMS, "Softmax"})


@dataclass
class Term:
    """One node as an expression. Its fields are the operands by position, and `epsilon`."""

    node: Node
    template: str
    operands: list[tuple[Tensor, Kind]]
    lead: tuple[Dim, ...]
    width: int

    @property
    def across_row(self) -> bool:
        return self.node.op in ACROSS_ROW or (self.node.op, self.operands[0][1]) == (
            "Gather",
            "full",
        )


def term_from_node(node: Node, opset: int) -> Term | None:
    """None if the node is not row-wise, or has no template."""
    inputs, result = given_inputs(node), node.outputs[0]
    if node.domain or not inputs or present(node.outputs[1:]) or not result.shape:
        return None
    shape = (inputs[0] if node.op in _REDUCTIONS else result).shape
    if not shape or not isinstance(shape[-1], int) or not shape[-1]:
        return None
    lead, width = tuple(shape[:-1]), shape[-1]
    if result.dtype is None or result.dtype not in _CASTS:
        return None
    if node.op == "Gather":
        return (_lookup if is_constant(inputs[0]) else _permutation)(node, lead, width)
    read = inputs[:1] if node.op in _REDUCTIONS or node.op == "Pow" else inputs
    types = (*FLOATS, BOOL, *((INT32, INT64) if node.op == "Cast" else ()))
    operands: list[tuple[Tensor, Kind]] = []
    for tensor in read:
        kind = _kind(tensor, lead, width)
        if kind is None or tensor.dtype is None or tensor.dtype not in types:
            return None
        operands.append((tensor, kind))
    if not any(kind in ("full", "row") for _, kind in operands):
        return None
    if node.op in ACROSS_ROW and (operands[0][1] != "full" or width > WIDEST_REDUCTION):
        return None
    template = _template(node, len(read), len(shape), opset)
    return None if template is None else Term(node, template, operands, lead, width)


def _template(node: Node, count: int, rank: int, opset: int) -> str | None:
    if node.op == "Cast":
        return _CASTS[node.outputs[0].dtype]
    if node.op == "Pow":
        return _POWERS.get(scalar_of(node.inputs[1]) or 0)
    if node.op == "Gelu":
        return _GELUS.get(node.attrs.get("approximate", "none"))
    if node.op == "Clip" and count == 3:
        return _ELEMENTWISE["Min"].format(_ELEMENTWISE["Max"], "{2}")
    if node.op in _REDUCTIONS:
        return _REDUCTIONS[node.op] if reduces_rows(node) else None
    if node.op in ACROSS_ROW:
        axis = node.attrs.get("axis", 1 if node.op == "Softmax" and opset < 13 else -1)
        if axis not in (-1, rank - 1) or node.attrs.get("stash_type", 1) != 1:
            return None
        return _NORMS.get(node.op, "softmax({0}, WIDTH)") + (" + {2}" if count == 3 else "")
    return None if node.op in ("Max", "Min") and count != 2 else _ELEMENTWISE.get(node.op)


def reduces_rows(node: Node) -> bool:
    """Whether a reduction is over the last axis alone, and keeps it."""
    rank = len(node.inputs[0].shape or ())
    return axes_of(node) == [rank - 1] and node.attrs.get("keepdims", 1) == 1


def _lookup(node: Node, lead: tuple[Dim, ...], width: int) -> Term | None:
    table, index = node.inputs
    if len(table.shape) != 2 or not table.shape[0]:
        return None
    if node.attrs.get("axis", 0) or table.dtype not in FLOATS or width == 1:
        return None
    if index.shape is None or tuple(index.shape) != lead:
        return None
    template = f"look_up({{0}}, {{1}}, columns, {int(table.shape[0])}, WIDTH)"
    return Term(node, template, [(table, "table"), (index, "index")], lead, width)


def _permutation(node: Node, lead: tuple[Dim, ...], width: int) -> Term | None:
    """Columns that change places within a row."""
    x, picks = node.inputs
    if not is_constant(picks) or picks.shape != (width,) or x.shape != node.outputs[0].shape:
        return None
    if node.attrs.get("axis", 0) not in (-1, len(lead)) or x.dtype not in FLOATS:
        return None
    if (
        not 1 < width <= _WIDEST_PERMUTATION
        or picks.values.min() < 0
        or picks.values.max() >= width
    ):
        return None
    block = int(picks.values[0])
    if block.bit_count() == 1 and (picks.values == np.arange(width) ^ block).all():
        return Term(node, f"swap_blocks({{0}}, {block})", [(x, "full")], lead, width)
    return Term(node, "pick_columns({0}, {1})", [(x, "full"), (picks, "column")], lead, width)


def _kind(tensor: Tensor, lead: tuple[Dim, ...], width: int) -> Kind | None:
    if not tensor.name or tensor.shape is None:
        return None
    if tensor.dtype in FLOATS and scalar_of(tensor) is not None:
        return "scalar"
    shape = tuple(tensor.shape)
    if shape in ((*lead, 1), (*lead, width)):
        return "row" if shape[-1] == 1 else "full"
    if shape[-1:] == (width,) and set(shape[:-1]) <= {1}:
        return "column"
    return "shared" if _heads(lead) > 1 and shape == (*lead[:-1], 1, width) else None


def _heads(lead: tuple[Dim, ...]) -> int:
    return lead[-1] if len(lead) > 1 and isinstance(lead[-1], int) else 1


@dataclass(eq=False)
class Formula:
    """Operand i is `x{i}`, which a kernel loads, and scalar i is `s{i}`."""

    width: int
    across_row: bool
    # Rows are read in runs of so many, each run at its own stride: a token's heads.
    heads: int = 1
    lines: list[str] = field(default_factory=list)
    operands: list[tuple[Tensor, Kind]] = field(default_factory=list)
    scalars: list[float] = field(default_factory=list)
    # Each result's variable in `lines`, and its tensor.
    results: list[tuple[str, Tensor]] = field(default_factory=list)

    @property
    def scalar_names(self) -> list[str]:
        return [f"s{index}" for index in range(len(self.scalars))]


def formula_from_terms(terms: Sequence[Term], results: Sequence[Tensor]) -> Formula:
    across_row = any(term.across_row for term in terms)
    formula = Formula(max(term.width for term in terms), across_row)
    values: dict[str, str] = {}
    loaded: dict[tuple[str, Kind], str] = {}

    def number(value: float) -> str:
        formula.scalars.append(float(value))
        return f"s{len(formula.scalars) - 1}"

    def variable(tensor: Tensor, kind: Kind) -> str:
        if kind == "scalar":
            return number(tensor.values.item())
        if tensor.name in values:
            return values[tensor.name]
        if (tensor.name, kind) not in loaded:
            loaded[tensor.name, kind] = f"x{len(formula.operands)}"
            formula.operands.append((tensor, kind))
        return loaded[tensor.name, kind]

    for index, term in enumerate(terms):
        arguments = [variable(*operand) for operand in term.operands]
        epsilon = number(term.node.attrs.get("epsilon", 1e-5)) if term.node.op in _NORMS else ""
        formula.lines.append(f"v{index} = {term.template.format(*arguments, epsilon=epsilon)}")
        values[term.node.outputs[0].name] = f"v{index}"
    formula.results = [(values[tensor.name], tensor) for tensor in results]
    # Heads that are a view of a merged matmul's columns do not lie at one stride.
    if any(k == "shared" or (k == "full" and producer(t, *_VIEWS)) for t, k in formula.operands):
        formula.heads = max(1, _heads(terms[0].lead))
    return formula
