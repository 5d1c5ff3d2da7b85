"""Runs an encoder as one program, which packs and unpacks its own tokens.

On a CPU, going from program to program would cost a short text a tenth of its time. The
spans must be known before the program starts, so this needs a mask that is an input.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from ...backends.base import Backend
from ...backends.program import Program
from ...format.dims import Sizes, parse_dim, size_of
from ...format.dtypes import BOOL, INT64
from ...format.layout import Arrays, BatchLayout
from ...format.markers import RUNTIME_DOMAIN, TOKENS
from ...graph.conversions import array_from_tensor
from ...graph.edit import Editor, copy_graph, redirect, tidy
from ...graph.ir import Graph, Tensor
from ...graph.walk import names, producer, scalar_of
from ..parts import MAIN, Parts
from ..value_checks import ValueChecks
from .base import Runner, Values
from .packed import check_packed_tokens, spans_from_mask


def runs_joined(graph: Graph, parts: Parts, backend: Backend) -> bool:
    return (
        backend.joins_parts
        and (parts.keep is None or _mask_input(graph, parts.keep) is not None)
        and Editor(graph).can_compute([parse_dim(parts.batch), parse_dim(parts.length)])
        # An output that is ready before the core may be an index, to be checked before its use.
        and names(parts.after.outputs) == names(graph.outputs)
    )


def _mask_input(graph: Graph, keep: str) -> str | None:
    """The input that is not zero exactly where `keep` is true."""
    source = graph.tensors()[keep]
    if cast := producer(source, "Cast"):
        source = cast.inputs[0]
    elif (negation := producer(source, "Not")) and (test := producer(negation.inputs[0], "Equal")):
        source = test.inputs[0] if scalar_of(test.inputs[1]) == 0 else source
    return source.name if source.name in names(graph.inputs) else None


def joined_graph(graph: Graph, parts: Parts) -> Graph:
    """In standard operators. It also takes the offsets, the places and the packed mask."""
    graph = copy_graph(graph)
    editor, nodes = Editor(graph), [n for n in graph.nodes if n.domain == RUNTIME_DOMAIN]
    (spans,) = (node for node in nodes if node.op == "Spans")
    (offsets, places), keep = spans.outputs, editor.variable(BOOL, [TOKENS])
    spans.outputs.clear()
    graph.inputs += [offsets, places, keep]
    positions = parse_dim(parts.batch) * parse_dim(parts.length)

    def pack(padded: Tensor, result: Tensor) -> Tensor:
        rows = editor.reshape(padded, [positions, *result.shape[1:]])
        return editor.add("Gather", [rows, places], result.dtype, result.shape, axis=0)

    def unpack(rows: Tensor, result: Tensor) -> Tensor:
        shape, dtype = [positions, *rows.shape[1:]], rows.dtype
        zero = editor.constant([0], dtype)
        zeros = editor.add("ConstantOfShape", [editor.sizes(shape)], dtype, shape, value=zero)
        column = editor.add("Reshape", [places, editor.sizes([-1, 1])], INT64, [TOKENS, 1])
        filled = editor.add("ScatterND", [zeros, column, rows], dtype, shape)
        return editor.reshape(filled, result.shape)

    for node in (node for node in nodes if node is not spans):
        source, result = node.inputs[0], node.outputs[0]
        if node.op == "Unpack":
            redirect(result, unpack(source, result))
        else:
            is_mask = source.name == parts.keep and len(result.shape) == 1
            redirect(result, keep if is_mask else pack(source, result))
    tidy(graph)
    return graph


class JoinedRunner(Runner):
    def __init__(self, graph: Graph, parts: Parts, program: Program, layout: BatchLayout) -> None:
        """`program` is that of `joined_graph`."""
        self.programs, self._program = {MAIN: program}, program
        self._inputs, self._mask = (
            names(graph.inputs),
            parts.keep and _mask_input(graph, parts.keep),
        )
        self._spans = _Spans(self._mask, parts, layout)
        if on_arrays := program.on_arrays():
            spans = self._spans
            # Not through `self`: a cycle would keep a closed engine's weights.
            self.run_arrays = lambda given, sizes: on_arrays(*given.values(), *spans(given, sizes))

    def __call__(self, inputs: Values, sizes: Sizes, checks: ValueChecks) -> Values:
        mask = {self._mask: array_from_tensor(inputs[self._mask])} if self._mask else {}
        spans = map(torch.from_numpy, self._spans(mask, sizes))
        outputs = self._program(*map(inputs.__getitem__, self._inputs), *spans)
        return inputs | dict(zip(self._program.outputs, outputs, strict=True))


class _Spans:
    """Makes the inputs that `joined_graph` adds."""

    def __init__(self, mask: str | None, parts: Parts, layout: BatchLayout) -> None:
        self._mask, self._from_start, self._layout = mask, parts.from_start, layout
        self._dims = parse_dim(parts.batch), parse_dim(parts.length)

    def __call__(self, inputs: Arrays, sizes: Sizes) -> Sequence[np.ndarray]:
        mask = inputs[self._mask] if self._mask else None
        if mask is None or np.count_nonzero(mask) == mask.size:
            spans = _whole_rows(size_of(self._dims[0], sizes), size_of(self._dims[1], sizes))
        else:
            offsets, places = spans_from_mask(keep := mask != 0, self._from_start)
            spans = offsets, places, keep.take(places)
        check_packed_tokens(self._layout, len(spans[1]))
        return spans


@lru_cache(maxsize=64)
def _whole_rows(batch: int, length: int) -> Sequence[np.ndarray]:
    offsets, tokens = np.arange(batch + 1, dtype=np.int32) * length, batch * length
    return offsets, np.arange(tokens), np.ones(tokens, BOOL)
