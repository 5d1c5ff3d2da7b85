"""Runs the passes in order, and describes the result as an engine's config."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..analysis.jagged import declare_jagged, declared_rules, describe_jagged
from ..analysis.limits import limits_from_graph
from ..analysis.row_independence import require_independent_rows
from ..analysis.value_rules import input_rules
from ..errors import BuildError
from ..format.config import CheckRecord, EngineConfig, Padding, TensorInfo, ValueRule
from ..format.dims import dim_text, is_known
from ..format.dtypes import PRECISIONS
from ..format.folder import installed_versions
from ..format.layout import BatchLayout
from ..format.markers import MASK
from ..graph.conversions import TORCH_FROM_NUMPY
from ..graph.edit import copy_graph
from ..graph.ir import Graph, Tensor
from ..graph.plugin_nodes import op_of
from ..graph.walk import Declined, input_dims, unique
from ..options import BuildOptions
from .attention.fuse import Fusion, fuse_attention
from .attention.hstu import fuse_hstu
from .packing.pack import pack_tokens
from .packing.padding import find_padding, right_padding_rule
from .precision import lower_precision, own_precision, widen_inside
from .qdq import Pairs, spell_out_pairs
from .regroup import drop_detours
from .reshapes import collapse_layouts
from .sequence_limits import limit_sequences
from .simplify import Repeats, simplify
from .watch_values import watch_computed_values

logger = logging.getLogger("serrate")


@dataclass
class Rewritten:
    graph: Graph
    config: EngineConfig
    # The bool [batch, length] masks of the fused layers.
    keeps: list[Tensor]
    # What became of the file's Q/DQ pairs, if they were spelled out.
    pairs: Pairs | None = None
    repeats: Repeats = field(default_factory=dict)


def rewrite_source(
    source: Graph, options: BuildOptions, alone: bool = False, is_text: bool = False
) -> Rewritten:
    """Every pass but precision. `source` stays as it is.

    A graph that will run `alone`, with no runtime, keeps its padding and gains no outputs.
    A text engine is padded on the right, and holds its callers to that where a layer needs it.
    """
    unfused: dict[str, str | None] = {}
    while (rewritten := _rewrite(source, options, alone, is_text, unfused)) is None:
        logger.info("starting again, to keep the Q/DQ pairs of attention that is not fused")
    return rewritten


def _rewrite(
    source: Graph, options: BuildOptions, alone: bool, is_text: bool, unfused: dict[str, str | None]
) -> Rewritten | None:
    """None if a Softmax lost its Q/DQ pairs in vain. It then joins `unfused`, with any reason."""
    graph = copy_graph(source)
    logger.info("folding constants and inferring shapes")
    declared = declare_jagged(
        graph, [options.jagged] if isinstance(options.jagged, str) else options.jagged
    )
    repeats: Repeats = {}
    caps = simplify(graph, repeats)
    pairs = spell_out_pairs(graph, not options.no_fusion, unfused=unfused)
    dims = input_dims(graph)
    inputs, outputs = ([_info(t, dims) for t in side] for side in (graph.inputs, graph.outputs))
    rules = input_rules(graph)
    rules += [rule for rule in declared_rules(graph, declared) if rule not in rules]
    layout = BatchLayout(inputs, rules)
    limits = limits_from_graph(graph, layout, caps, options)
    rules = limit_sequences(graph, layout, limits, options.max_seq_len)
    layout, fusion, hstu = BatchLayout(inputs, rules), Fusion(), []
    if not options.no_fusion:
        logger.info("fusing attention")
        # Only a runtime can refuse other masks, so a graph that runs alone must be told.
        side = options.padding_side or ("right" if is_text and not alone else "any")
        fusion = fuse_attention(graph, limits, side == "right", options.keep_padding)
        reasons, fused = dict(fusion.declined), {layer.name for layer in fusion.layers}
        if in_vain := [name for name in (pairs.softmaxes if pairs else ()) if name not in fused]:
            unfused |= {name: reasons.get(name) for name in in_vain}
            return None
        # The pairs that were kept would hide the true reason.
        reasons |= {name: reason for name, reason in unfused.items() if reason}
        fusion.declined = list(reasons.items())
        hstu = fuse_hstu(graph)
    if layout.rows:
        drop_detours(graph)
    collapse_layouts(graph)
    padding, masks = find_padding(graph, fusion.layers, rules, limits)
    trusted = {id(layer.node) for layer in fusion.layers}
    computed = [] if alone else watch_computed_values(graph, trusted, rules, limits)
    notes = ["attention: left as written (--no-fusion)"] if options.no_fusion else fusion.notes()
    notes += [*hstu, *(pairs.notes if pairs else ())]
    pads_right = options.padding_side == "right" or fusion.needs_right_padding
    if pads_right:
        masks.append(_right_padded_rule(graph, padding, [*rules, *masks]))
        notes.append(f"mask: {masks[-1].tensor!r} must be padded on the right")
    if fusion.layers and not alone:
        packing = pack_tokens(
            graph, fusion.layers, limits, padding, options.keep_padding, pads_right
        )
        limits.counts_packed_tokens = packing.removed and len(limits.token_dims) == 1
        notes.append(packing.note)
    independent = False
    if not alone and (jagged := describe_jagged(layout)):
        notes += jagged
        try:
            require_independent_rows(graph, layout)
            independent = True
            notes.append("jagged: rows are independent, so CUDA graphs go by row bucket")
        except Declined as reason:
            notes.append(f"jagged: CUDA graphs go by exact shape, because {reason}")
    config = EngineConfig(
        backend=options.backend,
        precision=own_precision(graph),
        inputs=inputs,
        outputs=outputs,
        plugins=dict(Counter(node.op for node in graph.nodes if op_of(node))),
        limits=limits,
        check=CheckRecord("off"),
        value_rules=[*rules, *masks, *computed],
        padding=padding,
        rows_are_independent=independent,
        notes=notes,
        workspace_bytes=options.workspace_bytes,
        versions=installed_versions(),
    )
    keeps = unique(layer.keep for layer in fusion.layers if layer.keep is not None)
    return Rewritten(graph, config, keeps, pairs, repeats)


def _right_padded_rule(graph: Graph, padding: Padding | None, rules: list[ValueRule]) -> ValueRule:
    if (rule := right_padding_rule(padding, rules)) is not None:
        return rule
    if padding is None and any(t.name == MASK and len(t.shape) == 2 for t in graph.inputs):
        return ValueRule(MASK, "right_padded")
    raise BuildError(
        "--padding-side right needs an input that is 1 at tokens and 0 at padding, which attention "
        f"reads as its mask or which is named {MASK!r}; leave the flag out"
    )


def set_precision(rewritten: Rewritten, precision: str, peaks: Mapping[str, float]) -> list[str]:
    """Converts the graph, and returns notes for the report."""
    if precision == rewritten.config.precision:
        return []
    logger.info("converting to %s", precision)
    widen_inside(rewritten.graph)
    return lower_precision(rewritten.graph, PRECISIONS[precision], peaks)


def _info(tensor: Tensor, dims: set[str]) -> TensorInfo:
    if tensor.dtype not in TORCH_FROM_NUMPY:
        raise BuildError(
            f"output {tensor.name!r} has type {tensor.dtype} but must be a tensor of "
            f"{', '.join(map(str, TORCH_FROM_NUMPY))}"
        )
    shape = tensor.shape and [dim_text(d) if is_known([d], dims) else None for d in tensor.shape]
    return TensorInfo(tensor.name, tensor.dtype.name, None if shape is None else list(shape))
