"""`Attention`, `MultiHeadAttention` and `GroupQueryAttention`, with no cache.

Softmax(MatMul(q, k) * scale + bias + Where(mask, 0, mask_filter_value)) @ v
"""

from itertools import accumulate, pairwise

import numpy as np

from ...format.dims import is_static
from ...format.dtypes import INT32
from ...graph.ir import Graph, Node, Tensor
from ...graph.walk import Declined, axes_of, is_constant, origin, present, producer, scalar_of
from ...graph.writer import Writer, operands
from .layers import Results
from .rotary import rotated, waves_at

_LOWEST = float(np.finfo(np.float32).min)
# What `GroupQueryAttention` does beyond attention, where these are above 0.
_GROUP_EXTRAS = ("smooth_softmax", "qk_output", "sliding_window_cache", "kv_cache_bit_width")


class AttentionWriter(Writer):
    """Unless `any_mask`, an input whose ones attention only counts must be padded on the right."""

    def __init__(self, graph: Graph, any_mask: bool) -> None:
        super().__init__(graph)
        self.any_mask, self.right_padded = any_mask, set[str]()


def attention(node: Node, write: AttentionWriter) -> Results:
    x, weights, bias, mask, past, added = operands(node, 6)
    if past is not None or node.attrs.get("do_rotary") or present(node.inputs[6:]):
        raise Declined
    widths = node.attrs.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    parts = zip(_columns(weights, widths, write), _columns(bias, widths, write), strict=True)
    q, k, v = (write.plus(write("MatMul", x, w), b) for w, b in parts if w is not None)
    return [_attend(node, write, q, k, v, mask, added)]


def multi_head_attention(node: Node, write: AttentionWriter) -> Results:
    *given, bias, mask, added = operands(node, 6)
    if present(node.inputs[6:]) or any(t is None or len(t.shape) != 3 for t in given):
        raise Declined
    q, k, v = map(write.plus, given, _columns(bias, [t.shape[2] for t in given], write))
    return [_attend(node, write, q, k, v, mask, added)]


def group_query_attention(node: Node, write: AttentionWriter) -> Results:
    q, k, v, past_k, past_v, last, total, cos, sin, positions, added = operands(node, 11)
    options, heads, shared = node.attrs, node.attrs["num_heads"], node.attrs["kv_num_heads"]
    if (
        past_k
        or past_v
        or positions
        or present(node.inputs[11:])
        or any(options.get(name, 0) > 0 for name in _GROUP_EXTRAS)
    ):
        raise Declined
    # With any other total, the queries are the last of a longer sequence.
    if write.inference.elements(total) != [q.shape[1]] or not is_static(q.shape[2:]):
        raise Declined
    size = q.shape[2] // (heads if k else heads + 2 * shared)
    if k is None:
        edges = pairwise(accumulate((n * size for n in (heads, shared, shared)), initial=0))
        q, k, v = (write("Slice", q, *(write.int64([n]) for n in (*ends, 2))) for ends in edges)
    if any(list(t.shape) != [*q.shape[:2], shared * size] for t in (k, v)):
        raise Declined
    counted, kept = write.positions(q), _kept_by_count(write, _one_more(write, last), k)
    q, k, v = (
        write("Reshape", t, write.int64([0, 0, t.shape[2] // size, size])) for t in (q, k, v)
    )
    if options.get("do_rotary"):
        waves = waves_at(write, write.along("Unsqueeze", counted, [0]), cos, sin)
        q, k = (rotated(write, t, waves, bool(options.get("rotary_interleaved"))) for t in (q, k))
    k, v = (
        write("Gather", t, write.int64([h * shared // heads for h in range(heads)]), axis=2)
        for t in (k, v)
    )
    scores = write(
        "MatMul", write("Transpose", q, perm=[0, 2, 1, 3]), write("Transpose", k, perm=[0, 2, 3, 1])
    )
    scores = write("Mul", write.wide(scores), options.get("scale") or size**-0.5)
    if cap := options.get("softcap"):
        scores = write("Mul", write("Tanh", write("Div", scores, cap)), cap)
    behind = write("Sub", write.along("Unsqueeze", counted, [1]), counted)
    if options.get("causal", 1):
        kept = write("And", kept, write("Greater", behind, -1))
    if (window := options.get("local_window_size", -1)) > 0:
        kept = write("And", kept, write("Less", behind, window))
    scores = write("Where", kept, write.plus(scores, added and write.wide(added)), _LOWEST)
    return [_mixed(write, scores, write("Transpose", v, perm=[0, 2, 1, 3]))]


def _one_more(write: Writer, last: Tensor) -> Tensor:
    """Each row's count of keys, from the position of its last."""
    less = producer(origin(last), "Sub")
    return less.inputs[0] if less and scalar_of(less.inputs[1]) == 1 else write("Add", last, 1)


def _mixed(write: Writer, scores: Tensor, v: Tensor) -> Tensor:
    """From values with their heads first to `[batch, length, width]`."""
    mixed = write("MatMul", write.cast(write("Softmax", scores, axis=3), v.dtype), v)
    joined = write("Transpose", mixed, perm=[0, 2, 1, 3])
    return write("Reshape", joined, write.int64([0, 0, v.shape[1] * v.shape[3]]))


def _columns(joined: Tensor | None, widths: list[int], write: Writer) -> list[Tensor | None]:
    if joined is None:
        return [None] * len(widths)
    if not is_constant(joined) or not is_static(widths):
        raise Declined
    edges = pairwise(accumulate(widths, initial=0))
    return [write.editor.constant(joined.values[..., start:end].copy()) for start, end in edges]


def _attend(
    node: Node,
    write: AttentionWriter,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    added: Tensor | None,
) -> Tensor:
    heads, causal = node.attrs["num_heads"], node.attrs.get("unidirectional")
    if not all(t.shape and is_static(t.shape[2:]) for t in (q, k, v)):
        raise Declined
    if causal and q.shape[1] != k.shape[1]:
        raise Declined

    def by_head(tensor: Tensor, order: list[int]) -> Tensor:
        shape = write.int64([0, 0, heads, tensor.shape[2] // heads])
        return write("Transpose", write("Reshape", tensor, shape), perm=order)

    scale = node.attrs.get("scale") or (q.shape[2] // heads) ** -0.5
    scores = write("MatMul", by_head(q, [0, 2, 1, 3]), by_head(k, [0, 2, 3, 1]))
    scores = write.plus(write("Mul", write.wide(scores), scale), added and write.wide(added))
    term = write.editor.constant(0, scores.dtype)
    if mask is not None:
        low = node.attrs.get("mask_filter_value", -10000.0)
        term = write("Where", _kept_keys(write, mask, k), term, low)
    if causal:
        positions = write.positions(k)
        future = write("Greater", positions, write.along("Unsqueeze", positions, [1]))
        term = write("Where", future, _LOWEST, term)
    scores = scores if is_constant(term) else write("Add", scores, term)
    return _mixed(write, scores, by_head(v, [0, 2, 1, 3]))


def _kept_keys(write: AttentionWriter, mask: Tensor, k: Tensor) -> Tensor:
    """True at the keys that count, in four axes."""
    if len(mask.shape) == 3:
        return write.along("Unsqueeze", write("Greater", mask, 0), [1])
    if len(mask.shape) == 2 and mask.shape[1] != 1:
        return write.along("Unsqueeze", write("Greater", mask, 0), [1, 2])
    if len(mask.shape) != 1:
        raise Declined
    return _kept_by_count(write, mask, k)


def _kept_by_count(write: AttentionWriter, lengths: Tensor, k: Tensor) -> Tensor:
    if (counted := None if write.any_mask else _counted_input(lengths)) is not None:
        write.right_padded.add(counted.name)
        kept = write("Greater", write.cast(counted, INT32), 0)
    elif list(lengths.shape) in ([k.shape[0]], [k.shape[0], 1]):
        ends = lengths if len(lengths.shape) == 2 else write.along("Unsqueeze", lengths, [1])
        kept = write("Less", write.cast(write.positions(k), lengths.dtype), ends)
    else:
        raise Declined
    return write.along("Unsqueeze", kept, [1, 2])


def _counted_input(lengths: Tensor) -> Tensor | None:
    """The `[batch, length]` input whose ones `lengths` counts.

    The node keeps that many keys from the start. They are the mask's own only if it is padded on
    the right, and then the passes can remove the padding.
    """
    total = producer(origin(lengths, ("Cast",)), "ReduceSum")
    if total is None or axes_of(total) != [1]:
        return None
    mask = origin(total.inputs[0], ("Cast",))
    if (test := producer(mask, "Equal")) is not None and scalar_of(test.inputs[1]) == 1:
        mask = origin(test.inputs[0], ("Cast",))
    return mask if not (is_constant(mask) or mask.inputs) and len(mask.shape) == 2 else None
