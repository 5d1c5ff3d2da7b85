"""Gives the decoder's attention a cache, once the graph has its precision.

    jagged_attention(q, k, v)  ->  paged_attention(q, write_pages(cache, k, v))

The encoder writes the keys of cross-attention. A source token and a decoded one never have the same
slot, so two layers of one shape, one of each kind, share a cache.
"""

from collections import Counter
from functools import cache

from ....plugins.op import NAMESPACE
from ...format.dtypes import INT32
from ...format.markers import CACHE, IN_PLACE, OFFSETS, PICKED, SLOTS, TOKENS
from ...graph.edit import Editor, redirect, set_input, tidy
from ...graph.ir import Tensor
from ...graph.plugin_nodes import named_arguments
from ...graph.walk import origin, producer, variables
from .decoder import Decoder
from .rows import new_input


def add_cache(decoder: Decoder) -> None:
    graph, editor = decoder.graph, Editor(decoder.graph)
    caches: dict[tuple, Tensor] = {}
    seen: Counter[tuple] = Counter()

    @cache
    def inputs_of(is_cross: bool) -> list[Tensor]:
        prefix = "cross_" * is_cross
        longest = decoder.max_source_len if is_cross else decoder.max_seq_len
        return [
            new_input(editor, "encoder_" * is_cross + "slots", [TOKENS], INT32),
            new_input(editor, prefix + "page_table", [OFFSETS - 1, longest], INT32),
            new_input(editor, prefix + "lengths", [OFFSETS - 1]),
        ]

    for node in decoder.layers:
        given, result = named_arguments(node), node.outputs[0]
        q, k, v, is_cross = given["q"], given["k"], given["v"], given["key_offsets"] is not None
        slots, table, lengths = inputs_of(is_cross)
        shape = (SLOTS, 1, k.shape[1], k.shape[2] + v.shape[2])
        seen[is_cross, shape, k.dtype] += 1
        if (key := (shape, k.dtype, seen[is_cross, shape, k.dtype])) not in caches:
            caches[key] = new_input(editor, f"{CACHE}{len(caches)}", shape, k.dtype)
        pages, writing = caches[key], {"domain": NAMESPACE, IN_PLACE: 1}
        written = editor.add("write_pages", [pages, k, v, slots], k.dtype, shape, **writing)
        graph.outputs += [written] * is_cross
        inputs = [q, pages if is_cross else written, given["offsets"], table, lengths]
        inputs += [given["bias_table"], given["alibi_slopes"]]
        attributes = {"domain": NAMESPACE, **node.attrs}
        redirect(result, editor.add("paged_attention", inputs, q.dtype, result.shape, **attributes))
    tidy(graph)
    _pick_rows(editor, graph.outputs[0])
    tidy(graph)


def _pick_rows(editor: Editor, logits: Tensor) -> None:
    """Only the rows that choose a token go through the last matmul. The logits keep its type."""
    narrow = origin(logits, ("Identity", "Cast"))
    set_input(first := logits.inputs[0], 0, narrow)
    logits.dtype, chain = narrow.dtype, [first]
    while first.op not in ("MatMul", "Gemm"):
        maker = producer(variables(first.inputs)[0])
        if maker is None or len(variables([*maker.inputs, *maker.outputs])) != 2:
            break
        chain.append(first := maker)
    (rows,) = variables(first.inputs)
    inputs, shape = [rows, new_input(editor, "picked", [PICKED])], [PICKED, *rows.shape[1:]]
    redirect(rows, editor.add("Gather", inputs, rows.dtype, shape, axis=0), [first])
    for node in chain:
        node.outputs[0].shape = [PICKED, *node.outputs[0].shape[1:]]
