"""Replaces softmax attention by `jagged_attention`, or for DeBERTa's `disentangled_attention`.

    Softmax(MatMul(q, k) * scale + bias + mask) @ v     [batch, heads, length, ...]
 -> jagged_attention(q, k, v, offsets, table, key_mask)  [batch * length, heads, ...]

`skeleton.py` finds a layer, and `terms.py` works out what is added to its scores.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ....plugins.op import NAMESPACE
from ...format.config import Limits
from ...format.dims import Dim
from ...format.dtypes import BOOL, INT32, INT64
from ...graph.conversions import onnx_from_numpy
from ...graph.edit import Editor, copy_graph, redirect, tidy
from ...graph.ir import Graph, Node, Tensor, gs
from ...graph.walk import COMPARISONS, RESHAPES, Declined, origin, scalar_of
from ..packing.core import Layer, TokenLayout
from ..packing.keyless import Keyless
from ..packing.tokens_first import move_tokens_first
from ..reshapes import collapse_layouts
from .disentangled import Product, ProductReader
from .einsums import einsums_to_matmuls
from .key_heads import share_key_heads
from .skeleton import (
    Scores,
    comes_from_matmul,
    heads_apart,
    match_mix,
    match_scores,
    unscaled,
)
from .terms import TermReader
from .variant import AttentionVariant, Mask

_PACKAGED = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_PACKAGED_REASON = "it is one node of a kind that is left whole; export it as plain operators"
_ONE_QUERY = "it has a single query, so its cost grows only with the length"
_SLOW = (
    "attention: warning: the engine is slow on long or padded inputs, as declined layers compute "
    "every pair of positions, padding included"
)


class _Match(NamedTuple):
    softmax: Node
    scores: Scores
    product: Product
    mix: Node
    variant: AttentionVariant


@dataclass
class Fusion:
    layers: list[Layer] = field(default_factory=list)
    variants: list[AttentionVariant] = field(default_factory=list)
    # (the Softmax's name, the reason)
    declined: list[tuple[str, str]] = field(default_factory=list)
    # Whether a layer is right only for rows that are padded on the right.
    needs_right_padding: bool = False

    def notes(self) -> list[str]:
        total = len(self.layers) + len(self.declined)
        kinds = Counter(variant.describe() for variant in self.variants)
        notes = [f"attention: fused {count} of {total} ({kind})" for kind, count in kinds.items()]
        for reason, count in Counter(reason for _, reason in self.declined).items():
            first = next(name for name, why in self.declined if why == reason)
            notes.append(f"attention: declined {count} of {total}, from {first!r}: {reason}")
        return notes + [_SLOW] * any(reason != _ONE_QUERY for _, reason in self.declined)


def fuse_attention(
    graph: Graph,
    limits: Limits,
    may_pad_right: bool = False,
    keep_padding: bool = False,
    cross: bool = False,
) -> Fusion:
    """With `may_pad_right`, a layer may count on rows that are padded on the right.

    With `cross`, a layer with no mask may have keys of another length, which packing cannot take.
    """
    hoist_mask_tests(graph)
    einsums_to_matmuls(graph)
    matches, declined = _match_layers(graph, limits, cross)
    refused, needs_right = {}, False
    if kinds := {match.variant.keyless for match in matches} - {"none"}:
        trial = copy_graph(graph)
        layers = _fuse(trial, _match_layers(trial, limits, cross)[0]).layers
        collapse_layouts(trial)
        keyless = Keyless(trial, layers, limits, keep_padding)
        refused, needs_right = keyless.judge(kinds, may_pad_right)
    reasons = [refused.get(match.variant.keyless) for match in matches]
    declined += [(m.softmax.name, why) for m, why in zip(matches, reasons, strict=True) if why]
    fusion = _fuse(graph, [match for match, why in zip(matches, reasons, strict=True) if not why])
    return replace(fusion, declined=declined, needs_right_padding=needs_right)


def _match_layers(
    graph: Graph, limits: Limits, cross: bool
) -> tuple[list[_Match], list[tuple[str, str]]]:
    editor, reader = Editor(graph), TermReader(graph, limits)
    products, matches, declined = ProductReader(reader), [], []
    softmaxes = [n for n in graph.nodes if n.op == "Softmax" and comes_from_matmul(n.inputs[0])]
    # Fusing a decoder's one step would gain nothing, and keep the encoder from being packed.
    has_sequences = not all(map(_has_one_query, softmaxes))
    for softmax in graph.nodes:
        if softmax.op in _PACKAGED:
            declined.append((softmax.name, _PACKAGED_REASON))
        if softmax.op != "Softmax" or not comes_from_matmul(softmax.inputs[0]):
            continue
        try:
            if has_sequences and _has_one_query(softmax):
                raise Declined(_ONE_QUERY)
            scores, mix = match_scores(softmax, graph.opset), match_mix(softmax)
            product = products.read(scores, mix, editor, cross)
            variant = replace(
                reader.read(scores), softcap=scores.softcap, relative=product.relative
            )
            if variant.relative and not variant.only_masks:
                raise Declined("it has DeBERTa's relative terms, and more than a mask on padding")
            matches.append(_Match(softmax, scores, product, mix, variant))
        except Declined as reason:
            declined.append((softmax.name, str(reason)))
    return matches, declined


def _has_one_query(softmax: Node) -> bool:
    return list(softmax.inputs[0].shape or ())[-2:-1] == [1]


def _fuse(graph: Graph, matches: Sequence[_Match]) -> Fusion:
    editor, fusion = Editor(graph), Fusion()
    shared: dict[tuple, tuple[Tensor, Tensor | None, Tensor | None]] = {}
    for match in matches:
        (batch, _, length, keys), mask = match.scores.logits.shape, match.variant.mask
        key = (batch, length, mask and (mask.source.name, mask.padding))
        if key not in shared:
            shared[key] = _sequences(editor, batch, length, mask)
        offsets, keep, key_mask = shared[key]
        node = _replace(editor, match, offsets, key_mask)
        if match.variant.cross:
            node.inputs += [gs.Variable.empty(), _sequences(editor, batch, keys, None)[0]]
        source = mask.source if mask else None
        fusion.layers.append(Layer(node, batch, length, source, keep, match.softmax.name))
    tidy(graph)
    for batch, length in dict.fromkeys(key[:2] for key in shared):
        move_tokens_first(graph, batch, length)
    editor = Editor(graph)
    for match, layer in zip(matches, fusion.layers, strict=True):
        layout = TokenLayout(layer.batch, match.scores.logits.shape[3], graph.opset)
        group = 1 if match.variant.relative else share_key_heads(layer.node, layout, editor)
        fusion.variants.append(replace(match.variant, group=group))
    tidy(graph)
    return fusion


def _sequences(
    editor: Editor, batch: Dim, length: Dim, mask: Mask | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Offsets of whole padded rows, and the mask as `[batch, length]` and flat."""
    bounds = [editor.size(0), editor.size(batch * length + 1), editor.size(length)]
    offsets = editor.cast(editor.add("Range", bounds, INT64, [batch + 1]), INT32)
    if mask is None:
        return offsets, None, None
    keep = editor.cast(mask.source, BOOL)
    if mask.padding == 1:
        keep = editor.add("Not", [keep], BOOL, keep.shape)
    return offsets, keep, editor.reshape(keep, [batch * length])


def _replace(editor: Editor, match: _Match, offsets: Tensor, key_mask: Tensor | None) -> Node:
    _, scores, (matmul, factor, _), mix, variant = match
    (q, q_scale), (k, k_scale) = map(unscaled, matmul.inputs)
    v, (batch, heads, length, _) = mix.inputs[1], scores.logits.shape

    def rows(tensor: Tensor, order: list[int]) -> Tensor:
        tensor = editor.transpose(editor.reshape(tensor, heads_apart(tensor, scores)), order)
        flat = editor.reshape(tensor, [batch * tensor.shape[1], *tensor.shape[2:]])
        return editor.cast(flat, v.dtype)

    operands = [rows(q, [0, 2, 1, 3]), rows(k, [0, 3, 1, 2]), rows(v, [0, 2, 1, 3])]
    op, tables, attributes = _call(variant, key_mask, editor)
    scale, shape = scores.scale * factor * q_scale * k_scale, [batch * length, heads, v.shape[-1]]
    inputs = [*operands, offsets, *tables]
    result = editor.add(op, inputs, v.dtype, shape, domain=NAMESPACE, scale=scale, **attributes)
    unflattened = editor.reshape(result, [batch, length, *shape[1:]])
    mixed = editor.transpose(unflattened, [0, 2, 1, 3])
    redirect(mix.outputs[0], editor.reshape(mixed, mix.outputs[0].shape))
    return result.inputs[0]


def _call(
    variant: AttentionVariant, key_mask: Tensor | None, editor: Editor
) -> tuple[str, list[Tensor | None], dict[str, Any]]:
    """The op, its inputs after the offsets, and its attributes but for the scale."""
    if terms := variant.relative:
        tables = [
            t if t is None else editor.constant(t) for t in (terms.key_table, terms.query_table)
        ]
        rule = {"position_buckets": terms.position_buckets, "max_distance": terms.max_distance}
        return "disentangled_attention", [*tables, key_mask], rule
    bias, slopes = variant.bias, variant.slopes
    inputs = [bias and editor.constant(bias.table), key_mask]
    inputs += [] if slopes is None else [editor.constant(slopes)]
    attributes = {
        "causal": int(variant.causal),
        "is_bidirectional": int(bias.is_bidirectional) if bias else 1,
        "max_distance": bias.max_distance if bias else 128,
    }
    for name in ("window_left", "window_right", "softcap"):
        if getattr(variant, name) != getattr(AttentionVariant, name):
            attributes[name] = getattr(variant, name)
    return "jagged_attention", inputs, attributes


def hoist_mask_tests(graph: Graph) -> None:
    """`ids[:, None, None] != 0` becomes `(ids != 0)[:, None, None]`, which holds a plain mask."""
    editor = Editor(graph)
    inputs = {tensor.name for tensor in graph.inputs if len(tensor.shape) == 2}
    tests: dict[tuple, Tensor] = {}
    for node in list(graph.nodes):
        to_bool = node.op == "Cast" and node.attrs["to"] == onnx_from_numpy(BOOL)
        if not (to_bool or (node.op in COMPARISONS and scalar_of(node.inputs[1]) is not None)):
            continue
        (tested, *bounds), result = node.inputs, node.outputs[0]
        source = origin(tested, RESHAPES)
        if source is tested or source.name not in inputs:
            continue
        if result.shape is None or not editor.can_compute(result.shape):
            continue
        key = (source.name, node.op, *(bound.values.item() for bound in bounds))
        if key not in tests:
            scalars = [editor.constant(bound.values.reshape(())) for bound in bounds]
            tests[key] = editor.add(node.op, [source, *scalars], BOOL, source.shape, **node.attrs)
        redirect(result, editor.reshape(tests[key], result.shape))
    tidy(graph)
