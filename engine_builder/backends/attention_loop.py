"""Spells out an encoder's `jagged_attention` for ONNX Runtime, so that its core is one session.

    jagged_attention(q, k, v, offsets, ...)  ->  Loop over blocks { MultiHeadAttention }

A block is neighbouring sequences of one length, or some queries of a long one, so memory is linear
in rows. The blocks are listed once a run, for all layers. The engine's file keeps the op.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import onnx
import torch

from ...plugins.attention.attention_cpu import BLOCK_SCORES
from ...plugins.attention.jagged_attention import JAGGED_ATTENTION
from ...plugins.attention.t5_buckets import band_from_rule, buckets_from_relative
from ..format.dims import Dim
from ..format.dtypes import BOOL, FP32, INT64
from ..format.markers import OFFSETS
from ..graph.conversions import array_from_tensor
from ..graph.edit import Editor, copy_graph, tidy
from ..graph.files import graph_from_model
from ..graph.ir import Graph, Node, Tensor
from ..graph.plugin_nodes import named_arguments, op_of
from ..graph.walk import is_constant, names, producer
from .program import Step

# Each block copies its keys, which fewer queries would not repay.
_FEWEST_QUERIES = 256
# The bias is stored for every distance at which it changes.
_LONGEST_REACH = 2**14
# Adding to a sequence copies its list of tensors, so one list of all blocks takes quadratic time.
_GROUP = 256

# An entry of `blocks` is a range of q's rows, a range of `rows` that lists the keys, and a count
# of sequences. A run that is one block skips the loop and its copies. Each operator is spelled
# alike in every opset from 11.
_LOOP = Template("""
<ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]>
attention (float[] q, float[] k, float[] v, int64[] blocks, int64[] rows, bool is_one_block,
           float[] band, int64 least, int64 most) => (float[] out)
<int64 top = {0}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3},
 int64[1] four = {4}, int64[2] across = {1, -1}, int64[2] down = {-1, 1},
 int64[2] joined = {-1, $width}, int64[3] by_head = {-1, $heads, $head_size},
 int64 group_size = {$group}, int64 group_rest = {$rest}, int64[1] group_length = {$group}> {
  only = Gather(blocks, top)
  sequences = Gather(only, four)
  dense = Concat <axis = 0> (sequences, joined)
  out = If(is_one_block) <then_branch = whole () => (float[] attended) {
    $whole
  }, else_branch = in_blocks () => (float[] all) {
    sizes = Shape(blocks)
    total = Gather(sizes, top)
    padded = Add(total, group_rest)
    groups = Div(padded, group_size)
    none = SequenceEmpty()
    results = Loop(groups, "", none) <body = each_group (int64 g, bool on, seq(float[]) before)
                                                      => (bool onward, seq(float[]) after) {
      onward = Identity(on)
      start = Mul(g, group_length)
      stop = Add(start, group_length)
      group = Slice(blocks, start, stop)
      group_shape = Shape(group)
      trips = Gather(group_shape, top)
      pieces = Loop(trips, "", none) <body = each (int64 i, bool go, seq(float[]) earlier)
                                                => (bool again, seq(float[]) parts) {
        again = Identity(go)
        block = Gather(group, i)
        first = Gather(block, zero)
        end = Gather(block, one)
        first_key = Gather(block, two)
        key_end = Gather(block, three)
        queries = Slice(q, first, end)
        has_keys = Less(first_key, key_end)
        part = If(has_keys) <then_branch = attend () => (float[] attended) {
          query_rows = Slice(rows, first, end)
          key_rows = Slice(rows, first_key, key_end)
          keys = Gather(k, key_rows)
          values = Gather(v, key_rows)
          count = Gather(block, four)
          shape = Concat <axis = 0> (count, joined)
          $block
        }, else_branch = keyless () => (float[] zeros) {
          by_row = Reshape(queries, by_head)
          size = Shape(by_row)
          zeros = ConstantOfShape(size)
        }>
        parts = SequenceInsert(earlier, part)
      }>
      together = ConcatFromSequence <axis = 0> (pieces)
      after = SequenceInsert(before, together)
    }>
    all = ConcatFromSequence <axis = 0> (results)
  }>
}
""")
_ATTEND = Template("""
q3 = Reshape($queries, $shape)
k3 = Reshape($keys, $shape)
v3 = Reshape($values, $shape)
$bias
mixed = com.microsoft.MultiHeadAttention <num_heads = $heads, scale = $scale> (q3, k3, v3$biased)
attended = Reshape(mixed, by_head)
""")
# Sequences share a block only if no key is masked, so the first one's distances serve for all.
_BIAS = Template("""
columns = Concat <axis = 0> ($count, down)
query_columns = Reshape($query_rows, columns)
query_column = Gather(query_columns, zero)
lines = Concat <axis = 0> ($count, across)
key_lines = Reshape($key_rows, lines)
key_line = Gather(key_lines, zero)
relative = Sub(key_line, query_column)
near = Clip(relative, least, most)
by_pair = Gather(band, near)
bias = Transpose <perm = [0, 3, 1, 2]> (by_pair)
""")
# What stands for each of a block's values when there is only one block.
_WHOLE = {"queries": "q", "keys": "k", "values": "v", "shape": "dense", "count": "sequences"}
_WHOLE |= {"query_rows": "rows", "key_rows": "rows"}


def with_attention_loops(graph: Graph) -> tuple[Graph, list[Step]]:
    """The graph, with more inputs, and the steps that make those from its own."""
    if not any(_can_loop(node, graph) for node in graph.nodes):
        return graph, []
    graph = copy_graph(graph)
    editor, steps, listed = Editor(graph), [], {}
    for node in [node for node in graph.nodes if _can_loop(node, graph)]:
        given = named_arguments(node)
        read = [given["offsets"], _with_rows_of(given["q"], graph), given["key_mask"]]
        read = tuple(names(filter(None, read)))
        if (key := (read, given["q"].shape[1])) not in listed:
            kinds = {"blocks": INT64, "rows": INT64, "is_one_block": BOOL}
            listed[key] = {name: editor.variable(dtype, None) for name, dtype in kinds.items()}
            graph.inputs += listed[key].values()
            steps.append(_listing_step(*key, names(listed[key].values())))
        _replace(editor, node, given | listed[key])
    tidy(graph)
    return graph, steps


def _can_loop(node: Node, graph: Graph) -> bool:
    """Whether each query sees all its sequence's unmasked keys, on the runtime's own offsets.

    Those need no check. Any other attention stays a step in PyTorch.
    """
    if op_of(node) is not JAGGED_ATTENTION:
        return False
    given = named_arguments(node)
    q, offsets, mask, table = (given[key] for key in ("q", "offsets", "key_mask", "bias_table"))
    unused = ("causal", "alibi_slopes", "softcap", "key_offsets")
    return (
        offsets.shape == [OFFSETS]
        and set(names(filter(None, [offsets, mask]))) <= set(names(graph.inputs))
        and _with_rows_of(q, graph) is not None
        and q.dtype == FP32
        and q.shape == given["k"].shape == given["v"].shape
        and all(isinstance(size, int) and size > 0 for size in q.shape[1:])
        and given["window_left"] == given["window_right"] == -1
        and not any(given[key] for key in unused)
        # ONNX Runtime takes a scale of 0 for its default.
        and given["scale"] > 1e-30
        and (table is None or _is_small_band(table, given["max_distance"]))
    )


def _is_small_band(table: Tensor, max_distance: int) -> bool:
    """A bias of minus infinity could leave a query no key, which the op answers with zeros."""
    is_finite = is_constant(table) and bool(np.isfinite(table.values).all())
    return is_finite and max_distance <= _LONGEST_REACH


def _replace(editor: Editor, node: Node, given: Mapping[str, Any]) -> None:
    table, result = given["bias_table"], node.outputs[0]
    loop = _loop_graph(*result.shape[1:], given["scale"], table is not None)
    tensors = {**given, "out": result, "": None}
    for name in ("q", "k", "v"):
        # The loop reshapes them itself, so it needs only the same rows.
        if (split := producer(given[name], "Reshape")) and _rows(split.inputs[0]) == _rows(result):
            tensors[name] = split.inputs[0]
    if table is not None:
        band = _band(table.values, given["is_bidirectional"], given["max_distance"])
        reach = len(band) // 2
        made = {"band": band, "least": np.int64(-reach), "most": np.int64(reach)}
        tensors |= {name: editor.constant(values) for name, values in made.items()}
    node.outputs.clear()
    for inner in loop.nodes:
        for tensor in (t for t in (*inner.inputs, *inner.outputs) if t.name not in tensors):
            is_fixed = is_constant(tensor)
            tensors[tensor.name] = (
                editor.constant(tensor.values) if is_fixed else editor.variable(INT64, None)
            )
        inputs, outputs = ([tensors[t.name] for t in ts] for ts in (inner.inputs, inner.outputs))
        editor.node(inner.op, inputs, outputs, inner.domain, **inner.attrs)


def _rows(tensor: Tensor) -> list[Dim]:
    return list(tensor.shape or ())[:1]


def _with_rows_of(q: Tensor, graph: Graph) -> Tensor | None:
    return next((tensor for tensor in graph.inputs if _rows(tensor) == _rows(q)), None)


@cache
def _loop_graph(heads: int, head_size: int, scale: float, biased: bool) -> Graph:
    sizes = {"heads": heads, "head_size": head_size, "width": heads * head_size}

    def attend(operands: Mapping[str, str]) -> str:
        bias, last = (_BIAS.substitute(operands), ', "", "", bias') if biased else ("", "")
        return _ATTEND.substitute(operands, **sizes, scale=f"{scale:.9e}", bias=bias, biased=last)

    block = attend({name: name for name in _WHOLE})
    text = _LOOP.substitute(sizes, whole=attend(_WHOLE), block=block, group=_GROUP, rest=_GROUP - 1)
    return graph_from_model(onnx.parser.parse_model(text), Path())


def _band(table: np.ndarray, is_bidirectional: bool, max_distance: int) -> np.ndarray:
    """`[distances, heads]`. Keys before the query come last, where negative indices find them."""
    rule = table.shape[1], is_bidirectional, max_distance
    reach = band_from_rule(*rule).reach
    relative = torch.arange(-reach, reach + 1).roll(-reach)
    return table.T[buckets_from_relative(relative, *rule).numpy()].astype(FP32)


def _listing_step(read: Sequence[str], heads: int, made: Sequence[str]) -> Step:
    # Short texts soon repeat their lengths.
    remembered = lru_cache(maxsize=64)(_list_blocks)

    def run_arrays(offsets: np.ndarray, rows: np.ndarray, *mask: np.ndarray) -> list[np.ndarray]:
        if not mask or np.count_nonzero(mask[0]) == len(rows):
            return remembered(tuple(offsets.tolist()), len(rows), None, heads)
        return _list_blocks(offsets.tolist(), len(rows), mask[0], heads)

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return [*map(torch.from_numpy, run_arrays(*map(array_from_tensor, tensors)))]

    label = "listing attention's blocks"
    return Step(label, read, made, run, "runs on the CPU", run_arrays=run_arrays)


def _list_blocks(
    offsets: Sequence[int], tokens: int, keep: np.ndarray | None, heads: int
) -> list[np.ndarray]:
    """`blocks`, `rows` and `is_one_block`. `rows` counts up, then lists masked sequences' keys."""
    blocks: list[list[int]] = []
    rows, listed = [np.arange(tokens, dtype=INT64)], tokens
    # The length of the last block's sequences, if another may join them.
    open_length = 0
    for first, end in pairwise(offsets):
        length, keys = end - first, (first, end)
        if keep is not None and not keep[first:end].all():
            rows.append(first + np.flatnonzero(keep[first:end]))
            keys, listed = (listed, listed + len(rows[-1])), listed + len(rows[-1])
        if not length:
            continue
        masked, most = keys != (first, end), BLOCK_SCORES // (heads * length)
        if not masked and length == open_length and end - blocks[-1][0] <= most:
            blocks[-1][1] = blocks[-1][3] = end
            blocks[-1][4] += 1
            continue
        step = max(most, _FEWEST_QUERIES)
        blocks += [[row, min(row + step, end), *keys, 1] for row in range(first, end, step)]
        open_length = 0 if masked or step < length else length
    is_one_block = len(blocks) == 1 and keep is None and offsets[-1] == tokens
    if offsets[-1] < tokens:
        # Spare rows have no keys, and get zeros.
        blocks.append([offsets[-1], tokens, 0, 0, 1])
    return [np.array(blocks, INT64), np.concatenate(rows), np.array(is_one_block)]
