"""Chooses each dynamic dimension's range from the flags, the defaults and the graph's own caps."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import BuildError
from ..format.config import Limits, Range, ValueRule
from ..format.dims import dim_text, size_of, symbols_in
from ..format.layout import BatchLayout, Role
from ..graph.evaluate import EvaluationError, Probe
from ..graph.ir import Graph, Node
from ..graph.walk import ancestors, is_constant, scalar_of, value_sources
from ..options import (
    DEFAULT_BATCH,
    DEFAULT_LENGTH,
    DEFAULT_TOKENS,
    SHAPE_OPTIONS,
    BuildOptions,
    flag_of,
    sizes_from_shapes,
)
from .value_rules import indexing_input, lookups

Roles = Mapping[str, Role]

_USUAL = {"batch": 8, "length": 512, "rows": 2048, "offsets": 9, "other": 224}
# For a dimension with no known role, such as an image's side.
_DEFAULT_OTHER = 512


def limits_from_graph(
    graph: Graph, layout: BatchLayout, slice_caps: dict[str, int], options: BuildOptions
) -> Limits:
    roles, rules = layout.roles, layout.rules
    _refuse_idle_flags(graph, roles, options)
    lows, usual, highs = (
        sizes_from_shapes(layout.shapes, getattr(options, key), flag_of(key))
        for key in SHAPE_OPTIONS
    )
    if not lows and not highs:
        # As in trtexec, a usual shape alone fixes the shape.
        lows = highs = usual
    batch, tokens = options.max_batch_size, options.max_num_tokens
    asked = {"batch": batch, "length": options.max_seq_len, "offsets": batch and batch + 1}
    asked["rows"] = tokens or (asked["length"] and asked["length"] * (batch or DEFAULT_BATCH))
    defaults = {
        "batch": min(DEFAULT_BATCH, tokens or DEFAULT_BATCH),
        "length": min(DEFAULT_LENGTH, tokens or DEFAULT_LENGTH),
        "offsets": DEFAULT_BATCH + 1,
        "rows": max(DEFAULT_TOKENS, batch or 0),
        "other": _DEFAULT_OTHER,
    }
    dims, chosen = {}, set()
    for name, role in roles.items():
        flagged = asked.get(role)
        if flagged and not (role == "rows" and tokens):
            flagged = _for_all_features(layout, name, flagged)
        if name in highs and flagged not in (None, highs[name]):
            raise BuildError(
                f"dimension {name!r} is limited to both {highs[name]} and {flagged}; "
                "give one of the two flags"
            )
        least: int = layout.entries(1).get(name, 2 if role == "offsets" else 1)
        low = lows.get(name, least)
        wanted, default = highs.get(name, flagged), _for_all_features(layout, name, defaults[role])
        high = max(default, low, usual.get(name, 0)) if wanted is None else wanted
        dims[name] = Range(low, 0, high)
        chosen |= set() if wanted is None else {name}
    for name, span in dims.items():
        cap = min(slice_caps.get(name) or span.max, _lookup_cap(graph, rules, dims, name))
        if cap < span.max and name in chosen:
            raise BuildError(
                f"dimension {name!r} was asked to reach {span.max} but the model's position table "
                f"ends at {cap}; ask for at most {cap}"
            )
        if cap < span.max:
            span.max, span.capped_by = cap, "the model's position table"
        common = _for_all_features(layout, name, _USUAL[roles[name]])
        span.opt = usual.get(name, max(span.min, min(common, span.max)))
        _round_to_whole_users(layout, name, span)
        if not 1 <= span.min <= span.opt <= span.max:
            raise BuildError(
                f"dimension {name!r} has min {span.min}, opt {span.opt} and max {span.max}; "
                "they must rise in that order from at least 1"
            )
    return _with_token_budget(graph, roles, dims, chosen, tokens)


def _for_all_features(layout: BatchLayout, dim: str, size: int) -> int:
    """What one feature's `size` comes to in a keyed input."""
    extra = layout.sequences.get(dim, 0)
    return (size - extra) * layout.features(dim) + extra


def _round_to_whole_users(layout: BatchLayout, dim: str, span: Range) -> None:
    """No valid request has a size in between, so none is lost."""
    if dim not in layout.keyed or dim not in layout.sequences:
        return
    features, extra = layout.features(dim), layout.sequences[dim]
    least = max(span.min + (extra - span.min) % features, features + extra)
    if least > span.max:
        raise BuildError(
            f"dimension {dim!r} was given the sizes {span.min} to {span.max} but has {features} "
            f"entries for each user{' and one more' * extra}; allow such a size, or use "
            "--max-batch-size"
        )
    span.opt, span.max = (size - (size - extra) % features for size in (span.opt, span.max))
    span.min, span.opt = least, max(least, span.opt)


def _refuse_idle_flags(graph: Graph, roles: Roles, options: BuildOptions) -> None:
    needs = {
        "max_batch_size": {"batch", "offsets"},
        "max_seq_len": {"length", "rows"},
        "max_num_tokens": {"length", "rows", "batch"},
    }
    for option, wanted in needs.items():
        if getattr(options, option) is not None and not wanted & set(roles.values()):
            shapes = ", ".join(f"{tensor.name!r} {tensor.shape}" for tensor in graph.inputs)
            raise BuildError(
                f"{flag_of(option)} has no dynamic dimension to limit in {shapes}; "
                "leave it out, use --max-shapes, or export the model with dynamic shapes"
            )


def _lookup_cap(graph: Graph, rules: Sequence[ValueRule], dims: dict[str, Range], name: str) -> int:
    """The largest size of one dimension at which computed positions stay within their tables."""
    sources, cap = value_sources(graph), dims[name].max
    floats = {tensor.name for tensor in graph.inputs if tensor.dtype.kind not in "iub"}
    for node, _ in lookups(graph):
        table, indices = node.inputs[:2]
        # One index a position: a relative bias has a square of them, and no cap.
        if (
            node.op == "Gather"
            and is_constant(table)
            and indexing_input(node) is None
            and sum(name in symbols_in([dim]) for dim in indices.shape) == 1
            and not sources[indices.name] & floats
        ):
            cap = min(cap, _table_cap(graph, rules, dims, name, node))
    return cap


def _table_cap(
    graph: Graph, rules: Sequence[ValueRule], dims: dict[str, Range], name: str, node: Node
) -> int:
    low, high = dims[name].min, dims[name].max
    indices, rows = node.inputs[1], node.inputs[0].shape[node.attrs.get("axis", 0)]
    special = {scalar_of(t) for n in ancestors([indices]) if n.op == "Equal" for t in n.inputs}
    # Positions may count the tokens that are not padding, so use a token that nothing tests for.
    token = next(value for value in range(1, len(special) + 2) if value not in special)
    tokens = {rule.tensor for rule in rules if rule.kind == "index"}
    try:
        probe = Probe(graph, [indices], [])
    except EvaluationError:
        return high

    def fits(size: int) -> bool:
        sizes = {key: span.min for key, span in dims.items()} | {name: size}
        values = {
            t.name: np.full(
                [size_of(d, sizes) for d in t.shape], token if t.name in tokens else 1, t.dtype
            )
            for t in graph.inputs
        }
        try:
            return bool((probe(sizes, values)[0] < rows).all())
        except EvaluationError:
            return False

    if fits(high) or not fits(low):
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _with_token_budget(
    graph: Graph, roles: Roles, dims: dict[str, Range], chosen: set[str], asked: int | None
) -> Limits:
    pairs = {
        tuple(tensor.shape[:2]): None
        for tensor in graph.inputs
        if len(tensor.shape) > 1
        and (
            roles.get(str(tensor.shape[1])) == "length" or (asked and "rows" not in roles.values())
        )
    }
    if not pairs:
        return Limits(dims)
    highs = {name: span.max for name, span in dims.items()}
    lows = {name: span.min for name, span in dims.items()}
    whole = max(size_of(math.prod(pair), highs) for pair in pairs)
    # The budget must let each dimension reach its own limit.
    least = max(size_of(math.prod(p), lows | {n: highs[n]}) for p in pairs for n in highs)
    if asked is not None and asked < least:
        raise BuildError(
            f"--max-num-tokens is {asked} but the other limits need at least {least}; "
            "raise it or lower them"
        )
    all_chosen = symbols_in(dim for pair in pairs for dim in pair) <= chosen
    budget = asked or (whole if all_chosen else max(DEFAULT_TOKENS, least))
    return Limits(dims, min(budget, whole), [(dim_text(a), dim_text(b)) for a, b in pairs])
