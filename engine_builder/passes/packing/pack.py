"""Packs the tokens once, so that the whole encoder runs on `[tokens, width]`.

    ids [batch, length] -> encoder -> [batch, length, width]
 -> Spans(mask) -> Pack(ids) [tokens] -> encoder [tokens, width] -> Unpack

Where padding must be kept the core is still flattened, with whole rows as its spans, so it can be
bucketed by tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...format.config import Limits, Padding
from ...format.dims import Dim, dim_text
from ...format.dtypes import BOOL, INT32, INT64
from ...format.markers import OFFSETS, RUNTIME_DOMAIN, TOKENS
from ...graph.edit import Editor, redirect, set_input, tidy
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import set_argument
from ...graph.walk import (
    ELEMENTWISE,
    Declined,
    ancestors,
    is_constant,
    outputs_of,
    producer,
    used_outside,
)
from .core import Core, Layer, TokenLayout, find_core
from .padding import follow_padding


@dataclass
class Packing:
    removed: bool
    note: str


def pack_tokens(
    graph: Graph,
    layers: Sequence[Layer],
    limits: Limits,
    padding: Padding | None,
    keep_padding: bool,
    pads_right: bool = False,
) -> Packing:
    keep = layers[0].keep
    try:
        layout, core = find_core(graph, layers)
    except Declined as reason:
        return Packing(False, f"padding: kept, because {reason}")
    spans, per_token, note = "whole", [], "padding: removed"
    try:
        if keep_padding:
            raise Declined("--keep-padding was given")
        if keep is None:
            raise Declined("the model has no mask")
        nodes = [node for node, _ in core]
        reach = follow_padding(graph, nodes, layout, limits, padding, pads_right=pads_right)
        if reach.per_token_outputs and padding is None:
            raise Declined("no single input marks the positions that would become zero")
        spans = "from_start" if reach.reads_first_token else "trimmed"
        per_token = reach.per_token_outputs
    except Declined as reason:
        note = f"padding: kept, because {reason}"
    editor = Editor(graph)
    for output in per_token:
        assert keep is not None
        _zero_padding(editor, output, keep, layout, core)
    _rewrite(editor, core, layers, layout, spans)
    tidy(graph)
    return Packing(spans != "whole", note)


def _zero_padding(
    editor: Editor, output: Tensor, keep: Tensor, layout: TokenLayout, core: Core
) -> None:
    """Zero an output's masked positions, inside the core where it can be."""
    final = output.inputs[0]
    value = final.inputs[0]
    lead = list(value.shape[: layout.leading(value)])
    gate = editor.reshape(keep, lead + [1] * len(layout.features(value)))
    gates = [] if gate is keep else [gate]
    if value.dtype == BOOL:
        zeroed = editor.add("And", [gate, value], BOOL, value.shape)
    elif value.dtype.name in ("int16", "uint16", "uint64"):
        # ONNX Runtime has no Where for these.
        gates.append(editor.cast(gate, value.dtype))
        zeroed = editor.add("Mul", [gates[-1], value], value.dtype, value.shape)
    else:
        zero = editor.constant(0, value.dtype)
        zeroed = editor.add("Where", [gate, value, zero], value.dtype, value.shape)
    set_input(final, 0, zeroed)
    if any(node is producer(value) for node, _ in core):
        core += [(each.inputs[0], [0]) for each in gates]
        core.append((zeroed.inputs[0], [0, 1]))


def _rewrite(
    editor: Editor, core: Core, layers: Sequence[Layer], layout: TokenLayout, spans: str
) -> None:
    keep = layers[0].keep
    offsets, index = editor.variable(INT32, [OFFSETS]), editor.variable(INT64, [TOKENS])
    editor.node(
        "Spans",
        [] if spans == "whole" else [keep],
        [offsets, index],
        RUNTIME_DOMAIN,
        mode=spans,
        batch=str(dim_text(layout.batch)),
        length=str(dim_text(layout.length)),
    )
    nodes = [node for node, _ in core]
    inside = {id(node) for node in nodes}
    packed: dict[tuple, Tensor] = {}
    one_row = replace(layout, batch=1)
    rotary = _rotary_tables(editor.graph, one_row)

    def pack(tensor: Tensor, lead: Sequence[Dim], rank: int) -> Tensor:
        """`tensor` with `rank` axes after its tokens, spread over those if it is broadcast."""
        key = (tensor.name, len(lead), rank)
        if key in packed:
            return packed[key]
        features = [*[1] * rank, *tensor.shape][len(tensor.shape) :]
        shape, lookup = [*lead, *features], producer(tensor, "Gather")
        if list(tensor.shape) != shape and lookup and _is_row_lookup(lookup, rank):
            # Positions are far smaller than their embeddings.
            rows = [lookup.inputs[0], pack(lookup.inputs[1], lead, 0)]
            packed[key] = editor.add("Gather", rows, tensor.dtype, [TOKENS, *features], axis=0)
            return packed[key]
        if tensor.name in rotary and len(lead) == 2 == len(tensor.shape) - rank:
            # The core computes these from packed positions, so inside its CUDA graph.
            maker, result = tensor.inputs[0], editor.variable(tensor.dtype, tensor.shape)
            twin = editor.node(maker.op, maker.inputs, [result], **maker.attrs)
            operands = {
                position: pack(maker.inputs[position], lead, _rank_of(maker, position, one_row))
                for position in one_row.token_inputs(twin) or ()
            }
            one_row.drop_token_axes(twin, editor)
            for position, operand in operands.items():
                set_input(twin, position, operand)
            result.shape, packed[key] = [TOKENS, *features], result
            return result
        if list(tensor.shape) != shape or is_constant(tensor):
            tensor = editor.add("Expand", [tensor, editor.sizes(shape)], tensor.dtype, shape)
        packed[key] = editor.add(
            "Pack", [tensor, index], tensor.dtype, [TOKENS, *features], domain=RUNTIME_DOMAIN
        )
        return packed[key]

    changes = []
    for node, varying in core:
        for position in varying:
            tensor = node.inputs[position]
            if id(producer(tensor)) not in inside:
                like = node.outputs[0] if node.op in ELEMENTWISE else tensor
                lead, rank = like.shape[: layout.leading(like)], len(layout.features(like))
                changes.append((node, position, pack(tensor, lead, rank)))
        if not node.domain:
            layout.drop_token_axes(node, editor)
    for node, position, tensor in changes:
        set_input(node, position, tensor)
    for layer in layers:
        set_argument(layer.node, "offsets", offsets)
        if keep is not None:
            set_argument(layer.node, "key_mask", pack(keep, keep.shape, 0))
    for tensor in used_outside(nodes):
        readers = [node for node in tensor.outputs if id(node) not in inside]
        shape = [layout.batch, layout.length, *layout.features(tensor)]
        padded = editor.add("Unpack", [tensor, index], tensor.dtype, shape, domain=RUNTIME_DOMAIN)
        redirect(tensor, editor.reshape(padded, tensor.shape), readers)
    for tensor in outputs_of(nodes):
        tensor.shape = [TOKENS, *layout.features(tensor)]


def _rank_of(node: Node, position: int, layout: TokenLayout) -> int:
    """How many axes a token-wise node's input has after its tokens, once it is broadcast."""
    like = node.outputs[0] if node.op in ELEMENTWISE else node.inputs[position]
    return len(layout.features(like))


def _rotary_tables(graph: Graph, one_row: TokenLayout) -> set[str]:
    """Sines and cosines that all rows share, and what is made token by token around them."""

    def is_shared(node: Node) -> bool:
        whole = len(node.outputs) == 1 and one_row.leading(node.outputs[0]) == 2
        return whole and one_row.token_inputs(node) is not None

    waves = [node.outputs[0] for node in graph.nodes if node.op in ("Sin", "Cos")]
    found = {
        node.outputs[0].name for node in ancestors(waves, lambda t: not is_shared(t.inputs[0]))
    }
    for node in graph.nodes:
        if any(tensor.name in found for tensor in node.inputs) and is_shared(node):
            found.add(node.outputs[0].name)
    return found


def _is_row_lookup(node: Node, rank: int) -> bool:
    """Whether the node takes rows of this rank from a constant table."""
    if node.attrs.get("axis", 0) != 0:
        return False
    return is_constant(node.inputs[0]) and len(node.inputs[0].shape) == rank + 1
