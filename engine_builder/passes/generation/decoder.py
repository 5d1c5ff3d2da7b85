"""Proves that a model can generate from a cache, and cuts it into an encoder and a decoder on rows.

If all of the decoder is token-wise, causal self-attention or cross-attention, and its position
terms stay the same as the sequence grows, then a new token changes no earlier row. So running only
the new rows, against stored keys and values, gives the same logits.
"""

from dataclasses import dataclass

from ...analysis.limits import limits_from_graph
from ...analysis.value_rules import input_rules
from ...errors import BuildError
from ...format.config import Limits, TensorInfo
from ...format.dims import dim_text
from ...format.layout import BatchLayout
from ...format.markers import LOGITS, OFFSETS, TOKENS
from ...graph.edit import Editor, copy_graph, tidy
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import set_argument
from ...graph.walk import Declined
from ...options import BuildOptions
from ..attention.fuse import Fusion, fuse_attention
from ..precision import widen_inside
from ..reshapes import collapse_layouts
from ..simplify import Repeats, simplify
from .forward import Forward, read_forward
from .rows import Side, new_input


@dataclass
class Decoder:
    """In fp32, with `jagged_attention` where the cache will be."""

    graph: Graph
    # The decoder's attention layers. Those with `key_offsets` read the encoder's keys.
    layers: list[Node]
    vocab_size: int
    # Both are 0 with no encoder.
    source_vocab_size: int
    max_source_len: int
    max_seq_len: int
    # The distance past which no bias or window changes.
    reach: int
    notes: list[str]
    repeats: Repeats


def derive_decoder(
    source: Graph, max_input_len: int | None, max_seq_len: int | None, usual_len: int | None = None
) -> Decoder:
    """A length that is not given is `usual_len` or the default, if the model reaches that far."""
    graph = copy_graph(source)
    forward = read_forward(graph)
    repeats: Repeats = {}
    caps = simplify(graph, repeats)
    widen_inside(graph)
    limits = _limits(graph, forward, caps, (max_input_len, max_seq_len), usual_len)
    source_len, seq_len = (limits.dims[str(t.shape[1])].max if t else 0 for t in forward)
    try:
        vocab_sizes = _vocab_size(graph, forward.target), _known_tokens(graph, forward.source)
        fusion = fuse_attention(graph, limits, cross=True)
        collapse_layouts(graph)
        layers = _flatten(graph, forward, fusion, source_len, seq_len)
    except Declined as reason:
        raise BuildError(
            f"the model cannot generate from a cache, because {reason}; a decoder must consist of "
            "token-wise layers, causal self-attention and cross-attention"
        ) from None
    causal = [variant for variant in fusion.variants if variant.causal]
    reach = max(max(v.window_left, v.bias.reach() if v.bias else 0) for v in causal)
    return Decoder(graph, layers, *vocab_sizes, source_len, seq_len, reach, fusion.notes(), repeats)


def _limits(
    graph: Graph,
    forward: Forward,
    caps: dict[str, int],
    asked: tuple[int | None, int | None],
    usual_len: int | None,
) -> Limits:
    pairs = [(ids, most) for ids, most in zip(forward, asked, strict=True) if ids is not None]
    inputs = [TensorInfo(t.name, t.dtype.name, [*map(dim_text, t.shape)]) for t in graph.inputs]
    options = BuildOptions(max_shapes={ids.name: [1, most] for ids, most in pairs if most})
    limits = limits_from_graph(graph, BatchLayout(inputs, input_rules(graph)), caps, options)
    for span in (limits.dims[str(ids.shape[1])] for ids, most in pairs if not most):
        span.max = min(span.max, usual_len or span.max)
    return limits


def _vocab_size(graph: Graph, ids: Tensor) -> int:
    (logits,) = graph.outputs
    shape = list(logits.shape or ())
    if shape[:-1] != ids.shape or not isinstance(shape[-1], int):
        raise Declined(f"output {logits.name!r} is {shape}, not the logits of each position")
    if shape[-1] > (known := _known_tokens(graph, ids)):
        raise Declined(f"it gives {shape[-1]} logits but has embeddings for {known} tokens")
    return shape[-1]


def _known_tokens(graph: Graph, ids: Tensor | None) -> int:
    """The rows of the smallest table that the ids index."""
    sizes = [rule.sizes[0] for rule in input_rules(graph) if ids and rule.tensor == ids.name]
    if ids and not (sizes and all(isinstance(rows, int) for rows in sizes)):
        raise Declined(f"{ids.name!r} is looked up in no table of embeddings")
    return int(min(sizes, default=0))


def _flatten(
    graph: Graph, forward: Forward, fusion: Fusion, source_len: int, seq_len: int
) -> list[Node]:
    """Returns the decoder's attention layers."""
    for name, reason in fusion.declined:
        raise Declined(f"the attention at {name!r} cannot be fused: {reason}")
    own, cross, encoding = [], [], []
    for layer, variant in zip(fusion.layers, fusion.variants, strict=True):
        if layer.length != forward.target.shape[1]:
            if variant.cross:
                raise Declined(
                    f"the attention at {layer.name!r} is of the encoder, but its keys are not"
                )
            encoding.append(layer.node)
        elif variant.cross or variant.causal:
            (cross if variant.cross else own).append(layer.node)
        else:
            raise Declined(f"the attention at {layer.name!r} lets a token see later ones")
        if variant.mask:
            raise Declined(f"the attention at {layer.name!r} hides keys by their token ids")
    if not own or bool(cross) != bool(forward.source):
        raise Declined(f"its decoder has no {'cross-' if own else 'causal self-'}attention")
    reads = {id(node): [0, 1, 2] for node in own} | {id(node): [0] for node in cross}
    sides = {"": (Side(graph, forward.target, seq_len, graph.outputs, reads), own)}
    if forward.source is not None:
        keys = [tensor for node in cross for tensor in node.inputs[1:3]]
        reads = {id(node): [0, 1, 2] for node in encoding}
        sides["encoder_"] = Side(graph, forward.source, source_len, keys, reads), encoding
    editor, graph.inputs = Editor(graph), []
    for prefix, (side, layers) in sides.items():
        ids, positions = (new_input(editor, prefix + n, [TOKENS]) for n in ("tokens", "positions"))
        side.flatten(editor, ids, positions)
        offsets = new_input(editor, prefix + "offsets", [OFFSETS])
        for node in layers:
            set_argument(node, "offsets", offsets)
    if cross:
        offsets = new_input(editor, "cross_offsets", [OFFSETS])
        for node in cross:
            set_argument(node, "offsets", offsets)
            set_argument(node, "key_offsets", offsets)
    graph.outputs[0].name = LOGITS
    tidy(graph)
    return [*own, *cross]
