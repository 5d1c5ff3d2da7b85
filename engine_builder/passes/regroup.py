"""Takes out two detours that recommenders make between their bags and their dense layers.

    Concat(*Split(x)) -> x      Split(Concat(*parts)) -> parts      x[:, i, j] -> one Gather

Exporters write the last with the batch moved to the end, which would rule out row buckets.
"""

import math

import numpy as np

from ..format.dims import is_static
from ..format.dtypes import INT64
from ..graph.edit import Editor, redirect, tidy
from ..graph.ir import Graph, Node, Tensor
from ..graph.walk import axis_of, is_constant, producer


def drop_detours(graph: Graph) -> None:
    editor = Editor(graph)
    for node in list(graph.nodes):
        if node.domain or any(not tensor.shape for tensor in (*node.inputs[:1], *node.outputs)):
            continue
        if node.op == "Concat":
            results = _rejoined(node, graph.opset)
        elif node.op == "Split":
            results = _parted_again(node, graph.opset)
        else:
            results = _picked_in_place(node, editor) if node.op == "Transpose" else []
        for old, new in zip(node.outputs, results, strict=False):
            redirect(old, new)
    tidy(graph)


def _rejoined(concat: Node, opset: int) -> list[Tensor]:
    split = producer(concat.inputs[0], "Split")
    if split is None or [*map(id, split.outputs)] != [*map(id, concat.inputs)]:
        return []
    return [split.inputs[0]] if axis_of(split, opset) == axis_of(concat, opset) else []


def _parted_again(split: Node, opset: int) -> list[Tensor]:
    concat, axis = producer(split.inputs[0], "Concat"), axis_of(split, opset)
    if concat is None or not all(t.shape for t in concat.inputs) or axis_of(concat, opset) != axis:
        return []
    sizes = [tensor.shape[axis] for tensor in concat.inputs]
    same = is_static(sizes) and sizes == [tensor.shape[axis] for tensor in split.outputs]
    return list(concat.inputs) if same else []


def _picked_in_place(back: Node, editor: Editor) -> list[Tensor]:
    lookup = producer(back.inputs[0], "Gather", "GatherND")
    if lookup is None or len(back.inputs[0].shape) != 2 or back.attrs.get("perm") == [0, 1]:
        return []
    data, indices = lookup.inputs
    flat = producer(data, "Flatten", "Reshape") if lookup.op == "Gather" else None
    moved = producer(flat.inputs[0] if flat else data, "Transpose")
    if moved is None or not is_constant(indices) or any(lookup.attrs.values()):
        return []
    source, places = moved.inputs[0], indices.values
    batch, *sizes = source.shape or [None]
    if not is_static(sizes) or list(moved.attrs.get("perm", ())) != [*range(1, len(sizes) + 1), 0]:
        return []
    width = math.prod(sizes)
    if flat and places.ndim == 1 and list(data.shape) == [width, batch]:
        places, sizes = places[:, None], [width]
    elif lookup.op != "GatherND" or places.shape[1:] != (len(sizes),):
        return []
    if (places < 0).any() or (places >= sizes).any():
        return []
    columns = editor.constant(np.ravel_multi_index(tuple(places.T), sizes), INT64)
    rows = editor.reshape(source, [batch, width])
    return [editor.add("Gather", [rows, columns], source.dtype, [batch, len(places)], axis=1)]
